"""A run as a report reads it, with a name to call it by."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pyclever.reports.blocks import Settings
from pyclever.runs.files import Row, number
from pyclever.runs.fingerprint import alike
from pyclever.runs.folder import ERROR, Folder
from pyclever.runs.kinds.registry import KINDS
from pyclever.runs.result import Run
from pyclever.threat.flows import parse_threat
from pyclever.threat.norms import norm_name

_ALWAYS = ("norm", "eps", "radius", "target", "bounds", "input_shape", "seed")
_IF_SET = (
    "mask",
    "scale",
    "model_args",
    "model_kwargs",
    "defence",
    "method",
    "confidence",
    "certify",
    "attack",
    "steps",
    "queries",
    "restarts",
    "eight_bit",
    "batches",
    "samples",
    "tolerance",
    "transform",
)
_IF_UNUSUAL = {"adaptive": True, "order": 1, "anchor": True, "screen": True, "precision": "auto", "top_k": 1}
_FAMILIES = {"score": "scores", "audit": "scores", "attack": "attacks", "shield": "attacks"}
_NONE = {"target": "untargeted", "bounds": "none"}


@dataclass(frozen=True)
class Record:
    name: str
    run: Run
    manifest: Mapping[str, Any]
    rows: Sequence[Row]  # Without the errors.
    errors: Sequence[Row]
    failure: str | None

    @classmethod
    def read(cls, folder: Path) -> "Record":
        run, manifest = Run.open(folder), Folder(folder).manifest()
        assert manifest is not None
        rows = run.rows()
        measured, errors = ([row for row in rows if (row["status"] == ERROR) == side] for side in (False, True))
        failure = (Folder(folder).summary() or {}).get("failure")
        return cls(folder.resolve().name, run, manifest, measured, errors, failure)

    @property
    def section(self) -> str:
        return KINDS[self.run.command].SECTION

    @property
    def family(self) -> str:
        """Runs of one family are compared with each other."""
        return _FAMILIES.get(self.section, self.run.command)

    @cached_property
    def scored(self) -> list[Row]:
        """A misclassified input's score measures a wrong prediction."""
        return [row for row in self.rows if row["correct"] is not False and not math.isnan(row["score"])]

    @property
    def model(self) -> str:
        sources = self.manifest["sources"]
        return sources.get("model", self.name) + (f" {Path(sources['weights']).name}" if "weights" in sources else "")

    @property
    def threat(self) -> str:
        return f"{worded('norm', self.run.settings['norm'])} eps {worded('eps', self.run.settings['eps'][-1])}"

    def has_model_of(self, other: "Record") -> bool:
        mine, theirs = (one.manifest["models"].get("model") for one in (self, other))
        if mine is None or theirs is None or self.run.settings.get("transform") != other.run.settings.get("transform"):
            return False
        return mine["weights"] == theirs["weights"] and alike(mine["logits"], theirs["logits"])

    def settings(self) -> Settings:
        given = self.run.settings
        if any("shape" in row for row in self.rows):
            given = {**given, "input_shape": ["various"]}
        names = [name for name in _ALWAYS if name in given and (name != "eps" or given[name])] + [
            name for name in _IF_SET if given.get(name)
        ]
        names += [name for name, usual in _IF_UNUSUAL.items() if given.get(name, usual) != usual]
        if self.section == "statistics":  # Nothing says which of its settings matter.
            names = list(given)
        return {
            "model": self.model,
            "inputs": f"{len(self.rows):,}" + ("" if self.run.complete else " so far"),
            **{name.replace("_", " "): worded(name, given[name]) for name in names},
        }


def worded(name: str, value: Any) -> str:
    if value is None:
        return _NONE.get(name, "none")
    if name == "norm":
        return norm_name(parse_threat(value))
    if name == "bounds" and not isinstance(value, str) and not any(isinstance(side, list) for side in value):
        return " to ".join(f"{number(side):g}" for side in value)
    if isinstance(value, list):
        text = (" × " if name == "input_shape" else ", ").join(
            worded(name.removesuffix("bounds"), one) for one in value
        )
        return text if len(text) <= 200 else f"{text[:200]}…"
    if isinstance(value, float):
        levels = 255 * value
        whole = name in ("eps", "radius") and 0 < levels < 50 and abs(levels - round(levels)) < 1e-6
        return f"{round(levels)}/255" if whole else f"{value:.6g}"
    return {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)


def shared_settings(records: Sequence[Record]) -> Settings:
    """Where the runs differ, each value stands with the runs that have it."""
    each = [(one.name, one.settings()) for one in records]
    shared = {}
    for key in dict.fromkeys(key for _, settings in each for key in settings if key != "model"):
        owners: dict[str, list[str]] = {}
        for name, settings in each:
            owners.setdefault(settings.get(key, "default"), []).append(name)
        listed = "; ".join(f"{value} ({', '.join(names)})" for value, names in owners.items())
        shared[key] = listed if len(owners) > 1 else next(iter(owners))
    return shared


def named(records: Sequence[Record], given: Sequence[str | None]) -> list[Record]:
    """Within each family: by model if that tells the runs apart, and otherwise by folder."""
    names = list(given)
    for kind in dict.fromkeys(one.family for one in records):
        family = [i for i, one in enumerate(records) if one.family == kind]
        for call in (lambda one: one.model, lambda one: one.name, lambda one: str(one.run.folder)):
            found = [given[i] or call(records[i]) for i in family]
            if len(set(found)) == len(found):
                break
        else:
            raise ValueError(f"two runs are both called {max(found, key=found.count)!r}: give each run and name once")
        for i, name in zip(family, found, strict=True):
            names[i] = name
    return [replace(one, name=str(name)) for one, name in zip(records, names, strict=True)]
