"""The time and the peak memory of a piece of work."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass
class Cost:
    seconds: float = 0.0
    megabytes: float | None = None  # PyTorch's on a GPU, and on Linux the whole process's. Unknown elsewhere.


@contextmanager
def costing(device: torch.device) -> Iterator[Cost]:
    cost, reset = Cost(), False
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif device.type == "cpu":
        with suppress(OSError):
            reset = Path("/proc/self/clear_refs").write_text("5") > 0  # The peak starts again from the present.
    began = time.perf_counter()
    yield cost
    cost.seconds = time.perf_counter() - began
    if device.type == "cuda":
        cost.megabytes = torch.cuda.max_memory_allocated(device) / 2**20
    elif reset and (peak := re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())):
        cost.megabytes = int(peak[1]) / 1024
