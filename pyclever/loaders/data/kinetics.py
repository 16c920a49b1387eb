"""Kinetics' tables, which name a clip by its YouTube id and its seconds."""

from collections.abc import Iterable
from pathlib import Path

from pyclever.loaders.data.sheets import Sheet
from pyclever.loaders.data.videos import SUFFIXES


def clip_folder(table: Path) -> Path:
    """The table's own, except that torchvision keeps the clips of annotations/SPLIT.csv in SPLIT."""
    folder = table.absolute().parent
    split = folder.parent / table.stem
    return split if folder.name == "annotations" and split.is_dir() else table.parent


def clip_paths(sheet: Sheet, files: Iterable[Path], table: Path, root: Path) -> list[str]:
    """A row's clip is ID_START_END or ID, anywhere among the files. One that is missing gets its usual name."""
    found = {file.stem: file.as_posix() for file in sorted(files) if file.suffix.lower() in SUFFIXES}
    places = [sheet.header.index(name) for name in ("time_start", "time_end") if name in sheet.header]
    paths = []
    for line, cells in sheet.rows:
        if not (name := cells[sheet.header.index("youtube_id")]):
            raise ValueError(f"line {line} of {table} has no youtube_id")
        try:
            timed = "_".join([name, *(f"{int(float(cells[i].replace(',', '.'))):06d}" for i in places)])
        except (ValueError, OverflowError):
            raise ValueError(f"line {line} of {table} needs seconds for time_start and time_end") from None
        paths.append(found.get(timed, found.get(name, f"{timed}.mp4")))
    if not set(paths) & set(found.values()):
        raise ValueError(
            f"{root} holds none of the clips of {table}, such as {paths[0]}: give their folder as the root (--root)"
        )
    return paths
