"""The public interface against surface.json. A line there may be added, and must never change or go."""

import dataclasses
import inspect
import json
from importlib import import_module
from pathlib import Path

import pytest

import pyclever
from pyclever.cli.main import build_parser

PROMISED = Path(__file__).with_name("surface.json")
MADE_BY_A_CLASS_METHOD = ("ClipAligner", "NeuralRejection")
PYTORCHS = {"extra_repr", "get_extra_state", "set_extra_state"}


def arguments(function):
    found = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for place, one in enumerate(found):
        prefix = {one.VAR_KEYWORD: "**", one.VAR_POSITIONAL: "*", one.KEYWORD_ONLY: ""}.get(one.kind, f"{place}: ")
        yield prefix + one.name + ("" if one.default is one.empty else f"={one.default!r}")


def parts(name, thing):
    if not inspect.isclass(thing):
        yield name, list(arguments(thing))
        return
    own = [one for one in thing.__mro__ if one.__module__.startswith("pyclever")]
    members = {key for one in own for key in vars(one) if not key.startswith("_")} - PYTORCHS
    if dataclasses.is_dataclass(thing):
        members |= {one.name for one in dataclasses.fields(thing) if not one.name.startswith("_")}
    elif any("__init__" in vars(one) for one in own) and name not in MADE_BY_A_CLASS_METHOD:
        yield f"{name}()", list(arguments(thing.__init__))
    yield name, sorted(members)
    yield from (
        (f"{name}.{key}", list(arguments(method)))
        for key, method in inspect.getmembers(thing, inspect.isroutine)
        if key in members
    )


def surface():
    things = {name: getattr(pyclever, name) for name in pyclever.__all__}
    for module in map(import_module, ("pyclever.compat.art", "pyclever.compat.torchmetrics")):
        things |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    found = dict(part for name, thing in things.items() for part in parts(name, thing))
    for name, command in build_parser()._subparsers._group_actions[0].choices.items():
        found[f"pyclever {name}"] = [flag for one in command._actions for flag in one.option_strings or [one.dest]]
    return found


def lines(listing):
    return {(name, entry) for name, entries in listing.items() for entry in ("", *entries)}


def test_what_was_promised_stays_and_nothing_is_public_by_accident():
    pytest.importorskip("torchmetrics")
    found, promised = lines(surface()), lines(json.loads(PROMISED.read_text()))
    assert not promised - found, "programs that use these would break"
    assert not found - promised, "make these private, or promise them in surface.json"
