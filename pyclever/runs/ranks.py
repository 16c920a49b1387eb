"""Which share of the inputs this process takes: by --shard, and by its rank under torchrun."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed

from pyclever.errors import first_line


@dataclass(frozen=True)
class Share:
    index: int
    count: int
    leads: bool = True  # It is the first rank, or has no others.
    meet: Callable[[], object] = lambda: None  # Waits for the other ranks.


def device_of(name: str | torch.device | None) -> torch.device:
    """By default the GPU of this rank, if there is one."""
    if name is None:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # A build without CUDA raises AssertionError.
        raise ValueError(f"cannot use the device {name!r} ({first_line(error)})") from error


@contextmanager
def share_of(shard: tuple[int, int]) -> Iterator[Share]:
    """Ranks exchange nothing but through the folder, so gloo serves on GPUs too."""
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ
    ours = launched and not distributed.is_initialized()
    if ours:
        distributed.init_process_group("gloo", timeout=timedelta(days=30))  # One rank may finish long before another.
    try:
        if distributed.is_available() and distributed.is_initialized():
            rank, ranks = distributed.get_rank(), distributed.get_world_size()
            yield Share(shard[0] + shard[1] * rank, shard[1] * ranks, rank == 0, distributed.barrier)
        else:
            yield Share(*shard)
    finally:
        if ours:
            distributed.destroy_process_group()
