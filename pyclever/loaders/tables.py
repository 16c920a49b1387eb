"""Inputs from a CSV file: of paths, of Kinetics' clips, or of features."""

import math
import re
from collections import Counter
from pathlib import Path

import torch

from pyclever.loaders.folders import file_inputs, media_files
from pyclever.loaders.inputs import Inputs, Item
from pyclever.loaders.kinetics import clip_paths
from pyclever.loaders.labels import class_indices, in_order
from pyclever.loaders.loaded import LoadedModel
from pyclever.loaders.sheets import Sheet, number_reader, read_sheet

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
_IDS = ("id", "", "unnamed:_0")


def load_table(path: Path, model: LoadedModel, root: Path) -> Inputs:
    sheet = read_sheet(path)
    named = [name for name in sheet.header if name]
    if all(re.fullmatch(r"[-+\d.,e]*", name) for name in named) and named != list(map(str, range(len(named)))):
        raise ValueError(f"{path} has no header row. Name its columns, and the labels' column label.")
    files = _column(sheet, _PATHS, path)
    # Beside coordinates, y is a feature.
    label = _column(sheet, tuple(name for name in _LABELS if name != "y" or "x" not in sheet.header), path)
    if files is not None and label is None:
        label = next(
            (sheet.header.index(name) for name in ("wnid", "class_index", "category") if name in sheet.header), None
        )
    classes = [None if label is None else _class_name(cells[label]) for _, cells in sheet.rows]
    names = sorted({name for name in classes if name is not None})
    if files is None and "youtube_id" in sheet.header:
        return file_inputs(
            root, _distinct(clip_paths(sheet, media_files(root), path, root), path), classes, names, model
        )
    if files is None:
        return _features(sheet, label, classes, names, model, path)
    ids = _distinct([cells[files].replace("\\", "/") for _, cells in sheet.rows], path)
    return file_inputs(root, ids, classes, names, model)


def _features(
    sheet: Sheet, label: int | None, classes: list[str | None], names: list[str], model: LoadedModel, path: Path
) -> Inputs:
    named = next((i for i, name in enumerate(sheet.header) if name == "id" or (i == 0 and name in _IDS)), None)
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
                    f"line {line} of {path} has {cells[i]!r} for {sheet.header[i]}, which is no number"
                ) from None
        return torch.tensor(found, device="cpu")

    count = model.count_classes(lambda: torch.zeros(len(columns)))
    indices, rule = class_indices(names, model, count) if names else ({}, "no labels")

    def item(row: int) -> Item:
        return values(row), None if (name := classes[row]) is None else indices[name]

    ids = [str(i) if named is None else cells[named] for i, (_, cells) in enumerate(sheet.rows)]
    return Inputs(_distinct(ids, path), item, f"{len(columns)} features, {rule}", class_names=in_order(indices))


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
        raise ValueError(f"{path} has {count} rows for the input {name!r}, and each needs a name of its own")
    return ids
