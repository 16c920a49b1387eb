"""A whole call: every block of inputs, through every stage, at every eps."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyclever.adapter.model import Model
from pyclever.adapter.session import warn_if_widened
from pyclever.attacks.blocks import blocks
from pyclever.errors import warn
from pyclever.evaluation.outcomes import Outcomes
from pyclever.evaluation.stages import Block, Options, Stage


def campaign(
    model: Model,
    stages_of: Callable[[Block], dict[str, Stage]],
    x: Tensor,
    labels: Tensor,
    options: Options,
    advance: Callable[[float], object],
) -> dict[str, Outcomes]:
    outcomes: dict[str, Outcomes] = {}
    for rows in blocks(model, x, options.seed):
        balls = options.threat_around(model, x[rows])
        target = options.target[rows] if isinstance(options.target, list) else options.target
        stages = stages_of(Block(balls, labels[rows].to(model.device), target, options))
        outcomes = outcomes or {
            name: Outcomes(labels, options.eps, model, keep=options.keep_adversarial) for name in stages
        }
        share = len(balls) / len(options.eps) / sum(len(stage.moves) for stage in stages.values())
        for column, eps in enumerate(options.eps):
            for victim in (victim for stage in stages.values() for victim in stage.victims):
                victim.forget_faults()
            for name, stage in stages.items():
                stage.trial.widen(eps)
                for victim in stage.victims if balls.eight_bit else ():
                    victim.balls = stage.trial.balls
                for move in stage.moves:
                    if eps > 0:
                        move()
                    advance(share)
                outcomes[name].record(rows, column, stage.trial, stage.victims)
    return outcomes


def warn_of(model: Model, options: Options) -> None:
    if model.random:
        warn(
            f"The model's outputs differ between two calls on the same input.{model.hint} Gradients are averaged over "
            f"{options.eot} draws, and its class is a vote. If that is not intended, call .eval() on its modules."
        )
    if model.probabilities:
        warn(
            "The model's outputs look like probabilities. A saturated softmax or sigmoid hides gradients from the "
            "attacks: pass a model that returns logits."
        )
    warn_if_widened(model)
    width, eps = options.bounds.width(), options.eps[-1]
    if options.norm == torch.inf and width is not None and eps > width:
        warn(f"eps={eps:g} is wider than the bounds, so it allows any input. Did you mean {eps:g}/255?")
