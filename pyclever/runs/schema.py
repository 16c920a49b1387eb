"""The JSON that runs and suites store, and reading it so that any damage is named by its file and its key.

A shape is a type, a tuple of shapes of which one must fit, a list of its items' shape, a dict of each key's shape, or a
predicate. In a dict, the key `...` stands for every key, and one that ends in "?" may be missing.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from types import NoneType
from typing import Any

FORMAT = 1
_MOST_BYTES, _MOST_DEPTH = 2**30, 32


def _one_of(*choices: Any) -> Callable[[Any], bool]:
    return lambda value: value in choices and not isinstance(value, bool)


def _filled(shape: Any) -> Callable[[Any], bool]:
    return lambda value: bool(value) and fault_in(value, shape) is None


def _side(value: Any) -> bool:
    return all(map(_side, value)) if isinstance(value, list) else fault_in(value, _NUMBER) is None


def _has_every_mode(cells: list[dict[str, Any]]) -> bool:
    """Under each threat model, a model runs without a defence, and behind each defence blindly and adaptively."""
    attacked = [cell for cell in cells if cell["mode"] != "clever"]
    found = {tuple(cell[key] for key in ("defence", "mode", "model", "norm", "eps", "target")) for cell in attacked}
    needed = {("none", "undefended", *one[2:]) for one in found}
    needed |= {(one[0], mode, *one[2:]) for one in found if one[1] != "undefended" for mode in ("blind", "adaptive")}
    return bool(found) and needed <= found


_FINITE = (int, float)
_NUMBER = (*_FINITE, NoneType, _one_of("inf", "-inf"))
_TEXT, _CLASS = (str, NoneType), (int, NoneType)
_NORM, _TARGET = _one_of(1, 2, "inf", "flow"), (int, str, NoneType)
_BOUNDS = (NoneType, lambda value: isinstance(value, list) and len(value) == 2 and _side(value))
_SETTINGS = {"norm": _NORM, "target": _TARGET, "bounds": _BOUNDS, "seed": int, "input_shape": [int]}
_SCORING = {**_SETTINGS, "radius": (*_FINITE, str), "batches": int, "samples": int}
_ATTACKING = {**_SETTINGS, "eps": _filled([_FINITE]), "adaptive": (bool, int)}
_OUTCOME = {"predicted": int, "target": int, "attacked": _filled([int]), "judged": _filled([bool])}
_SCORE_ROW = {
    **dict.fromkeys(("score", "low", "high", "margin", "lipschitz", "radius"), _NUMBER),
    **{"target": _CLASS, "fit_status": _TEXT, "maxima": [_NUMBER], "fit": [_NUMBER]},
}
_AUDIT_ROW = {**_SCORE_ROW, "refined": _NUMBER, "attack_distance": _NUMBER, "audit_status": str, "findings": str}
_ATTACK_ROW = {
    **dict.fromkeys(("broken_at", "distance", "queries", "megabytes?"), _NUMBER),
    **{"label": int, "attack": _TEXT, "attacked": _CLASS, "outcome": _OUTCOME, "adaptive": bool},
    **{"seconds?": _FINITE, "distortion?": {...: (*_NUMBER, _one_of("failed"))}},
}
_SHIELD_ROW = {"label": int, "rejection_score": _NUMBER, "outcomes": _filled({...: _OUTCOME})}
_COMMANDS: dict[str, tuple[dict, dict, dict]] = {  # The settings, the state and a measured row of each.
    "score": (_SCORING, {}, _SCORE_ROW),
    "audit": (_SCORING, {}, _AUDIT_ROW),
    "attack": ({**_ATTACKING, "defence?": _TEXT}, {"fitting_seconds?": _FINITE}, _ATTACK_ROW),
    "shield": (_ATTACKING, {"thresholds": {"Multi-Shield": _FINITE}}, _SHIELD_ROW),
}
_MODEL = {"weights": str, "classes": _filled(int), "logits": (NoneType, _filled([_NUMBER]))}
_MANIFEST = {
    "command": _one_of(*_COMMANDS),
    "models": _filled({...: _MODEL}),
    "first_input": {"id": str, "fingerprint": str},
    "sources": {...: str},
    "description?": {...: _TEXT},
}
_CELL = {
    **dict.fromkeys(("model", "defence", "attack"), str),
    **{"mode": _one_of("undefended", "blind", "adaptive", "clever"), "norm": _NORM, "target": _TARGET},
    "folder": lambda value: isinstance(value, str) and bool(re.fullmatch(r"[\w-]+", value)),
}
_ATTACK_CELL = {**_CELL, "eps": _FINITE, "baseline": bool, "own": bool, "effort": str}
_CLEVER_CELL = {**_CELL, "mode": _one_of("clever"), "eps": NoneType}
SUITE_MANIFEST = {
    "title": str,
    "settings": {"bounds": _BOUNDS},
    "ids": [str],
    "cells": lambda cells: _filled([(_ATTACK_CELL, _CLEVER_CELL)])(cells) and _has_every_mode(cells),
}
SUMMARY = {"inputs": int, "failed": int, "removed": [str], "failure": _TEXT, "statistics": {...: _NUMBER}}
NOTE = {"failure": _TEXT, "warnings": [str]}


def manifest_shape(manifest: dict[str, Any]) -> dict[Any, Any]:
    settings, state, _ = _COMMANDS.get(str(manifest.get("command")), ({}, {}, {}))
    return {**_MANIFEST, "settings": settings, "state": state}


def line_shape(command: str | None, line: dict[str, Any]) -> dict[Any, Any]:
    if "tuning" in line:
        return {"tuning": dict}
    row = {"id": str, "status": str, "label": _CLASS, "fingerprint": _TEXT}
    if line.get("status") == "error":
        return {**row, "error": str}
    own = _COMMANDS[command][2] if command else {}
    return {**row, "predicted": _CLASS, "correct": (bool, NoneType), "examples?": str, **own}


def read_json(path: Path, shape: Any, remedy: str, *, versioned: bool = False) -> dict[str, Any]:
    """`shape` may be a function of the content that gives the shape."""
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is no file of at most 1 GB")
        found = parsed(path.read_bytes())
        if is_nested_beyond(found, _MOST_DEPTH):
            raise ValueError("it is nested too deeply")
        require_shape(found, {"format": int} if versioned else {})
        if not versioned or found["format"] == FORMAT:
            require_shape(found, shape(found) if callable(shape) else shape)
            return found
    except ValueError as error:
        raise ValueError(f"{path} is damaged or is not pyclever's ({error}): {remedy}") from error
    raise ValueError(f"{path} has format {found['format']}, and this pyclever reads format {FORMAT}: upgrade it")


def parsed(content: bytes) -> dict[str, Any]:
    try:
        found = json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(found, dict):
        raise ValueError("it holds no JSON object")
    return found


def is_nested_beyond(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        holders = (one.values() if isinstance(one, dict) else one for one in level)
        level = [item for holder in holders for item in holder if isinstance(item, dict | list)]
    return bool(level)


def require_shape(value: Any, shape: Any) -> None:
    if (fault := fault_in(value, shape)) is not None:
        raise ValueError(f"{fault.removeprefix('.'):.100} is missing or has a wrong value")


def fault_in(value: Any, shape: Any) -> str | None:
    """The path of the first part that does not fit."""
    if isinstance(shape, tuple):
        return None if type(value) in shape or any(fault_in(value, one) is None for one in shape) else ""
    if not isinstance(shape, list | dict):
        return None if (type(value) is shape if isinstance(shape, type) else shape(value)) else ""
    if type(value) is not type(shape):
        return ""
    if isinstance(shape, list):
        parts = dict.fromkeys(range(len(value)), shape[0])
    elif ... in shape:
        parts = dict.fromkeys(value, shape[...])
    else:
        parts = {key.rstrip("?"): one for key, one in shape.items() if key[-1] != "?" or key[:-1] in value}
        if missing := [key for key in parts if key not in value]:
            return f".{missing[0]}"
    faults = ((key, fault_in(value[key], one)) for key, one in parts.items())
    return next((f".{key}{fault}" for key, fault in faults if fault is not None), None)
