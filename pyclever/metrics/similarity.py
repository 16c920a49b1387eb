"""MSE, PSNR and SSIM, as scikit-image defines them by default."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

_WINDOW = 7


def mse(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square().flatten(1).mean(1)


def psnr(a: Tensor, b: Tensor) -> Tensor:
    """In decibels, from the mean squared error over all elements, and so over all of a video's frames."""
    return -10 * mse(a, b).log10()


def ssim_window(shape: torch.Size) -> tuple[int, int] | None:
    """Over the last two axes, or a signal's only one. It shrinks to fit a small input, down to three elements."""
    height, width = (min(_WINDOW, side - 1 + side % 2) for side in (1, *shape)[-2:])
    return (height, width) if height * width >= 3 else None


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """Wang et al. 2004, with a uniform window, averaged over channels and frames. It has gradients."""
    if (window := ssim_window(a.shape[1:])) is None:
        raise ValueError(f"an input of shape {tuple(a.shape[1:])} is too small for SSIM")
    count, sides, size = len(a), (1, *a.shape[1:])[-2:], window[0] * window[1]
    a, b = (one.reshape(-1, *sides) - 0.5 for one in (a, b))  # Centred, so that the variances keep their digits.
    moments = torch.stack([a, b, a * a + b * b, a * b], dim=-1).permute(0, 3, 1, 2)  # Channels last pools fastest.
    mean_a, mean_b, squares, product = avg_pool2d(avg_pool2d(moments, (window[0], 1), 1), (1, window[1]), 1).unbind(1)
    variances = (squares - mean_a * mean_a - mean_b * mean_b) * size / (size - 1)
    covariance = (product - mean_a * mean_b) * size / (size - 1)
    mean_a, mean_b = mean_a + 0.5, mean_b + 0.5
    luminance = (2 * mean_a * mean_b + 0.01**2) / (mean_a * mean_a + mean_b * mean_b + 0.01**2)
    return (luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)).reshape(count, -1).mean(1)
