"""Reading inputs ahead, in other threads, while the model works."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pyclever.compiled import thread_count
from pyclever.errors import first_line
from pyclever.loaders.data.inputs import Inputs

_MOST_THREADS = 8


@dataclass(frozen=True)
class Read:
    index: int
    x: Tensor | None = None
    label: int | None = None
    fingerprint: str | None = None
    error: str | None = None


def stamp(path: Path) -> tuple[int, int] | None:
    """It changes when the file is written. None if there is no file."""
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def stamp_of(inputs: Inputs, index: int) -> tuple[int, int] | None:
    return None if inputs.source is None else stamp(inputs.source(index))


def read(inputs: Inputs, index: int, shape: torch.Size | None = None) -> Read:
    try:
        before = stamp_of(inputs, index)
        x, label = item = inputs.item(index)
        if shape is not None and x.shape != shape:
            remedy = "give all one size" + (", as --size does" if inputs.video_model is not None else "")
            raise ValueError(f"its shape is {tuple(x.shape)} and the first input's is {tuple(shape)}: {remedy}")
        if not np.isfinite(x.numpy()).all():
            raise ValueError("it holds NaN or infinite values")
        fingerprint = inputs.fingerprint(index, item)
        if stamp_of(inputs, index) != before:
            raise ValueError("its file was rewritten while it was read")
        return Read(index, x, label, fingerprint)
    except (ImportError, MemoryError):
        raise  # No fault of this input's.
    except Exception as error:  # A user's Dataset can raise anything.
        return Read(index, error=first_line(error).removeprefix("ValueError: "))


def stream(inputs: Inputs, indices: Sequence[int], shape: torch.Size, ahead: int) -> Generator[Read, None, None]:
    """In order. Anything but image files is read by one thread, as a Dataset need not be safe for more."""
    pool = ThreadPoolExecutor(min(_MOST_THREADS, thread_count()) if inputs.source else 1)
    try:
        jobs = (pool.submit(read, inputs, index, shape) for index in indices)
        waiting: deque[Future[Read]] = deque(islice(jobs, ahead))
        while waiting:
            waiting.extend(islice(jobs, 1))
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
