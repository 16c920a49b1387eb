"""Plotly figures as plain data. Their size does not grow with the number of inputs."""

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pyclever.evaluation.figures import Figures
from pyclever.reports.records import worded
from pyclever.runs.files import Row, number

BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#8a939c"
MOST_POINTS = 2000
Figure = dict[str, Any]


def literal(text: str) -> str:
    """Plotly reads tags and entities in any text."""
    return html.escape(text, quote=False)


def figure(traces: list[Figure], x: str, y: str, **layout: Any) -> Figure:
    axes = {name: {"title": {"text": title}, **layout.pop(name, {})} for name, title in (("xaxis", x), ("yaxis", y))}
    return {"data": traces, "layout": {**axes, **layout}}


def histogram(groups: Mapping[str, tuple[Sequence[float], str]]) -> Figure:
    """Stacked, from each group's scores and colour."""
    every = np.concatenate([scores for scores, _ in groups.values()])
    top = every.max() or 1.0
    rough = top / np.clip(2 * math.sqrt(len(every)), 10, 60)
    decade = 10.0 ** math.floor(math.log10(rough))
    width = decade * max(step for step in (1, 2, 5) if step * decade <= 1.001 * rough)
    edges = width * np.arange(int(top / width) + 2)
    bars = {"type": "bar", "x": ((edges[:-1] + edges[1:]) / 2).tolist(), "width": float(edges[1])}
    traces = [
        {**bars, "y": np.histogram(scores, edges)[0].tolist(), "name": name, "marker": {"color": colour}}
        for name, (scores, colour) in groups.items()
        if len(scores)
    ]
    ticks = {"tick0": 0, "dtick": width * (2 if len(edges) < 25 else 10)}
    return figure(traces, "CLEVER score", "inputs", barmode="stack", showlegend=True, xaxis=ticks)


def survival(
    scores: Mapping[str, Sequence[float]], x: str = "CLEVER score", y: str = "inputs with a higher score"
) -> Figure:
    traces = []
    for name, values in scores.items():
        ordered = np.sort(values)
        kept = np.unique(np.linspace(0, len(ordered) - 1, 400).round().astype(int))
        line = {"x": [0, *ordered[kept].tolist()], "y": [1, *(1 - (kept + 1) / len(ordered)).tolist()]}
        traces.append({**line, "name": literal(name), "mode": "lines", "line": {"shape": "hv"}})
    return figure(traces, x, y, yaxis={"tickformat": ".0%"}, showlegend=True)


def band(eps: Sequence[float], shares: Mapping[str, Sequence[float]], unit: str) -> Figure:
    """From the shares "proved" and, if they are known, "unbroken" and "CLEVER"."""
    styles: dict[str, Figure] = {
        "proved": {"line": {"color": GREEN}},
        "unbroken": {"line": {"color": RED}, "fill": "tonexty", "fillcolor": f"{GREY}40"},
        "CLEVER": {"line": {"color": BLUE, "dash": "dash"}},
    }
    traces = [
        {"x": list(eps), "y": list(shares[name]), "name": name, "mode": "lines", **style}
        for name, style in styles.items()
        if name in shares
    ]
    yaxis = {"tickformat": ".0%", "range": [0, 1.02]}
    return figure(traces, f"eps, {unit}", "accuracy", yaxis=yaxis, hovermode="x unified")


def against_distance(rows: Sequence[Row]) -> Figure:
    if len(rows) > MOST_POINTS:
        rows = [rows[i] for i in np.random.default_rng(0).choice(len(rows), MOST_POINTS, replace=False)]
    wrong = [row for row in rows if "contradicted" in row["findings"].split()]
    sound = [row for row in rows if "contradicted" not in row["findings"].split()]
    groups = (("CLEVER", sound, "score", BLUE), ("CLEVER, contradicted", wrong, "score", RED))
    traces = [
        {
            "x": [row["attack_distance"] for row in some],
            "y": [row[column] for row in some],
            "text": [literal(row["id"]) for row in some],
            "name": name,
            "mode": "markers",
            "marker": {"color": colour, "size": 6, "opacity": 0.7, "symbol": "x-thin-open" if colour == GREEN else 0},
        }
        for name, some, column, colour in (*groups, ("refined", rows, "refined", GREEN))
    ]
    ends = [0, 1.05 * max(row["attack_distance"] for row in rows)]
    traces.append({"x": ends, "y": ends, "name": "equal", "mode": "lines", "line": {"color": GREY, "dash": "dot"}})
    return figure(traces, "distance of the nearest example found", "score")


