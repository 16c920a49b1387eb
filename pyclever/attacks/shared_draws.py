"""A random model on a batch in which every point gets the same draws, which are those that it would get alone."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pyclever.adapter.chunks import Chunked, is_out_of_memory
from pyclever.adapter.random_state import seed_generators

Run = Callable[[Tensor], Tensor]  # From flat points to outputs.


class SharedDraws(Chunked):
    """`copies` draws of one point share a call of the model. The points share it too, if the model runs under vmap."""

    def __init__(self, run: Run, point: Tensor, *, copies: int, chunk: int, seed: int) -> None:
        self._run, self._copies, self._seed = run, min(copies, chunk), seed
        self.chunk = chunk // self._copies
        self.calls = 0  # Decides the draws. It must not depend on which inputs there are.
        self._vectorised = self._runs_under_vmap(point)

    def mean(self, count: int, draws: int, measure: Callable[[slice, Run, int], Tensor], *, vectorise: bool) -> Tensor:
        """measure(part, run, copies) sums over the copies, and `run` gives each point's copies in adjacent rows."""
        self.calls += 1

        def summed(part: slice) -> Tensor:
            total: Tensor | int = 0
            for done in range(0, draws, self._copies):
                copies, seed = min(self._copies, draws - done), hash((self._seed, self.calls, done)) % 2**64
                total = total + measure(part, partial(self._outputs, copies, seed, vectorise), copies)
            return torch.as_tensor(total)

        return self.in_parts(count, summed) / draws

    def halve(self, error: Exception, held: int) -> None:
        if held == 1 < self._copies and is_out_of_memory(error):
            self._copies //= 2
        else:
            super().halve(error, held)

    def _outputs(self, copies: int, seed: int, vectorise: bool, points: Tensor) -> Tensor:
        if vectorise and self._vectorised and len(points) > 1:
            try:
                return self._together(copies, seed, points)
            except Exception as error:  # A branch that the trial did not draw. Taken singly, the result is the same.
                if is_out_of_memory(error):
                    raise
                self._vectorised = False
        return torch.cat([self._alone(copies, seed, point) for point in points])

    def _alone(self, copies: int, seed: int, point: Tensor) -> Tensor:
        seed_generators(seed, point.device)
        return self._run(point.repeat(copies, 1))

    def _together(self, copies: int, seed: int, points: Tensor) -> Tensor:
        return torch.vmap(partial(self._alone, copies, seed), randomness="same")(points).flatten(0, 1)

    def _runs_under_vmap(self, point: Tensor) -> bool:
        """And draws there as it does alone. A warning means an operation that vmap runs in a slow loop."""
        copies = min(self._copies, 2)
        with torch.no_grad():
            alone = self._alone(copies, 0, point)
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "There is a performance drop")
                    together = self._together(copies, 0, point.expand(2, -1))
            except Exception:  # Control flow on values, NumPy and the like.
                return False
        return torch.allclose(together[copies:], alone, atol=1e-4 * alone.nan_to_num(0.0, 0.0, 0.0).abs().max().item())
