"""Training for the suites' small networks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


def trained(
    build: Callable[[], nn.Module], x: Tensor, y: Tensor, *, epochs: int, eps: float = 0.0, seed: int = 0
) -> nn.Module:
    """Seeded and on one thread, since a suite resumes only with the very weights that it began with."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            model = build()
            batches = [batch for _ in range(epochs) for batch in torch.randperm(len(x)).split(64)]
            optimiser = torch.optim.Adam(model.parameters())
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=len(batches))
            for step, batch in enumerate(batches):
                size = eps * min(1, 3 * step / len(batches))  # Full-size examples from the start can stall it.
                inputs = perturbed(model, x[batch], y[batch], size) if size else x[batch]
                optimiser.zero_grad()
                cross_entropy(model(inputs), y[batch]).backward()
                optimiser.step()
                schedule.step()
    finally:
        torch.set_num_threads(threads)
    return model.eval()


def perturbed(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """One signed step from a random start (Wong et al. 2020, arXiv 2001.03994)."""
    lower, upper = (x - eps).clamp(min=0), (x + eps).clamp(max=1)
    start = torch.lerp(lower, upper, torch.rand_like(x)).requires_grad_()
    (gradient,) = torch.autograd.grad(cross_entropy(model(start), y), start)
    return (start.detach() + 1.25 * eps * gradient.sign()).clamp(lower, upper)
