"""The best moves along a gradient, in each norm and within the bounds. Points and gradients are (inputs, size)."""

import math

import torch
from torch import Tensor

from pyclever.threat.balls import Balls
from pyclever.threat.projection import common_level, greedily
from pyclever.threat.sparse import SparseBalls


def rescaled(vectors: Tensor) -> Tensor:
    """With a largest element of 1 in each row, so that squares neither overflow nor vanish."""
    largest = vectors.abs().amax(1, keepdim=True)
    return vectors / torch.where(largest > 0, largest, 1.0)


def unit(vectors: Tensor, norm: float = 2) -> Tensor:
    """Rows of length 1. A row of zeros stays one."""
    vectors = rescaled(vectors)
    return vectors / torch.linalg.vector_norm(vectors, norm, dim=1, keepdim=True).clamp_(min=1)


def usable(balls: Balls, points: Tensor, gradient: Tensor) -> Tensor:
    """The gradient without the elements that push against a bound."""
    return gradient * (balls.room(points, gradient) > 0)


def steepest_step(balls: Balls, points: Tensor, gradient: Tensor) -> Tensor:
    """An uphill step about as long as the way from the centre to the ball's edge, to be followed by a projection."""
    if balls.norm == math.inf:
        return balls.radii[:, None] * gradient.sign()
    if balls.norm == 0:  # The most promising element crosses the bounds' whole width.
        width = balls.upper - balls.lower
        return width * rescaled(usable(balls, points, gradient) * width)
    # Steepest ascent in L1 moves a single element. A Euclidean step does far better: the projection makes it sparse.
    lengths = balls.radii if balls.norm == 2 else balls.radii.minimum((balls.radii * balls.scale()).sqrt())
    return lengths[:, None] * unit(usable(balls, points, gradient))


def furthest(balls: Balls, gradient: Tensor) -> Tensor:
    """The point of each ball at which a linear function with this gradient is largest."""
    radii, sizes = balls.radii[:, None], rescaled(gradient).abs()
    room = balls.room(balls.centers, gradient)
    if isinstance(balls, SparseBalls):
        return balls.changed_where_best(torch.where(gradient > 0, balls.upper, balls.lower), sizes * room)
    if balls.norm == math.inf:
        moves = radii
    elif balls.norm == 2:
        moves = sizes * common_level(sizes.square(), room.square(), radii.square()).sqrt()
    else:
        moves = greedily(sizes, room, radii)
    return balls.project(balls.centers + moves * gradient.sign())


def shortest(balls: Balls, points: Tensor, gradient: Tensor, gain: Tensor) -> Tensor:
    """The nearest points at which a linear function has risen by `gain`, or as far as the bounds let it.

    The radii play no part.
    """
    sizes, room = rescaled(gradient).abs(), balls.room(points, gradient)
    gain = (gain / gradient.abs().amax(1)).nan_to_num(0.0, 0.0, 0.0).clamp_(min=0)[:, None]
    caps = torch.where(sizes > 0, sizes * room, 0)
    if balls.norm == math.inf:
        moves = common_level(sizes, caps, gain)
    elif balls.norm == 2:
        moves = sizes * common_level(sizes.square(), caps, gain)
    else:
        moves = torch.where(sizes > 0, greedily(sizes, caps, gain) / sizes, 0)
    return balls.clip(points + moves * gradient.sign())
