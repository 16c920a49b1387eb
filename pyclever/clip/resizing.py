from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad


class Preprocessing(nn.Module):
    """An image-text model's own resizing and normalisation, with gradients.

    `fit` is "squash"; "shortest", which scales the shorter side to `edge` and crops; or "longest", which pads.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        size: tuple[int, int],
        fit: str,
        mode: str,
        mean: Sequence[float],
        std: Sequence[float],
        edge: int | None = None,
    ) -> None:
        super().__init__()
        if fit not in ("squash", "shortest", "longest") or mode not in ("bilinear", "bicubic"):
            raise ValueError(
                f"the image-text model's preprocessing ({fit}, {mode}) is not supported: pyclever has no "
                "differentiable version of it"
            )
        self.size, self.fit, self.mode = size, fit, mode
        self.inner = size if edge is None else (edge, edge)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def extra_repr(self) -> str:
        return f"{self.fit} to {self.size}, {self.mode}"

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise ValueError(f"the aligner takes images of shape (inputs, 1 or 3, height, width), got {tuple(x.shape)}")
        if ((x < -1) | (x > 2)).any():  # Generous, for points and noise that stray over the bounds.
            raise ValueError(
                f"the aligner takes pixels in [0, 1] and normalises them itself, but got values from {x.min():g} to "
                f"{x.max():g}"
            )
        x, scaled = x.to(self.mean.dtype), self.size
        if self.fit != "squash":
            ratios = [wanted / side for wanted, side in zip(self.inner, x.shape[2:], strict=True)]
            height, width = (side * (max if self.fit == "shortest" else min)(ratios) for side in x.shape[2:])
            up = 0.5 if self.fit == "longest" else 1e-6  # As the libraries round.
            scaled = max(1, int(height + up)), max(1, int(width + up))
        if scaled != x.shape[2:]:
            x = interpolate(x, scaled, mode=self.mode, antialias=True).clamp(0, 1)  # As Pillow does it.
        if scaled != self.size:
            rows, columns = (wanted - side for wanted, side in zip(self.size, scaled, strict=True))
            top, left = int(rows / 2), int(columns / 2)
            x = pad(x, (left, columns - left, top, rows - top))  # Negative padding crops.
        return (x - self.mean) / self.std  # A grey channel is broadcast to three.
