"""Recording which PyTorch functions a model applies to its input, by running it on batches of two sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pyclever.adapter.model import Model
from pyclever.adapter.modules import has_hooks
from pyclever.adapter.nesting import leaves, swap
from pyclever.errors import UnsupportedError
from pyclever.graph.symbols import OF_THE_BATCH, TRACED_ROWS, BatchConstant, BatchSize, agrees, generalised

# These read a tensor's description and not its values.
_SIZES = {"size", "shape", "numel", "nelement", "len"}
_DESCRIPTIONS = {*_SIZES, "dim", "ndim", "dtype", "device", "layout", "requires_grad", "is_contiguous"}
_DESCRIPTIONS |= {"is_floating_point", "is_cuda", "is_nested", "is_quantized", "is_sparse"}
_DIVISIONS = {"unbind", "iter", "split", "chunk"}
_CONVERSIONS = {"to", "float", "type", "type_as"}
# The shapes of their results depend on their operands' values.
_SELECTIONS = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "one_hot"}
_SIZED_BY_A_TENSOR = {"repeat_interleave", "tensor_split"}


@dataclass(frozen=True)
class Traced:
    """Stands for a tensor that depends on the input, numbered as they appear. An in-place function makes a new one."""

    number: int


@dataclass(frozen=True, eq=False)
class Call:
    name: str  # Without underscores at its ends: "add" for add, add_ and __add__.
    function: Callable[..., Any]
    args: tuple[Any, ...]  # With a Traced, a BatchSize or a BatchConstant in place of what varies.
    kwargs: dict[str, Any]
    results: tuple[Traced, ...]
    several: bool  # It returns a tuple or a list, even if of one tensor.
    in_place: bool
    autocast: torch.dtype | None  # What was in force, which a model can change for a part of itself.

    @property
    def operands(self) -> list[Traced]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Traced)]

    def replay(self, operands: Sequence[Tensor], rows: int) -> Any:
        """The result for these operands, in a batch of so many rows. Several results come as a list of tensors."""
        waiting, device = iter(operands), operands[0].device.type
        args, kwargs = swap(
            (self.args, self.kwargs),
            (Traced, BatchSize, BatchConstant),
            lambda one: next(waiting) if isinstance(one, Traced) else one.at(rows),
        )
        if self.autocast == _autocast(device):
            result = self.function(*args, **kwargs)
        else:
            with torch.autocast(device, self.autocast, enabled=self.autocast is not None):
                result = self.function(*args, **kwargs)
        return _tensors(result) if self.several else result


@dataclass(frozen=True)
class Trace:
    """The input is Traced(0)."""

    calls: list[Call]
    logits: Traced
    shapes: list[tuple[torch.Size, ...]]  # Of each Traced, at each of TRACED_ROWS.
    types: list[tuple[torch.dtype, torch.device]]
    sees_sizes: bool  # It reads a size, or takes a tensor apart into as many results as fit.


def require_ordinary_model(model: Model) -> None:
    """Raises UnsupportedError for a model that must be run as it is, on ordinary tensors."""
    if model.random:
        raise UnsupportedError("the model is random")
    if model.extras.has_row_arguments and model.owners is None:
        raise UnsupportedError("it takes further arguments for each input")
    for part in (model.function, *model.modules):
        if isinstance(part, torch.jit.ScriptModule | torch.jit.ScriptFunction) or any(
            hasattr(part, original) for original in ("_orig_mod", "_torchdynamo_orig_callable")
        ):
            raise UnsupportedError("the model is already compiled")
    if has_hooks(model.modules):
        raise UnsupportedError("the model has hooks")


def trace(model: Model, single: Tensor, largest: int) -> Trace:
    """Run the model on copies of one input. Raises UnsupportedError if replaying the calls might not reproduce it.

    A model that looks at sizes may act otherwise on a large batch, so it is also run on the `largest` that it will get.
    """
    require_ordinary_model(model)

    def at(rows: int) -> Trace:
        return _recorded(model, model.take(single.expand(rows, *model.shape)))

    small, large = map(at, TRACED_ROWS)
    _require_the_same_path(small, large)
    calls = [
        replace(call, args=generalised(call.args, other.args), kwargs=generalised(call.kwargs, other.kwargs))
        for call, other in zip(small.calls, large.calls, strict=True)
    ]
    if (small.sees_sizes or model.fixed_rows) and largest > TRACED_ROWS[-1]:
        _require_the_same_path(small, full := at(largest))
        pairs = zip(calls, full.calls, strict=True)
        if not all(agrees((one.args, one.kwargs), (other.args, other.kwargs), largest) for one, other in pairs):
            raise UnsupportedError(f"what it computes {OF_THE_BATCH}")
    return replace(small, calls=calls, shapes=[a + b for a, b in zip(small.shapes, large.shapes, strict=True)])


def _require_the_same_path(a: Trace, b: Trace) -> None:
    first, second = ([one.logits, *((call.function, call.results) for call in one.calls)] for one in (a, b))
    if first != second:
        raise UnsupportedError(f"its path {OF_THE_BATCH}")


def _recorded(model: Model, x: Tensor) -> Trace:
    batch = x.detach().requires_grad_().clone()
    recorder = _Recorder(batch)
    # Gradients are on, so that a part without them shows. No backward pass follows, so nothing is kept for one.
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing), recorder:
        logits = replace(model, function=recorder.watching(model.function))(batch)
    if logits in recorder.known:
        recorder.read(logits)
    if any(_version(constant) != version for constant, version in recorder.constants):
        recorder.refuse("it changes a constant in place after using it")
    if recorder.irregularity or logits not in recorder.known:
        raise UnsupportedError(recorder.irregularity or "the model computes its logits outside PyTorch's functions")
    return Trace(recorder.calls, recorder.known[logits], recorder.shapes, recorder.types, recorder.sees_sizes)


class _Recorder(TorchFunctionMode):
    def __init__(self, batch: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.shapes: list[tuple[torch.Size, ...]] = []
        self.types: list[tuple[torch.dtype, torch.device]] = []
        self.constants: list[tuple[Tensor, int]] = []  # With their versions when they were used.
        self.irregularity: str | None = None
        self.sees_sizes = self._in_the_model = False
        self.known = WeakIdKeyDictionary()  # Activations are freed as in any other pass.
        self._stale: set[Traced] = set()
        self._selected: set[Traced] = set()  # Those whose shapes may depend on the data.
        self._add(batch)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        spelling = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        name, tensors = spelling.strip("_"), _tensors((args, kwargs))
        operands = [tensor for tensor in tensors if tensor in self.known]
        selected = any(self.known[tensor] in self._selected for tensor in operands)
        self.sees_sizes |= self._in_the_model and bool(operands) and name in (*_SIZES, *_DIVISIONS)
        if name in _DESCRIPTIONS:
            if selected and name in _SIZES:
                self.refuse("it reads a shape that depends on its activations, so its path can depend on their values")
            return func(*args, **kwargs)
        if any(tensor.grad_fn is not None and tensor not in self.known for tensor in tensors):
            self.refuse("it uses an operation that PyTorch does not show")
        if not operands:  # The weights of a function's modules are not frozen, and what is made of them is a constant.
            result = func(*args, **kwargs)
            return swap(result, Tensor, Tensor.detach) if any(one.grad_fn for one in _tensors(result)) else result

        selected = selected or _selects(name, args, kwargs, operands)
        written = args[0] if args and spelling.endswith("_") and not spelling.endswith("__") else None
        traced_args, traced_kwargs = swap((args, kwargs), Tensor, lambda one: self._stand_in(one, one is written))
        versions = [tensor._version for tensor in operands]
        result = func(*args, **kwargs)
        if name in _CONVERSIONS and (result is args[0] or args[0] not in self.known):
            return result  # Nothing was converted, or a constant took the input's type.
        several = not isinstance(result, Tensor)
        if not torch.is_grad_enabled():
            self.refuse("it has a backward pass of its own, or a part without gradients")
        if not _tensors(result) or (selected and several and name in _DIVISIONS):
            self.refuse(f"it calls {name} on its activations, so its path can depend on their values")
        self.read(*operands)
        changed = [tensor for tensor, version in zip(operands, versions, strict=True) if tensor._version != version]
        for tensor in changed:
            self._stale |= {traced for other, traced in self.known.items() if _share_memory(other, tensor)}
        results = tuple(map(self._add, _tensors(result)))
        self._selected.update(results if selected else ())
        autocast = _autocast(operands[0].device.type)
        self.calls.append(Call(name, func, traced_args, traced_kwargs, results, several, bool(changed), autocast))
        return result

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Tells the sizes that the user's function reads from those that the adapter around it does."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._in_the_model = True
            result = function(*args, **kwargs)
            self._in_the_model = False
            return result

        return watched

    def refuse(self, reason: str) -> None:
        """The pass goes on, since an exception would travel through the user's code."""
        self.irregularity = self.irregularity or reason

    def read(self, *tensors: Tensor) -> None:
        if any(self.known[tensor] in self._stale for tensor in tensors):
            self.refuse("it changes a tensor in place through another view")

    def _add(self, tensor: Tensor) -> Traced:
        self.known[tensor] = Traced(len(self.shapes))
        self.shapes.append((tensor.shape,))
        self.types.append((tensor.dtype, tensor.device))
        return self.known[tensor]

    def _stand_in(self, tensor: Tensor, written: bool) -> Any:
        if tensor in self.known:
            return self.known[tensor]
        if written:  # As in `total = torch.zeros(rows, 10); total += h`.
            if tensor._base is not None:
                self.refuse("it changes a tensor in place through another view")
            return tensor.clone()
        self.constants.append((tensor, _version(tensor)))
        return tensor.detach() if tensor.requires_grad else tensor


def _selects(name: str, args: tuple, kwargs: dict[str, Any], operands: list[Tensor]) -> bool:
    """Whether the operands' values can decide the shape of the result."""
    if any(tensor.numel() == 1 and not tensor.is_floating_point() for tensor in operands):
        return True  # PyTorch takes such a tensor for an integer, which may be a size.
    if name == "getitem":
        return any(tensor.dtype in (torch.bool, torch.uint8) for tensor in operands)
    if name in _SIZED_BY_A_TENSOR:
        return any(not tensor.is_floating_point() for tensor in operands)
    return name in _SELECTIONS or (name == "where" and len(args) + len(kwargs) == 1)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _autocast(device: str) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
