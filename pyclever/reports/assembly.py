"""From runs to the sections of a report, and from sections to its page and its text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pyclever.reports.attacks import BLIND, attack_entry, attack_section, is_adaptive
from pyclever.reports.bands import band_sections, bands_of
from pyclever.reports.blocks import Section
from pyclever.reports.certificates import certificate_section, certificates_compared
from pyclever.reports.comparing import differences, unequal_budgets
from pyclever.reports.generic import statistics_section
from pyclever.reports.ranking import ranking_section
from pyclever.reports.records import Record, shared_settings
from pyclever.reports.rendering import as_html, as_text
from pyclever.reports.scores import score_section, scores_compared
from pyclever.runs.files import naming_a_full_disk, replacing
from pyclever.runs.summary import notes_on

# For each Task.SECTION.
_SECTIONS = {
    **dict.fromkeys(("score", "audit"), score_section),
    **dict.fromkeys(("attack", "shield"), attack_section),
    "certify": certificate_section,
    "statistics": statistics_section,
}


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


def assembled(sections: Sequence[Section], out: Path | None) -> Report:
    if out is not None:
        with naming_a_full_disk(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            with replacing(out) as file:
                file.write(as_html(sections))
    figures = ({"title": one.title, "words": [*one.words], "alarms": [*one.alarms], **one.figures} for one in sections)
    return Report(as_text(sections), tuple(figures))


def run_sections(records: Sequence[Record], force: bool) -> list[Section]:
    sections = []
    if found := differences(records):
        if not force:
            raise ValueError(f"these runs do not compare: {'; '.join(found)}. To compare them anyway, pass --force.")
        sections.append(Section("These runs do not compare", alarms=[f"{one}." for one in found]))
    scores, attacks = ([one for one in records if one.family == side] for side in ("scores", "attacks"))
    doubts = ["The comparison was forced, so its figures mean little."] if found else []
    if len(attacks) > 1:
        entries, alarms = [attack_entry(one, scores) for one in attacks], doubts + unequal_budgets(attacks)
        alarms += [] if all(map(is_adaptive, attacks)) else [BLIND]
        title = "Clean against robust accuracy" + ("" if found else f" at {attacks[0].threat}")
        sections.append(ranking_section(title, entries, shared_settings(attacks), alarms))
    if sum(bool(one.scored) for one in scores) > 1:
        sections.append(scores_compared(scores, doubts + unequal_budgets(scores)))
    sections += certificates_compared(records, doubts)
    for one in records:
        section = _SECTIONS[one.section](one, _alarms(one))
        sections.append(replace(section, words=[*section.words, *notes_on(one.run.settings, one.rows)]))
    return sections + band_sections("From proved to unbroken", bands_of(records))


def _alarms(record: Record) -> list[str]:
    alarms = [] if record.failure is None else [f"The run has no result: {record.failure}."]
    if not record.run.complete:
        alarms.append(f"This run is unfinished. Its figures cover the {len(record.rows):,} inputs measured so far.")
    if errors := record.errors:
        first = f"{errors[0]['id']}: {errors[0]['error']}"
        alarms.append(f"Errors, which are in no figure: {len(errors):,} of the inputs. The first is {first}.")
    return alarms
