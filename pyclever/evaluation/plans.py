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
from pyclever.attacks.api import AUTO, Attack, automatic, require_norm
from pyclever.attacks.criterion import Criterion
from pyclever.attacks.generators import InputGenerators
from pyclever.attacks.record import AttackRecord, Budget, Round
from pyclever.attacks.registry import ATTACKS
from pyclever.errors import name_of
from pyclever.evaluation.tracker import Attempt
from pyclever.threat.balls import Balls

Planned = Attack | Callable[..., Any]


def parse_attacks(attack: Any, norm: float | str) -> list[Planned]:
    listed = attack if isinstance(attack, list | tuple) else [attack]
    attacks = [one if isinstance(one, Attack) or callable(one) else Attack(one) for one in listed]
    if not attacks:
        raise ValueError("attack is an empty list, and no attack would pass for robustness")
    for one in attacks:
        require_norm(one.name if isinstance(one, Attack) else one, norm)
    return attacks


def record_of(attack: Planned) -> AttackRecord | None:
    """None for "auto" and for the user's function."""
    return ATTACKS.get(attack.name) if isinstance(attack, Attack) else None


def needs_gradients(attacks: Sequence[Planned]) -> bool:
    built_in = (record_of(one) for one in attacks if isinstance(one, Attack))
    return any(record is None or record.needs_gradients for record in built_in)


def repeated_non_adaptively(attacks: Sequence[Planned]) -> list[Planned]:
    """Those that an adaptive attacker also tries without the defence.

    An attack without gradients gains nothing from that, and one that was prepared has nothing to repeat.
    """
    return [
        one for one in attacks if not (record := record_of(one)) or (record.needs_gradients and not record.preparation)
    ]


def spelt_out(attacks: Sequence[Planned], norm: float | str, model: Model) -> list[Planned]:
    auto = [Attack(name) for name in automatic(norm, random=model.random)]
    return [part for one in attacks for part in (auto if isinstance(one, Attack) and one.name == AUTO else [one])]


def attempts(
    attacks: Sequence[Planned], criterion: Criterion, budget: Budget, seed: int
) -> Iterator[tuple[str, Attempt]]:
    def built_in(one: Round, purpose: str, inputs: Tensor, balls: Balls) -> Tensor:
        return one(criterion[inputs], balls, InputGenerators.keyed(balls.inputs, seed, purpose), budget)

    for attack in attacks:
        if isinstance(attack, Attack):
            tries = ATTACKS[attack.name].rounds(
                attack.options, criterion.logits.shape[1], budget, targeted=criterion.targeted
            )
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
