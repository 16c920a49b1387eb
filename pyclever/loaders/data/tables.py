"""Inputs from a CSV file: of paths, of Kinetics' clips, of texts, or of features."""

import math
import os
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from pyclever.errors import warn
from pyclever.loaders.data.folders import SUFFIXES, file_inputs, media_files
from pyclever.loaders.data.inputs import Inputs, Item
from pyclever.loaders.data.kinetics import clip_folder, clip_paths
from pyclever.loaders.data.labels import class_indices, in_order, matched
from pyclever.loaders.data.sheets import (
    ABSENT,
    TOTALS,
    Sheet,
    column_names,
    is_number,
    number_reader,
    read_sheet,
    width,
)
from pyclever.loaders.loaded import LoadedModel
from pyclever.loaders.text import TextClassifier

_PATHS = (
    "path",
    "file",
    "filename",
    "file_name",
    "filepath",
    "file_path",
    "image",
    "image_path",
    "video",
    "video_path",
)
_LABELS = ("label", "labels", "y", "class", "target")
_OTHER_LABELS = ("wnid", "class_index", "category")  # In a list of files that has none of those.
_IDS = ("id", "", "unnamed:_0")


def load_table(path: Path, model: LoadedModel, root: Path | None) -> Inputs:
    if isinstance(model.model, TextClassifier):
        return _texts(read_sheet(path, _text_header_row), model.model, model, path)
    sheet = read_sheet(path, _header_row)
    if _is_data([name for name in sheet.header if name]):
        raise ValueError(f"{path} has no header row. Name its columns: path for the files, and label for the labels.")
    files = _column(sheet, _PATHS, path)
    clips = sheet.header.index("youtube_id") if files is None and "youtube_id" in sheet.header else None
    # Beside coordinates, y is a feature.
    label = _column(sheet, tuple(name for name in _LABELS if name != "y" or "x" not in sheet.header), path)
    if files is not None and label is None:
        label = next((sheet.header.index(name) for name in _OTHER_LABELS if name in sheet.header), None)
    sheet = _without_totals(sheet, clips if files is None else files, label, model, path)
    classes = [None if label is None else _class_name(cells[label]) for _, cells in sheet.rows]
    spellings: dict[str, str] = {}  # An accent may be a character of its own, and looks the same.
    classes = [name and spellings.setdefault(unicodedata.normalize("NFC", name), name) for name in classes]
    names = sorted({name for name in classes if name is not None})
    if files is not None:
        root = root or path.parent
        ids = _paths(sheet, files, path, root)
    elif clips is not None:
        root = root or clip_folder(path)
        ids = clip_paths(sheet, media_files(root), path, root)
    else:
        return _features(sheet, label, classes, names, model, path)
    return file_inputs(root, _distinct(ids, path), classes, names, model)


def _text_header_row(rows: list[list[str]]) -> int:
    """Of the rows that name the column, the first that also names the labels, or else the first."""
    naming = [i for i, cells in enumerate(rows[:-1]) if "text" in column_names(cells)]
    return next((i for i in naming if {*column_names(rows[i])} & {*_LABELS}), naming[0] if naming else 0)


def _texts(sheet: Sheet, classifier: TextClassifier, model: LoadedModel, path: Path) -> Inputs:
    if (column := _column(sheet, ("text",), path)) is None:
        raise ValueError(f"a text classifier needs a column named text, and {path} has {sheet.header!r:.200}")
    label, named = _column(sheet, _LABELS, path), _id_column(sheet)
    if label is not None:  # A review may well say "Average", but then it has a label.
        unlabelled = [row for row in sheet.rows if not row[1][label] or is_number(row[1][column] or "0")]
        if 0 < len(unlabelled) < len(sheet.rows):
            totals = {line: word for line, cells in unlabelled for word in filter(TOTALS.fullmatch, cells)}
            sheet = _without(sheet, totals, path)
    classes = [None if label is None else _class_name(cells[label]) for _, cells in sheet.rows]
    names = sorted({name for name in classes if name is not None})
    count = model.count_classes(lambda: classifier._embed("a"))
    indices, rule = class_indices(names, model, count) if names else ({}, "no labels")

    def item(row: int) -> Item:
        line, cells = sheet.rows[row]
        if not cells[column]:
            raise ValueError(f"line {line} of {path} has no text")
        text = cells[column].replace("\r\n", "\n")
        return classifier._embed(text), None if (name := classes[row]) is None else indices[name]

    ids = _row_ids(sheet, named, path)
    return Inputs(ids, item, f"texts as their tokens' embeddings, {rule}", class_names=in_order(indices), embedded=True)


def _id_column(sheet: Sheet) -> int | None:
    return next((i for i, name in enumerate(sheet.header) if name == "id" or (i == 0 and name in _IDS)), None)


def _row_ids(sheet: Sheet, named: int | None, path: Path) -> list[str]:
    return _distinct([str(i) if named is None else cells[named] for i, (_, cells) in enumerate(sheet.rows)], path)


def _header_row(rows: list[list[str]]) -> int:
    """Of files, the first row that names the most of their columns. Of features, the last before the numbers."""
    heads = [set(column_names(cells)) for cells in rows]
    columns = max(Counter(map(width, rows)).items(), key=lambda pair: pair[::-1])[0]
    listing = [
        i
        for i, names in enumerate(heads[:-1])
        # A lone word above wider rows is a title, even if it is "Video".
        if names & {*_PATHS, "youtube_id"} and not width(rows[i]) == 1 < max(columns, width(rows[i + 1]))
    ]
    if listing:
        return max(listing, key=lambda i: sum(not heads[i].isdisjoint(kind) for kind in (_LABELS, _OTHER_LABELS)))
    full = [i for i in range(len(rows) - 1) if width(rows[i]) >= columns]
    last = next((i for i in full if any(map(_is_value, filter(None, rows[i + 1])))), full[0] if full else 0)
    labelled = [i for i in range(last + 1) if heads[i] & {*_LABELS, "id"} and width(rows[i]) >= max(columns - 1, 2)]
    return labelled[-1] if labelled else last  # A row of units must not hide the labels' column.


