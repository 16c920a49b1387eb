"""Rows of a stored NumPy array, read without holding the rest, even from a compressed archive."""

import io
import math
import threading
import weakref
from typing import IO

import numpy as np
from numpy.lib import format as npy

_MOST_ROWS, _MOST_ROW_BYTES = 100_000_000, 2**32


class PickledError(ValueError):
    """The array holds Python objects."""


class StoredRows:
    """Reading in order is quick. A step back in a compressed member starts again from its beginning."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        weakref.finalize(self, file.close)
        start = io.BytesIO(file.read(2**16))  # NumPy would read as much as the header claims for its own length.
        header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._fortran, self.dtype = header(start)
        if self.dtype.hasobject:
            raise PickledError("it holds pickled objects, which are never loaded")
        self._file, self._start, self._lock = file, start.tell(), threading.Lock()
        self._bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if size < self._start + math.prod(self.shape) * self.dtype.itemsize:
            raise ValueError(f"the file is cut short: it holds too few values for its shape {self.shape}")
        if min(self.shape, default=0) < 0 or not self.dtype.itemsize:
            raise ValueError(f"its header is damaged: it gives the shape {self.shape} and the type {self.dtype}")
        if math.prod(self.shape[:1]) > _MOST_ROWS or self._bytes > _MOST_ROW_BYTES:
            raise ValueError(f"its shape {self.shape} is over the limit of {_MOST_ROWS:,} rows, or of 4 GB per row")
        self._whole = self.whole() if self._fortran else None  # In Fortran order, a row is spread over the file.

    def whole(self) -> np.ndarray:
        with self._lock:
            self._file.seek(self._start)
            values = np.frombuffer(self._file.read(), self.dtype, math.prod(self.shape))
        return values.reshape(self.shape, order="F" if self._fortran else "C")

    def __getitem__(self, i: int) -> np.ndarray:
        if self._whole is not None:
            return self._whole[i]
        with self._lock:
            self._file.seek(self._start + i * self._bytes)
            return np.frombuffer(self._file.read(self._bytes), self.dtype).reshape(self.shape[1:])
