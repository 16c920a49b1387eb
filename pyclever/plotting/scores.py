"""Charts of CLEVER scores. Their size does not grow with the number of inputs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pyclever.plotting.axes import norm_text
from pyclever.plotting.colours import BLUE, GREY, tint
from pyclever.plotting.description import Axis, Bars, Panel, Plot


def histogram(groups: Mapping[str, tuple[Sequence[float], str]], title: str, note: str = "") -> Plot:
    """Stacked, from each group's finite values and colour. The bins have a round width, and begin at 0 or below."""
    every = np.concatenate([[0.0], *(values for values, _ in groups.values())])
    rough = (np.ptp(every) or 1.0) / np.clip(2 * math.sqrt(len(every)), 10, 60)
    decade = 10.0 ** math.floor(math.log10(rough))
    width = decade * max(step for step in (1, 2, 5) if step * decade <= 1.001 * rough)
    edges = width * np.arange(math.floor(every.min() / width), int(every.max() / width) + 2)
    middles = ((edges[:-1] + edges[1:]) / 2).tolist()
    bars = [
        Bars(middles, np.histogram(values, edges)[0].tolist(), colour, name, width)
        for name, (values, colour) in groups.items()
        if len(values)
    ]
    x = Axis(title, (float(edges[0]), float(edges[-1] + width / 2)), grid=False)
    return Plot([Panel(bars, x, Axis("inputs", (0, None), whole=True))], note=note)


def score_plot(
    scores: Sequence[float], statuses: Sequence[str], wrong: Sequence[bool], norm: Any, colour: str = BLUE
) -> Plot:
    colours = {"within the radius": colour, "capped at the radius": tint(colour, 0.45), "misclassified": GREY}
    groups: dict[str, tuple[list[float], str]] = {name: ([], own) for name, own in colours.items()}
    (within, _), (capped, _), (misclassified, _) = groups.values()
    failures: Counter[str] = Counter()
    for score, status, apart in zip(scores, statuses, wrong, strict=True):
        if math.isfinite(score):
            (misclassified if apart else capped if status == "capped" else within).append(score)
        else:
            failures[status] += 1
    note = f"No score for {failures.total():,} of {len(scores):,} inputs: {', '.join(failures)}." if failures else ""
    named = groups if capped or misclassified else {"": (within, colour)}
    return histogram(named, f"CLEVER score ({norm_text(norm)})", note)
