"""The rows and the summary of a run of evaluate()."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from torch import Tensor

from pyclever.evaluation.api import evaluate
from pyclever.evaluation.figures import LEVEL, SHARES, shown
from pyclever.evaluation.result import CAVEAT, Evaluation
from pyclever.runs.files import Row, rows_from
from pyclever.runs.folder import CURVE, RESULTS
from pyclever.runs.tallies import aligned, curve_of, statistics_of
from pyclever.runs.task import Measured, Summary, Task
from pyclever.threat.norms import norm_name

FAILURES = ("attack_failed", "nonfinite_output")


class Attacking(Task):
    NAME, FUNCTIONS = "attack", (evaluate,)
    COLUMNS = ("predicted", "target", "status", "attacked", "broken_at", "attack", "distance", "queries")
    STATISTICS = ("robust_accuracy", "clean_accuracy")

    def measure(self, x: Tensor, labels: list[int | None], advance: Callable[[float], object], keep: bool) -> Measured:
        result = evaluate(self.model, x, required(labels), progress=advance, keep_adversarial=keep, **self.options)
        columns = {**result._columns(), "outcome": outcomes_of(result), "adaptive": [result.adaptive] * len(x)}
        return Measured(columns, result.settings, result.adversarial)

    def summarise(self, rows: Sequence[Row]) -> Summary:
        adaptive = rows[0]["adaptive"]
        curve = curve_of(rows, [row["outcome"] for row in rows], self.settings["eps"], adaptive)
        names = [*SHARES, *(["target_hit_rate"] if self.settings["target"] is not None else [])]
        title = f"{norm_name(self.settings['norm'])}{'' if adaptive else ' non-adaptive'} attacks on {len(rows)} inputs"
        lines = [f"{title}, with {LEVEL:.0%} intervals. {CAVEAT}", ""]
        table = [[f"{figures.eps:.4g}", *(shown(figures, name) for name in names)] for figures in curve]
        lines += aligned([["eps", *(name.replace("_", " ") for name in names)], *table])
        statuses, broken = Counter(row["status"] for row in rows), [row for row in rows if row["status"] == "broken"]
        lines += ["", f"  at eps {curve[-1].eps:.4g}: {_counted(statuses)}"]
        if broken:
            lines.append(f"  broken first by: {_counted(Counter(row['attack'] for row in broken))}")
        unknown = any(math.isnan(figures.robust_accuracy) for figures in curve)
        return Summary(
            lines,
            statistics_of(curve[-1], names),
            sum(statuses[status] for status in FAILURES),
            (sum(row["correct"] for row in rows), len(rows)),
            sorted(broken, key=lambda row: (row["broken_at"], row["distance"])),
            {CURVE: [{"eps": figures.eps, **statistics_of(figures, names)} for figures in curve]},
            f"robust accuracy is unknown; the status column of {RESULTS} says why" if unknown else None,
        )


def required(labels: Sequence[int | None]) -> list[int]:
    if None in labels:
        raise ValueError(
            "accuracy needs labels for every input: an array y, a column label, or a folder for each class"
        )
    return [label for label in labels if label is not None]


def outcomes_of(result: Evaluation) -> list[Row]:
    """All that the figures need of each input."""
    fields = ("predicted", "target", "attacked", "judged", "candidates", "accepted_candidates")
    return rows_from({name: getattr(result, name).tolist() for name in fields})


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())
