"""Seeding and restoring the global generators, which a random model draws from."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from pyclever.adapter.threads import is_only_thread


@contextmanager
def random_state_kept(device: torch.device, needed: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Restore the global generators of PyTorch, NumPy and Python, which a random model draws from.

    That makes other threads' numbers repeat. So where there are any, it happens only if it was `needed` in the end.
    """
    generators: Any = torch.get_device_module(device) if device.type != "cpu" else None
    on_device = generators.get_rng_state(device) if generators else None
    python, numpy, own, alone = random.getstate(), np.random.get_state(), torch.get_rng_state(), is_only_thread()
    try:
        yield
    finally:
        if alone or needed():
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(own)
            if generators:
                generators.set_rng_state(on_device, device)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    with random_state_kept(device):
        seed_generators(seed, device)
        yield


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the generators that ``random_state_kept`` restores, and no others."""
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
