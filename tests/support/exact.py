"""The exact distance of a small ReLU network to another class, by mixed-integer programming."""

import math

import numpy as np
import torch
from scipy import optimize


def dense_layers(layers, shape):
    """The matrix and the bias of each affine module, read from what it does to unit vectors."""
    found = []
    for layer in layers:
        size = math.prod(shape)
        with torch.no_grad():
            values = layer(torch.cat([torch.zeros(1, size), torch.eye(size)]).double().view(-1, *shape))
        shape, values = values.shape[1:], values.flatten(1).numpy()
        found.append(((values[1:] - values[0]).T, values[0]))
    return found


def exact_distance(layers, single, norm, reach):
    """In L1 or L-infinity within [0, 1], with a ReLU after all layers but the last. `reach` if none is nearer."""
    x, hidden = single.flatten().numpy(), sum(len(bias) for _, bias in layers[:-1])
    size = len(x)
    # The variables: the point, each element's move, the distance, the activations, and whether each is on.
    point, moves, distance, active, on = np.split(np.eye(2 * size + 1 + 2 * hidden), np.cumsum([size, size, 1, hidden]))
    low, high = (x - reach).clip(0, 1), (x + reach).clip(0, 1)
    rules = [(point, low, high), (moves - point, -x, np.inf), (moves + point, x, np.inf), (on, 0, 1)]
    rules += [(distance - (moves.sum(0) if norm == 1 else moves), 0, np.inf), (distance, 0, reach)]
    values, start = point, 0
    for weight, bias in layers[:-1]:
        middle, half = weight @ (low + high) / 2 + bias, abs(weight) @ (high - low) / 2
        low, high, before = middle - half, middle + half, weight @ values
        values, switch = active[start : start + len(bias)], on[start : start + len(bias)]
        rules += [(values - before, bias, np.inf), (values - high.clip(0)[:, None] * switch, -np.inf, 0)]
        rules += [(values - before - low[:, None] * switch, -np.inf, bias - low)]
        low, high, start, x = low.clip(0), high.clip(0), start + len(bias), (weight @ x + bias).clip(0)
    weight, bias = layers[-1]
    top, found = (weight @ x + bias).argmax(), [reach]
    for rival in set(range(len(bias))) - {top}:
        overtakes = ((weight[rival] - weight[top]) @ values, bias[top] - bias[rival], np.inf)
        result = optimize.milp(
            distance[0], constraints=[*rules, overtakes], integrality=on.sum(0), options={"mip_rel_gap": 1e-7}
        )
        assert result.status in (0, 2), result.message  # Solved, or shown to have no solution.
        found += [result.fun] if result.success else []
    return min(found)
