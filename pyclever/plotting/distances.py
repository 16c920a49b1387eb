"""What is known of each input's distance to another class, and the accuracy that follows at each eps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

PROVED, SCORE, EXAMPLE = "proved", "CLEVER", "unbroken"  # These are keys of a report's JSON.


@dataclass(frozen=True)
class Distances:
    """An input that is not `right` counts as 0. NaN is unknown, and an example at inf was sought and not found."""

    right: np.ndarray
    known: Mapping[str, np.ndarray]  # By kind.
    reach: float = math.inf  # The largest eps that was tried, unless the distance itself was sought.

    def shares(self, eps: Sequence[float]) -> dict[str, list[float]]:
        """A failed proof proves nothing. A failed score or attack is neither 0 nor robust, and is left out."""
        at, found = np.array(eps)[:, None], {}
        for kind in (kind for kind in (PROVED, SCORE, EXAMPLE) if kind in self.known):
            values = self.known[kind][self.right]
            holds = (values > at if kind == EXAMPLE else (values >= at) & (values > 0)).sum(1)
            lost = 0 if kind == PROVED else int(np.isnan(values).sum())
            found[kind] = (holds / (math.nan if lost and lost == len(values) else len(self.right) - lost)).tolist()
        return found

    @property
    def end(self) -> float:
        """Of a chart. It is 0 if nothing is known that would give the chart a scale."""
        if math.isfinite(self.reach):
            return self.reach
        finite = (one[self.right & np.isfinite(one)] for one in self.known.values())
        return 1.1 * max((float(np.quantile(one, 0.98)) for one in finite if len(one)), default=0.0)

    @property
    def note(self) -> str:
        def count(kind: str, test: np.ufunc) -> int:
            return int((self.right & test(self.known[kind])).sum()) if kind in self.known else 0

        counts = {
            "No certificate for {}, counted as not proved.": count(PROVED, np.isnan),
            "No CLEVER score for {}, left out.": count(SCORE, np.isnan),
            "No attack result for {}, left out.": count(EXAMPLE, np.isnan),
            "No adversarial example found for {}.": count(EXAMPLE, np.isinf) if math.isinf(self.reach) else 0,
        }
        return " ".join(text.format(f"{n:,} of {len(self.right):,} inputs") for text, n in counts.items() if n)
