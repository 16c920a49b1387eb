"""Several models ranked by clean and by robust accuracy, and what that shows, in words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from pyclever.evaluation.figures import SHARES, Figures
from pyclever.reports.blocks import Block, Ranking, Section, Settings, Table, TableCell, number_cell, share_cell
from pyclever.reports.statistics import Estimate, share_difference, spearman

_MOST_FOR_ALL_PAIRS = 5
_CORRELATED = (
    ("clean_accuracy", "attack_success_rate"),
    ("clean_accuracy", "robust_accuracy"),
    ("clever", "robust_accuracy"),
    ("clever", "attack_success_rate"),
)
_WORDS = {
    "clean_accuracy": "clean accuracy",
    "attack_success_rate": "ASR",
    "robust_accuracy": "robust accuracy",
    "clever": "CLEVER",
}


@dataclass(frozen=True)
class Entry:
    """One model. Shares are fractions, and NaN where they are unknown."""

    name: str
    clean_accuracy: float
    attack_success_rate: float
    robust_accuracy: float
    clever: float = math.nan
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    rounding: float | None = 1e-9  # How far the identity may be off. None if a share was derived from it.
    state: str = ""  # Why it has no rank, such as "unfinished".
    withstood: Mapping[str, bool] = field(default_factory=dict)  # By input.
    more: Mapping[str, TableCell] = field(default_factory=dict)  # Further columns.

    @classmethod
    def of(cls, name: str, figures: Figures, **rest: Any) -> "Entry":
        shares = {share: getattr(figures, share) for share in SHARES}
        return cls(name, **shares, intervals={share: figures.intervals[share] for share in SHARES}, **rest)

    @property
    def ranked(self) -> bool:
        return not self.state and not math.isnan(self.clean_accuracy + self.robust_accuracy)

    @property
    def gap(self) -> float:
        if self.rounding is None:
            return math.nan
        return abs(self.robust_accuracy - self.clean_accuracy * (1 - self.attack_success_rate))

    @property
    def reconciled(self) -> bool | None:
        return None if self.rounding is None or math.isnan(self.gap) else self.gap <= self.rounding


def ranking_section(title: str, entries: Sequence[Entry], settings: Settings, alarms: Sequence[str] = ()) -> Section:
    ranked = sorted((one for one in entries if one.ranked), key=lambda one: (-one.robust_accuracy, -one.clean_accuracy))
    entries = [*ranked, *(one for one in entries if not one.ranked)]
    correlations = {
        pair: spearman(*([getattr(one, name) for one in ranked] for name in pair))
        for pair in _CORRELATED
        if any(not math.isnan(getattr(one, pair[0])) for one in ranked)
    }
    pairs = _pairs(ranked)
    models = [_figures(one, ranked) for one in entries]
    blocks: list[Block] = [Ranking(_table(entries, ranked, settings), models)]
    if len(ranked) > 2:
        blocks.append(_correlation_table(correlations, settings))
    if pairs:
        blocks.append(_pair_table(pairs, settings))
    checked, wrong = [one for one in entries if one.reconciled], [one for one in entries if one.reconciled is False]
    words = [*_leaders(ranked), *_doubt(ranked, pairs)]
    if checked:
        which = f"All {len(checked)}" if len(checked) == len(entries) else f"{len(checked)} of the {len(entries)}"
        subject = f"{which} rows obey" if len(entries) > 1 else "The row obeys"
        within = math.ceil(1e5 * max(one.gap for one in checked) - 1e-6) / 1e3
        words.append(f"{subject} robust = clean × (1 − ASR) {f'within {within:.3f} points' if within else 'exactly'}.")
    alarms = [
        *alarms,
        *(f"{one.name} is off robust = clean × (1 − ASR) by {100 * one.gap:.3f} points." for one in wrong),
        *(f"{one.name} has no rank: {one.state or 'a figure is unknown'}." for one in entries if not one.ranked),
    ]
    figures = {
        "models": models,
        "spearman": [{"of": a, "against": b, **found._asdict()} for (a, b), found in correlations.items()],
        "paired": [{"model": a, "minus": b, **found._asdict()} for (a, b), found in pairs.items()],
    }
    return Section(title, blocks, words, alarms, figures)


def compared_pairs(count: int) -> list[tuple[int, int]]:
    """Every pair of a few, and otherwise the first with each of the others."""
    return [pair for pair in combinations(range(count), 2) if count <= _MOST_FOR_ALL_PAIRS or pair[0] == 0]


def _rank(entry: Entry, ranked: Sequence[Entry], share: str) -> int | None:
    """Equal figures share a rank."""
    return 1 + sum(getattr(one, share) > getattr(entry, share) + 1e-12 for one in ranked) if entry.ranked else None


def _figures(entry: Entry, ranked: Sequence[Entry]) -> dict[str, object]:
    return {
        "name": entry.name,
        **{name: getattr(entry, name) for name in _WORDS},
        "intervals": dict(entry.intervals),
        "clean_rank": _rank(entry, ranked, "clean_accuracy"),
        "robust_rank": _rank(entry, ranked, "robust_accuracy"),
        "gap": entry.gap,
        "reconciled": entry.reconciled,
    }


def _table(entries: Sequence[Entry], ranked: Sequence[Entry], settings: Settings) -> Table:
    def columns(one: Entry) -> dict[str, TableCell]:
        places = (_rank(one, ranked, share) for share in ("robust_accuracy", "clean_accuracy"))
        robust, clean = (TableCell(str(place), place) if place else TableCell("none", math.nan) for place in places)
        verdict = {True: "holds", False: "fails", None: "not checked"}[one.reconciled]
        return {  # The page's script knows the places of the first five.
            "robust rank": robust,
            "model": TableCell(f"{one.name} ({one.state})" if one.state else one.name, alarm=not one.ranked),
            **{_WORDS[name]: share_cell(getattr(one, name), one.intervals.get(name)) for name in SHARES},
            "clean rank": clean,
            **({"CLEVER": number_cell(one.clever)} if any(not math.isnan(other.clever) for other in entries) else {}),
            **one.more,
            "identity": TableCell(verdict, one.gap, alarm=one.reconciled is False),
        }

    rows = [columns(one) for one in entries]
    caption = "ASR is the attack success rate, among the inputs that were correct when clean."
    if "CLEVER" in rows[0]:
        caption += " CLEVER is the median score of those inputs: an estimate, never a certificate."
    if "mean ASR" in rows[0]:
        caption += " The shares are the worst case, input by input. The means are over the attacks, without noise."
    if any(one.intervals for one in entries):
        caption += " Brackets hold 95% intervals. Robust accuracy is an upper bound: a stronger attack may find more."
    return Table("Ranking", list(rows[0]), [list(row.values()) for row in rows], caption, settings)


def _leaders(ranked: Sequence[Entry]) -> list[str]:
    if len(ranked) < 2:
        return []
    words, firsts = [], []
    for share, other in (("clean_accuracy", "robust_accuracy"), ("robust_accuracy", "clean_accuracy")):
        first = [one for one in ranked if _rank(one, ranked, share) == 1]
        firsts.append({one.name for one in first})
        lead = f"first on {_WORDS[share]} ({getattr(first[0], share):.2%})"
        if len(first) > 1:
            words.append(f"{', '.join(one.name for one in first[:-1])} and {first[-1].name} tie for {lead}.")
        else:
            place = f"{_rank(first[0], ranked, other)} of {len(ranked)}"
            words.append(f"{first[0].name} is {lead}, and ranks {place} on {_WORDS[other]}.")
    if not firsts[0] & firsts[1]:
        words.insert(0, "The most accurate model is not the most robust.")
    pairs = [(a, b) for a, b in combinations(ranked, 2) if a.robust_accuracy > b.robust_accuracy + 1e-12]
    if not (turned := [(a, b) for a, b in pairs if a.clean_accuracy < b.clean_accuracy - 1e-12]):
        return [*words, "There is no reversal: no model is both more accurate and less robust than another."]
    a, b = max(turned, key=lambda pair: pair[0].robust_accuracy - pair[1].robust_accuracy)
    return [
        *words,
        f"The order is reversed in {len(turned)} of {math.comb(len(ranked), 2)} pairs. Most of all, {b.name} is "
        f"{100 * (b.clean_accuracy - a.clean_accuracy):.2f} points more accurate than {a.name}, and "
        f"{100 * (a.robust_accuracy - b.robust_accuracy):.2f} points less robust.",
    ]


def _pairs(ranked: Sequence[Entry]) -> dict[tuple[str, str], Estimate]:
    found = {}
    for a, b in ((ranked[i], ranked[j]) for i, j in compared_pairs(len(ranked))):
        if shared := [name for name in a.withstood if name in b.withstood]:
            found[a.name, b.name] = share_difference(*([one.withstood[name] for name in shared] for one in (a, b)))
    return found


def _doubt(ranked: Sequence[Entry], pairs: Mapping[tuple[str, str], Estimate]) -> list[str]:
    lead = pairs.get((ranked[0].name, ranked[1].name)) if pairs else None
    if lead is None or lead.low > 0 or lead.value == 0:
        return []
    return [f"The robust lead of {ranked[0].name} over {ranked[1].name} may be chance: its paired interval holds 0."]


def _correlation_table(correlations: Mapping[tuple[str, str], Estimate], settings: Settings) -> Table:
    rows = [
        [
            TableCell(f"{_WORDS[a]} against {_WORDS[b]}"),
            TableCell(one.shown(".3f"), one.value),
            TableCell(str(one.among), one.among),
        ]
        for (a, b), one in correlations.items()
    ]
    caption = "The 95% intervals take the models for a random draw, and their figures for exact."
    return Table("Rank correlations", ["across models", "Spearman", "models"], rows, caption, settings)


def _pair_table(pairs: Mapping[tuple[str, str], Estimate], settings: Settings) -> Table:
    rows = [
        [
            TableCell(a),
            TableCell(b),
            TableCell(one.shown("+.1f", 100), one.value),
            TableCell(f"{one.among:,}", one.among),
        ]
        for (a, b), one in pairs.items()
    ]
    caption = "Input by input. Each 95% interval stands alone, with no correction for the number of pairs."
    return Table(
        "Paired differences in robust accuracy", ["model", "minus", "points", "inputs"], rows, caption, settings
    )
