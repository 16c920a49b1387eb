from collections import Counter
from dataclasses import dataclass, replace
from decimal import ROUND_DOWN, Context
from typing import Any

import torch
from torch import Tensor

from pyclever.columns import Columns, classes, data_frame, numbers
from pyclever.threat.norms import norm_name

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
        return data_frame(self._columns())

    def _columns(self) -> Columns:
        return {
            "predicted": classes(self.predicted),
            "target": classes(self.target),
            "radius": numbers(self.radius),
            "status": self.status,
            **({} if self.certified is None else {"certified": self.certified.tolist()}),
        }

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
