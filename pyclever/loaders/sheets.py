"""Text files and tables as spreadsheets save them."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from pyclever.errors import first_line, warn

_MOST_BYTES = 2**30
_FILE = re.compile(r"\.[A-Za-z]{3,4}$")


@dataclass(frozen=True)
class Sheet:
    header: list[str]  # In lower case.
    rows: list[tuple[int, list[str]]]  # With their line numbers.
    delimiter: str


def read_text(path: Path, *, legacy: bool = False) -> str:
    """With `legacy`, what is not Unicode is read as Excel saves it in the West, with a warning."""
    if not path.is_file():
        raise FileNotFoundError(f"the file {path} does not exist")
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is over 1 GB, the limit for text: save the data as .npz")
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        if not legacy:
            raise ValueError(f"cannot read {path} ({first_line(error)}): save it as UTF-8") from error
        warn(f"{path} is not UTF-8, and is read as Windows-1252. If names look wrong, save it as UTF-8.")
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        raise ValueError(f"{path} is not text: save it as UTF-8")
    return text


def read_sheet(path: Path, *, legacy: bool = False) -> Sheet:
    """Empty rows and columns are dropped, and so are titles: rows above the header that fill fewer cells."""
    text = read_text(path, legacy=legacy)
    try:
        delimiter = max(";\t,", key=lambda mark: _evenness(_cells(text[:1_000_000], mark)))
        rows = _cells(text, delimiter)
    except csv.Error as error:
        raise ValueError(f"cannot read {path} ({first_line(error)})") from error
    filled = [sum(map(bool, cells)) for _, cells in rows]
    usual = max(Counter(filled).items(), key=lambda pair: pair[::-1], default=(0, 0))[0]
    # A header may leave the cell above an index empty.
    start = next((i for i, count in enumerate(filled) if count >= usual - (not rows[i][1][0] and usual > 2)), len(rows))
    if usual == 1 and len(rows) > 2 and _FILE.search(rows[2][1][0]) and not _FILE.search(rows[1][1][0]):
        start = 1  # A title above a lone column of file names.
    rows = rows[start:]
    if len(rows) < 2:
        raise ValueError(f"{path} needs a header row and at least one row of data")
    used = sorted({i for _, cells in rows for i, cell in enumerate(cells) if cell})
    rows = [(line, [cells[i] if i < len(cells) else "" for i in used]) for line, cells in rows]
    return Sheet([cell.lower().replace(" ", "_") for cell in rows[0][1]], rows[1:], delimiter)


def number_reader(cells: Iterable[str], delimiter: str, path: Path, *, small: bool = False) -> Callable[[str], float]:
    """One decimal mark holds for the whole file. Unless all numbers are `small`, one that may group thousands fails."""
    marked: dict[str, list[str]] = {mark: [] for mark in ",."}
    for cell in cells:
        for mark in marked if re.fullmatch(r"[-+−]?[\d.,]+([eE][-+]?\d+)?", cell) else ():
            if mark in cell:
                marked[mark].append(cell)
    commas, points = marked[","], marked["."]
    grouped = re.compile(r"[-+−]?[1-9]\d{0,2}(,\d{3})+")
    if commas and (points or (not small and delimiter != ";" and all(map(grouped.fullmatch, commas)))):
        raise ValueError(
            f"cannot tell the decimal mark of {path} from {commas[0]!r}: save it without thousands separators"
        )
    if points and not small and delimiter == ";" and all(grouped.fullmatch(cell.replace(".", ",")) for cell in points):
        raise ValueError(
            f"cannot tell the decimal mark of {path} from {points[0]!r}: save it with commas between cells"
        )
    return lambda cell: float(cell.replace("−", "-").replace(",", ".").replace("_", "?"))


def _cells(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].lower().startswith("sep=")]


def _evenness(rows: list[tuple[int, list[str]]]) -> int:
    """How many rows have the commonest width above 1."""
    return max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)
