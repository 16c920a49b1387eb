"""Accuracy against eps, as a band from what is proved to what no attack has broken, with CLEVER's curve."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyclever.reports import charts
from pyclever.reports.blocks import Block, Chart, Section, Settings, Table, TableCell, number_cell, share_cell
from pyclever.reports.records import Record, worded
from pyclever.runs.files import Row, number
from pyclever.runs.kinds.certify import has_radii

Source = tuple[Mapping[str, Any], Sequence[Row]]  # A run's manifest and its rows.
_POINTS = 200
_MEANING = (
    "The true accuracy under attack lies between the share that is proved and the share that no attack has broken. "
    "CLEVER's curve is an estimate: below that band it is too cautious, and above it is contradicted."
)


@dataclass(frozen=True)
class Band:
    """For each input of one model, what is known of its distance to another class. A wrong class counts as 0."""

    name: str
    ids: Sequence[str]
    right: np.ndarray
    proved: np.ndarray
    score: np.ndarray | None
    example: np.ndarray | None  # The nearest one's distance, or inf.
    budgets: Sequence[float]  # The values of eps that its runs were made at.
    reach: float  # The largest eps that attacks or proofs were tried at, or inf if they sought the distance.
    settings: Settings

    @classmethod
    def of(cls, name: str, sources: Sequence[Source], settings: Settings) -> "Band":
        """Over the inputs that all the sources have. At least one of them holds proofs."""
        tables = [{row["id"]: row for row in rows} for _, rows in sources]
        ids = [key for key in tables[0] if all(key in table for table in tables)]
        known: dict[str, list[list[float]]] = {"proved": [], "score": [], "example": []}
        for (manifest, _), table in zip(sources, tables, strict=True):
            evidence = [_evidence(manifest, table[key]) for key in ids]
            for kind in evidence[0] if ids else ():
                known[kind].append([one[kind] for one in evidence])
        budgets = sorted({eps for manifest, _ in sources for eps in manifest["settings"].get("eps") or ()})
        commands = {manifest["command"] for manifest, _ in sources}
        searched = any(one["command"] == "certify" and has_radii(one["settings"]) for one, _ in sources)
        sought = "audit" in commands or (searched and "attack" not in commands)
        return cls(
            name,
            ids,
            np.array([all(_is_right(table[key]) for table in tables) for key in ids], dtype=bool),
            np.nan_to_num(known["proved"] or [[]]).max(0),
            np.nan_to_num(known["score"][0]) if known["score"] else None,
            np.fmin.reduce(known["example"], initial=math.inf) if known["example"] else None,
            budgets,
            math.inf if sought else budgets[-1],
            settings,
        )

    def shares(self, eps: Sequence[float]) -> dict[str, list[float]]:
        at = np.array(eps)[:, None]
        holds = {"proved": (self.proved >= at) & (self.proved > 0)}
        holds |= {} if self.score is None else {"CLEVER": self.score >= np.maximum(at, 1e-300)}
        holds |= {} if self.example is None else {"unbroken": self.example > at}
        return {kind: (one & self.right).mean(1).tolist() for kind, one in holds.items()}

    @property
    def end(self) -> float:
        """Of the chart."""
        if math.isfinite(self.reach):
            return self.reach or 1.0
        known = [
            one[self.right & np.isfinite(one)] for one in (self.proved, self.score, self.example) if one is not None
        ]
        return 1.1 * max((np.quantile(one, 0.98) for one in known if len(one)), default=0.0) or 1.0


def holds_proofs(manifest: Mapping[str, Any]) -> bool:
    settings = manifest["settings"]
    return (manifest["command"] == "certify" or bool(settings.get("certify"))) and settings.get("target") is None


def bands_of(records: Sequence[Record]) -> list[Band]:
    """One for each model that has proofs, with its other runs under the same threat."""
    bands, left = [], [one for one in records if one.rows and one.section in ("certify", "audit", "score", "attack")]
    while first := next((one for one in left if holds_proofs(one.manifest)), None):
        group = [first, *(one for one in left if one is not first and _measures_the_same(first, one))]
        left = [one for one in left if not any(one is member for member in group)]
        settings = {
            key: text for key, text in first.settings().items() if key in ("model", "norm", "bounds", "defence")
        }
        settings["runs"] = ", ".join(f"{one.run.command} ({one.run.folder.name})" for one in group)
        bands.append(Band.of(first.name, [(one.manifest, one.rows) for one in group], settings))
    return bands


def band_sections(title: str, bands: Sequence[Band]) -> list[Section]:
    """None where there is nothing but proofs to draw."""
    bands = [one for one in bands if one.ids and not (one.score is None and one.example is None)]
    if not bands:
        return []
    blocks: list[Block] = []
    found: list[dict[str, Any]] = []
    alarms, end = [], max(one.end for one in bands)
    for band in bands:
        if band.example is not None and (wrong := np.flatnonzero(band.right & (band.example < band.proved))).size:
            alarms.append(
                f"{band.name}: an example lies within the proved radius of {wrong.size} inputs, such as "
                f"{band.ids[wrong[0]]}. Trust neither until you know why."
            )
        grid = np.linspace(0, min(end, band.reach) or end, _POINTS + 1).tolist()
        drawing = charts.band(grid, band.shares(grid), band.settings["norm"])
        blocks.append(Chart(band.name, drawing, "", {**band.settings, "inputs": f"{len(band.ids):,}"}))
        for eps in band.budgets or [float(f"{end * part:.1g}") for part in (0.1, 0.25, 0.5)]:
            found.append({"model": band.name, "eps": eps, **{key: one for key, (one,) in band.shares([eps]).items()}})
    kinds = [kind for kind in ("proved", "CLEVER", "unbroken") if any(kind in one for one in found)]
    rows = [
        [
            TableCell(one["model"]),
            number_cell(one["eps"])._replace(text=worded("eps", one["eps"])),
            *(share_cell(one.get(kind, math.nan), digits=1) for kind in kinds),
        ]
        for one in found
    ]
    caption = "Shares of all inputs. Where there are labels, a misclassified input counts in none."
    table = Table("Accuracy", ["model", "eps", *kinds], rows, caption, {"norm": bands[0].settings["norm"]})
    return [Section(title, [table, *blocks], [_MEANING], alarms, {"bands": found})]


def _measures_the_same(first: Record, other: Record) -> bool:
    """An attack on a smoothed model meets a vote of a few draws, which is not the classifier that is certified."""
    same = all(first.run.settings.get(key) == other.run.settings.get(key) for key in ("norm", "bounds", "defence"))
    smoothed = "smoothing(" in (first.run.settings.get("defence") or "")
    prints = {row["id"]: row["fingerprint"] for row in first.rows}
    same &= all(prints.get(row["id"], row["fingerprint"]) == row["fingerprint"] for row in other.rows)
    return same and not smoothed and other.run.settings["target"] is None and first.has_model_of(other)


def _is_right(row: Row) -> bool:
    return row["correct"] is not False and row["predicted"] is not None


def _evidence(manifest: Mapping[str, Any], row: Row) -> dict[str, float]:
    command, settings = manifest["command"], manifest["settings"]
    if command == "certify":
        return {"proved": row["radius"] if has_radii(settings) else settings["eps"][0] * row.get("certified", False)}
    proofs = bool(settings.get("certify"))
    if command == "attack":
        example = min(row["distance"], row["broken_at"]) if row["status"] == "broken" else math.inf
        return {"example": example, **({"proved": number(row.get("certified_at"))} if proofs else {})}
    found = {"score": row["score"], **({"proved": number(row.get("certified_radius"))} if proofs else {})}
    return {**found, "example": row["attack_distance"]} if command == "audit" else found
