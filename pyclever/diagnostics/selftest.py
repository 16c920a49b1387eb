"""The engines on this machine: whether they agree with the reference, and how fast they are."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyclever.diagnostics.baseline import best_plain_loop
from pyclever.diagnostics.networks import SHAPES, untrained
from pyclever.errors import explained
from pyclever.scoring.api import clever

NETWORKS = ("MLP", "convsmall", "ResNet-20", "transformer")
_SECONDS = 1.5  # The least that a timed call takes.
_BATCHES, _INPUTS = 20, 16
_TOLERANCES = {"float32": 1e-4, "float16": 1e-2}


@dataclass(frozen=True)
class CheckResult:
    network: str
    engine: str
    precision: str
    error: float | None = None  # The median relative one of the gradient norms.
    speed: float | None = None  # As a multiple of the plain loop's.
    failure: str | None = None


def self_test(device: torch.device) -> Iterator[CheckResult]:
    for name in NETWORKS:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            model, x = untrained(name).eval().requires_grad_(False), torch.rand(_INPUTS, *SHAPES[name])
        expected = _norms(model, x, backend="reference", precision="float64")
        model, x = model.to(device), x.to(device)
        baseline, _ = best_plain_loop(model, x[0], range(1, 10), _SECONDS / 3)
        faster = "folded" if name == "transformer" else "tensor_core" if device.type == "cuda" else "lanes"
        for engine, precision in (("plain", "float32"), (faster, "float16" if device.type == "cuda" else "float32")):
            options = {"engine": engine, "precision": "auto" if engine == "tensor_core" else precision}
            row = partial(CheckResult, name, engine, precision)
            try:
                error = (_norms(model, x, **options) / expected - 1).abs().median().item()
                if error <= _TOLERANCES[precision]:
                    yield row(error, baseline / _seconds_a_point(model, x, options))
                else:
                    yield row(
                        failure=f"its gradient norms are {error:.3%} off in the median, compared with the reference"
                    )
            except Exception as failure:  # Whatever a driver or a compiler raises is this row's finding.
                yield row(failure=explained(failure))


def _norms(model: nn.Module, x: Tensor, **options: Any) -> Tensor:
    return clever(model, x[:2], radius=2.0, target="top2", batches=_BATCHES, samples=1, **options).maxima


def _seconds_a_point(model: nn.Module, x: Tensor, options: dict) -> float:
    """On a GPU, the call is long enough for its set-up, which is all that the first one does, to be a small part."""
    samples, least = 1, _SECONDS
    while True:
        began = time.perf_counter()
        clever(model, x, radius=2.0, screen=False, batches=_BATCHES, samples=samples, **options)
        taken = time.perf_counter() - began
        if samples == 1 and x.is_cuda:
            least = min(max(least, 5 * taken), 3 * _SECONDS)
        if taken >= least:
            return taken / (len(x) * _BATCHES * samples)
        samples = int(samples * min(16, max(2, 1.3 * least / taken)))
