"""A first look at every rival, for models with too many classes to screen them all on points."""

import torch
from torch import Tensor

from pyclever.engines.drawing import sampler
from pyclever.scoring.margins import Margins, equal_groups

_COPIES = 16  # The rivals are dealt to copies of the input, so that a backward pass is a batch and not a single row.
_DIRECTIONS = 24  # At the input, and as many again at points of its ball.
_STEP = 2e-3  # Of the input's root mean square, for each element: well above rounding, and short of most kinks.


def survey(margins: Margins, rivals: Tensor) -> Tensor:
    """For the masked rivals, numbers roughly proportional to their gradient norms at the input and in its ball.

    Finite differences are far cheaper than a backward pass a class, but they estimate L2 norms alone. Those say little
    about the other norms of a class whose gradient is sparser than the rest. Half precision or a transform's
    jumps would drown them.
    """
    model = margins.loop.model
    sketching = margins.balls.norm == 2 and model.dtype.itemsize > 2 and model.transform is None
    sketching &= margins.balls.free is None  # A rolled direction would fall on frozen elements.
    measure, rows = (_sketched, _DIRECTIONS) if sketching else (_exact, 2 * _COPIES)
    found, together = torch.zeros_like(margins.values), max(1, margins.loop.chunk // rows)
    for group, their_columns in equal_groups(rivals):
        for inputs, columns in zip(group.split(together), their_columns.split(together), strict=True):
            found[inputs[:, None], columns] = measure(margins, inputs, columns).to(found.dtype)
    return found


def _exact(margins: Margins, inputs: Tensor, columns: Tensor) -> Tensor:
    """The larger of the norms at the input and at the first point of its ball."""
    count, rivals = columns.shape
    dealt = torch.cat([columns, columns[:, : -rivals % _COPIES]], dim=1).view(count * _COPIES, -1)
    balls, pairs = margins.part(inputs[:, None].expand(-1, _COPIES).flatten().repeat(2), dealt.repeat(2, 1))
    balls.radii[: len(dealt)].zero_()
    norms = margins.loop.maxima(balls, pairs, range(1), 1).reshape(2, count, -1).amax(0)[:, :rivals]
    margins.nonfinite[inputs] |= norms.isinf().any(1)
    return norms


def _sketched(margins: Margins, inputs: Tensor, columns: Tensor) -> Tensor:
    """Along random directions, a margin's mean squared change is proportional to its gradient's squared L2 norm."""
    loop, (balls, pairs) = margins.original, margins.part(inputs, columns)
    count, size = balls.centers.shape
    lengths = balls.centers.norm(dim=1)
    small = balls.resized(_STEP * torch.where(lengths > 0, lengths, size**0.5))

    def margins_at(points: Tensor) -> Tensor:
        owners = None if balls.owners is None else balls.owners.repeat_interleave(points.shape[1])
        logits = loop.logits(points.view(-1, *loop.model.shape), owners).unflatten(0, (count, -1))
        classes = torch.cat([pairs.predicted[:, None], pairs.rivals], dim=1)
        chosen = logits.gather(2, classes[:, None].expand(-1, logits.shape[1], -1))
        return chosen[:, :, :1] - chosen[:, :, 1:]

    changes = []
    for start in range(0, _DIRECTIONS, most := loop.chunk):
        inner, nearby = (balls.centers.new_empty(count, min(most, _DIRECTIONS - start), size) for _ in range(2))
        sampler(loop.backend, balls, loop.seed)(inner, start=start)
        sampler(loop.backend, small, loop.seed)(nearby, start=2**62 + start)  # Points that no score uses.
        moved = balls.clip(inner + (nearby - balls.centers[:, None]).roll(1, 2))  # Rolled: a new direction.
        changes += [
            margins_at(nearby) - margins.values[inputs[:, None], columns][:, None],
            margins_at(moved) - margins_at(inner),
        ]
    found = torch.cat(changes, dim=1)
    largest = found.abs().amax(1).clamp(min=torch.finfo(found.dtype).tiny)  # Keeps the squares in range.
    return (found / largest[:, None]).norm(dim=1) * largest
