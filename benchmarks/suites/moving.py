"""Clips of a digit that moves in one of eight directions, and small networks that tell which. Nothing is downloaded.

The digit starts anywhere and wraps around the edges, so no single frame says anything about the label.
"""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from training import trained

FRAMES, SIDE = 8, 16
DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))


@cache
def clips(split: str = "test") -> tuple[Tensor, Tensor]:
    """(N, 3, frames, side, side) in 8 bits: a digit, from faint to bright, before a still, mottled background."""
    images = torch.tensor(load_digits().images / 16).float()
    images = images[:500] if split == "test" else images[500:]
    count, generator = len(images), torch.Generator().manual_seed(len(split))
    y = torch.randint(len(DIRECTIONS), (count,), generator=generator)
    starts = torch.randint(SIDE, (count, 2), generator=generator)
    places = starts[:, None] + torch.arange(FRAMES)[:, None] * torch.tensor(DIRECTIONS)[y, None]
    canvases = pad(images, (0, SIDE - 8, 0, SIDE - 8))
    ink = torch.stack(
        [
            torch.stack([one.roll(at, (0, 1)) for at in path])
            for one, path in zip(canvases, places.tolist(), strict=True)
        ]
    )
    contrast = 0.05 + 0.7 * torch.rand(count, 1, 1, 1, 1, generator=generator)
    colours = contrast * (0.5 + 0.5 * torch.rand(count, 3, 1, 1, 1, generator=generator))
    ground = interpolate(0.15 + 0.2 * torch.rand(count, 3, 4, 4, generator=generator), SIDE, mode="bilinear")
    grain = 0.02 * torch.randn(count, 3, FRAMES, SIDE, SIDE, generator=generator)
    return (255 * (ground[:, :, None] + colours * ink[:, None] + grain).clamp(0, 1)).round() / 255, y


def block(
    before: int, width: int, kernel: tuple[int, int, int], stride: tuple[int, int, int] | int = 1
) -> list[nn.Module]:
    return [nn.Conv3d(before, width, kernel, stride, [side // 2 for side in kernel]), nn.BatchNorm3d(width), nn.ReLU()]


class Shift(nn.Module):
    """A quarter of the channels come from the frame before, and a quarter from the next, as in TSM."""

    def forward(self, x: Tensor) -> Tensor:
        early, late, rest = x.tensor_split([x.shape[1] // 4, x.shape[1] // 2], dim=1)
        return torch.cat([pad(early, (0, 0, 0, 0, 1, -1)), pad(late, (0, 0, 0, 0, -1, 1)), rest], dim=1)


@cache
def network(kind: str, eps: float = 0.0) -> nn.Module:
    """The kind "frames" sees each frame alone, so it cannot learn the task."""
    flat, halved, timed = (1, 3, 3), (1, 2, 2), (3, 1, 1)

    def build() -> nn.Module:
        if kind == "3d":
            layers = [*block(3, 12, (3, 3, 3), halved), *block(12, 24, (3, 3, 3), 2)]
        elif kind == "2+1d":
            layers = [
                *block(3, 12, flat, halved),
                *block(12, 12, timed),
                *block(12, 24, flat, halved),
                *block(24, 24, timed),
            ]
        else:
            mixing = {"shift": Shift, "frames": nn.Identity}[kind]
            layers = [
                *block(3, 16, flat, halved),
                mixing(),
                *block(16, 24, flat, halved),
                mixing(),
                *block(24, 24, flat),
            ]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(24, len(DIRECTIONS)))

    return trained(build, *clips("train"), epochs=12, eps=eps)
