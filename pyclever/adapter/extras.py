"""What a model needs besides its input. Most of it has a row for each input of the call, and follows that input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyclever.adapter.nesting import leaves, swap


@dataclass(frozen=True)
class Extras:
    args: tuple[Any, ...] = ()  # Every tensor in these two, short of a scalar, has a row for each input.
    kwargs: dict[str, Any] = field(default_factory=dict)
    free: Tensor | None = None  # (1 or inputs, ...) The elements that may change. The others have no gradient.
    scale: Tensor | None = None  # The library works on the input divided by this.
    labels: Tensor | None = None  # (inputs, labels) For a multi-label model, those that are on and are to stay on.

    @classmethod
    def parse(cls, model_args: Any, model_kwargs: Any, inputs: int) -> "Extras":
        if not isinstance(model_args, tuple | list | None):
            raise TypeError(f"model_args must be a tuple, such as (lengths,), got {type(model_args).__name__}")
        if not isinstance(model_kwargs, Mapping | None) or not all(isinstance(key, str) for key in model_kwargs or ()):
            raise TypeError(f"model_kwargs must be a dict with names as its keys, got {model_kwargs!r:.80}")

        def checked(name: str, value: Any) -> Any:
            if type(value) is list and len(value) == inputs and all(isinstance(one, int | float) for one in value):
                raise TypeError(
                    f"{name} is a list with a number for each input, which is ambiguous. Pass a tensor if each number "
                    "belongs to one input, or a tuple if all inputs share the numbers."
                )
            value = value.to_numpy() if hasattr(value, "to_numpy") else value
            value = swap(value, np.ndarray, lambda array: torch.from_numpy(array.copy()))
            hidden = swap(value, Tensor, lambda _: None)  # What is left lies in objects that cannot be rebuilt.
            if any(_has_rows(one) for part in leaves(hidden) for one in (part, *leaves(_fields(part)))):
                raise TypeError(
                    f"{name} holds tensors in a {type(value).__name__}, which cannot be split by input. Use a tuple, "
                    "a list or a dict."
                )
            for one in leaves(value):
                if _has_rows(one) and len(one) != inputs:
                    raise ValueError(
                        f"{name} holds a tensor of shape {tuple(one.shape)}, but needs a row for each of the {inputs} "
                        "inputs. If all inputs share this tensor, bind it to the model with functools.partial."
                    )
            return swap(value, Tensor, Tensor.detach)

        args = tuple(checked(f"model_args[{place}]", one) for place, one in enumerate(model_args or ()))
        return cls(args, {key: checked(f"model_kwargs[{key!r}]", one) for key, one in (model_kwargs or {}).items()})

    @property
    def has_row_arguments(self) -> bool:
        return any(map(_has_rows, leaves((self.args, self.kwargs))))

    @property
    def by_input(self) -> bool:
        """Whether the model must be told which input each row of a batch belongs to."""
        return self.has_row_arguments or self.labels is not None or (self.free is not None and len(self.free) > 1)

    def __getitem__(self, inputs: Tensor) -> "Extras":
        taken = self._mapped(lambda one: one[inputs.to(one.device)] if one.ndim else one)
        free, labels = (
            one if one is None or len(one) == 1 else one[inputs.to(one.device)] for one in (self.free, self.labels)
        )
        return replace(taken, free=free, labels=labels)

    def to(self, dtype: torch.dtype, device: torch.device) -> "Extras":
        """As the model takes them. None is then an inference tensor."""

        def moved(one: Tensor) -> Tensor:
            return one.to(device, dtype if one.is_floating_point() else one.dtype, copy=one.is_inference())

        free, scale, labels = swap((self.free, self.scale, self.labels), Tensor, moved)
        return replace(self._mapped(moved), free=free, scale=scale, labels=labels)

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> "Extras":
        args, kwargs = swap((self.args, self.kwargs), Tensor, function)
        return replace(self, args=args, kwargs=kwargs)


def _fields(value: Any) -> dict[Any, Any]:
    return dict(value) if isinstance(value, Mapping) else vars(value) if is_dataclass(value) else {}


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
