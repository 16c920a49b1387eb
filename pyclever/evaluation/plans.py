"""Which attempts are made on a block of inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyclever.adapter.model import Model
from pyclever.adapter.random_state import seeded
from pyclever.attacks.api import Attack
from pyclever.attacks.catalogue import WITHOUT_GRADIENTS, Budget, Round, automatic, rounds
from pyclever.attacks.criterion import Criterion
from pyclever.attacks.generators import InputGenerators
from pyclever.errors import name_of
from pyclever.evaluation.tracker import Attempt
from pyclever.threat.balls import Balls
from pyclever.threat.flows import FLOW

Planned = Attack | Callable[..., Any]
# Those that an adaptive attacker also tries without the defence. The others have a budget, or nothing to repeat.
_NOT_REPEATED = (*WITHOUT_GRADIENTS, "universal")


def parse_attacks(attack: Any, norm: float | str) -> list[Planned]:
    listed = attack if isinstance(attack, list | tuple) else [attack]
    attacks = [one if isinstance(one, Attack) or callable(one) else Attack(one) for one in listed]
    if not attacks:
        raise ValueError("attack is an empty list, and no attack would pass for robustness")
    for one in attacks:
        name = one.name if isinstance(one, Attack) else None
        if name == "square" and norm == 1:
            raise ValueError('the Square attack is for L2 and Linf. In L1, use "auto", "fmn" or an APGD attack.')
        if name == "stadv" and norm != FLOW:
            raise ValueError('the attack stadv has a threat model of its own: pass norm="flow", with eps in pixels')
        if norm == FLOW and name not in ("auto", "stadv", "noise"):
            raise ValueError(f'with norm="flow" the attack must be "stadv" or "noise", got {name_of(one)}')
    return attacks


def needs_gradients(attacks: Sequence[Planned]) -> bool:
    return any(isinstance(one, Attack) and one.name not in WITHOUT_GRADIENTS for one in attacks)


def repeated_non_adaptively(attacks: Sequence[Planned]) -> list[Planned]:
    return [one for one in attacks if not (isinstance(one, Attack) and one.name in _NOT_REPEATED)]


def spelt_out(attacks: Sequence[Planned], norm: float | str, model: Model) -> list[Planned]:
    auto = [Attack(name) for name in automatic(norm, random=model.random)]
    return [part for one in attacks for part in (auto if isinstance(one, Attack) and one.name == "auto" else [one])]


def attempts(
    attacks: Sequence[Planned], criterion: Criterion, budget: Budget, seed: int
) -> Iterator[tuple[str, Attempt]]:
    def built_in(one: Round, purpose: str, inputs: Tensor, balls: Balls) -> Tensor:
        return one(criterion[inputs], balls, InputGenerators.keyed(balls.inputs, seed, purpose), budget)

    for attack in attacks:
        if isinstance(attack, Attack):
            tries = rounds(attack.name, attack.options, criterion.logits.shape[1], budget, targeted=criterion.targeted)
            for number, one in enumerate(tries):
                yield attack.name, partial(built_in, one, f"{attack.name} {number}")
        else:
            yield name_of(attack), partial(_users, attack, criterion, seed)


class _View(nn.Module):
    """The model, with its transform and its defence, as the module that other libraries' attacks expect."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self._model(x)


def _users(attack: Callable[..., Any], criterion: Criterion, seed: int, inputs: Tensor, balls: Balls) -> Tensor:
    model, criterion = criterion.victim.model, criterion[inputs]
    x = model.take(balls.centers.view(-1, *model.shape))
    classes = criterion.labels if criterion.target_classes is None else criterion.target_classes
    try:
        # The attack may draw from the global generators. A random model's are already keyed by its input.
        with nullcontext() if model.random else seeded(seed, model.device):
            found = attack(_View(model), x, classes.clone(), balls.radii[0].item())
    except Exception as error:
        error.add_note(f"The attack {name_of(attack)} was called with (model, x, y, eps), and failed.")
        raise
    if not isinstance(found, Tensor | np.ndarray):
        raise TypeError(f"the attack {name_of(attack)} must return the examples, but returned {type(found).__name__}")
    if found.shape != x.shape:
        raise ValueError(f"the attack {name_of(attack)} returned shape {tuple(found.shape)} for x of {tuple(x.shape)}")
    return torch.as_tensor(found).detach().to(balls.centers).flatten(1)
