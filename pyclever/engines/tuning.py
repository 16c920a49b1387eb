"""Choosing the engine, the precision and the chunk: by rule for a short run, by measuring for a long one."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch

from pyclever.adapter.chunks import default_chunk
from pyclever.engines.base import ClassPairs
from pyclever.engines.drawing import UNEVEN_BALLS
from pyclever.engines.gpu_tuning import GpuSearch, chunk_of_tensor_core
from pyclever.engines.lanes.engine import LANES
from pyclever.engines.loop import Loop
from pyclever.engines.run_tuning import CURRENT_RUN
from pyclever.engines.select import INEXACT, EngineSelector, Variant
from pyclever.engines.trials import Choice, Trials
from pyclever.errors import UnsupportedError
from pyclever.graph.symbols import OF_THE_BATCH
from pyclever.threat.balls import Balls

# Below so many chunks, the budget does not cover the first timing and one trial. It is a share of the expected time.
_FEWEST_CHUNKS, _BUDGET = 200, 0.05
_FEWEST_GPU_CHUNKS, _GPU_BUDGET = 80, 0.1
_CACHED_ELEMENTS = 2**22  # A CPU is slower on larger activations: they leave its cache, and each gets new pages.

# Timings vary and choices change the rounding, so a call that is repeated must get its first choice again. These are
# the winners of its trials, the fastest last. Only names and numbers are kept.
_CHOICES: dict[Hashable, list[Choice]] = {}


@dataclass(frozen=True)
class Request:
    """What the user asked for. A chunk that they fixed is a limit on memory."""

    engine: str
    precision: str
    chunk: int | None
    inputs: int
    points: int  # Of each input.


def choose(selector: EngineSelector, balls: Balls, pairs: ClassPairs, request: Request) -> tuple[Choice, list[str]]:
    """The choice for a call of which the balls and the class pairs are typical, and notes on how it was made."""
    on_gpu = selector.plain.model.device.type == "cuda" and selector.plain.backend.NAME == "triton"
    model = selector.plain.model
    if request.precision == "bfloat16" and (model.dtype, model.autocast) == (torch.float32, None):
        variants = [Variant("folded", "bfloat16")]
        if not selector.engine(variants[0]):
            if not selector.refusals[variants[0]].startswith(INEXACT):
                raise UnsupportedError(selector.refusals[variants[0]])
            variants += _on_a_cpu(selector, request.chunk or 2**62)  # Autocast would be less exact still.
    elif request.engine != "auto":
        if request.engine == "tensor_core" and request.precision in ("tf32", "bfloat16"):
            raise ValueError(f"engine='tensor_core' computes in float16 or float32, and not in {request.precision}")
        halves = request.engine == "tensor_core" and request.precision != "float32"
        variants = [Variant(request.engine, "float16" if halves else None)]
    elif on_gpu or selector.plain.backend.NAME == "reference":
        variants = [Variant("plain")]
    else:
        variants = _on_a_cpu(selector, min(request.chunk or 2**62, request.inputs * request.points))
    variant = next(filter(selector.engine, variants), None)
    excused = OF_THE_BATCH if request.engine == "folded" else UNEVEN_BALLS
    if variant is None and selector.refusals[variants[0]].endswith(excused):
        variant = Variant("plain")  # Programs may name it for such a model. The notes say what ran.
    if variant is None:
        raise ValueError(f"engine={request.engine!r} cannot run this model: {selector.refusals[variants[0]]}")
    if on_gpu and variant.name == "tensor_core":
        first = Choice(variant, chunk_of_tensor_core(selector, variant, request.chunk))
    else:
        first = Choice(variant, request.chunk or _first_chunk(selector, variant))
    if selector.plain.model.random:
        return first, selector.notes()
    if on_gpu:
        return _on_a_gpu(selector, balls, pairs, request, first)

    choice, points = first, request.inputs * request.points
    if request.chunk is None and points >= _FEWEST_CHUNKS * first.chunk:
        key = _signature(selector.plain), variant, request, pairs.rivals.shape[1]
        if key not in _CHOICES:
            trials = Trials(selector, balls, pairs, first, points=points, budget=_BUDGET)
            _search(selector, trials, variants[variants.index(variant) + 1 :] if variant in variants else [])
            _CHOICES[key] = trials.winners
        choice = _CHOICES[key][-1] if selector.engine(_CHOICES[key][-1].variant) else first
    return choice, selector.notes()


def _on_a_cpu(selector: EngineSelector, rows: int) -> list[Variant]:
    """What "auto" may use when a chunk holds at most this many points, the likely fastest first."""
    if rows < max(LANES, LANES * torch.get_num_threads() // 2):
        selector.refusals[Variant("lanes")] = f"a chunk of {rows} points is too small to fill the threads' lanes"
    return [Variant(name) for name in ("lanes", "folded", "plain", "stacked")]


def _first_chunk(selector: EngineSelector, variant: Variant) -> int:
    if selector.plain.model.device.type == "cuda":
        return selector.plain.chunk
    chunk = min(default_chunk(selector.plain.model), selector.plain.chunk)
    if variant.name != "lanes":
        fitting = _CACHED_ELEMENTS // selector.largest_activation()
        return min(chunk, max(fitting, 2))
    full = LANES * torch.get_num_threads()  # Its memory goes by threads, and a chunk only has to keep them busy.
    return -(-chunk // full) * full


def _search(selector: EngineSelector, trials: Trials, others: list[Variant]) -> None:
    for variant in others:
        trials.attempt(Choice(variant, _first_chunk(selector, variant)))
    if trials.best.variant.name != "lanes":
        first = trials.best.chunk
        while trials.attempt(replace(trials.best, chunk=trials.best.chunk // 2)):
            pass
        # A CPU's allocator gives no warning before the process is killed, so growth has a limit.
        while first <= trials.best.chunk < 4 * first:
            if not trials.attempt(replace(trials.best, chunk=trials.best.chunk * 2)):
                break


def _on_a_gpu(
    selector: EngineSelector, balls: Balls, pairs: ClassPairs, request: Request, first: Choice
) -> tuple[Choice, list[str]]:
    run, signature = CURRENT_RUN.get(), _signature(selector.plain)
    if run and signature in run.choices and selector.engine(run.choices[signature][0].variant):
        return run.choices[signature]
    request = replace(request, inputs=max(run.inputs, request.inputs)) if run else request
    points, earlier = request.inputs * request.points, run.precision if run else None
    key = signature, request, pairs.rivals.shape[1], earlier
    search = GpuSearch(selector, balls, pairs, request.engine, request.precision, request.chunk, earlier)
    if key not in _CHOICES and points >= _FEWEST_GPU_CHUNKS * first.chunk:
        trials = Trials(selector, balls, pairs, first, points=points, budget=_GPU_BUDGET)
        search.hold(trials)
        _CHOICES[key] = trials.winners
    choice = next(filter(search.admits, reversed(_CHOICES.get(key, []))), first)
    short = ["the run is too short to pay for timing other engines"] * (
        key not in _CHOICES and request.engine == "auto"
    )
    found = choice, [*short, *selector.notes(), *search.notes(choice)]
    if run:
        run.choices[signature] = found
    return found


def _signature(loop: Loop) -> Hashable:
    model, function = loop.model, loop.model.function
    shapes = tuple(weight.shape for part in model.modules for weight in part.parameters(recurse=False))
    code = type(function).__qualname__, getattr(function, "__code__", None), shapes
    return code, model.shape, model.dtype, model.autocast, model.device, loop.backend.NAME, torch.get_num_threads()
