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
from pyclever.attacks.criterion import Goal, Loss
from pyclever.attacks.fmn import cleared
from pyclever.attacks.generators import Dice
from pyclever.attacks.min_norm import nearest
from pyclever.attacks.nes import nes
from pyclever.attacks.pgd import fgsm, pgd, random_start, travelling
from pyclever.attacks.square import square
from pyclever.attacks.ssim import unnoticed
from pyclever.attacks.stadv import stadv
from pyclever.attacks.universal import transfer
from pyclever.layouts import time_axis
from pyclever.threat.balls import Balls
from pyclever.threat.flows import FLOW
from pyclever.threat.steps import furthest

_AIMS = 9  # Of targeted APGD, when any wrong class will do.
WITHOUT_GRADIENTS = ("square", "nes", "noise", "transfer")  # Of the model that is attacked.
FOR_VIDEOS = ("flicker", "sparse-frames")


@dataclass(frozen=True)
class Effort:
    steps: int
    queries: int
    restarts: int


Round = Callable[[Goal, Balls, Dice, Effort], Tensor]  # One try, which returns a point of each ball.


def _fgsm(goal: Goal, balls: Balls, dice: Dice, effort: Effort) -> Tensor:
    return fgsm(replace(goal, loss="ce"), balls)


def _pgd(goal: Goal, balls: Balls, dice: Dice, effort: Effort, momentum: float = 0.0) -> Tensor:
    rates = travelling(effort.steps)
    return pgd(replace(goal, loss="ce"), balls, random_start(balls, dice), rates=rates, momentum=momentum)


def _apgd(goal: Goal, balls: Balls, dice: Dice, effort: Effort, loss: Loss, rank: int | None = None) -> Tensor:
    aims = goal.aims if rank is None or goal.targeted else goal.rivals(_AIMS)[:, rank]
    return apgd(replace(goal, loss=loss, aims=aims), balls, random_start(balls, dice), steps=effort.steps)


def _fmn(goal: Goal, balls: Balls, dice: Dice, effort: Effort) -> Tensor:
    goal = replace(goal, persistent=False)
    return balls.project(cleared(goal, balls, nearest(goal, balls, dice, steps=effort.steps)[0]))


def _square(goal: Goal, balls: Balls, dice: Dice, effort: Effort) -> Tensor:
    model, queries = goal.victim.model, max(1, effort.queries // goal.victim.draws)
    if model.layout is None:
        return square(goal, balls, dice, shape=model.shape, queries=queries)
    return temporal.shared_square(goal, balls, dice, **_video(model, "square"), queries=queries)


def _nes(goal: Goal, balls: Balls, dice: Dice, effort: Effort, **options: Any) -> Tensor:
    model, queries = goal.victim.model, effort.queries // goal.victim.draws
    time = None if model.layout is None else model.layout.index("T")
    return nes(goal, balls, dice, shape=model.shape, time=time, queries=queries, **options)


def _noise(goal: Goal, balls: Balls, dice: Dice, effort: Effort) -> Tensor:
    return furthest(balls, dice.uniform(balls.centers.shape[1]).to(balls.centers) - 0.5)


def _ssim(goal: Goal, balls: Balls, dice: Dice, effort: Effort) -> Tensor:
    return unnoticed(goal, balls, shape=goal.victim.model.shape, steps=effort.steps)


def _stadv(goal: Goal, balls: Balls, dice: Dice, effort: Effort, smoothness: float) -> Tensor:
    return stadv(replace(goal, loss="ce"), balls, dice, steps=effort.steps, smoothness=smoothness)


def _flicker(goal: Goal, balls: Balls, dice: Dice, effort: Effort, smoothing: float) -> Tensor:
    video = _video(goal.victim.model, "flicker")
    return temporal.flicker(replace(goal, loss="ce"), balls, dice, **video, steps=effort.steps, smoothing=smoothing)


def _sparse_frames(goal: Goal, balls: Balls, dice: Dice, effort: Effort, frames: int | None) -> Tensor:
    video = _video(goal.victim.model, "sparse-frames")
    frames = frames or max(1, video["shape"][video["time"]] // 4)
    return temporal.sparse_frames(replace(goal, loss="ce"), balls, **video, steps=effort.steps, frames=frames)


def _universal(goal: Goal, balls: Balls, dice: Dice, effort: Effort, data: Any, perturbation: Tensor) -> Tensor:
    return balls.project(balls.centers + perturbation.flatten().to(balls.centers))


def _transfer(goal: Goal, balls: Balls, dice: Dice, effort: Effort, surrogate: Model) -> Tensor:
    return transfer(goal, balls, dice, surrogate=surrogate, steps=effort.steps)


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


def rounds(name: str, options: Mapping[str, Any], classes: int, effort: Effort, *, targeted: bool) -> Sequence[Round]:
    """The tries that make up an attack. Each gets the inputs that the ones before it left standing."""
    if name == "apgd-t" and not targeted:
        return [partial(_apgd, loss="dlr", rank=rank) for rank in range(min(_AIMS, classes - 1))] * effort.restarts
    repeatable = name in ("fgsm", "fmn", "ssim", "sparse-frames", "universal")  # A second try would be the first again.
    return [partial(ATTACKS[name], **options)] * (1 if repeatable else effort.restarts)
