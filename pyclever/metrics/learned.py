"""LPIPS (Zhang et al. 2018, arXiv 1801.03924), from the lpips package."""

import sys
import warnings
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from pyclever.errors import first_line

LEAST_SIDE = 32  # AlexNet's last features need it.


def is_installed() -> bool:
    return find_spec("lpips") is not None


def lpips(a: Tensor, b: Tensor) -> Tensor:
    """Of frames (inputs, frames, 1 or 3, height, width), averaged over each input's."""
    network = _network(a.device)
    if isinstance(network, str):
        raise OSError(f"LPIPS cannot load its network, which it downloads on first use ({network})")
    first, second = (one.float().flatten(0, 1).expand(-1, 3, -1, -1).split(32) for one in (a, b))
    with torch.no_grad():
        return (
            torch.cat([network(*pair, normalize=True) for pair in zip(first, second, strict=True)])
            .view(len(a), -1)
            .mean(1)
        )


@cache
def _network(device: torch.device) -> Any:
    """Or the reason why it does not load, so that a download is not tried for every block."""
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr), torch.random.fork_rng([]):
            warnings.simplefilter("ignore", UserWarning)  # It calls torchvision by older names.
            return import_module("lpips").LPIPS(net="alex", verbose=False).to(device).eval()
    except Exception as error:
        return first_line(error)
