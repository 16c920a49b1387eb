"""Versions of the methods whose results have changed. A run records them, and resumes with those that it began with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_PINNED: ContextVar[Mapping[str, int] | None] = ContextVar("pinned_methods", default=None)


@dataclass(frozen=True)
class Method:
    name: str  # As a folder records it.
    latest: int

    def version(self) -> int:
        """The one in force. A folder that does not name the method is older than its second version."""
        pinned = _PINNED.get()
        version = self.latest if pinned is None else pinned.get(self.name, 1)
        if version > self.latest:
            raise ValueError(
                f"this run began with version {version} of the method {self.name!r}, but the newest version in this "
                f"pyclever is {self.latest}. To resume the run, upgrade pyclever."
            )
        return version


@contextmanager
def pinned(versions: Mapping[str, int]) -> Iterator[None]:
    token = _PINNED.set(versions)
    try:
        yield
    finally:
        _PINNED.reset(token)
