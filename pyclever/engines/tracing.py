"""Recording which PyTorch functions a model applies to its input, by running it once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pyclever.adapter.model import Model
from pyclever.adapter.nesting import leaves, swap
from pyclever.adapter.state import has_hooks
from pyclever.engines.base import UnsupportedError

TRACED_ROWS = 2
# These read a tensor's description and not its values.
_DESCRIPTIONS = {
    "size",
    "dim",
    "ndim",
    "shape",
    "dtype",
    "device",
    "numel",
    "len",
    "is_contiguous",
    "is_floating_point",
    "is_cuda",
    "is_nested",
}
_CONVERSIONS = {"to", "float", "type", "type_as"}


@dataclass(frozen=True, eq=False)
class Traced:
    """Stands for a tensor that depends on the input. An in-place function makes a new one."""

    shape: torch.Size


@dataclass(frozen=True)
class Call:
    name: str  # Without underscores at its ends: "add" for add, add_ and __add__.
    function: Callable[..., Any]
    args: tuple[Any, ...]  # With a Traced in place of each tensor that depends on the input.
    kwargs: dict[str, Any]
    result: Traced | None  # None if it is not one tensor.

    @property
    def operands(self) -> list[Traced]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Traced)]


@dataclass(frozen=True)
class Trace:
    input: Traced
    calls: list[Call]
    logits: Traced
    irregularity: str | None  # Why replaying the calls would not reproduce the model or its gradient, if so.

    def users(self, value: Traced | None) -> list[Call]:
        return [call for call in self.calls if value in call.operands]


def trace(model: Model, x: Tensor) -> Trace:
    """Run the model on TRACED_ROWS inputs. Raises UnsupportedError if it should be left alone."""
    if not isinstance(model.function, nn.Module):
        raise UnsupportedError("the model is a function and not an nn.Module")
    parts = list(model.function.modules())
    if model.random:
        raise UnsupportedError("the model is random")
    if any(isinstance(part, torch.jit.ScriptModule) or hasattr(part, "_orig_mod") for part in parts):
        raise UnsupportedError("the model is already compiled")
    if has_hooks(model.function):
        raise UnsupportedError("the model has hooks")
    batch = x.detach().requires_grad_().clone()
    recorder = _Recorder(batch)
    start = recorder.known[batch]
    with recorder:
        logits = model(batch)
    if logits not in recorder.known:
        raise UnsupportedError("the model computes its logits outside PyTorch's functions")
    recorder.read(logits)
    return Trace(start, recorder.calls, recorder.known[logits], recorder.irregularity)


class _Recorder(TorchFunctionMode):
    def __init__(self, batch: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.irregularity: str | None = None
        self.known = WeakIdKeyDictionary({batch: Traced(batch.shape)})  # Activations are freed as in any other pass.
        self._stale: set[Traced] = set()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__.__name__ if func.__name__ == "__get__" else func.__name__).strip("_")
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        operands = [tensor for tensor in tensors if tensor in self.known]
        if not operands or name in _DESCRIPTIONS:
            if name not in _DESCRIPTIONS and any(tensor.grad_fn is not None for tensor in tensors):
                self.irregularity = "it uses an operation that PyTorch does not show"
            return func(*args, **kwargs)
        traced_args, traced_kwargs = swap((args, kwargs), Tensor, self._stand_in)
        versions = [tensor._version for tensor in operands]
        result = func(*args, **kwargs)
        if name in _CONVERSIONS and (result is args[0] or args[0] not in self.known):
            return result  # Nothing was converted, or a constant took the input's type.
        if not torch.is_grad_enabled():
            self.irregularity = "it has a backward pass of its own, or a part without gradients"
        if not any(isinstance(leaf, Tensor) for leaf in leaves(result)):
            self.irregularity = f"it calls {name} on its activations, so its path can depend on their values"
        self.read(*operands)
        for tensor, version in zip(operands, versions, strict=True):
            if tensor._version != version:
                self._stale |= {traced for other, traced in self.known.items() if _share_memory(other, tensor)}
        for tensor in leaves(result):
            if isinstance(tensor, Tensor):
                self.known[tensor] = Traced(tensor.shape)
        self.calls.append(
            Call(name, func, traced_args, traced_kwargs, self.known[result] if isinstance(result, Tensor) else None)
        )
        return result

    def read(self, *tensors: Tensor) -> None:
        if any(self.known[tensor] in self._stale for tensor in tensors):
            self.irregularity = "it changes a tensor in place through another view"

    def _stand_in(self, tensor: Tensor) -> Any:
        return self.known.get(tensor, tensor)


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def attributes(model: Model) -> list[Any]:
    """Enough of the modules' attributes to notice a counter, a log or a running statistic."""

    def summary(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value._version
        return len(value) if isinstance(value, list | dict | set) else value if isinstance(value, int | float) else None

    parts = model.function.modules() if isinstance(model.function, nn.Module) else ()
    return [summary(value) for part in parts for value in (*vars(part).values(), *part.buffers(recurse=False))]


def batch_norm_affine(
    input: Any,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """Given the arguments of F.batch_norm, the scale and shift of each channel that it amounts to."""
    if training or running_mean is None or running_var is None:
        raise UnsupportedError("a BatchNorm uses the statistics of its batch")
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - running_mean * scale
