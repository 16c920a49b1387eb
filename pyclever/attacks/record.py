"""What the rest of the library knows of a built-in attack."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from torch import Tensor

from pyclever.arguments import OptionTable
from pyclever.attacks.criterion import Criterion
from pyclever.attacks.generators import InputGenerators
from pyclever.threat.balls import Balls

LP_NORMS = (1.0, 2.0, math.inf)


@dataclass(frozen=True)
class Budget:
    steps: int
    queries: int
    restarts: int


Round = Callable[[Criterion, Balls, InputGenerators, Budget], Tensor]  # One try, which returns a point of each ball.


@dataclass(frozen=True)
class AttackRecord:
    run: Callable[..., Tensor]  # A Round that also takes the options.
    summary: str  # Its line in docs/attacks.md.
    options: OptionTable = field(default_factory=dict)
    norms: Sequence[float | str] = LP_NORMS
    budget: Literal["steps", "queries"] | None = "steps"  # The argument that limits its work.
    needs_gradients: bool = True  # Of the model that is attacked.
    needs_video: bool = False
    random: bool = True  # So that a restart is a new try.
    needs_one_of: Mapping[str, str] = field(default_factory=dict)  # Options that it cannot do without, with examples.
    preparation: Literal["surrogate", "perturbation"] | None = None  # What evaluation/preparing.py makes ready for it.
    # From the number of classes and whether it is targeted, to further arguments for each of its rounds.
    variants: Callable[[int, bool], Sequence[Mapping[str, Any]]] = lambda classes, targeted: [{}]

    def rounds(self, options: Mapping[str, Any], classes: int, budget: Budget, *, targeted: bool) -> list[Round]:
        """Each round gets the inputs that the ones before it left standing."""
        once: list[Round] = [partial(self.run, **options, **more) for more in self.variants(classes, targeted)]
        return once * (budget.restarts if self.random else 1)
