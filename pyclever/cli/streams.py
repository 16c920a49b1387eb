"""Standard output and error, whose reader may leave early, as `head` does."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO


class Stream:
    """It drops what nobody reads, so that the work is finished and the exit status is the command's own."""

    def __init__(self, stream: TextIO | None, name: str) -> None:
        self._stream, self._name = stream, name  # None if the command was started with it closed.

    def write(self, text: str) -> int:
        if self._stream is not None:
            with self._guarded(self._stream):
                self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        if self._stream is not None:
            with self._guarded(self._stream):
                self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _guarded(self, stream: TextIO) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with open(os.devnull, "w") as nowhere:  # Python flushes once more as it exits.
                os.dup2(nowhere.fileno(), stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise OSError(f"cannot write to {self._name} ({error.strerror})") from error
