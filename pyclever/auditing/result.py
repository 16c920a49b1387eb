from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from pyclever.auditing.findings import Finding
from pyclever.certification.result import rounded_down
from pyclever.columns import Columns, classes, data_frame, examples_by_feature, numbers
from pyclever.notebook import MOST_ROWS, counted, html_table, lower_median
from pyclever.plotting.accuracy import bracket_plot, share_title
from pyclever.plotting.axes import norm_text
from pyclever.plotting.distances import EXAMPLE, PROVED, SCORE, Distances
from pyclever.scoring.result import CAVEAT, CleverResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """CLEVER scores of N inputs beside real adversarial examples, as CPU tensors.

    The true distance is at most `attack_distance`. Both scores are estimates of it, not certificates.

    Attributes:
        clever: (N,) The CLEVER scores.
        refined: (N,) The scores after the gradients on the way to the example were counted too. At most `clever`, at
            most `attack_distance`, and NaN where `clever` is.
        attack_distance: (N,) To the nearest example found: inf where there is none, NaN where none could be sought.
        status: For each input, "ok"; "clamped" if `refined` had to be lowered to the attack's distance; "no_example";
            or "not_attacked" if it has no prediction or no rival.
        reached: (N,) The example's class, or -1.
        adversarial: (N, ...) The examples, and the input itself where there is none. None if they were not kept.
        contradicted: The share of the scores that are above their attack's distance. NaN without any score.
        findings: The reasons to distrust some of the scores, the most serious first.
        scores: The whole CleverResult.
        settings: Those of the scores, and the attack's.
        certified_radius: (N,) With `certify`, the true distance is at least this. Otherwise None.
    """

    clever: Tensor
    refined: Tensor
    attack_distance: Tensor
    status: tuple[str, ...]
    reached: Tensor
    adversarial: Tensor | None
    contradicted: float
    findings: tuple[Finding, ...]
    scores: CleverResult
    settings: dict[str, Any]
    certified_radius: Tensor | None = None

    def __len__(self) -> int:
        return len(self.clever)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each input."""
        return data_frame({**self._columns(), **examples_by_feature(self.adversarial, self.settings)}, self.settings)

    def plot(self) -> "Figure":
        """A matplotlib Figure of the CLEVER scores beside the attack's distances, and any certified radii.

        The left panel shows single inputs, and the right one the share of inputs that keep their class at each eps.
        """
        tensors = {PROVED: self.certified_radius, SCORE: self.clever, EXAMPLE: self.attack_distance}
        known = {kind: one.double().numpy() for kind, one in tensors.items() if one is not None}
        title = share_title(labelled=False, targeted=self.settings["target"] is not None)
        return bracket_plot(Distances(np.ones(len(self), dtype=bool), known), self.settings["norm"], title).figure()

    def _columns(self) -> Columns:
        concerned = [(finding.code, set(finding.inputs)) for finding in self.findings]
        return {
            **self.scores._columns(),
            "refined": numbers(self.refined),
            "attack_distance": numbers(self.attack_distance),
            "reached": classes(self.reached),
            "audit_status": self.status,
            "findings": [" ".join(code for code, inputs in concerned if i in inputs) for i in range(len(self))],
            **({} if self.certified_radius is None else {"certified_radius": numbers(self.certified_radius)}),
        }

    def _repr_html_(self) -> str:
        distances = {
            "CLEVER score": self.clever,
            "refined score": self.refined,
            "attack distance": self.attack_distance,
        }
        columns: dict[str, Any] = {"input": range(len(self)), "predicted": classes(self.scores.predicted[:MOST_ROWS])}
        medians = [f"{name} {lower_median(one):.4g}" for name, one in distances.items()]
        if self.certified_radius is not None:
            columns["certified radius"] = [rounded_down(one) for one in numbers(self.certified_radius[:MOST_ROWS])]
            medians.insert(0, f"certified radius {rounded_down(lower_median(self.certified_radius))}")
        columns |= {name: one[:MOST_ROWS].tolist() for name, one in distances.items()}
        found = (f"{one.code} ({counted(len(one.inputs))}): {one.message}" for one in self.findings)
        title = f"Audit of {counted(len(self))} in {norm_text(self.settings['norm'])}"
        return html_table(
            title, {**columns, "status": self.status}, [f"Medians: {', '.join(medians)}.", *found, CAVEAT]
        )

    def __repr__(self) -> str:
        medians = (
            f"{name}={getattr(self, name).nanquantile(0.5, interpolation='lower'):.4g}"
            for name in ("clever", "refined", "attack_distance")
        )
        proved = (
            []
            if self.certified_radius is None
            else [f"certified_radius={rounded_down(self.certified_radius.nanmedian().item())}"]
        )
        found = {finding.code: len(finding.inputs) for finding in self.findings}
        return f"Audit(inputs={len(self)}, medians: {', '.join([*proved, *medians])}, findings={found}; {CAVEAT})"
