"""report(), which takes runs, suites and published figures alike."""

import os
from collections.abc import Sequence
from pathlib import Path

from pyclever.arguments import flag
from pyclever.reports.assembly import Report, assembled, run_sections
from pyclever.reports.published import published_section
from pyclever.reports.records import Record, named
from pyclever.suites.folder import SUITE_MANIFEST, StoredSuite
from pyclever.suites.report import suite_sections

Source = str | os.PathLike[str]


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
        ValueError: If the runs differ in their threat model, radius, target or inputs. The message says how.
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
    sections += run_sections(named([one for one, _ in runs], [name for _, name in runs]), flag("force", force))
    return assembled(sections, None if out is None else Path(out))
