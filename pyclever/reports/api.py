import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyclever.arguments import flag
from pyclever.reports.attacks import BLIND, attack_entry, attack_section, is_adaptive
from pyclever.reports.blocks import Section
from pyclever.reports.comparing import differences, unequal_budgets
from pyclever.reports.published import published_section
from pyclever.reports.ranking import ranking_section
from pyclever.reports.records import Record, named, shared_settings
from pyclever.reports.rendering import as_html, as_text
from pyclever.reports.scores import score_section, scores_compared
from pyclever.runs.files import naming_a_full_disk, replacing
from pyclever.suites.folder import SUITE_MANIFEST, StoredSuite
from pyclever.suites.report import suite_sections

Source = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Report:
    """What report() found. Printing it gives the text.

    Attributes:
        text: Its statements and tables, without the charts.
        sections: A dict for each, with its "title", "words" and "alarms". A ranking also has "models" (the shares as
            fractions, and the ranks), "spearman" and "paired" (each with "value", "low", "high" and "among").
    """

    text: str
    sections: tuple[dict[str, Any], ...]

    def __repr__(self) -> str:
        return self.text


def report(
    sources: Source | Sequence[Source],
    out: Source | None = None,
    *,
    names: Sequence[str] | None = None,
    force: bool = False,
) -> Report:
    """Rank models by clean and by robust accuracy, and show their runs. It needs neither the models nor the data.

    Args:
        sources: Folders of runs, which are compared with each other; folders of suites; CSV files of published figures.
        out: The HTML file to write, which works offline.
        names: What to call each source. By default a run is called by its model, or else by its folder.
        force: Compare runs that do not compare. The report then names their differences at its top.

    Raises:
        ValueError: If the runs differ in norm, input scale, radius, eps, target or inputs. The message says how.
    """
    paths = [Path(one) for one in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    given: Sequence[str | None] = [None] * len(paths) if names is None else [names] if isinstance(names, str) else names
    if not paths or len(given) != len(paths):
        raise ValueError(f"there are {len(paths)} sources" + (f" and {len(given)} names" if paths else " to report on"))
    if missing := [path for path in paths if not path.exists()]:
        raise FileNotFoundError(f"{missing[0]} does not exist")
    if out is not None and (Path(out).is_dir() or Path(out).suffix.lower() not in (".html", ".htm")):
        raise ValueError(f"the report is one HTML file, so {out} must be a file name that ends in .html")
    sections, runs = [], []
    for path, name in zip(paths, given, strict=True):
        if (path / SUITE_MANIFEST).exists():
            sections += suite_sections(StoredSuite.read(path), name)
        elif path.is_dir():
            runs.append((Record.read(path), name))
        else:
            sections.append(published_section(path, name))
    sections += _of_runs(named([one for one, _ in runs], [name for _, name in runs]), flag("force", force))
    if out is not None:
        with naming_a_full_disk(Path(out)):
            Path(out).parent.mkdir(parents=True, exist_ok=True)
            with replacing(Path(out)) as file:
                file.write(as_html(sections))
    figures = ({"title": one.title, "words": [*one.words], "alarms": [*one.alarms], **one.figures} for one in sections)
    return Report(as_text(sections), tuple(figures))


def _of_runs(records: Sequence[Record], force: bool) -> list[Section]:
    sections = []
    if found := differences(records):
        if not force:
            raise ValueError(f"these runs do not compare: {'; '.join(found)}. To compare them anyway, pass --force.")
        sections.append(Section("These runs do not compare", alarms=[f"{one}." for one in found]))
    scores, attacks = ([one for one in records if one.scores == side] for side in (True, False))
    doubts = ["The comparison was forced, so its figures mean little."] if found else []
    if len(attacks) > 1:
        entries, alarms = [attack_entry(one, scores) for one in attacks], doubts + unequal_budgets(attacks)
        alarms += [] if all(map(is_adaptive, attacks)) else [BLIND]
        title = "Clean against robust accuracy" + ("" if found else f" at {attacks[0].threat}")
        sections.append(ranking_section(title, entries, shared_settings(attacks), alarms))
    if sum(bool(one.scored) for one in scores) > 1:
        sections.append(scores_compared(scores, doubts + unequal_budgets(scores)))
    return sections + [(score_section if one.scores else attack_section)(one, _alarms(one)) for one in records]


def _alarms(record: Record) -> list[str]:
    alarms = [] if record.failure is None else [f"The run has no result: {record.failure}."]
    if not record.run.complete:
        alarms.append(f"This run is unfinished. Its figures cover the {len(record.rows):,} inputs measured so far.")
    if errors := record.errors:
        first = f"{errors[0]['id']}: {errors[0]['error']}"
        alarms.append(f"Errors, which are in no figure: {len(errors):,} of the inputs. The first is {first}.")
    return alarms
