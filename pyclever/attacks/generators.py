from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyclever.keys import input_key


@dataclass(frozen=True)
class InputGenerators:
    """A generator for each input, so that its draws depend neither on its batch-mates nor on when those finish."""

    each: list[np.random.Generator]
    device: torch.device

    @classmethod
    def keyed(cls, centers: Tensor, seed: int, purpose: str) -> "InputGenerators":
        keys = (input_key(single, seed, "attack") for single in centers.cpu())
        return cls([np.random.default_rng([key, *purpose.encode()]) for key in keys], centers.device)

    def __getitem__(self, inputs: Tensor) -> "InputGenerators":
        return InputGenerators([self.each[i] for i in inputs.tolist()], self.device)

    def uniform(self, *shape: int) -> Tensor:
        """In [0, 1), as (inputs, *shape)."""
        return torch.from_numpy(np.stack([one.random(shape, np.float32) for one in self.each])).to(self.device)

    def signs(self, *shape: int) -> Tensor:
        return signs_of(self.uniform(*shape))


def signs_of(uniform: Tensor) -> Tensor:
    return 1 - 2 * (uniform < 0.5).float()
