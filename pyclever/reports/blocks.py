"""What a report is made of. Every string here is plain text, which the page and the charts escape."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyclever.evaluation.figures import with_interval

Settings = Mapping[str, str]


class TableCell(NamedTuple):
    text: str
    value: float | None = None  # What a column of numbers is sorted by.
    alarm: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[TableCell]]
    caption: str = ""
    settings: Settings = field(default_factory=dict)
    long: bool = False  # Left out of the text.


@dataclass(frozen=True)
class Chart:
    title: str
    figure: dict[str, Any]  # Plotly's data and layout.
    caption: str
    settings: Settings


class Picture(NamedTuple):
    images: Mapping[str, str]  # Data URIs, by what each shows.
    lines: Sequence[str]


@dataclass(frozen=True)
class Gallery:
    title: str
    pictures: Sequence[Picture]
    caption: str
    settings: Settings


@dataclass(frozen=True)
class Ranking:
    """The block that the slider redraws. `models` has the figures of the table's rows, in their order."""

    table: Table
    models: Sequence[dict[str, Any]]


Block = Table | Chart | Gallery | Ranking


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block] = ()
    words: Sequence[str] = ()
    alarms: Sequence[str] = ()
    figures: Mapping[str, Any] = field(default_factory=dict)  # For programs.


def number_cell(value: float, style: str = ".4g") -> TableCell:
    return TableCell("n/a" if math.isnan(value) else format(value, style), value)


def share_cell(share: float, limits: tuple[float, float] | None = None, digits: int = 2) -> TableCell:
    if limits is None:
        return TableCell("unknown" if math.isnan(share) else f"{share:.{digits}%}", share)
    return TableCell(with_interval(share, limits), share, alarm=math.isnan(share) and not math.isnan(limits[0]))
