"""A user's function as a defence."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyclever.adapter.bpda import bypass
from pyclever.adapter.random_state import random_state_kept
from pyclever.errors import name_of

_DRAWS = 24  # A coin is noticed all but once in eight million times.


class UserDefence(nn.Module):
    """A few calls show whether the function is random, and whether its gradients are of use."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__()
        self.function, self.options, self.name = function, dict(options), name_of(function)
        self.random = False
        self._differentiable: bool | None = None

    def forward(self, x: Tensor) -> Tensor:
        self.examine(x)
        return self._call(x.clone()) if self._differentiable else bypass(self._call, x, x)

    def examine(self, x: Tensor) -> None:
        if self._differentiable is not None:
            return
        with random_state_kept(x.device, lambda: self.random), torch.inference_mode(False), torch.enable_grad():
            weights = torch.Generator().manual_seed(0)
            leaf = x[:1].detach().clone().requires_grad_()
            try:
                output = self._call(leaf.clone())
                weighted = output * torch.rand(output.shape, generator=weights, device="cpu").to(leaf)
                slope = torch.autograd.grad(weighted.sum(), leaf)[0]
                self._differentiable = bool(slope.isfinite().all() and slope.any())
            except (
                RuntimeError,
                TypeError,
                AttributeError,
            ):  # It leaves PyTorch. Any other fault shows again without gradients.
                self._differentiable = False
            with torch.no_grad():
                draws = (torch.as_tensor(self(leaf.detach())) for _ in range(_DRAWS))
                first = next(draws)
                self.random = any(not torch.allclose(first, other, equal_nan=True) for other in draws)

    def _call(self, x: Tensor) -> Any:
        return self.function(x, **self.options)
