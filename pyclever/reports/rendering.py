"""Sections as one HTML page, and as text."""

import math
from collections.abc import Iterator, Sequence
from importlib import resources

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

import pyclever
from pyclever.errors import printable
from pyclever.plotting.plotly_figure import plotly_figures
from pyclever.reports.blocks import Section
from pyclever.runs.files import strict
from pyclever.runs.kinds.accuracy import aligned


def as_html(sections: Sequence[Section]) -> str:
    files = resources.files("pyclever.reports") / "page"
    template, style, script = ((files / f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    engine = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    engine.filters |= {"strict": strict, "plotly": plotly_figures, "kind": lambda block: type(block).__name__}
    engine.tests["finite"] = math.isfinite
    # Only the project's own files and Plotly's are marked as safe.
    code = {"style": Markup(style), "script": Markup(script), "plotly": Markup(get_plotlyjs())}
    page = engine.from_string(template).render(sections=sections, version=pyclever.__version__, **code)
    return page.encode(errors="backslashreplace").decode()  # A file's name may not be Unicode.


def as_text(sections: Sequence[Section]) -> str:
    return "\n".join(printable(line) for section in sections for line in _lines(section)).strip() + "\n"


def _lines(section: Section) -> Iterator[str]:
    tables = section.tables
    if not (section.alarms or section.words or any(not one.long for one in tables)):
        return
    yield from ("", section.title, "=" * len(section.title), *(f"! {alarm}" for alarm in section.alarms))
    yield from section.words
    for table in (one for one in tables if one.rows and not one.long):
        yield from ("", table.title, *aligned([table.header, *([cell.text for cell in row] for row in table.rows)]))
    yield from (line for sentence in section.checks for line in ("", sentence))
    if section.settings:
        yield from ("", "Settings", *aligned(list(section.settings.items())))
