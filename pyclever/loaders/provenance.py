"""The arguments from which load_model() and load_data() made an object, so that a run can record them."""

from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

Made = TypeVar("Made")
_CALLS: WeakKeyDictionary[Any, tuple[str, dict[str, Any]]] = WeakKeyDictionary()


def made_by(function: str, made: Made, **arguments: Any) -> Made:
    with suppress(TypeError):  # A user's module need not be hashable.
        _CALLS[made] = function, arguments
    return made


def call_behind(value: Any) -> tuple[str, dict[str, Any]] | None:
    try:
        return _CALLS.get(value)
    except TypeError:  # Such as a number or a list.
        return None
