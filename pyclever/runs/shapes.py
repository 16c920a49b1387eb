"""Inputs of several shapes in one run: blocks that fit in memory, and their groups of one shape."""

from collections.abc import Iterable, Iterator
from itertools import islice

import torch

from pyclever.runs.prefetch import Read


def next_block(reads: Iterator[Read], size: int, elements: int) -> list[Read]:
    """So many inputs, or fewer if they reach so many elements."""
    block = []
    for one in islice(reads, size):
        block.append(one)
        elements -= 0 if one.x is None else one.x.numel()
        if elements <= 0:
            break
    return block


def by_shape(reads: Iterable[Read]) -> dict[torch.Size, list[Read]]:
    """Without those that could not be read."""
    groups: dict[torch.Size, list[Read]] = {}
    for one in reads:
        if one.x is not None:
            groups.setdefault(one.x.shape, []).append(one)
    return groups


def stacked(group: Iterable[Read]) -> torch.Tensor:
    return torch.stack([one.x for one in group if one.x is not None])