def fits(rows: Sequence[Row]) -> Figure:
    """Side by side for a few inputs: the distribution of the batch maxima, and the fitted one."""
    traces: list[Figure] = []
    layout: Figure = {"grid": {"rows": 1, "columns": len(rows), "pattern": "coupled"}}
    for place, row in enumerate(rows, 1):
        maxima = np.sort([number(one) for one in row["maxima"]])
        location, shape, scale, _ = map(number, row["fit"])
        points = {"x": maxima.tolist(), "y": ((np.arange(len(maxima)) + 0.5) / len(maxima)).tolist()}
        parts = [{**points, "name": "batch maxima", "mode": "markers", "marker": {"color": BLUE, "size": 5}}]
        if math.isfinite(location):
            line = {"color": RED, "dash": "dot"}
            parts.append({"x": [location] * 2, "y": [0, 1], "name": "endpoint", "mode": "lines", "line": line})
        if math.isfinite(location + shape + scale) and scale > 0:
            grid = np.linspace(maxima[0], location, 80)
            curve = {"x": grid.tolist(), "y": np.exp(-(((location - grid).clip(0) / scale) ** shape)).tolist()}
            parts.append({**curve, "name": "reverse Weibull fit", "mode": "lines", "line": {"color": ORANGE}})
        axis, seen = "" if place == 1 else str(place), {trace["name"] for trace in traces}
        traces += [
            {**part, "xaxis": f"x{axis}", "legendgroup": part["name"], "showlegend": part["name"] not in seen}
            for part in parts
        ]
        name = row["id"] if len(row["id"]) <= 20 else f"…{row['id'][-19:]}"
        title = f"input {literal(name)}: {literal(row['fit_status'] or 'no fit')}"
        layout[f"xaxis{axis}"] = {"title": {"text": title}, "nticks": 4}
    return figure(traces, "", "share at or below", **layout)


def outcomes(curve: Sequence[Figures], unit: str) -> Figure:
    """The three outcomes, stacked, when clean and at each eps. One that is unknown leaves a gap."""
    clean, labels = curve[0], ["clean", *(worded("eps", one.eps) for one in curve)]
    kinds = (
        ("correct", GREEN, [clean.clean_accuracy, *(one.correct for one in curve)]),
        ("rejected", GREY, [clean.clean_rejection_ratio, *(one.rejection_ratio for one in curve)]),
        ("accepted and wrong", RED, [clean.clean_accepted_errors, *(one.accepted_errors for one in curve)]),
    )
    places = list(range(len(labels)))
    traces: list[Figure] = [
        {"type": "bar", "x": places, "y": shares, "name": name, "marker": {"color": colour, "opacity": 0.75}}
        for name, colour, shares in kinds
        if any(share > 0 for share in shares)
    ]
    robust = [clean.clean_accuracy, *(one.robust_accuracy for one in curve)]
    limits = [clean.intervals["clean_accuracy"], *(one.intervals["robust_accuracy"] for one in curve)]
    line = {"x": places, "y": robust, "error_y": error_bars(robust, limits), "line": {"color": "#1b232b"}}
    traces.append({**line, "name": "robust accuracy", "mode": "lines+markers"})
    ticks = [text + (" (unknown)" if math.isnan(share) else "") for text, share in zip(labels, robust, strict=True)]
    xaxis = {"tickvals": places, "ticktext": ticks, "range": [-0.6, len(places) - 0.4]}
    yaxis = {"tickformat": ".0%", "range": [0, 1.02]}
    return figure(traces, f"eps, {unit}", "inputs", xaxis=xaxis, yaxis=yaxis, barmode="stack", bargap=0.45)


def error_bars(values: Sequence[float], limits: Sequence[tuple[float, float]]) -> Figure:
    low, high = np.abs(np.array(limits) - np.array(values)[:, None]).T
    return {"array": high.tolist(), "arrayminus": low.tolist(), "thickness": 1, "width": 3}


def dumbbells(names: Sequence[str], shares: Mapping[str, Sequence[float]]) -> Figure:
    """A row for each name, with three shares. A line joins the last two."""
    places, (_, second, third) = list(range(len(names))), shares.values()
    x = [end for pair in zip(second, third, strict=True) for end in (*pair, None)]
    line = {"x": x, "y": [place for place in places for _ in range(3)], "line": {"color": GREY}}
    traces: list[Figure] = [{**line, "mode": "lines", "showlegend": False, "hoverinfo": "skip"}]
    marks = (("line-ns-open", "#1b232b", 11), ("circle", ORANGE, 11), ("diamond", BLUE, 8))
    for (name, values), (symbol, colour, size) in zip(shares.items(), marks, strict=True):
        marker = {"symbol": symbol, "color": colour, "size": size}
        traces.append(
            {"x": list(values), "y": places, "name": name, "mode": "markers", "marker": marker, "hoverinfo": "x+name"}
        )
    yaxis = {"tickvals": places, "ticktext": list(map(literal, names)), "range": [len(names) - 0.5, -0.5]}
    xaxis = {"tickformat": ".0%", "range": [-0.02, 1.02]}
    return figure(
        traces,
        "accuracy",
        "",
        xaxis=xaxis,
        yaxis={**yaxis, "automargin": True, "zeroline": False},
        height=110 + 20 * len(names),
    )
