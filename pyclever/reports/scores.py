"""The parts of a report for runs of score and audit."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from pyclever.auditing.findings import MESSAGES
from pyclever.reports import charts
from pyclever.reports.blocks import Block, Chart, Gallery, Picture, Section, Table, TableCell, number_cell
from pyclever.reports.pictures import pictures_of
from pyclever.reports.ranking import compared_pairs
from pyclever.reports.records import Record, shared_settings
from pyclever.reports.statistics import Estimate, median_of, spearman
from pyclever.scoring.result import CAVEAT

_WEAKEST, _FITS = 12, 3


def median_score(record: Record) -> Estimate:
    return median_of([row["score"] for row in record.scored])


def score_section(record: Record, alarms: Sequence[str]) -> Section:
    rows, settings, title = record.scored, record.settings(), f"{record.run.command.capitalize()}: {record.name}"
    if failures := Counter(row["status"] for row in record.rows if math.isnan(row["score"])):
        alarms = [*alarms, f"No score: {', '.join(f'{count:,} {status}' for status, count in failures.items())}."]
    groups = {
        "within the radius": ([row["score"] for row in rows if row["status"] != "capped"], charts.BLUE),
        "capped by the radius": ([row["score"] for row in rows if row["status"] == "capped"], charts.ORANGE),
        "misclassified": (
            [row["score"] for row in record.rows if row["correct"] is False and row["score"] >= 0],
            charts.GREY,
        ),
    }
    if not any(scores for scores, _ in groups.values()):
        return Section(title, alarms=alarms)
    caption = "A capped score only says that the distance seems larger than the radius."
    blocks: list[Block] = [Chart("Distribution of scores", charts.histogram(groups), caption, settings)]
    weakest, median = sorted(rows, key=lambda row: row["score"])[:_WEAKEST], median_score(record)
    if rows:
        caption = (
            "The weakest inputs, against their deciding rivals. The horizontal axis is the largest norm in a batch of "
            "points, and the endpoint estimates the largest in the ball."
        )
        blocks += [
            *_weakest(record, weakest),
            Chart("Fits and their maxima", charts.fits(weakest[:_FITS]), caption, settings),
        ]
    if record.section == "audit":
        blocks += _audit(record)
    words = [
        f"The median score is {median.shown('.4g')}, over {len(rows):,} inputs that are not misclassified. {CAVEAT}"
    ]
    return Section(title, blocks, words, alarms, {"median": median._asdict()})


def _weakest(record: Record, rows: Sequence[dict]) -> Iterator[Block]:
    """Those with a thumbnail as pictures, and the rest in a table: a run keeps few of them for videos."""
    shown, title = pictures_of(record.run.folder, _WEAKEST), "The weakest inputs"
    caption = "There are pictures only for a finished run on images or videos."
    pictures = [
        Picture(
            shown[row["id"]],
            [f"{row['score']:.4g}", f"class {row['predicted']}, rival {row['target']}", f"id {row['id']}"],
        )
        for row in rows
        if row["id"] in shown
    ]
    if pictures:
        yield Gallery(title, pictures, "Each with its score. Large pictures are scaled down.", record.settings())
        title, caption = "Further weak inputs", "The run holds no pictures of these."
    table = [
        [
            TableCell(row["id"]),
            number_cell(row["score"]),
            *(TableCell(str(row[name])) for name in ("predicted", "target")),
        ]
        for row in rows
        if row["id"] not in shown
    ]
    if table:
        yield Table(title, ["input", "score", "class", "rival"], table, caption, record.settings())


def _audit(record: Record) -> Iterator[Block]:
    found = [row for row in record.rows if math.isfinite(row["attack_distance"] + row["score"])]
    if found:
        rho = spearman(*([row[name] for row in found] for name in ("score", "attack_distance")))
        caption = (
            f"{len(found):,} of {len(record.rows):,} inputs have both a score and an example. Above the line, "
            f"the example contradicts the score. Spearman: {rho.shown('.3f')}."
        )
        if len(found) > charts.MOST_POINTS:
            caption += f" A random {charts.MOST_POINTS:,} are drawn."
        yield Chart("CLEVER against attack distance", charts.against_distance(found), caption, record.settings())
    concerned = {code: [row["id"] for row in record.rows if code in row["findings"].split()] for code in MESSAGES}
    rows = [
        [
            TableCell(code, alarm=True),
            TableCell(f"{len(ids):,}", len(ids)),
            TableCell(", ".join(ids[:3])),
            TableCell(MESSAGES[code]),
        ]
        for code, ids in concerned.items()
        if ids
    ]
    header = ["finding", "inputs", "such as", "meaning"]
    yield Table("Findings", header, rows, "" if rows else "There are none.", record.settings())


def scores_compared(records: Sequence[Record], alarms: Sequence[str]) -> Section:
    records = sorted((one for one in records if one.scored), key=lambda one: -median_score(one).value)
    settings, scores = shared_settings(records), [{row["id"]: row["score"] for row in one.scored} for one in records]
    names = [one.name + ("" if one.run.complete else " (unfinished)") for one in records]
    medians = [
        [
            TableCell(name),
            TableCell((median := median_score(one)).shown(".4g"), median.value),
            number_cell(median.among, ","),
        ]
        for name, one in zip(names, records, strict=True)
    ]
    pairs = {
        (names[i], names[j]): median_of(
            [score - scores[j][name] for name, score in scores[i].items() if name in scores[j]]
        )
        for i, j in compared_pairs(len(records))
    }
    rows = [
        [TableCell(a), TableCell(b), TableCell(one.shown("+.4g"), one.value), number_cell(one.among, ",")]
        for (a, b), one in pairs.items()
    ]
    curves = charts.survival({name: list(some.values()) for name, some in zip(names, scores, strict=True)})
    caption = "The median of the differences, on the inputs that neither misclassifies, with a 95% interval."
    blocks: list[Block] = [
        Chart("Distributions of scores", curves, f"Further right is more robust. {CAVEAT}", settings),
        Table("Median scores", ["model", "median", "inputs"], medians, "With 95% intervals.", settings),
        Table("Paired differences in score", ["model", "minus", "difference", "inputs"], rows, caption, settings),
    ]
    figures = {"paired": [{"model": a, "minus": b, **one._asdict()} for (a, b), one in pairs.items()]}
    return Section("CLEVER scores compared", blocks, (), alarms, figures)
