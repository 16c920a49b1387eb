"""The data, the networks and a defence for image.toml. scikit-learn ships the digits, so nothing is downloaded."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from training import trained

HELD_OUT = 500


@cache
def enlarged() -> tuple[Tensor, Tensor]:
    """At 16 x 16, in 8 bits, and in a fixed random order."""
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    x = interpolate(torch.tensor(digits.images / 16).float()[order, None], 16, mode="bilinear")
    return (255 * x).round() / 255, torch.tensor(digits.target)[order]


def held_out() -> tuple[Tensor, Tensor]:
    x, y = enlarged()
    return x[:HELD_OUT], y[:HELD_OUT]


@cache
def network(kind: str, eps: float = 0.0, seed: int = 0) -> nn.Module:
    """With eps above 0, it is trained on L-infinity examples of that size."""

    def build() -> nn.Module:
        if kind == "dense":
            return nn.Sequential(nn.Flatten(), nn.Linear(256, 96), nn.ReLU(), nn.Linear(96, 10))
        features = nn.Conv2d(1, 12, 4, 2, 1), nn.ReLU(), nn.Conv2d(12, 24, 4, 2, 1), nn.ReLU()
        return nn.Sequential(*features, nn.Flatten(), nn.Linear(384, 10))

    x, y = enlarged()
    return trained(build, x[HELD_OUT:], y[HELD_OUT:], epochs=25, eps=eps, seed=seed)


def second_opinion() -> nn.Module:
    """Stands in for the shield's image-text model, which would need a download."""
    return network("dense", eps=0.1, seed=1)


def median(x: Tensor, window: int = 3) -> Tensor:
    """A defence of one's own is a function from a batch to a batch."""
    patches = pad(x, (window // 2,) * 4, mode="replicate").unfold(2, window, 1).unfold(3, window, 1)
    return patches.flatten(4).median(4).values
