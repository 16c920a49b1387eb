"""What the calls of one run share. A run measures its inputs in many short calls, and tunes as one long one."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RunTuning:
    inputs: int  # That are left to measure.
    precision: str | None  # Of the rows that it has already. The others take that one or float32.
    choices: dict[Hashable, Any] = field(default_factory=dict)  # By the model's signature.


CURRENT_RUN: ContextVar[RunTuning | None] = ContextVar("current_run", default=None)


@contextmanager
def tuning_as_one(inputs: int, precision: str | None) -> Iterator[None]:
    token = CURRENT_RUN.set(RunTuning(inputs, precision))
    try:
        yield
    finally:
        CURRENT_RUN.reset(token)
