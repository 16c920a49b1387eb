"""The stages for a classifier that abstains."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyclever.adapter.model import Model
from pyclever.attacks.apgd import apgd
from pyclever.attacks.criterion import Criterion
from pyclever.attacks.generators import InputGenerators
from pyclever.attacks.joint import Joint
from pyclever.attacks.pgd import cosine_schedule, pgd, random_start
from pyclever.attacks.stadv import stadv
from pyclever.attacks.victim import NO_CLASS, top_class
from pyclever.defences.shield.base import ABSTAIN, Shield
from pyclever.defences.shield.multi import MultiShield
from pyclever.evaluation.stages import InputBlock, Stage, direct, non_adaptive
from pyclever.evaluation.tracker import Tracker
from pyclever.threat.balls import Balls
from pyclever.threat.flows import Flows

_TARGET_CLASSES = 9
_NEARLY = 0.25  # A class is within reach if APGD leaves at most this share of its margin.


class _View(nn.Module):
    """Owns a shield, so that the adapter finds its weights and modes, and returns one of its outputs."""

    def __init__(self, shield: Shield, output: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.shield, self._output = shield, output

    def forward(self, x: Tensor) -> Tensor:
        return self._output(self.shield, x)


def _whole(shield: Shield, x: Tensor) -> Tensor:
    """Both outputs, so that randomness in either shows, and a column: 1 for a rejection, NaN for a fault."""
    logits, second = shield._outputs(x)
    scores = shield._scores(logits, second)
    verdict = shield._rejects(scores).to(logits).masked_fill(scores.isnan(), torch.nan)
    return torch.cat([logits, second.to(logits), verdict[:, None]], dim=1)


def _decide(outputs: Tensor) -> Tensor:
    classes, verdict = top_class(outputs[:, : outputs.shape[1] // 2]), outputs[:, -1]
    return classes.masked_fill(verdict == 1, ABSTAIN).masked_fill(verdict.isnan(), NO_CLASS)


@dataclass(frozen=True)
class Shielded:
    shield: Shield
    whole: Model
    classifier: Model
    detector: Model | None  # The second output, which only an adaptive attack sees.

    @classmethod
    def open(
        cls,
        shield: Shield,
        adapt: Callable[..., AbstractContextManager[Model]],
        stack: ExitStack,
        *,
        gradients: bool,
        adaptive: bool,
    ) -> "Shielded":
        whole = stack.enter_context(adapt(_View(shield, _whole), gradients=False))
        classifier = stack.enter_context(
            adapt(shield.classifier, gradients=gradients or adaptive, **({} if adaptive else {"transform": None}))
        )
        second = shield.aligner if isinstance(shield, MultiShield) else _View(shield, lambda one, x: one._outputs(x)[1])
        try:
            detector = replace(stack.enter_context(adapt(second)), probabilities=False) if adaptive else None
        except ValueError as error:
            raise ValueError(f"the adaptive attack cannot use the shield's detector: {error}") from error
        return cls(shield, replace(whole, probabilities=False), classifier, detector)

    def stages(self, block: InputBlock) -> dict[str, Stage]:
        """In the order in which they run. The last is the one that was asked for."""
        judge = partial(block.victim(self.whole).classes, decide=_decide)
        criterion = block.criterion(block.victim(self.classifier))
        stages = {"classifier": direct(block, criterion)}
        stages["non-adaptive"] = source = non_adaptive(block, criterion, stages["classifier"], judge)
        if self.detector is None:
            return stages
        second = block.criterion(block.victim(self.detector), criterion.target_classes)
        if not isinstance(self.shield, MultiShield):
            criterion = second  # Its own scores choose the class.
        elif not isinstance(block.balls, Flows):
            stages["aligner"] = _alone(block, replace(second, victim=block.victim(self.detector)))
        tracker = block.tracker(judge, criterion, source.tracker.clean)
        planned, alone = self._aims(criterion, second), stages["classifier"].tracker
        toward = partial(self._toward, block, tracker, alone, criterion, second)

        def toward_any_other_class_reached() -> None:
            unplanned = alone.broken & (alone.classes >= 0) & (alone.classes[:, None] != planned).all(1)
            toward(alone.classes.clamp(min=0), unplanned & (criterion.target_classes is None))

        attacks: list[Callable[[], None]] = [partial(tracker.adopt, source.tracker)]
        attacks += [
            *(partial(toward, target_classes, tracker.eligible) for target_classes in planned.T),
            toward_any_other_class_reached,
        ]
        return {
            **stages,
            "adaptive": Stage(
                tracker, attacks, [criterion.victim, second.victim] if criterion is not second else [criterion.victim]
            ),
        }

    def _aims(self, criterion: Criterion, second: Criterion) -> Tensor:
        """The wrong classes that both outputs, each on its own scale, like best."""
        if criterion.target_classes is not None:
            return criterion.target_classes[:, None]
        finite = (one.logits.nan_to_num(0.0, 0.0, 0.0) for one in (criterion, second))
        liking = sum((one - one.mean(1, keepdim=True)) / one.std(1, keepdim=True).clamp(min=1e-30) for one in finite)
        return replace(criterion, logits=torch.where(criterion.logits > -torch.inf, liking, -torch.inf)).rivals(
            _TARGET_CLASSES
        )

    def _toward(
        self,
        block: InputBlock,
        tracker: Tracker,
        alone: Tracker,
        criterion: Criterion,
        second: Criterion,
        target_classes: Tensor,
        among: Tensor,
    ) -> None:
        """`alone` is the tracker of the classifier alone."""
        aimed, budget, within = (
            replace(criterion, target_classes=target_classes, targeted=True),
            block.options.budget,
            tracker.standing & among,
        )

        def warp(inputs: Tensor, flows: Balls) -> Tensor:
            assert isinstance(flows, Flows)
            joint = Joint(aimed[inputs], second.victim, self._room, second.logits[inputs], flows.pixels, False)
            return stadv(
                joint, flows, InputGenerators.keyed(flows.inputs, block.options.seed, "joint"), steps=budget.steps
            )

        if isinstance(tracker.balls, Flows):
            tracker.attempt("joint-flow", warp, within)
            return
        reached = alone.classes == target_classes
        starts = torch.where(reached[:, None], alone.points, tracker.balls.centers)
        inputs = (within & ~reached).nonzero().flatten()
        if criterion is not second and len(inputs):
            # The aligner costs far more than the classifier, and is no use toward a class that is out of reach.
            balls = tracker.balls[inputs]
            starts[inputs] = apgd(aimed[inputs], balls, balls.centers, steps=max(100, budget.steps))
            before, after = (
                aimed[inputs].evaluate(points, gradient=False) for points in (balls.centers, starts[inputs])
            )
            within[inputs] = after.won | (after.value >= _NEARLY * before.value)

        def attack(orthogonal: bool, restart: int, inputs: Tensor, balls: Balls) -> Tensor:
            start = starts[inputs] if orthogonal else balls.centers
            if restart:
                start = random_start(
                    balls, InputGenerators.keyed(balls.centers, block.options.seed, f"joint {orthogonal} {restart}")
                )
            joint = Joint(aimed[inputs], second.victim, self._room, second.logits[inputs], balls, orthogonal)
            return pgd(joint, balls, start, rates=cosine_schedule(budget.steps), momentum=0.0 if orthogonal else 0.5)

        for restart in range(budget.restarts):
            tracker.attempt("joint-balanced", partial(attack, False, restart), within)
            tracker.attempt("joint-orthogonal", partial(attack, True, restart), within)

    def _room(self, second: Tensor) -> Tensor:
        return self.shield.threshold - self.shield._costs(second)


def _alone(block: InputBlock, criterion: Criterion) -> Stage:
    """PGD on the aligner's margin, as a classifier of its own."""
    tracker, rates = (
        block.tracker(criterion.victim.classes, criterion, None if criterion.random else top_class(criterion.logits)),
        cosine_schedule(block.options.budget.steps),
    )
    return Stage(
        tracker,
        [
            partial(
                tracker.attempt, "pgd", lambda inputs, balls: pgd(criterion[inputs], balls, balls.centers, rates=rates)
            )
        ],
        [criterion.victim],
    )
