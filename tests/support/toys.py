"""Small models whose scores are known, and a cheap budget."""

import math

import numpy as np
import torch
from scipy import optimize
from torch import nn

import pyclever

NORMS = (1, 2, math.inf)
DUAL = {1: math.inf, 2: 2, math.inf: 1}


def quick(model, x, **options):
    return pyclever.clever(model, x, **{"batches": 20, "samples": 2, "radius": 5.0, **options})


def linear(size=12, classes=4):
    return nn.Sequential(nn.Flatten(), nn.Linear(size, classes))


def distances(model, x, norm):
    """The distance from each input to each class's boundary under a `linear` model; inf for its own class."""
    weight, bias = (p.detach().double().cpu() for p in model[1].parameters())
    logits = x.flatten(1).double().cpu() @ weight.T + bias
    top, predicted = logits.max(1, keepdim=True)
    slopes = torch.linalg.vector_norm(weight[predicted] - weight, DUAL[norm], dim=2)
    return ((top - logits) / slopes).nan_to_num(math.inf)


def convnet(classes=4):
    """For inputs (3, 8, 8). Its result depends on the mode, and it is left in training mode."""
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.Dropout(0.3),
        nn.Flatten(),
        nn.Linear(216, classes),
    )
    model[:2](torch.rand(16, 3, 8, 8))
    torch.rand(16, 216, dtype=torch.float64)  # In place of dropout's draws, whose number depends on PyTorch's build.
    return model


class Wrapped(nn.Module):
    """Owns a model, and runs `function(model, x)`."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model, x)


def assert_close(actual, expected, rtol=1e-4):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=rtol, atol=0, equal_nan=True)


def with_statistics(model):
    """The model in eval mode, with BatchNorm layers that do something."""
    for part in model.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            for values in (part.weight.data, part.running_var):
                values.uniform_(0.5, 2)
            for values in (part.bias.data, part.running_mean):
                values.normal_(0, 0.2)
    return model.eval()


def bounded_distances(model, x, norm, low=0.0, high=1.0):
    """The least distance to another class under a `linear` model, within the bounds, by SciPy's solvers."""
    weight, bias = (p.detach().double().numpy() for p in model[1].parameters())
    found = []
    for single in x.flatten(1).double().numpy():
        logits = weight @ single + bias
        top = logits.argmax()
        rivals = [rival for rival in range(len(logits)) if rival != top]
        found.append(
            min(_least_move(weight[j] - weight[top], logits[top] - logits[j], single, norm, low, high) for j in rivals)
        )
    return torch.tensor(found)


def _least_move(slope, gain, single, norm, low, high):
    slope, room, size = abs(slope), np.where(slope > 0, high - single, single - low), len(single)
    if slope @ room < gain:
        return math.inf
    limits = [(0, most) for most in room]
    if norm == 1:
        return optimize.linprog(np.ones(size), [-slope], [-gain], bounds=limits).fun
    if norm == math.inf:
        rows = np.vstack([np.append(-slope, 0), np.hstack([np.eye(size), -np.ones((size, 1))])])
        return optimize.linprog(
            np.eye(size + 1)[-1], rows, np.append(-gain, np.zeros(size)), bounds=[*limits, (0, None)]
        ).fun
    rule = optimize.LinearConstraint(slope, gain)
    return optimize.minimize(lambda move: move @ move, room, bounds=limits, constraints=rule, tol=1e-15).fun ** 0.5


def labelled(model, count, *shape):
    """Random inputs, and the classes that the model gives them."""
    x = torch.rand(count, *shape)
    return x, model(x).argmax(1)


def quantised(x, levels=8):
    return (x * (levels - 1)).round() / (levels - 1)
