"""Examples that are made on another model."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyclever.adapter.model import Model
from pyclever.attacks.criterion import Criterion
from pyclever.attacks.generators import InputGenerators
from pyclever.attacks.pgd import constant_schedule, pgd, random_start
from pyclever.attacks.record import AttackRecord, Budget
from pyclever.threat.balls import Balls


def transfer(
    criterion: Criterion, balls: Balls, generators: InputGenerators, *, surrogate: Model, steps: int
) -> Tensor:
    """Momentum PGD on the surrogate, for all its steps. NaN, which is no valid point, where that has no gradients."""
    victim = criterion.victim.like(surrogate, balls)
    everyone = torch.arange(len(balls), device=balls.centers.device)
    logits = victim.logits(balls.centers, everyone)
    if criterion.victim.model.output.kind == "labels":  # It does not show how many classes it has.
        needed = int(
            (
                criterion.labels
                if criterion.target_classes is None
                else criterion.labels.maximum(criterion.target_classes)
            ).max()
        )
        if needed >= logits.shape[1]:
            raise ValueError(
                f"the surrogate has {logits.shape[1]} classes, but the attack needs its logit for class {needed}"
            )
    elif logits.shape != criterion.logits.shape:
        raise ValueError(
            f"the surrogate has {logits.shape[1]} classes, but the attacked model has {criterion.logits.shape[1]}"
        )
    other = replace(criterion, victim=victim, inputs=everyone, logits=logits, loss="ce", persistent=True)
    points = pgd(other, balls, random_start(balls, generators), rates=constant_schedule(steps), momentum=1.0)
    broken, flat = victim.faults()
    return points.masked_fill((broken | flat)[:, None], torch.nan)


def _model(name: str, value: Any) -> Any:
    if not callable(value) or isinstance(value, type):
        raise TypeError(f"{name} must be an nn.Module or a function from a batch to logits, got {value!r:.80}")
    return value


def _run(criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget, surrogate: Model) -> Tensor:
    return transfer(criterion, balls, generators, surrogate=surrogate, steps=budget.steps)


TRANSFER = AttackRecord(
    _run,
    "Momentum PGD on another model, the `surrogate`, which must accept the same inputs. The evaluated model is "
    "used only to classify the finished examples.",
    {"surrogate": (None, _model)},
    needs_gradients=False,
    needs_one_of={"surrogate": "model"},
    preparation="surrogate",
)
