"""Attacks whose perturbation is made elsewhere: on other inputs, or on another model."""

from dataclasses import replace

import torch
from torch import Tensor

from pyclever.adapter.model import Model
from pyclever.attacks.criterion import Criterion
from pyclever.attacks.generators import InputGenerators
from pyclever.attacks.pgd import constant_schedule, cosine_schedule, pgd, random_start
from pyclever.attacks.reparameterised import shared_offsets
from pyclever.threat.balls import Balls
from pyclever.threat.steps import steepest_step, unit

_BATCH, _ELEMENTS = 64, 2**23  # The most inputs behind one step of a universal perturbation.


def universal(criterion: Criterion, balls: Balls, *, steps: int, seed: int) -> Tensor:
    """One offset (size,) for all the inputs, by ascent on batches (after Shafahi et al. 2020, arXiv 1811.11304).

    Every input that is not yet fooled pulls equally hard, and one that is fooled a tenth as hard.
    """
    space = shared_offsets(balls[:1], balls.centers.shape[1:])
    offset, velocity, generator = space.centers, space.centers, torch.Generator().manual_seed(seed)
    for rate in cosine_schedule(steps):
        order = torch.randperm(len(balls), generator=generator, device="cpu").to(offset.device)
        rows = order[: max(1, min(_BATCH, _ELEMENTS // offset.numel()))]
        measured = criterion[rows].evaluate(balls.clip(balls.centers[rows] + offset), gradient=True)
        pull = (unit(measured.gradient) * (1 - 0.9 * measured.won[:, None].to(offset))).sum(0, keepdim=True)
        velocity = 0.9 * velocity + unit(pull)
        offset = space.project(offset + rate * steepest_step(space, offset, velocity))
    if not offset.any() and balls.radii[0] > 0:
        raise ValueError("no universal perturbation can be fitted: the model's gradients are all zero or not finite")
    return offset[0]


def transfer(
    criterion: Criterion, balls: Balls, generators: InputGenerators, *, surrogate: Model, steps: int
) -> Tensor:
    """Momentum PGD on the surrogate, for all its steps. NaN, which is no valid point, where that has no gradients."""
    victim = criterion.victim.like(surrogate, balls.centers)
    logits = victim.logits(balls.centers)
    if criterion.victim.model.output.kind == "labels":  # It does not show how many classes it has.
        needed = int(
            (
                criterion.labels
                if criterion.target_classes is None
                else criterion.labels.maximum(criterion.target_classes)
            ).max()
        )
        if needed >= logits.shape[1]:
            raise ValueError(f"the surrogate has {logits.shape[1]} classes, and the attack needs class {needed}")
    elif logits.shape != criterion.logits.shape:
        raise ValueError(f"the surrogate has {logits.shape[1]} classes, and the model {criterion.logits.shape[1]}")
    everyone = torch.arange(len(balls), device=logits.device)
    other = replace(criterion, victim=victim, inputs=everyone, logits=logits, loss="ce", persistent=True)
    points = pgd(other, balls, random_start(balls, generators), rates=constant_schedule(steps), momentum=1.0)
    broken, flat = victim.faults()
    return points.masked_fill((broken | flat)[:, None], torch.nan)
