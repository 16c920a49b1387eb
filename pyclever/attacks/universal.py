"""Attacks whose perturbation is made elsewhere: on other inputs, or on another model."""

from dataclasses import replace

import torch
from torch import Tensor

from pyclever.adapter.model import Model
from pyclever.attacks.criterion import Goal
from pyclever.attacks.generators import Dice
from pyclever.attacks.pgd import cooling, pgd, random_start, travelling
from pyclever.attacks.reparameterised import shared_offsets
from pyclever.threat.balls import Balls
from pyclever.threat.steps import stride, unit

_BATCH, _ELEMENTS = 64, 2**23  # The most inputs behind one step of a universal perturbation.


def universal(goal: Goal, balls: Balls, *, steps: int, seed: int) -> Tensor:
    """One offset (size,) for all the inputs, by ascent on batches (after Shafahi et al. 2020, arXiv 1811.11304).

    Every input that is not yet fooled pulls equally hard, and one that is fooled a tenth as hard.
    """
    space = shared_offsets(balls[:1], balls.centers.shape[1:])
    offset, velocity, generator = space.centers, space.centers, torch.Generator().manual_seed(seed)
    for rate in cooling(steps):
        order = torch.randperm(len(balls), generator=generator, device="cpu").to(offset.device)
        rows = order[: max(1, min(_BATCH, _ELEMENTS // offset.numel()))]
        reading = goal[rows].read(balls.clip(balls.centers[rows] + offset), gradient=True)
        pull = (unit(reading.gradient) * (1 - 0.9 * reading.won[:, None].to(offset))).sum(0, keepdim=True)
        velocity = 0.9 * velocity + unit(pull)
        offset = space.project(offset + rate * stride(space, offset, velocity))
    if not offset.any() and balls.radii[0] > 0:
        raise ValueError("no universal perturbation can be fitted: the model's gradients are all zero or not finite")
    return offset[0]


def transfer(goal: Goal, balls: Balls, dice: Dice, *, surrogate: Model, steps: int) -> Tensor:
    """Momentum PGD on the surrogate, for all its steps. NaN, which is no valid point, where that has no gradients."""
    victim = goal.victim.like(surrogate, balls.centers)
    logits = victim.logits(balls.centers)
    if goal.victim.model.output.kind == "labels":  # It does not show how many classes it has.
        needed = int((goal.labels if goal.aims is None else goal.labels.maximum(goal.aims)).max())
        if needed >= logits.shape[1]:
            raise ValueError(f"the surrogate has {logits.shape[1]} classes, and the attack needs class {needed}")
    elif logits.shape != goal.logits.shape:
        raise ValueError(f"the surrogate has {logits.shape[1]} classes, and the model {goal.logits.shape[1]}")
    everyone = torch.arange(len(balls), device=logits.device)
    other = replace(goal, victim=victim, inputs=everyone, logits=logits, loss="ce", persistent=True)
    points = pgd(other, balls, random_start(balls, dice), rates=travelling(steps), momentum=1.0)
    broken, flat = victim.faults()
    return points.masked_fill((broken | flat)[:, None], torch.nan)
