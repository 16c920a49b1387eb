"""The parts of a report for runs of attack and shield."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from pyclever.evaluation.figures import SHARES, Figures
from pyclever.evaluation.result import CAVEAT
from pyclever.reports import charts
from pyclever.reports.blocks import Block, Chart, Gallery, Picture, Section, Table, TableCell, number_cell, share_cell
from pyclever.reports.pictures import pictures_of
from pyclever.reports.ranking import Entry
from pyclever.reports.records import Record, worded
from pyclever.reports.scores import median_score
from pyclever.runs.files import Row
from pyclever.runs.kinds.accuracy import curve_of, withstood
from pyclever.runs.kinds.shield_summary import MAIN

_SHOWN = 6
BLIND = "A non-adaptive attack knows nothing of the defence, and flatters it."


def attack_entry(record: Record, scores: Sequence[Record]) -> Entry:
    """With the median of a finished run that scored the same model."""
    adaptive, state = is_adaptive(record), "" if record.run.complete else "unfinished"
    name = record.name + (f" + {MAIN}" if record.section == "shield" and "Shield" not in record.name else "")
    name += f" + {defence}" if (defence := record.run.settings.get("defence")) else ""
    name += "" if adaptive else ", attacked non-adaptively"
    if not record.rows:
        return Entry(name, math.nan, math.nan, math.nan, state=state or "no results")
    outcomes = _trials(record)[MAIN if record.section == "shield" else "", adaptive]
    figures = curve_of(record.rows, outcomes, record.run.settings["eps"], adaptive)[-1]
    twins = [one for one in scores if one.run.complete and one.has_model_of(record)]
    clever = median_score(twins[0]).value if twins and not defence else math.nan
    return Entry.of(name, figures, clever=clever, state=state, withstood=withstood(record.rows, outcomes))


def attack_section(record: Record, alarms: Sequence[str]) -> Section:
    title, settings = f"{record.run.command.capitalize()}: {record.name}", record.settings()
    if not record.rows:
        return Section(title, alarms=alarms)
    curves = {
        key: curve_of(record.rows, outcomes, record.run.settings["eps"], key[1])
        for key, outcomes in _trials(record).items()
    }
    blocks: list[Block] = []
    for (defence, adaptive), curve in curves.items():
        kind = f": {defence}, {'adaptive' if adaptive else 'non-adaptive'} attack" if defence else ""
        caption = f"The line has 95% intervals. {CAVEAT}" + ("" if adaptive else f" {BLIND}")
        blocks.append(Chart(f"Outcomes against eps{kind}", charts.outcomes(curve, settings["norm"]), caption, settings))
    blocks.append(_table(curves, record))
    if pictures := broken_pictures(record.run.folder, record.rows, _SHOWN):
        caption = "Each with its label, and its class after the attack. Large pictures are scaled down."
        blocks.append(Gallery("Broken inputs", pictures, caption, settings))
    return Section(title, blocks, (), alarms)


def broken_pictures(folder: Path, rows: Sequence[Row], most: int) -> list[Picture]:
    shown, pictures = pictures_of(folder, most), []
    for row in (row for row in rows if row["id"] in shown):
        reached = next((row[name] for name in ("attacked", "adaptive_class", "non_adaptive_class") if name in row), "")
        pictures.append(Picture(shown[row["id"]], [f"class {row['label']} → {reached}", f"id {row['id']}"]))
    return pictures


def is_adaptive(record: Record) -> bool:
    own = record.rows[0].get("adaptive") if record.rows else None
    return record.run.settings["adaptive"] if own is None else own


def _trials(record: Record) -> dict[tuple[str, bool], list[Row]]:
    """Each input's outcome, by defence and by whether the attack was adaptive."""
    if record.section == "attack":
        return {("", is_adaptive(record)): [row["outcome"] for row in record.rows]}
    keys = [key.split("/") for key in record.rows[0]["outcomes"]]
    return {
        (defence, stage == "adaptive"): [row["outcomes"][f"{defence}/{stage}"] for row in record.rows]
        for defence, stage in keys
        if stage.endswith("adaptive")
    }


def _table(curves: Mapping[tuple[str, bool], Sequence[Figures]], record: Record) -> Table:
    shield = record.section == "shield"
    rejects = shield or any(one.rejection_ratio > 0 for curve in curves.values() for one in curve)
    names = [*SHARES, *(["rejection_ratio", "correct_or_rejected"] if rejects else [])]
    names += ["certified_accuracy"] if record.run.settings.get("certify") else []
    names += ["target_hit_rate"] if record.run.settings["target"] is not None else []
    rows = [
        [
            *([TableCell(defence), TableCell("adaptive" if adaptive else "non-adaptive")] if shield else []),
            number_cell(one.eps)._replace(text=worded("eps", one.eps)),
            *(share_cell(getattr(one, name), one.intervals[name]) for name in names),
        ]
        for (defence, adaptive), curve in curves.items()
        for one in curve
    ]
    header = [*(["defence", "attack"] if shield else []), "eps", *(name.replace("_", " ") for name in names)]
    caption = "With 95% intervals." + ("" if all(adaptive for _, adaptive in curves) else f" {BLIND}")
    return Table("Figures", header, rows, caption, record.settings())
