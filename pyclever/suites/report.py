"""The parts of a report for a suite."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pyclever.evaluation.figures import SHARES
from pyclever.reports import charts
from pyclever.reports.attacks import broken_pictures
from pyclever.reports.bands import Band, band_sections
from pyclever.reports.blocks import (
    Block,
    Chart,
    Gallery,
    Picture,
    Section,
    Settings,
    Table,
    TableCell,
    number_cell,
    share_cell,
)
from pyclever.reports.ranking import Entry, ranking_section
from pyclever.reports.records import worded
from pyclever.runs.files import Row
from pyclever.runs.kinds.distortion import METRICS
from pyclever.runs.summary import EMBEDDED
from pyclever.suites.figures import Standing, cell_row, standings
from pyclever.suites.file import NO_DEFENCE
from pyclever.suites.folder import (
    ADAPTIVE,
    BLIND,
    CERTIFY,
    CLEVER,
    FAILED,
    OK,
    THREAT,
    UNDEFENDED,
    UNFINISHED,
    StoredCell,
    StoredSuite,
)

_PICTURES, _NOTES = 12, 12
_STYLES = {**dict.fromkeys(METRICS, ".3g"), "ssim": ".4f", **dict.fromkeys(("queries", "iterations"), ",.0f")}
_STYLES |= {"seconds": ".2f", "megabytes": ",.0f"}
_MODES = (
    "A blind attack knows nothing of the defence, and flatters it. An adaptive one goes through it: by its gradients "
    "or BPDA, averaged over its randomness (EOT), or against a shield on both of its models."
)


def suite_sections(stored: StoredSuite, title: str | None) -> list[Section]:
    settings = {"inputs": f"{len(stored.ids):,}"}
    settings |= {name.replace("_", " "): worded(name, value) for name, value in stored.settings.items()}
    threats: dict[tuple, list[Standing]] = {}
    for one in standings(stored):
        threats.setdefault(tuple(one.names[key] for key in THREAT), []).append(one)
    sections = [_overview(stored, title or stored.title)]
    for threat, found in threats.items():
        stated = {key: worded(key, value) for key, value in zip(THREAT, threat, strict=True)}
        name = f"{stated['norm']} eps {stated['eps']}" + ("" if threat[2] is None else f", target {threat[2]}")
        cells = [one for one in stored.cells if tuple(one.names[key] for key in THREAT) == threat]
        beside = {**stated, **settings, "attacks": ", ".join(_with_budgets(cells))}
        bare = [one for one in found if one.names["mode"] == UNDEFENDED]
        direct = [one for one in cells if one.names["mode"] == UNDEFENDED]
        sections.append(_ranking(f"Worst case at {name}", bare, direct, beside))
        beside |= _defence_settings(cells)
        blocks = [*_defences(found, beside), *_cells(cells, beside), *_examples(cells, beside)]
        sections.append(
            Section(f"Defences and attacks at {name}" if len(bare) < len(found) else f"Attacks at {name}", blocks)
        )
    for norm in dict.fromkeys(one.names["norm"] for one in stored.cells if one.names["mode"] == CERTIFY):
        stated = {"norm": worded("norm", norm), **settings}
        sections += band_sections(f"From proved to unbroken in {stated['norm']}", list(_bands(stored, norm, stated)))
    return sections


def _bands(stored: StoredSuite, norm: object, settings: Settings) -> Iterator[Band]:
    """Of each model without a defence, from its finished cells without a target."""
    wanted = {"norm": norm, "defence": NO_DEFENCE, "target": None}
    cells = [one for one in stored.cells if one.status == OK and wanted.items() <= one.names.items()]
    for name in (one.names["model"] for one in cells if one.names["mode"] == CERTIFY):
        sources = [(one.manifest, one.rows) for one in cells if one.names["model"] == name and one.manifest]
        yield Band.of(name, sources, settings)


def _overview(stored: StoredSuite, title: str) -> Section:
    counts = {status: sum(one.status == status for one in stored.cells) for status in (OK, FAILED, UNFINISHED)}
    words = [f"{counts[OK]} of {len(stored.cells)} cells are done, on {len(stored.ids):,} inputs."]
    alarms = [f"This suite is unfinished: {counts[UNFINISHED]} cells lack inputs."] if counts[UNFINISHED] else []
    notes: dict[str, list[str]] = {}
    for cell in stored.cells:
        label = " / ".join(cell.names[key] for key in ("model", "defence", "attack", "mode"))
        lost = [f"{len(cell.errors)} inputs are in no figure. {one['id']}: {one['error']}" for one in cell.errors[:1]]
        if cell.names["mode"] == CLEVER and (unscored := sum(math.isnan(row["score"]) for row in cell.rows)):
            lost.append(f"{unscored} inputs have no CLEVER score, and are left out of its median.")
        for text in [f"Failed: {cell.failure}"] if cell.failure else [*lost, *cell.warnings]:
            notes.setdefault(text, []).append(label)
    ordered = sorted(notes.items(), key=lambda note: not note[0].startswith("Failed"))
    alarms += [
        f"{text} ({cells[0]}{f', and {len(cells) - 1} more cells' if cells[1:] else ''})"
        for text, cells in ordered[:_NOTES]
    ]
    alarms += [f"{len(ordered) - _NOTES} more notes are in the cells' folders."] if len(ordered) > _NOTES else []
    return Section(title, (), words, alarms, {"cells": counts})


def _with_budgets(cells: Sequence[StoredCell]) -> list[str]:
    return list(dict.fromkeys(f"{one.names['attack']} ({one.names['effort']})".removesuffix(" ()") for one in cells))


def _ranking(title: str, found: Sequence[Standing], cells: Sequence[StoredCell], settings: Settings) -> Section:
    settings = {**settings, "attacks": ", ".join(_with_budgets(cells)), "defence": "none"}
    for scored in [one.scored.manifest["settings"] for one in found if one.scored and one.scored.manifest][:1]:
        radius = worded("radius", scored["radius"])
        settings["CLEVER"] = f"{scored['batches']} × {scored['samples']} points, radius {radius}"
        settings["CLEVER"] += f", tolerance {scored['tolerance']}" if scored.get("tolerance") else ""
    alarms = []
    if all(one.names["baseline"] for one in cells):
        alarms.append("Only noise was tried under this threat model, so these figures say nothing of robustness.")
    shapes = {worded("input_shape", one.manifest["settings"]["input_shape"]) for one in cells if one.manifest}
    if len(shapes) > 1:
        settings["input shapes"] = ", ".join(sorted(shapes))
        if settings["norm"] != worded("norm", "inf"):
            alarms.append("The models' inputs differ in shape, so the same eps is not the same threat to each.")
    if any(one.manifest["settings"].get("embedded") for one in cells if one.manifest):
        alarms.append(EMBEDDED)
    inputs = frozenset().union(*(one.inputs for one in found))
    return ranking_section(title, [_entry(one, inputs) for one in found], settings, alarms)


def _defence_settings(cells: Sequence[StoredCell]) -> dict[str, str]:
    used = {one.names["defence"]: one.manifest["settings"].get("defence") for one in cells if one.manifest}
    listed = [text if text.partition("(")[0] == name else f"{name}: {text}" for name, text in used.items() if text]
    return {"defences": "; ".join(listed)} if listed else {}


def _entry(one: Standing, inputs: frozenset[str]) -> Entry:
    means = (share_cell(math.nan if value is None else value, digits=1) for value in one.means.values())
    name, more = one.names["model"], dict(zip(("mean ASR", "mean robust"), means, strict=True))
    more |= {} if one.proofs is None else {"certified": _certified(one)}
    entry = Entry(name, math.nan, math.nan, math.nan) if one.worst is None else Entry.of(name, one.worst)
    clever, state = one.clever.value if one.clever else math.nan, "" if one.status == OK else one.status
    if not state and (lacking := len(inputs - one.inputs)):
        state = f"errors on {lacking} inputs that other models have"
    return replace(entry, clever=clever, state=state, withstood=one.withstood, more=more)


def _certified(one: Standing) -> TableCell:
    if one.certified is None:
        return TableCell(one.proofs.status if one.proofs else "n/a", math.nan, alarm=bool(one.proofs))
    return share_cell(one.certified.value, (one.certified.low, one.certified.high))


def _defences(found: Sequence[Standing], settings: Settings) -> Iterator[Block]:
    pairs: dict[tuple[str, str], dict[str, Standing]] = {}
    for one in found:
        for mode in (BLIND, ADAPTIVE) if one.names["mode"] == UNDEFENDED else (one.names["mode"],):
            pairs.setdefault((one.names["model"], one.names["defence"]), {})[mode] = one
    if all(one.names["mode"] == UNDEFENDED for one in found):
        return
    columns = {
        "clean": (BLIND, "clean_accuracy"),
        "blind attacks": (BLIND, "robust_accuracy"),
        "adaptive attacks": (ADAPTIVE, "robust_accuracy"),
    }
    cells = {name: [_share(both[mode], share) for both in pairs.values()] for name, (mode, share) in columns.items()}
    shares = {name: [math.nan if one.value is None else one.value for one in some] for name, some in cells.items()}
    caption = f"Robust accuracy in the worst case, input by input. {_MODES}"
    yield Chart(
        "Blind against adaptive", charts.dumbbells([" / ".join(key) for key in pairs], shares), caption, settings
    )
    rows = [[*map(TableCell, key), *row] for key, row in zip(pairs, zip(*cells.values(), strict=True), strict=True)]
    header = ["model", "defence", "clean accuracy", "robust, blind", "robust, adaptive"]
    if any(one.proofs for one in found):
        header.append("certified")
        rows = [[*row, _certified(both[ADAPTIVE])] for row, both in zip(rows, pairs.values(), strict=True)]
    yield Table(
        "Defences", header, rows, "With 95% intervals. The adaptive worst case includes the blind attacks.", settings
    )


def _share(one: Standing, share: str) -> TableCell:
    if one.worst is None or (one.status != OK and share != "clean_accuracy"):
        return TableCell(one.status, math.nan, alarm=True)
    return share_cell(getattr(one.worst, share), one.worst.intervals[share])


def _cells(cells: Sequence[StoredCell], settings: Settings) -> Iterator[Table]:
    rows = [cell_row(cell) for cell in cells]
    words = ["model", *(["defence", "mode"] if any(row["mode"] != UNDEFENDED for row in rows) else []), "attack"]
    shares = [*SHARES, *(name for name in ("rejection_ratio", "target_hit_rate") if any(row[name] for row in rows))]
    numbers = [name for name in _STYLES if any(row[name] is not None for row in rows)]
    means = (
        "Distortions are means over the examples that were found, and queries and iterations over the inputs that were "
        "attacked. Megabytes are the peak: PyTorch's on a GPU, and otherwise the whole process's."
    )
    for title, names, caption in (("Cells", shares, "With 95% intervals."), ("Distortion and cost", numbers, means)):
        table = [[*(TableCell(row[name]) for name in words), *(_figure(row, name) for name in names)] for row in rows]
        if names:
            yield Table(
                title, [name.replace("_", " ") for name in (*words, *names)], table, caption, settings, long=True
            )


def _figure(row: Row, name: str) -> TableCell:
    if row["status"] != OK or isinstance(row[name], str):
        return TableCell(row[name] if row["status"] == OK else row["status"], math.nan, alarm=True)
    if row[name] is None:
        return TableCell("n/a", math.nan)
    return (
        number_cell(row[name], _STYLES[name])
        if name in _STYLES
        else share_cell(row[name], (row[f"{name}_low"], row[f"{name}_high"]))
    )


def _examples(cells: Sequence[StoredCell], settings: Settings) -> Iterator[Gallery]:
    pictures: list[Picture] = []
    for cell in sorted(cells, key=lambda one: one.names["mode"] != UNDEFENDED):
        if len(pictures) < _PICTURES and any("examples" in row for row in cell.rows):
            words = [cell.names[key] for key in ("model", "attack")]
            words += [cell.names[key] for key in ("defence", "mode") if cell.names["mode"] != UNDEFENDED]
            pictures += [
                one._replace(lines=[" / ".join(words), *one.lines]) for one in broken_pictures(cell.path, cell.rows, 1)
            ]
    if pictures:
        yield Gallery(
            "Examples", pictures, "The nearest of each of the first cells. Large pictures are scaled down.", settings
        )
