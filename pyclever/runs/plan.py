"""Which inputs a call measures, and how."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Plan:
    limit: int | None = None
    sample: int | None = None
    shard: tuple[int, int] = (0, 1)
    overwrite: bool = False
    keep_adversarial: bool = False
    progress: bool | Callable[[float], object] = False
    device: torch.device | None = None
    sources: Mapping[str, str] = field(default_factory=dict)  # Recorded for the reader. Paths may change.
    origin: Mapping[str, Any] | None = None  # A suite's cell has none of its own.
    baseline: Path | None = None  # An earlier run, whose settings this one must share.

    def order(self, count: int, seed: int) -> Sequence[int]:
        """All inputs, with the chosen ones first."""
        # The least of a raw stream's values: NumPy never changes those, and a larger sample holds a smaller one.
        return (
            range(count)
            if self.sample is None
            else np.random.PCG64(seed).random_raw(count).argsort(kind="stable").tolist()
        )

    def chosen(self, count: int, seed: int) -> Sequence[int]:
        return range(count)[: self.limit] if self.sample is None else sorted(self.order(count, seed)[: self.sample])
