"""What an attack maximises, and the bookkeeping that lets finished inputs leave the batch."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor

from pyclever.threat.balls import Balls


@dataclass(frozen=True)
class LossAndGradient:
    value: Tensor  # (inputs,) -inf where the model gave no number.
    won: Tensor  # (inputs,) The point is an example, by more than rounding.
    gradient: Tensor  # (inputs, size), finite; or (inputs, 0) if it was not asked for.


class Objective(Protocol):
    @property
    def random(self) -> bool:
        """Whether a win may be luck, so that the search should go on."""

    def __getitem__(self, inputs: Tensor) -> "Objective": ...

    def evaluate(self, points: Tensor, *, gradient: bool) -> LossAndGradient: ...


class Search(SimpleNamespace):
    """An attack's state. Every attribute has a row for each input that is still under attack."""

    objective: Objective
    balls: Balls
    best: Tensor  # The points to return.
    best_value: Tensor

    def __init__(self, objective: Objective, balls: Balls, **state: Any) -> None:
        lowest = torch.full_like(balls.radii, -torch.inf)
        super().__init__(objective=objective, balls=balls, best=balls.centers.clone(), best_value=lowest, **state)
        self.rows = torch.arange(len(balls), device=balls.centers.device)
        self._result = balls.centers.clone()

    def __len__(self) -> int:
        return len(self.rows)

    def visit(self, points: Tensor, *, gradient: bool) -> None:
        """Read the objective into `value`, `gradient` and `improved`, keep the best points, and retire the winners."""
        measured = self.objective.evaluate(points, gradient=gradient)
        won = measured.won & (not self.objective.random)
        self.points, self.value, self.gradient = points, measured.value, measured.gradient
        self.improved = (measured.value > self.best_value) | won
        self.best = torch.where(self.improved[:, None], points, self.best)
        self.best_value = torch.where(self.improved, measured.value, self.best_value)
        self.retire(won)

    def retire(self, finished: Tensor) -> None:
        if finished.any():
            self._result[self.rows[finished]] = self.best[finished]
            left = (~finished).nonzero().flatten()
            vars(self).update({name: value[left] for name, value in vars(self).items() if name != "_result"})

    def result(self) -> Tensor:
        return self._result.index_copy(0, self.rows, self.best)
