"""The published networks and their test sets, from the folder that PYCLEVER_TEST_DATA names (docs/development.md)."""

import sys
from pathlib import Path

from torch import Tensor, nn

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
import real

if real.DATA is None:
    raise OSError("set PYCLEVER_TEST_DATA to the folder of real models and data")


def network(name: str) -> nn.Module:
    return real.zoo().load_model(name)


def images(name: str, split: str = "test") -> tuple[Tensor, Tensor]:
    return real.zoo().load_data(name, split=split)
