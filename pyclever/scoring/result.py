from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from pyclever.columns import Columns, classes, data_frame, numbers
from pyclever.fit.result import WeibullFit
from pyclever.notebook import MOST_ROWS, counted, html_table, lower_median, status_note
from pyclever.plotting.axes import norm_text
from pyclever.plotting.scores import score_plot

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CAVEAT = "CLEVER scores are estimates, not certificates."

# In order of precedence: an input has the first status that applies. The failures have a score of NaN.
FAILURES = ("nonfinite_output", "target_is_prediction", "no_rival", "nonfinite_gradient", "zero_gradient")
STATUSES = (*FAILURES, "tie", "capped", "ok")


@dataclass(frozen=True, eq=False, repr=False)
class CleverResult:
    """CLEVER scores of N inputs with K classes, as CPU tensors. They are estimates, not certificates.

    The deciding rival of an input is its target, or for an untargeted score the rival with the least score.

    Attributes:
        score: (N,) min(margin / lipschitz, radius), or NaN where the status names a failure.
        predicted: (N,) The model's class for each input; -1 if it has none, or a shield abstains.
        target: (N,) The deciding rival, or -1 if there is none.
        margin: (N,) The predicted class's logit less the deciding rival's.
        lipschitz: (N,) The estimated largest dual norm of the margin's gradient in the ball. With order=2, the
            mean slope (b + sqrt(b^2 + 2 a margin)) / 2.
        radius: (N,) The ball's radius. An automatic one is NaN for an input that has no rival.
        low: (N,) The score at the upper end of the endpoint's 90% interval. It may be 0.
        high: (N,) The score at the lower end of that interval.
        status: For each input the first that applies of "nonfinite_output", "target_is_prediction", "no_rival",
            "nonfinite_gradient", "zero_gradient" (all with a score of NaN), "tie" (0), "capped" (the radius), "ok".
        maxima: (N, batches) The deciding rival's batch maxima: of gradient norms, or with order=2 of Hessian norms.
        fit: The fits to those maxima, with arrays of shape (N,).
        class_scores: (N, K) The targeted score against each class; NaN where it failed or was not scored.
        class_lipschitz: (N, K) The estimate of L behind each of those.
        scored: (N, K) True for the classes that were scored, so that NaN elsewhere is no failure.
        backend: "native", "triton" or "reference".
        settings: The arguments as they were understood and the choices that were made, as plain Python values.
        points: (N,) The points behind each score: batches * samples, fewer where `tolerance` stopped the sampling, and
            0 for an input that was not sampled. Those that found an automatic radius are not counted.
        seed_low: (N,) The lower end of the range in which the same call with another seed would put the score, about
            nine times in ten. It describes sampling noise, and says nothing about the true distance.
        seed_high: (N,) The upper end of that range.
    """

    score: Tensor
    predicted: Tensor
    target: Tensor
    margin: Tensor
    lipschitz: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor
    status: tuple[str, ...]
    maxima: Tensor
    fit: WeibullFit
    class_scores: Tensor
    class_lipschitz: Tensor
    scored: Tensor
    backend: str
    settings: dict[str, Any]
    points: Tensor
    seed_low: Tensor
    seed_high: Tensor

    def __len__(self) -> int:
        return len(self.score)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each input."""
        return data_frame(self._columns(), self.settings)

    def plot(self) -> "Figure":
        """A histogram of the scores, as a matplotlib Figure. It says how many inputs have no score."""
        return score_plot(self.score.tolist(), self.status, [False] * len(self), self.settings["norm"]).figure()

    def _columns(self) -> Columns:
        return {
            "predicted": classes(self.predicted),
            "target": classes(self.target),
            "score": numbers(self.score),
            "status": self.status,
            **{name: numbers(getattr(self, name)) for name in ("low", "high", "margin", "lipschitz", "radius")},
            "fit_status": self.fit.status.tolist(),
            **({"points": self.points.tolist()} if self.settings.get("tolerance") else {}),
            **{name: numbers(getattr(self, name)) for name in ("seed_low", "seed_high")},
        }

    def _repr_html_(self) -> str:
        title = f"CLEVER scores of {counted(len(self))} in {norm_text(self.settings['norm'])}"
        columns = {
            "input": range(len(self)),
            "predicted": classes(self.predicted[:MOST_ROWS]),
            "rival": classes(self.target[:MOST_ROWS]),
            "score": self.score[:MOST_ROWS].tolist(),
            "range with another seed": [
                f"{low:.4g} to {high:.4g}"
                for low, high in zip(self.seed_low[:MOST_ROWS], self.seed_high[:MOST_ROWS], strict=True)
            ],
            "status": self.status,
        }
        notes = [f"Median score: {lower_median(self.score):.4g}. {status_note(self.status)}", CAVEAT]
        return html_table(title, columns, notes)

    def __repr__(self) -> str:
        shown = ", ".join(f"{score:.4g}" for score in self.score[:6].tolist()) + (", ..." if len(self) > 6 else "")
        return (
            f"CleverResult(score=[{shown}], status={dict(Counter(self.status))}, norm={self.settings['norm']:g}, "
            f"backend={self.backend!r}; {CAVEAT})"
        )
