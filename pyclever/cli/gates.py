"""--fail-below and --baseline, for a run."""

import argparse
import math
from collections.abc import Sequence

from pyclever.cli.common import GateError, number
from pyclever.evaluation.figures import interval
from pyclever.runs.folder import Folder
from pyclever.runs.kinds.base import Task
from pyclever.runs.kinds.registry import KINDS
from pyclever.runs.regression import FEWEST_PAIRS, PairedChange
from pyclever.runs.result import Run
from pyclever.runs.summary import FEWEST_FOR_CHANCE, is_near_chance, possible_answers

_MOST_CAPPED = 0.5


def parse_gates(arguments: argparse.Namespace, kind: type[Task]) -> dict[str, float]:
    gates: dict[str, float] = {}
    for text in arguments.fail_below or ():
        name, least = parse_gate(text, kind.STATISTICS)
        gates[name] = max(least, gates.get(name, least))
    require_whole_run(arguments)
    return gates


def require_whole_run(arguments: argparse.Namespace) -> None:
    if (arguments.fail_below or getattr(arguments, "baseline", None)) and arguments.shard[1] > 1:
        flag = "--fail-below" if arguments.fail_below else "--baseline"
        raise ValueError(f"{flag} needs the whole run: when all shards are done, run the command without --shard")


def parse_gate(text: str, statistics: Sequence[str]) -> tuple[str, float]:
    """STATISTIC=X, or a bare number for the first statistic."""
    name, _, value = text.rpartition("=")
    name = name.replace("-", "_") or statistics[0]
    try:
        least = number(value)
    except ValueError:
        least = math.nan
    if name not in statistics or math.isnan(least):
        raise ValueError(f"--fail-below takes STATISTIC=NUMBER, with one of {', '.join(statistics)}; got {text!r}")
    return name, least


def check_baseline(run: Run, baseline: Run, changes: Sequence[PairedChange], inputs: int) -> None:
    if run.failed:
        raise GateError(f"{run.failed} of {inputs} rows failed, so the comparison with the baseline cannot pass")
    if regressed := [str(one) for one in changes if one.regressed]:
        raise GateError(f"the run is worse than the baseline. {'; '.join(regressed)}")
    headline = next(iter(KINDS[run.command].measures(run.rows()[0])))
    if (paired := sum(one.inputs for one in changes if one.measure == headline)) < FEWEST_PAIRS:
        raise GateError(
            f"only {paired} inputs have a result in both runs, and it takes {FEWEST_PAIRS} to show a regression at all"
        )
    if (capped := run.statistics.get("capped", 0)) > _MOST_CAPPED >= baseline.statistics.get("capped", 0):
        raise GateError(
            f"{capped:.0%} of the scores are capped by the radius, which most of the baseline's are not. Look for "
            "masked gradients with pyclever audit, or measure both runs with a larger radius."
        )


def check_gates(run: Run, gates: dict[str, float], inputs: int) -> None:
    if run.failed:
        raise GateError(f"{run.failed} of {inputs} rows failed, so {' and '.join(gates)} cannot pass")
    for name, least in gates.items():
        if not (value := run.statistics.get(name, math.nan)) >= least:
            raise GateError(f"{name} is {value:.6g}, and must be at least {least:.6g}")
    if distances := [name for name in gates if name in KINDS[run.command].DISTANCES]:
        _require_better_than_chance(run, distances[0])
        scores = [name for name in distances if name not in ("distance_median", "certified_median")]
        if scores and (capped := run.statistics.get("capped", 0)) > _MOST_CAPPED:
            raise GateError(
                f"{capped:.0%} of the scores are capped by the radius, so {scores[0]} cannot pass. Use a larger "
                "radius, and look for masked gradients with pyclever audit."
            )


def _require_better_than_chance(run: Run, name: str) -> None:
    """A model that ignores its input is far from every boundary."""
    manifest = Folder(run.folder).manifest()
    assert manifest is not None
    classes = possible_answers(manifest)
    marks = [row["correct"] for row in run.rows() if row.get("correct") is not None]
    correct, labelled = sum(marks), len(marks)
    by_luck = labelled >= FEWEST_FOR_CHANCE and interval(correct, labelled)[0] <= 1 / classes
    if by_luck or is_near_chance(correct, labelled, classes):
        raise GateError(
            f"the accuracy, {correct} of {labelled}, is near chance for {classes} classes, so {name} cannot pass"
        )
