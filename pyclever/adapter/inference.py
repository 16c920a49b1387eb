from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyclever.adapter.nesting import swap


class OrdinaryTensors(TorchFunctionMode):
    """Runs a function that captured tensors made in inference mode, which autograd refuses, on copies of them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self._function(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        args, kwargs = swap((args, kwargs or {}), Tensor, lambda t: t.detach().clone() if t.is_inference() else t)
        return func(*args, **kwargs or {})
