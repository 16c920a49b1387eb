import math

import numpy as np
import pytest
import torch

from pyclever import CleverWarning
from toys import convnet, linear, quick

IMAGES = torch.linspace(0, 1, 384).view(2, 3, 8, 8)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (IMAGES * 255, ValueError, "outside the bounds.*divide them by 255"),
        ((IMAGES - 0.5) / 0.2, ValueError, "outside the bounds.*move the normalisation into the model"),
        ((IMAGES * 255).byte(), TypeError, "floating point.*255"),
        (np.zeros((2, 3, 8, 8), int), TypeError, "floating point"),
        (IMAGES.where(IMAGES < 1, math.nan), ValueError, "NaN.*input 1"),
        (IMAGES[0], ValueError, r"batch dimension.*x\[None\]"),
        (IMAGES[0, 0, 0], ValueError, r"batch dimension.*x\[None\]"),
        (IMAGES[:0], ValueError, "empty"),
        (list(IMAGES), TypeError, "a tensor, a NumPy array or a DataFrame"),
    ],
)
def test_bad_inputs(x, error, message):
    with pytest.raises(error, match=message):
        quick(convnet(), x)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"radius": 0}, ValueError, "radius must be above 0"),
        ({"radius": -1}, ValueError, "radius must be above 0"),
        ({"radius": math.inf}, ValueError, "radius must be finite"),
        ({"radius": "big"}, TypeError, "radius must be a number"),
        ({"radius": "big"}, TypeError, "a number or .auto."),
        ({"norm": 3}, ValueError, "norm must be 1, 2 or inf"),
        ({"norm": True}, ValueError, "norm must be 1, 2 or inf"),
        ({"target": 4}, ValueError, "target 4 is out of range.*0 to 3"),
        ({"target": [0, -1]}, ValueError, "target -1 is out of range"),
        ({"target": [0, 1, 2]}, ValueError, "one for each of the 2 inputs"),
        ({"target": 1.5}, TypeError, "integer class"),
        ({"target": "best"}, ValueError, "'top2'"),
        ({"batches": 4}, ValueError, "batches must be at least 5"),
        ({"samples": 0}, ValueError, "samples must be at least 1"),
        ({"samples": 2.0}, TypeError, "samples must be an integer"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"chunk": 0}, ValueError, "chunk must be at least 1"),
        ({"bounds": (1, 0)}, ValueError, "lower below upper"),
        ({"bounds": (0, math.nan)}, ValueError, "no NaN"),
        ({"bounds": 1}, TypeError, "a pair"),
        ({"bounds": (torch.zeros(3), 1)}, ValueError, r"\(channels, 1, 1\)"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
        ({"precision": "int8"}, ValueError, "precision must be one of"),
        ({"precision": "tf32"}, ValueError, "needs a model on CUDA"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        quick(convnet(), IMAGES, **options)


def test_few_batches_warn_once_at_the_caller():
    with pytest.warns(CleverWarning, match="only 5 maxima") as caught:
        quick(linear(), torch.rand(3, 12), batches=5, chunk=1)
    assert [warning.filename.endswith("toys.py") for warning in caught] == [True]
