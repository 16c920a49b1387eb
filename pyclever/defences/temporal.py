"""Defences along time, on clips (clips, frames, channels, height, width)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyclever.arguments import whole_number
from pyclever.defences.record import DefenceRecord


def median(clips: Tensor, window: int) -> Tensor:
    """The first and the last frame are repeated to fill the window."""
    length = clips.shape[1]
    moments = torch.arange(-(window // 2), length + window // 2, device=clips.device).clamp(0, length - 1)
    return clips[:, moments].unfold(1, window, 1).median(-1).values


def shuffle(clips: Tensor, window: int) -> Tensor:
    """A random order within each run of `window` frames (in the manner of Hwang et al., arXiv 2112.07921)."""
    runs = torch.arange(clips.shape[1], device=clips.device) // window
    order = (runs + torch.rand(clips.shape[:2], device=clips.device) / 2).argsort(1)
    return clips[torch.arange(len(clips), device=clips.device)[:, None], order]


def _odd(name: str, value: Any) -> int:
    if whole_number(name, value, least=3) % 2 == 0:
        raise ValueError(f"{name} must be odd, got {value}")
    return value


MEDIAN = DefenceRecord(
    apply=median,
    summary="Each pixel's median over neighbouring frames.",
    options={"window": (3, _odd)},
    random=False,
    has_gradients=True,
    needs_video=True,
)
SHUFFLE = DefenceRecord(
    apply=shuffle,
    summary="A random order within runs of so many frames.",
    options={"window": (4, partial(whole_number, least=2))},
    random=True,
    has_gradients=True,
    draws_by_row=True,
    needs_video=True,
)
