import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyclever.columns import data_frame
from pyclever.runs.files import number
from pyclever.runs.folder import MANIFEST, REWRITTEN, SUMMARY, Folder


@dataclass(frozen=True, eq=False)
class Run:
    """A results folder, finished or not. It needs neither the model nor the data.

    Attributes:
        folder: Its path.
        command: "score", "audit", "attack" or "shield".
        settings: Those that identify the run.
        complete: Whether every input that was last asked for has a row.
        statistics: The summary's figures by name, and empty until the run is complete.
        failed: The rows of a complete run that have an error or no result.
        summary: The text of summary.txt, or "".
    """

    folder: Path
    command: str
    settings: dict[str, Any]
    complete: bool
    statistics: dict[str, float]
    failed: int
    summary: str

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Run":
        path = Path(folder)
        manifest = Folder(path).manifest()
        if manifest is None:
            raise FileNotFoundError(f"{path} holds no run: it has no {MANIFEST}")
        if (summary_json := Folder(path).summary()) is None:
            return cls(path, manifest["command"], manifest["settings"], False, {}, 0, "")
        statistics = {name: number(value) for name, value in summary_json["statistics"].items()}
        try:
            summary = (path / SUMMARY).read_text(encoding="utf-8")
        except (FileNotFoundError, UnicodeDecodeError) as error:
            raise ValueError(f"{path / SUMMARY} is missing or damaged: {REWRITTEN}") from error
        return cls(path, manifest["command"], manifest["settings"], True, statistics, summary_json["failed"], summary)

    def rows(self) -> list[dict[str, Any]]:
        """A record for each input, by id: the columns of results.csv, and details such as a score's maxima."""
        records = Folder(self.folder).records(maxima=True)
        for name in (Folder(self.folder).summary() or {}).get("removed", ()):
            records.pop(name, None)
        return sorted(records.values(), key=lambda row: (len(row["id"]) if row["id"].isdecimal() else 0, row["id"]))

    def to_pandas(self) -> Any:
        """The rows as a DataFrame."""
        return data_frame(self.rows())

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, command={self.command!r}, complete={self.complete})"
