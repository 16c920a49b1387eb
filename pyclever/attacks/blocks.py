from collections.abc import Iterator

from torch import Tensor

from pyclever.adapter.model import Model
from pyclever.adapter.random_state import seed_generators
from pyclever.keys import input_key

_INPUTS, _ELEMENTS = 1024, 2**21  # The most in one block. An attack keeps about ten copies of it.


def blocks(model: Model, x: Tensor, seed: int) -> Iterator[slice]:
    """The inputs that are attacked together.

    A random model draws from the global generators, so each input then goes alone, with those keyed by its values.
    """
    size = 1 if model.random else max(1, min(_INPUTS, _ELEMENTS // model.shape.numel()))
    for first in range(0, len(x), size):
        if model.random:
            seed_generators(input_key(x[first], seed, "eot"), model.device)
        yield slice(first, min(first + size, len(x)))
