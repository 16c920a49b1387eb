"""What users would run without pyclever."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyclever.adapter.chunks import is_out_of_memory


def plain_loop(
    model: Callable[[Tensor], Tensor], points: Tensor, predicted: int, rivals: Sequence[int], chunk: int
) -> Tensor:
    """One batched forward pass and one autograd.grad a rival, on points that were drawn beforehand."""
    largest = []
    for part in points.split(chunk):
        leaf = part.detach().requires_grad_()
        logits = model(leaf)
        for rival in rivals:
            margin = (logits[:, predicted] - logits[:, rival]).sum()
            gradient = torch.autograd.grad(margin, leaf, retain_graph=True)[0]
            largest.append(torch.linalg.vector_norm(gradient, dim=tuple(range(1, leaf.ndim))).max())
    return torch.stack(largest).cpu()


def best_plain_loop(
    model: Callable[[Tensor], Tensor], single: Tensor, rivals: Sequence[int], seconds: float
) -> tuple[float, int]:
    """The loop's least time for a point near one input, with class 0 as the prediction, and the chunk that gave it.

    The chunk doubles until that stops helping, fills the memory, or makes a pass take longer than `seconds`.
    """
    times: dict[int, float] = {}
    chunk = 16
    while chunk <= 2**17 and chunk <= 8 * min(times, key=times.__getitem__, default=chunk):
        try:
            points = (single + 0.01 * torch.randn(2 * chunk, *single.shape, device=single.device)).clamp_(0, 1)
            taken = min(_seconds(plain_loop, model, points, 0, rivals, chunk) for _ in range(2))
        except RuntimeError as error:
            if not times or not is_out_of_memory(error):
                raise
            break
        times[chunk], chunk = taken / len(points), 2 * chunk
        if taken > seconds:
            break
    return min((taken, size) for size, taken in times.items())


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began
