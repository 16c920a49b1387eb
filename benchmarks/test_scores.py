"""Whole calls of clever(), in L2 at radius 2, against ART and the plain loop at equal points for each rival."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from baselines import art, fastest, torch_sampler
from pyclever import clever
from pyclever.diagnostics.baseline import plain_loop
from subjects import VARIANTS, network, resnet18

RADIUS = 2.0
BATCHES, SAMPLES = 50, 32
POINTS = BATCHES * SAMPLES
INPUTS = {"MLP": 32, "convsmall": 16, "cnn7": 6, "resnet4b": 8, "ResNet-20": 4}  # In one call.
LARGE_BATCHES, LARGE_SAMPLES = 20, 16


def time_clever(timed, name, variant, who, **options):
    model, x = network(name, variant)
    inputs = INPUTS[name] if who == "screened" else INPUTS[name] // 2
    result = timed(
        lambda: clever(model, x[:inputs], radius=RADIUS, batches=BATCHES, samples=SAMPLES, **options),
        *("scores", f"{name} ({variant})" if variant else name, who),
        units=inputs * POINTS,
        rounds=1 if name in ("cnn7", "ResNet-20") else 2,
        budget=f"{inputs} × {BATCHES} × {SAMPLES}",
    )
    timed.notes.update(rivals=result.scored.sum().item() / inputs, engine=result.settings["engine"])


@pytest.mark.parametrize(("name", "variant"), [(n, v) for n in INPUTS for v in (None, *VARIANTS.get(n, ()))])
def test_untargeted(timed, name, variant):
    time_clever(timed, name, variant, "screened")


@pytest.mark.parametrize("name", INPUTS)
def test_all_rivals(timed, name):
    time_clever(timed, name, None, "all", screen=False)
    model, x = network(name)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(x[:1])
    timed.notes["flop"] = 10 * counter.get_total_flops()  # One forward pass, and nine backward of the same cost.


@pytest.mark.parametrize("name", INPUTS)
def test_plain_loop(timed, name):
    model, x = network(name)
    count = {"MLP": 8192, "convsmall": 2048, "resnet4b": 512}.get(name, 128)
    points = torch_sampler(x[:1].flatten(1), count, 2, RADIUS).view(-1, *x.shape[1:])

    def run(chunk):
        predicted = int(model(x[:1]).argmax())
        plain_loop(model, points, predicted, [rival for rival in range(10) if rival != predicted], chunk)

    chunk = fastest([count // 2**i for i in range(5)], run)
    timed(lambda: run(chunk), "scores", name, "plain", units=count, rounds=2, chunk=chunk)


@pytest.mark.parametrize("name", INPUTS)
def test_art(timed, name):
    model, x = network(name)
    timed(
        lambda: art(model, x[0], batches=BATCHES, points=POINTS, radius=RADIUS),
        "scores",
        name,
        "art",
        units=POINTS,
        rounds=1,
        pool_factor=10,
    )


@pytest.mark.parametrize("name", INPUTS)
def test_art_at_its_best(timed, name):
    """ART differentiates pool_factor points at a time. Its classes all cost the same, so one stands for the nine."""
    model, x = network(name)

    def run(factor):
        rival = int(model(x[:1]).argmin())
        art(model, x[0], batches=BATCHES, points=POINTS, radius=RADIUS, pool_factor=factor, classes=[rival])

    factor = fastest([40, 160] if name == "ResNet-20" else [40, 160, 800], run)
    timed(lambda: run(factor), "scores", name, "art_best", units=POINTS / 9, rounds=1, pool_factor=factor)


def test_matrix_product(timed):
    matrix = torch.randn(2048, 2048)
    timed(lambda: matrix @ matrix, "rate", "matrix", "ours", units=2 * 2048**3, rounds=7)


@pytest.mark.parametrize("photograph", range(3))
def test_resnet18(timed, photograph):
    model, x = resnet18()
    result = timed(
        lambda: clever(model, x[photograph, None], radius=RADIUS, batches=LARGE_BATCHES, samples=LARGE_SAMPLES),
        *("large", str(photograph), "screened"),
        units=LARGE_BATCHES * LARGE_SAMPLES,
        rounds=1,
        budget=f"1 × {LARGE_BATCHES} × {LARGE_SAMPLES}",
    )
    timed.notes["rivals"] = result.scored.sum().item()


@pytest.mark.parametrize(("who", "factor"), [("art", 10), ("art_best", 5), ("art_best", 20)])
def test_resnet18_art(timed, who, factor):
    """ART would take a day or more. Its time is proportional to classes and points, so a few of each are scaled up."""
    model, x = resnet18()
    classes, points = model(x[:1])[0].argsort()[: 3 if who == "art" else 1].tolist(), 40
    timed(
        lambda: art(
            model, x[0], batches=LARGE_BATCHES, points=points, radius=RADIUS, pool_factor=factor, classes=classes
        ),
        *("large", str(factor), who),
        units=points * len(classes) / 999,
        rounds=1,
        pool_factor=factor,
    )
