"""The trials that one block of inputs goes through."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyclever.adapter.model import Model
from pyclever.attacks.catalogue import Effort
from pyclever.attacks.criterion import Goal, pick
from pyclever.attacks.victim import Victim
from pyclever.evaluation.plans import Planned, attempts
from pyclever.evaluation.tracker import Attempt, Trial
from pyclever.threat.balls import Balls, balls_around
from pyclever.threat.bounds import Bounds
from pyclever.threat.flows import FLOW, Flows
from pyclever.threat.targets import choose_rivals


@dataclass(frozen=True)
class Options:
    """The checked arguments of evaluate()."""

    attacks: Sequence[Planned]
    norm: Any  # A number, or FLOW.
    eps: list[float]  # Rising.
    target: str | int | list[int] | None
    bounds: Bounds
    seed: int
    effort: Effort
    eot: int
    chunk: int | None
    keep_adversarial: bool
    eight_bit: bool

    def threat_around(self, model: Model, x: Tensor) -> Balls:
        """Of radius 0."""
        balls = balls_around(model.centers(x), 0.0, self.bounds, 2.0 if self.norm == FLOW else self.norm)
        balls = replace(balls, eight_bit=self.eight_bit)
        return Flows.around(balls, model.shape, model.layout) if self.norm == FLOW else balls


@dataclass(frozen=True)
class Block:
    balls: Balls
    labels: Tensor
    target: str | int | list[int] | None
    options: Options

    def victim(self, model: Model) -> Victim:
        return Victim(model, self.balls.inputs, eot=self.options.eot, chunk=self.options.chunk, seed=self.options.seed)

    def goal(self, victim: Victim, targets: Tensor | None = None) -> Goal:
        """A named target is chosen by this victim's logits, unless `targets` has it already."""
        logits = victim.logits(self.balls.inputs)
        if self.labels.max() >= logits.shape[1]:
            raise ValueError(
                f"y holds the label {self.labels.max()}, but the model's classes are 0 to {logits.shape[1] - 1}"
            )
        if self.target is not None and targets is None:
            targets = choose_rivals(self.target, logits.cpu(), self.balls.inputs, self.options.seed)[1].to(
                logits.device
            )
            # A masked class cannot be reached. Like the label itself, it is no usable target.
            targets = torch.where(pick(logits, targets.clamp(min=0)) == -torch.inf, self.labels, targets)
        inputs = torch.arange(len(logits), device=logits.device)
        return Goal(victim, inputs, self.labels, logits, targets, targeted=targets is not None)

    def trial(self, judge: Callable[[Tensor], Tensor], goal: Goal, clean: Tensor | None = None) -> Trial:
        targets = torch.full_like(self.labels, -1) if goal.aims is None else goal.aims
        return Trial(self.balls, judge, self.labels, targets, judge(self.balls.inputs) if clean is None else clean)


@dataclass(frozen=True)
class Stage:
    """At each eps, the moves are made in order. The victims are those whose faults void the trial."""

    trial: Trial
    moves: Sequence[Callable[[], None]]
    victims: Sequence[Victim]


def direct(block: Block, goal: Goal) -> Stage:
    """The attacks on the model that also judges them."""
    trial, options = block.trial(goal.victim.classes, goal), block.options
    plan = attempts(options.attacks, goal, options.effort, options.seed)
    return Stage(trial, [partial(trial.attempt, name, attempt) for name, attempt in plan], [goal.victim])


def behind_defence(block: Block, defended: Model, bare: Model, unaware: Sequence[Planned], *, adaptive: bool) -> Stage:
    """The attacks through the defence if they are adaptive, and then the `unaware` ones on the bare model."""
    options, judge = block.options, block.victim(defended)
    goal = block.goal(block.victim(bare))  # Its logits choose the targets, which are then the same for any defence.
    trial, victims = block.trial(judge.classes, goal), [goal.victim]
    plan: list[tuple[str, Attempt]] = []
    if adaptive:
        plan += attempts(options.attacks, block.goal(judge, goal.aims), options.effort, options.seed)
        victims.append(judge)
    for name, attempt in attempts(unaware, replace(goal, persistent=True), options.effort, options.seed):
        plan.append((f"{name}, blind" if adaptive else name, attempt))
    return Stage(trial, [partial(trial.attempt, name, attempt) for name, attempt in plan], victims)


def blind(block: Block, goal: Goal, source: Stage, judge: Callable[[Tensor], Tensor]) -> Stage:
    """The examples of a stage that knew nothing of a shield, put to the shield."""
    trial, earlier = block.trial(judge, goal), torch.zeros_like(source.trial.broken)

    def move() -> None:
        trial.transfer(source.trial, ~earlier)
        # The source keeps its examples from a smaller eps, which would let the defence off lightly at this one.
        if (again := earlier & trial.standing).any():
            fresh = direct(block, goal)
            fresh.trial.widen(trial.balls.radii[0].item())
            fresh.trial.eligible &= again
            for attack in fresh.moves:
                attack()
            trial.transfer(fresh.trial, again)
        earlier.copy_(source.trial.broken)

    return Stage(trial, [move], source.victims)
