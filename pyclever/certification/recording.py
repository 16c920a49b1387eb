"""The network that a proof is about, and the checks that it is the user's model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyclever.adapter.model import Model
from pyclever.adapter.modules import attributes
from pyclever.adapter.outputs import Output, as_rows, select
from pyclever.certification.lowering import lowered
from pyclever.certification.network import ProofNetwork
from pyclever.errors import UnsupportedError
from pyclever.graph.capture import capture
from pyclever.graph.interpreter import run
from pyclever.graph.nodes import Graph
from pyclever.graph.tracing import trace

_ORDERED = ("softmax", "log_softmax")  # At the end of a model, these keep the order of the classes.


@dataclass(frozen=True)
class Recording:
    model: Model  # It gives the model's scores as they are, without a logarithm.
    network: ProofNetwork
    graph: Graph  # Of the same values as the network, in the model's own type.
    ending: Callable[[Tensor], Tensor] | None  # From those values to the model's scores.
    device: torch.device  # The network's.

    @cached_property
    def rough(self) -> ProofNetwork:
        """In float32, which is several times as quick and proves nothing. It finds the radius that is worth proving."""
        try:
            return lowered(self.graph, self.device, torch.float32)
        except UnsupportedError:  # Its weights overflow.
            return self.network

    def exact(self, x: Tensor) -> Tensor:
        """The network's logits, after checking that the model agrees. Raises UnsupportedError.

        The trace refuses every branch that it can see. This is for what a model does out of its sight.
        """
        logits = self.network(x.to(self.device).double())
        mine = logits if self.ending is None else self.ending(logits)
        theirs = self.model(self.model.take(x)).to(self.device).double()
        scale = logits.abs().amax(1, keepdim=True) + (self.ending is not None)
        allowed = 1e3 * torch.finfo(self.model.dtype).eps * scale + 16 * self.rounding(x, logits).amax(1, keepdim=True)
        if ((mine - theirs).abs() > allowed).any():
            raise UnsupportedError(
                "its output differs from that of its recorded PyTorch operations, so part of its computation was not "
                "recorded"
            )
        return logits

    def rounding(self, x: Tensor, logits: Tensor) -> Tensor:
        """How far the same operations in the model's own type are from these exact logits."""
        return (run(self.graph, self.model.take(x)).to(self.device).double() - logits).abs()


def recorded(model: Model, x: Tensor, largest: int) -> Recording:
    """Raises UnsupportedError, with what the model does that has no bounds. It gets batches of up to `largest` rows."""
    if model.transform is not None:
        raise UnsupportedError("it has a transform, whose operations are not recorded")
    if model.output.kind == "labels":
        raise UnsupportedError("it returns labels")
    if model.autocast or model.dtype.itemsize < 4:
        raise UnsupportedError("it runs in half precision")
    raw = model
    if model.output.kind == "probabilities":  # A logarithm keeps the order of the classes.
        raw = replace(model, function=_WithHalf(model), output=Output(kind="logits"), hidden=tuple(model.modules))
    graph = faithful_graph(raw, x[0], largest)
    last, ending = graph.nodes[-1], None
    if last.call is not None and last.call.name in _ORDERED and _along_the_classes(last.call.args, last.call.kwargs):
        graph, ending = graph.until(last.inputs[0]), lambda logits: getattr(logits, last.call.name)(1)
    device = torch.device("cpu") if model.device.type == "mps" else model.device  # That has no float64.
    return Recording(raw, lowered(graph, device), graph, ending, device)


def faithful_graph(model: Model, single: Tensor, largest: int) -> Graph:
    """capture(), which also refuses what the engines leave to their comparisons with the original."""
    before = attributes(model.function, model.modules)
    with torch.enable_grad():
        graph, calls = capture(model, single, largest), trace(model, single, 0).calls
    if attributes(model.function, model.modules) != before:
        raise UnsupportedError("its forward pass changes its attributes")
    for call in calls:  # The trace would take another view of that tensor for a constant.
        spelling = call.function.__name__
        if spelling.endswith("_") and not spelling.endswith("__") and call.args and isinstance(call.args[0], Tensor):
            raise UnsupportedError(
                f"it writes its activations into a constant tensor, with the in-place operation {spelling}"
            )
    if _calls(model, single, gradients=True) != _calls(model, single, gradients=False):  # A trace has gradients.
        raise UnsupportedError("the operations that it runs depend on whether gradients are wanted (on the grad mode)")
    return graph


def _calls(model: Model, single: Tensor, *, gradients: bool) -> list[str]:
    names: list[str] = []

    class Listing(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
            names.append(func.__name__)
            return func(*args, **kwargs or {})

    with torch.set_grad_enabled(gradients):
        batch = model.take(single.expand(2, *model.shape)).requires_grad_(gradients).clone()
        with Listing():
            model(batch)
    return names


def _along_the_classes(args: tuple, kwargs: dict) -> bool:
    return kwargs.get("dim", args[1] if len(args) > 1 else None) in (1, -1)


class _WithHalf:
    """A model's probabilities. A single one is read against 1/2."""

    def __init__(self, model: Model) -> None:
        self._function, self._key = model.function, model.output.key

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        found = as_rows(select(self._function(x, *args, **kwargs), self._key), len(x))
        return found - 0.5 if found.shape[1] == 1 else found