def _is_data(header: list[str]) -> bool:
    """Whether it is a row of data. pandas numbers its columns from 0, and a spectrum's may be named by wavelength."""
    if {*header} & {*_PATHS, *_LABELS, "id", "youtube_id"} or header == list(map(str, range(len(header)))):
        return False
    words = [name for name in header if not _is_value(name)]
    if any(Path(name).suffix in SUFFIXES for name in words):
        return True
    numbers = list(filter(is_number, header))
    return bool(numbers) if not words else len(words) == 1 and not all(map(str.isdecimal, numbers))


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in (*ABSENT, "?", "inf", "-inf")


def _without_totals(sheet: Sheet, key: int | None, label: int | None, model: LoadedModel, path: Path) -> Sheet:
    """`key` is the column that names a row's file. A class may well be called "average"."""
    labels = Counter(cells[label] for _, cells in sheet.rows if label is not None and cells[label])
    numbered = all(is_number(name) or TOTALS.fullmatch(name) for name in labels) and any(map(is_number, labels))
    lone = [name for name, count in labels.items() if count == 1 and TOTALS.fullmatch(name)]
    no_class = {name for name in lone if numbered or re.search("total|sum", name, re.IGNORECASE)}
    no_class -= matched(lone, model.class_names).keys()

    def word(cells: list[str]) -> str | None:
        if key is not None:
            return next(filter(TOTALS.fullmatch, [cells[key]] if cells[key] else cells), None)
        found = (cell for i, cell in enumerate(cells) if cell[:1].isalpha() and (i != label or cell in no_class))
        return next(filter(TOTALS.fullmatch, found), None)

    return _without(sheet, {line: found for line, cells in sheet.rows if (found := word(cells))}, path)


def _without(sheet: Sheet, totals: dict[int, str], path: Path) -> Sheet:
    if len(totals) == len(sheet.rows):
        raise ValueError(
            f"{path} has no data: every row looks like a row of totals, such as line {min(totals)} with "
            f"{totals[min(totals)]!r}"
        )
    if totals:
        lines = ", ".join(f"line {line} ({found!r})" for line, found in islice(totals.items(), 5))
        warn(f"{len(totals)} of the rows of {path} hold totals and are left out: {lines}.")
    return replace(sheet, rows=[row for row in sheet.rows if row[0] not in totals])


def _paths(sheet: Sheet, column: int, path: Path, root: Path) -> list[str]:
    """A file that is missing gets its error in its own row. A cell that is no file's name is a fault of the table."""
    ids = [cells[column].replace("\\", "/") for _, cells in sheet.rows]
    for (line, _), name in zip(sheet.rows, ids, strict=True):
        if not re.search(r"\.[A-Za-z0-9]{2,5}$", name) and not os.path.isfile(root / name):
            raise ValueError(f"line {line} of {path} has {name!r} for {sheet.header[column]}, which names no file")
    return ids


def _features(
    sheet: Sheet, label: int | None, classes: list[str | None], names: list[str], model: LoadedModel, path: Path
) -> Inputs:
    named = _id_column(sheet)
    if "text" in sheet.header and not any(is_number(cells[sheet.header.index("text")]) for _, cells in sheet.rows):
        raise ValueError(f"{path} has a column named text, which needs a text classifier: load one as hf:NAME")
    columns = [i for i in range(len(sheet.header)) if i not in (label, named)]
    if not columns or not all(sheet.header[i] for i in columns):
        raise ValueError(f"{path} must have a column named path, or a named column for each feature")
    number = number_reader((cells[i] for _, cells in sheet.rows for i in columns), sheet.delimiter, path)

    def values(row: int) -> torch.Tensor:
        line, cells = sheet.rows[row]
        found = []
        for i in columns:
            try:
                found.append(number(cells[i]))
            except ValueError:
                raise ValueError(
                    f"line {line} of {path} has {cells[i]!r} for {sheet.header[i]}, which is not a number"
                ) from None
        return torch.tensor(found, device="cpu")

    count = model.count_classes(lambda: torch.zeros(len(columns)))
    indices, rule = class_indices(names, model, count) if names else ({}, "no labels")

    def item(row: int) -> Item:
        return values(row), None if (name := classes[row]) is None else indices[name]

    ids, features = _row_ids(sheet, named, path), tuple(sheet.header[i] for i in columns)
    return Inputs(ids, item, f"{len(columns)} features, {rule}", class_names=in_order(indices), features=features)


def _class_name(cell: str) -> str | None:
    """One spelling for a whole number, which may have been saved as 1.0, 1,0 or 1e+00."""
    try:
        value = float(cell.replace(",", ".").replace("_", "?"))
    except ValueError:
        return cell or None
    return str(int(value)) if value.is_integer() else None if math.isnan(value) else cell


def _column(sheet: Sheet, names: tuple[str, ...], path: Path) -> int | None:
    found = [i for i, name in enumerate(sheet.header) if name in names]
    if len(found) > 1:
        raise ValueError(
            f"{path} has both {sheet.header[found[0]]} and {sheet.header[found[1]]}: keep one of those columns"
        )
    return found[0] if found else None


def _distinct(ids: list[str], path: Path) -> list[str]:
    name, count = Counter(ids).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{path} has {count} rows for the input {name!r}, but each row needs a unique name")
    return ids
