import math
from collections import Counter
from dataclasses import dataclass, replace
from decimal import ROUND_DOWN, Context
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pyclever.columns import Columns, classes, data_frame, numbers
from pyclever.notebook import MOST_ROWS, counted, html_table, lower_median, status_note
from pyclever.plotting.accuracy import distances_plot, share_title
from pyclever.plotting.axes import eps_text, norm_text
from pyclever.plotting.distances import PROVED, Distances
from pyclever.threat.norms import norm_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FAILURES = ("nonfinite_output", "target_is_prediction", "no_rival")  # These have a radius of NaN.


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """Proved radii of N inputs, as CPU tensors. No point within the radius and the bounds gets another class.

    A certificate is about the predicted class, right or wrong. A radius of 0 proves nothing, and disproves nothing.

    Attributes:
        radius: (N,) With `eps`, bound propagation gives eps or 0. NaN where the status names a failure.
        predicted: (N,) The class that is kept; -1 if there is none, or the smoothed classifier abstains.
        target: (N,) The one class that was ruled out, or -1 for all of them.
        status: For each input, "nonfinite_output", "target_is_prediction" or "no_rival" (NaN); "tie", "abstained" or
            "unproved" (0); "capped" (the most that the bounds or the samples allow); or "ok".
        certified: (N,) Whether the input is proved at `eps`. None without eps.
        method: "interval", "crown", "alpha-crown" or "smoothing".
        settings: The arguments as they were understood, as plain Python values.
    """

    radius: Tensor
    predicted: Tensor
    target: Tensor
    status: tuple[str, ...]
    certified: Tensor | None
    method: str
    settings: dict[str, Any]

    def __len__(self) -> int:
        return len(self.radius)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each input."""
        return data_frame(self._columns(), self.settings)

    def plot(self) -> "Figure":
        """A matplotlib Figure of the share of inputs that are certified at each eps."""
        radius, reach = self.radius.double().numpy(), math.inf
        if self.certified is not None and self.method != "smoothing":  # Only eps was tried, and float32 rounds it.
            radius, reach = np.where(self.certified.numpy(), self.settings["eps"], radius), self.settings["eps"]
        title = share_title(labelled=False, targeted=self.settings["target"] is not None)
        distances = Distances(np.ones(len(self), dtype=bool), {PROVED: radius}, reach)
        return distances_plot(distances, self.settings["norm"], title).figure()

    def _columns(self) -> Columns:
        return {
            "predicted": classes(self.predicted),
            "target": classes(self.target),
            "radius": numbers(self.radius),
            "status": self.status,
            **({} if self.certified is None else {"certified": self.certified.tolist()}),
        }

    def _repr_html_(self) -> str:
        columns = {
            "input": range(len(self)),
            "predicted": classes(self.predicted[:MOST_ROWS]),
            "certified radius": [rounded_down(one) for one in numbers(self.radius[:MOST_ROWS])],
            "status": self.status,
        }
        if self.certified is None:
            found = f"Median radius: {rounded_down(lower_median(self.radius))}."
        else:
            found = f"Certified at eps {eps_text(self.settings['eps'])}: {counted(int(self.certified.sum()))}."
        title = f"Certificates of {counted(len(self))} in {norm_text(self.settings['norm'])}, by {self.method}"
        return html_table(title, columns, [f"{found} {status_note(self.status)}", claim(self.settings)])

    def __repr__(self) -> str:
        shown = ", ".join(map(rounded_down, numbers(self.radius[:6]))) + (", ..." if len(self) > 6 else "")
        return (
            f"Certificate(radius=[{shown}], status={dict(Counter(self.status))}, "
            f"norm={norm_name(self.settings['norm'])}, method={self.method!r}; {claim(self.settings)})"
        )


def joined(parts: list[Certificate]) -> Certificate:
    """Certificates of several batches under the same arguments, as one."""
    names = [name for name in ("radius", "predicted", "target", "certified") if getattr(parts[0], name) is not None]
    tensors: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    return replace(parts[0], **tensors, status=tuple(status for part in parts for status in part.status))


def rounded_down(radius: float) -> str:
    """To four digits. What is printed is then proved too."""
    return f"{float(Context(4, ROUND_DOWN).create_decimal(str(radius))):.4g}"


def claim(settings: dict[str, Any]) -> str:
    if settings["method"] == "smoothing":
        return f"Of the smoothed classifier, each with a confidence of {settings['confidence'] * 100:.10g}%."
    return "Proved for the network in exact arithmetic."
