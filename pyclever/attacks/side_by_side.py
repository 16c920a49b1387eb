"""Several tries on each input, as rows of one batch. With few inputs left, they cost little more than one."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from pyclever.attacks.criterion import Criterion
from pyclever.threat.balls import Balls

_ELEMENTS = 2**21  # Of the rows that are attacked together, unless one input's tries have more.

# From the rows' criterion and balls, each row's input and each row's number among that input's tries, to a row each.
Rows = Callable[[Criterion, Balls, Tensor, Tensor], Tensor]


def side_by_side(attack: Rows, criterion: Criterion, balls: Balls, tries: int, *, shared_wins: bool = True) -> Tensor:
    """(tries, inputs, ...). With `shared_wins`, all of an input's tries end when one of them wins."""
    device, draws = balls.centers.device, criterion.victim.shared_draws
    criterion, calls = replace(criterion, shared_wins=shared_wins and tries > 1), draws.calls if draws else 0
    found = []
    for inputs in torch.arange(len(balls), device=device).split(max(1, _ELEMENTS // (tries * balls.centers.shape[1]))):
        if draws:
            draws.calls = calls
        owners, numbers = inputs.repeat_interleave(tries), torch.arange(tries, device=device).repeat(len(inputs))
        found.append(attack(criterion[owners], balls[owners], owners, numbers))
    return torch.cat(found).unflatten(0, (len(balls), tries)).transpose(0, 1)
