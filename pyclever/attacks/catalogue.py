"""The attacks by name, and what "auto" stands for."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from pyclever.adapter.model import Model
from pyclever.attacks import temporal
from pyclever.attacks.apgd import apgd
from pyclever.attacks.criterion import Criterion, Loss
from pyclever.attacks.fmn import cleared
from pyclever.attacks.generators import InputGenerators
from pyclever.attacks.min_norm import nearest_example
from pyclever.attacks.nes import nes
from pyclever.attacks.pgd import constant_schedule, fgsm, pgd, random_start
from pyclever.attacks.square import square
from pyclever.attacks.ssim import ssim_attack
from pyclever.attacks.stadv import stadv
from pyclever.attacks.universal import transfer
from pyclever.layouts import time_axis
from pyclever.threat.balls import Balls
from pyclever.threat.flows import FLOW
from pyclever.threat.steps import furthest

_TARGET_CLASSES = 9  # Of targeted APGD, when any wrong class will do.
WITHOUT_GRADIENTS = ("square", "nes", "noise", "transfer")  # Of the model that is attacked.
FOR_VIDEOS = ("flicker", "sparse-frames")


@dataclass(frozen=True)
class Budget:
    steps: int
    queries: int
    restarts: int


Round = Callable[[Criterion, Balls, InputGenerators, Budget], Tensor]  # One try, which returns a point of each ball.


def _fgsm(criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget) -> Tensor:
    return fgsm(replace(criterion, loss="ce"), balls)


def _pgd(
    criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget, momentum: float = 0.0
) -> Tensor:
    rates = constant_schedule(budget.steps)
    return pgd(replace(criterion, loss="ce"), balls, random_start(balls, generators), rates=rates, momentum=momentum)


def _apgd(
    criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget, loss: Loss, rank: int | None = None
) -> Tensor:
    target_classes = (
        criterion.target_classes if rank is None or criterion.targeted else criterion.rivals(_TARGET_CLASSES)[:, rank]
    )
    return apgd(
        replace(criterion, loss=loss, target_classes=target_classes),
        balls,
        random_start(balls, generators),
        steps=budget.steps,
    )


def _fmn(criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget) -> Tensor:
    criterion = replace(criterion, persistent=False)
    return balls.project(
        cleared(criterion, balls, nearest_example(criterion, balls, generators, steps=budget.steps)[0])
    )


def _square(criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget) -> Tensor:
    model, queries = criterion.victim.model, max(1, budget.queries // criterion.victim.draws)
    if model.layout is None:
        return square(criterion, balls, generators, shape=model.shape, queries=queries)
    return temporal.shared_square(criterion, balls, generators, **_video(model, "square"), queries=queries)


def _nes(criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget, **options: Any) -> Tensor:
    model, queries = criterion.victim.model, budget.queries // criterion.victim.draws
    time = None if model.layout is None else model.layout.index("T")
    return nes(criterion, balls, generators, shape=model.shape, time=time, queries=queries, **options)


def _noise(criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget) -> Tensor:
    return furthest(balls, generators.uniform(balls.centers.shape[1]).to(balls.centers) - 0.5)


def _ssim(criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget) -> Tensor:
    return ssim_attack(criterion, balls, shape=criterion.victim.model.shape, steps=budget.steps)


def _stadv(
    criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget, smoothness: float
) -> Tensor:
    return stadv(replace(criterion, loss="ce"), balls, generators, steps=budget.steps, smoothness=smoothness)


def _flicker(
    criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget, smoothing: float
) -> Tensor:
    video = _video(criterion.victim.model, "flicker")
    return temporal.flicker(
        replace(criterion, loss="ce"), balls, generators, **video, steps=budget.steps, smoothing=smoothing
    )


def _sparse_frames(
    criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget, frames: int | None
) -> Tensor:
    video = _video(criterion.victim.model, "sparse-frames")
    frames = frames or max(1, video["shape"][video["time"]] // 4)
    return temporal.sparse_frames(replace(criterion, loss="ce"), balls, **video, steps=budget.steps, frames=frames)


def _universal(
    criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget, data: Any, perturbation: Tensor
) -> Tensor:
    return balls.project(balls.centers + perturbation.flatten().to(balls.centers))


def _transfer(
    criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget, surrogate: Model
) -> Tensor:
    return transfer(criterion, balls, generators, surrogate=surrogate, steps=budget.steps)


def _video(model: Model, name: str) -> dict[str, Any]:
    return {"shape": model.shape, "time": time_axis(model.shape, model.layout, f"the attack {name}")}


ATTACKS: dict[str, Callable[..., Tensor]] = {
    "fgsm": _fgsm,
    "pgd": _pgd,
    "momentum-pgd": partial(_pgd, momentum=1.0),
    "apgd-ce": partial(_apgd, loss="ce"),
    "apgd-dlr": partial(_apgd, loss="dlr"),
    "apgd-t": partial(_apgd, loss="dlr"),
    "fmn": _fmn,
    "square": _square,
    "nes": _nes,
    "noise": _noise,
    "ssim": _ssim,
    "stadv": _stadv,
    "flicker": _flicker,
    "sparse-frames": _sparse_frames,
    "universal": _universal,
    "transfer": _transfer,
}


def automatic(norm: float | str, *, random: bool) -> list[str]:
    if norm == FLOW:
        return ["stadv"]
    if random:  # A search that keeps each lucky draw learns nothing from noise.
        return ["apgd-ce", "apgd-dlr"]
    return ["apgd-ce", "apgd-t", "fmn", *(["square"] if norm in (2, math.inf) else [])]


def rounds(name: str, options: Mapping[str, Any], classes: int, budget: Budget, *, targeted: bool) -> Sequence[Round]:
    """The tries that make up an attack. Each gets the inputs that the ones before it left standing."""
    if name == "apgd-t" and not targeted:
        return [
            partial(_apgd, loss="dlr", rank=rank) for rank in range(min(_TARGET_CLASSES, classes - 1))
        ] * budget.restarts
    repeatable = name in ("fgsm", "fmn", "ssim", "sparse-frames", "universal")  # A second try would be the first again.
    return [partial(ATTACKS[name], **options)] * (1 if repeatable else budget.restarts)
