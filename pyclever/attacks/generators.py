"""Random draws for each input, which depend neither on its batch-mates nor on when those finish."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pyclever.attacks.versions import is_first_version
from pyclever.keys import input_key

# SplitMix64 (Steele et al. 2014), as signed integers.
_INCREMENT, _FIRST, _SECOND = (one - 2**64 for one in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class InputGenerators(ABC):
    """A generator for each input. Indexing gives some of the same generators, which must not name one twice."""

    device: torch.device

    @staticmethod
    def keyed(centers: Tensor, seed: int, purpose: str) -> "InputGenerators":
        entropy = [[input_key(single, seed, "attack"), *purpose.encode()] for single in centers.cpu()]
        if is_first_version():
            return _OnTheHost([np.random.default_rng(one) for one in entropy], centers.device)
        keys = np.concatenate([np.random.SeedSequence(one).generate_state(1, np.uint64) for one in entropy])
        return _OnTheDevice.of(torch.from_numpy(keys.view(np.int64)).to(centers.device))

    @abstractmethod
    def __getitem__(self, inputs: Tensor) -> "InputGenerators": ...

    @abstractmethod
    def forked(self, inputs: Tensor, numbers: Tensor | int) -> "InputGenerators":
        """For these inputs, which may repeat, generators of their own: another one for each number."""

    @abstractmethod
    def uniform(self, *shape: int) -> Tensor:
        """In [0, 1), as (inputs, *shape)."""

    def signs(self, *shape: int) -> Tensor:
        return signs_of(self.uniform(*shape))

    def signs_where(self, wanted: Tensor, size: int) -> Tensor:
        """(inputs, size), of which only the wanted rows are to be used."""
        return self.signs(size)

    def normal(self, *shape: int) -> Tensor:
        return math.sqrt(2) * torch.erfinv(2 * self.uniform(*shape) - (1 - 2**-24))


@dataclass(frozen=True)
class _OnTheDevice(InputGenerators):
    states: Tensor  # Shared with the generators that these were taken from.
    rows: Tensor
    device: torch.device

    @classmethod
    def of(cls, states: Tensor) -> "_OnTheDevice":
        return cls(states, torch.arange(len(states), device=states.device), states.device)

    def __getitem__(self, inputs: Tensor) -> "_OnTheDevice":
        return replace(self, rows=self.rows[inputs])

    def forked(self, inputs: Tensor, numbers: Tensor | int) -> "_OnTheDevice":
        return self.of(_mixed(_mixed(self.states[self.rows[inputs]]) + numbers))

    def uniform(self, *shape: int) -> Tensor:
        counts = torch.arange(1, math.prod(shape) + 1, device=self.device)
        states = self.states[self.rows, None] + counts * _INCREMENT
        self.states[self.rows] = states[:, -1].clone()
        return _shifted(_mixed(states), 40).float().mul_(2**-24).view(-1, *shape)


def _shifted(bits: Tensor, places: int) -> Tensor:
    return (bits >> places).bitwise_and_(2 ** (64 - places) - 1)


def _mixed(bits: Tensor) -> Tensor:
    """In place. SplitMix64's last step is left out, as it changes none of the upper 31 bits."""
    bits = bits.bitwise_xor_(_shifted(bits, 30)).mul_(_FIRST)
    return bits.bitwise_xor_(_shifted(bits, 27)).mul_(_SECOND)


@dataclass(frozen=True)
class _OnTheHost(InputGenerators):
    """Those of the first version, which runs one try at a time."""

    each: list[np.random.Generator]
    device: torch.device

    def __getitem__(self, inputs: Tensor) -> "_OnTheHost":
        return _OnTheHost([self.each[i] for i in inputs.tolist()], self.device)

    def forked(self, inputs: Tensor, numbers: Tensor | int) -> "_OnTheHost":
        return self[inputs]

    def uniform(self, *shape: int) -> Tensor:
        return torch.from_numpy(np.stack([one.random(shape, np.float32) for one in self.each])).to(self.device)

    def signs_where(self, wanted: Tensor, size: int) -> Tensor:
        signs, rows = torch.zeros(len(wanted), size, device=self.device), wanted.nonzero().flatten()
        return signs.index_copy_(0, rows, self[rows].signs(size)) if len(rows) else signs


def signs_of(uniform: Tensor) -> Tensor:
    return 1 - 2 * (uniform < 0.5).float()
