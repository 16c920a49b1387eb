"""The parts of a report for runs of certify."""

import math
from collections import Counter
from collections.abc import Sequence

from pyclever.certification.result import FAILURES, claim, rounded_down
from pyclever.evaluation.figures import interval, with_interval
from pyclever.reports import charts
from pyclever.reports.blocks import Block, Chart, Gallery, Picture, Section, Table, TableCell
from pyclever.reports.pictures import pictures_of
from pyclever.reports.records import Record, shared_settings, worded
from pyclever.reports.statistics import median_of
from pyclever.runs.kinds.certify import by_radius, has_radii

_WEAKEST = 12
_LOWER_BOUND = "A radius is a lower bound: a small one may only mean a loose proof."


def certificate_section(record: Record, alarms: Sequence[str]) -> Section:
    settings, given, title = record.settings(), record.run.settings, f"Certify: {record.name}"
    if failures := Counter(row["status"] for row in record.rows if row["status"] in FAILURES):
        alarms = [*alarms, f"No radius: {', '.join(f'{count:,} {status}' for status, count in failures.items())}."]
    words, figures = [], {}
    blocks: list[Block] = []
    if given["eps"] is not None and record.rows:
        hits, total = (
            sum(row.get("certified", False) and row["correct"] is not False for row in record.rows),
            len(record.rows),
        )
        share, figures["certified"] = with_interval(hits / total, interval(hits, total)), hits / total
        words.append(
            f"At eps {worded('eps', given['eps'][0])}, {share} of the inputs are proved, and not misclassified."
        )
    if has_radii(given) and (rows := by_radius(record.rows)):
        figures["median"] = median = median_of([row["radius"] for row in rows]).value
        words.append(
            f"The median radius is {rounded_down(median)}, over {len(rows):,} inputs that are not misclassified."
        )
        blocks.append(Chart("Certified accuracy against eps", _curves([record]), _LOWER_BOUND, settings))
        shown, rows = pictures_of(record.run.folder, _WEAKEST), rows[:_WEAKEST]
        lines = {row["id"]: [rounded_down(row["radius"]), row["status"]] for row in rows}
        if lines.keys() <= shown.keys():
            pictures = [Picture(shown[name], [", ".join(texts), f"id {name}"]) for name, texts in lines.items()]
            blocks.append(Gallery("The smallest radii", pictures, "Large pictures are scaled down.", settings))
        else:
            table = [
                [TableCell(row["id"]), TableCell(lines[row["id"]][0], row["radius"]), TableCell(row["status"])]
                for row in rows
            ]
            blocks.append(Table("The smallest radii", ["input", "radius", "status"], table, "", settings))
    return Section(title, blocks, [*words, claim(given)] if words else [], alarms, figures)


def certificates_compared(records: Sequence[Record], alarms: Sequence[str]) -> list[Section]:
    """None unless several have radii."""
    records = [one for one in records if one.section == "certify" and one.rows and has_radii(one.run.settings)]
    if len(records) < 2:
        return []
    caption = f"{_LOWER_BOUND} So a higher curve is the more provable model, and need not be the more robust one."
    chart = Chart("Certified accuracy against eps", _curves(records), caption, shared_settings(records))
    return [Section("Certificates compared", [chart], (), alarms)]


def _curves(records: Sequence[Record]) -> charts.Figure:
    radii = {
        one.name: [0.0 if row["correct"] is False or math.isnan(row["radius"]) else row["radius"] for row in one.rows]
        for one in records
    }
    return charts.survival(radii, f"eps, {records[0].settings()['norm']}", "inputs that are proved")
