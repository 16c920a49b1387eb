import copy
import hashlib
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyclever.adapter.inputs import as_batch, as_labels
from pyclever.arguments import checked_options, non_negative, one_of, whole_number, with_options
from pyclever.attacks.catalogue import ATTACKS
from pyclever.attacks.stadv import SMOOTHNESS
from pyclever.errors import name_inputs, name_of, warn
from pyclever.keys import input_key, raw_bytes


def _pair(name: str, value: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (x, y), got {value!r:.80}")
    x = as_batch(value[0])
    return x, as_labels(value[1], len(x))


def _single(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor | np.ndarray):
        raise TypeError(f"{name} must be a tensor or an array shaped like one input, got {value!r:.80}")
    return as_batch(value[None])[0]


def _model(name: str, value: Any) -> Any:
    if not callable(value) or isinstance(value, type):
        raise TypeError(f"{name} must be an nn.Module or a function from a batch to logits, got {value!r:.80}")
    return value


BUDGET_ARGUMENTS = ("steps", "queries", "restarts", "eot")
_count = partial(whole_number, least=1)
OPTIONS: dict[str, dict[str, tuple[Any, Callable[[str, Any], Any]]]] = {  # Each with its default and its check.
    "nes": {"samples": (10, _count), "patch": (None, _count)},
    "stadv": {"smoothness": (SMOOTHNESS, non_negative)},
    "flicker": {"smoothing": (1.0, non_negative)},
    "sparse-frames": {"frames": (None, _count)},
    "universal": {"data": (None, _pair), "perturbation": (None, _single)},
    "transfer": {"surrogate": (None, _model)},
}


class Attack:
    """A built-in attack with options, for evaluate(). One that needs none can be given by its name alone.

    Args:
        name: As for evaluate().
        **options: These attacks have some:

            - "nes": `samples` (10), the opposite pairs behind a gradient; `patch`, the side of the squares on which
              they are constant (a sixteenth of the image).
            - "stadv": `smoothness` (0.2), the weight of the penalty on a rough flow.
            - "flicker": `smoothing` (1), the standard deviation of the blur over time, in frames.
            - "sparse-frames": `frames`, how many may change (a quarter).
            - "universal": `data`, a pair (x, y) to fit on, which shares no input with those that are judged; or a
              `perturbation` that was fitted before.
            - "transfer": `surrogate`, the model on which the examples are made.

    Example:
        >>> Attack("sparse-frames", frames=2)
        Attack(sparse-frames(frames=2))
    """

    def __init__(self, name: str, **options: Any) -> None:
        self.name = one_of("attack, unless it is a function,", name, ("auto", *ATTACKS))
        self.options = checked_options(name, options, OPTIONS.get(name, {}))
        if name in ("universal", "transfer") and all(value is None for value in self.options.values()):
            needed = "data=(x, y)" if name == "universal" else "surrogate=model"
            raise ValueError(f"the attack {name} needs more: pass pyclever.Attack({name!r}, {needed}), or use a suite")
        shown = {key: _shown(value) for key, value in self.options.items() if key in options and value is not None}
        self.__name__ = with_options(name, shown)
        self._fitted_on = {_key(single) for single in self.options["data"][0]} if self.options.get("data") else set()

    def __repr__(self) -> str:
        return f"Attack({self.__name__})"

    def _with(self, **options: Any) -> "Attack":
        """The same attack, with what has been prepared for it."""
        twin = copy.copy(self)
        twin.options = {**self.options, **options}
        return twin

    def _require_unseen(self, x: Tensor) -> None:
        if seen := [i for i, single in enumerate(x if self._fitted_on else ()) if _key(single) in self._fitted_on]:
            raise ValueError(f"the universal perturbation's data hold {name_inputs(seen)}, on which it is to be judged")


def arguments_for(function: Callable[..., Any], own: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """Which of evaluate()'s arguments the user's attack gets: those that it names, and by **options its own effort.

    `own` were set for this attack alone, and `shared` for others too.
    """
    called = function.forward if isinstance(function, torch.nn.Module) else function
    parameters = list(inspect.signature(called).parameters.values())
    taken = {one.name for one in parameters[4:]} & {*BUDGET_ARGUMENTS, "norm", "target"}
    if any(one.kind == one.VAR_KEYWORD for one in parameters):
        taken |= own.keys() & BUDGET_ARGUMENTS
    for name in sorted((own.keys() & BUDGET_ARGUMENTS) - taken - {"eot"}):  # evaluate() has a use of its own for eot.
        warn(f"The attack {name_of(function)} has no parameter {name!r}, so {name} = {own[name]} has no effect.")
    return {name: value for name, value in {**shared, **own}.items() if name in taken}


def with_arguments(function: Callable[..., Any], name: str, arguments: Mapping[str, Any]) -> Callable[..., Any]:
    attack: Any = partial(function, **arguments)
    attack.__name__ = with_options(name, arguments)
    return attack


def _key(single: Tensor) -> int:
    return input_key(single, 0, "universal")


def _shown(value: Any) -> Any:
    """Data stand as a digest, by which a run knows them again."""
    tensors = value if isinstance(value, tuple) else (value,)
    if isinstance(tensors[0], torch.Tensor):
        return hashlib.sha256(b"".join(map(raw_bytes, tensors))).hexdigest()[:12]
    return name_of(value) if callable(value) else value
