"""Measures the tables of docs/fit.md, docs/screening.md and docs/engines.md on real networks, and rewrites them.

    PYCLEVER_TEST_DATA=... python benchmarks/accuracy.py [steadiness] [screening] [imagenet] [precision] [simulation]
        [tolerance] [seeds]

Nothing here is timed. All of it takes most of an hour on two slow cores.
"""

import copy
import math
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

import subjects
from pyclever import CleverWarning, clever, fit_reverse_weibull
from pyclever.scoring.stopping import WIDER_POINTS
from tables import publish

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
import real

NORMS = {"L1": 1, "L2": 2, "L∞": math.inf}
RADII = {"mnist": {1: 40, 2: 5, math.inf: 0.3}, "cifar10": {1: 40, 2: 2, math.inf: 0.1}}
# For each network: inputs for two seeds; then inputs, batches and samples for screening. Slower networks get fewer.
NETWORKS = {
    "mnist_mlp_standard": (200, 300, 50, 64),
    "mnist_convsmall_standard": (40, 60, 50, 32),
    "mnist_convsmall_pgd": (40, 60, 50, 32),
    "mnist_convsmall_diffai": (40, 60, 50, 32),
    "mnist_cnn7_standard": (10, 20, 20, 16),
    "mnist_cnn7_distilled": (10, 20, 20, 16),
    "cifar10_resnet4b_standard": (20, 50, 20, 16),
    "cifar10_resnet4b_pgd": (20, 50, 20, 16),
    "cifar10_resnet20": (10, 20, 20, 16),
}
# For each network, the inputs and the norms on which tolerance= is measured.
STOPPED = {
    "mnist_mlp_standard": (200, (2, math.inf)),
    **{f"mnist_convsmall_{training}": (60, (2, math.inf)) for training in ("standard", "pgd", "diffai")},
    **{f"mnist_cnn7_{training}": (8, (2, math.inf)) for training in ("standard", "distilled")},
    **{f"cifar10_resnet4b_{training}": (60, (2, math.inf)) for training in ("standard", "pgd")},
    "cifar10_resnet20": (10, (2, math.inf)),
    "resnet18": (2, (2,)),
}
# The inputs on which the interval for another seed is measured.
SEEDED = {
    "mnist_mlp_standard": 200,
    **{f"mnist_convsmall_{training}": 50 for training in ("standard", "pgd", "diffai")},
    "mnist_cnn7_standard": 5,
    **{f"cifar10_resnet4b_{training}": 15 for training in ("standard", "pgd")},
    "cifar10_resnet20": 5,
}


def scores(name, inputs, norm, **options):
    return clever(*real.model_and_inputs(name, inputs), norm=norm, radius=RADII[name.split("_")[0]][norm], **options)


def uncapped(result):
    """Comparing capped scores would hide differences."""
    return result.margin / result.lipschitz


def by_norm(values, form):
    return " / ".join(format(float(value), form) for value in values)


def steadiness():
    rows = []
    for name, (inputs, *_) in NETWORKS.items():
        ratios, exceeded = [], []
        for norm in NORMS.values():
            a, b = (scores(name, inputs, norm, samples=32, seed=seed) for seed in (0, 1))
            ratios.append((uncapped(a) / uncapped(b)).log().abs().exp().nanquantile(0.9))
            same = (a.target == b.target).numpy()
            exceeded += [(one.maxima.amax(1).numpy() > other.fit.location)[same] for one, other in ((a, b), (b, a))]
        rows.append([name, inputs, by_norm(ratios, ".2f"), f"{np.concatenate(exceeded).mean():.0%}"])
    header = ["network", "inputs", "ratio between seeds, L1 / L2 / L∞", "endpoint exceeded by the other seed"]
    publish("fit.md", "steadiness", header, rows)


def seeds():
    rows = []
    for name, inputs in SEEDED.items():
        covered, factors = [], []
        for norm in NORMS.values():
            a, b = (clever(*real.model_and_inputs(name, inputs), norm=norm, seed=seed) for seed in (0, 1))
            scored = a.score.isfinite() & b.score.isfinite()
            inside = [(one.seed_low <= other.score) & (other.score <= one.seed_high) for one, other in ((a, b), (b, a))]
            covered.append(torch.stack(inside)[:, scored].double().mean())
            factors.append((a.seed_high / a.seed_low).sqrt().nanmedian())
        rows.append([name, inputs, by_norm(covered, ".0%"), f"{np.mean(covered):.0%}", by_norm(factors, ".2f")])
    header = ["network", "images", "covered, L1 / L2 / L∞", "covered, all norms", "median factor, L1 / L2 / L∞"]
    publish("seeds.md", "coverage", header, rows)


def simulation():
    rows = []
    for n, shape in ((10, 3), (20, 3), (50, 1.2), (50, 2), (50, 3), (50, 8), (500, 3)):
        data = -np.random.default_rng(0).weibull(shape, (10_000, n))
        fit = fit_reverse_weibull(data)
        errors = [f"{np.median(fit.location):+.3f}", f"{np.median(abs(fit.location)):.3f}"]
        shares = [f"{np.mean((fit.low <= 0) & (fit.high >= 0)):.1%}", f"{np.isinf(fit.high).mean():.0%}"]
        rows.append([n, shape, *errors, f"{np.median(-data.max(1)):.3f}", *shares])
    header = ["maxima in a fit", "true shape", "median error", "median absolute error"]
    header += ["absolute error of the largest value", "interval contains the endpoint", "interval has no upper end"]
    publish("fit.md", "simulation", header, rows)


def screening():
    rows = []
    for name, (_, inputs, batches, samples) in NETWORKS.items():
        missed, kept = [], []
        for norm in NORMS.values():
            some, every = (scores(name, inputs, norm, batches=batches, samples=samples, screen=on) for on in (1, 0))
            missed.append((uncapped(some) > 1.1 * uncapped(every)).sum())
            kept.append(some.scored.sum() / inputs)
        rows.append([name, inputs, f"{batches} × {samples}", by_norm(missed, ".0f"), by_norm(kept, ".1f")])
    header = ["network", "inputs", "budget", "scores over 10% too high, L1 / L2 / L∞", "rivals kept, L1 / L2 / L∞"]
    publish("screening.md", "misses", header, rows)


def imagenet():
    """Five points are too few to drop any rival, so this tests the survey that admits the rivals."""
    from concurrent.futures import ThreadPoolExecutor

    from pyclever.loaders.data.api import load_data
    from pyclever.loaders.models import load_model

    loaded = load_model("timm:resnet18.a1_in1k")
    x = load_data(real.DATA / "imagenet" / "images", loaded).gather(range(100, 1000, 300))[0]
    x = torch.nn.functional.avg_pool2d(x, 2)  # A quarter of the cost of 999 backward passes a point.

    def compare(label):
        model = copy.deepcopy(loaded.model)  # Calls on one module would take turns.
        options = {
            "norm": NORMS[label],
            "radius": RADII["cifar10"][NORMS[label]],
            "batches": 5,
            "samples": 1,
            "anchor": False,
            "engine": "lanes",
        }
        some, every = (clever(model, x, screen=on, **options) for on in (True, False))
        return [label, by_norm(uncapped(some) / uncapped(every), ".3f"), by_norm(some.scored.sum(1), ".0f")]

    torch.set_num_threads(1)  # Fifteen points fill the lanes of one thread.
    with ThreadPoolExecutor() as pool:
        rows = list(pool.map(compare, NORMS))
    header = ["norm", "score with screening ÷ score without", "rivals admitted, of 999"]
    publish("screening.md", "imagenet", header, rows)


def precision():
    rows, kinds = [], ("float32", "float16", "bfloat16")
    for name in ("mnist_mlp_standard", "mnist_convsmall_standard", "cifar10_resnet4b_standard"):
        options = {"target": "top2", "batches": 20, "samples": 4}
        exact, cells = scores(name, 20, 2, precision="float64", **options), []
        for kind in kinds:
            found = scores(name, 20, 2, precision=kind, **options)
            errors = (uncapped(found) / uncapped(exact) - 1).abs()
            ran = found.settings["precision"] == kind
            cells.append(by_norm([errors.median(), errors.max()], ".2%") if ran else "not used: too inexact")
        rows.append([name, *cells])
    publish("engines.md", "precision", ["network", *(f"error in {kind}" for kind in kinds)], rows)


def tolerance():
    """On test images from the 1,001st on. The rule's constants were chosen on the first 300."""
    rows = []
    for name, (inputs, norms) in STOPPED.items():
        if name == "resnet18":
            model, x = subjects.resnet18()
        else:
            model, x = real.model_and_inputs(name, 1000 + inputs)
        each, x = [], x[-inputs:]
        for norm in norms:
            early = clever(model, x, norm=norm, target="top2", tolerance=0.05)
            full, most = early.score.clone(), early.settings["batches"] * early.settings["samples"]
            if (stopped := early.points < most).any():  # The others have had the full budget.
                full[stopped] = clever(model, x[stopped], norm=norm, target="top2").score
            each.append(torch.stack([early.score / full, early.points + WIDER_POINTS]))
        ratios, taken = torch.cat(each, 1)
        cells = [f"{most / taken.mean():.1f}×", f"{((ratios - 1).abs() <= 0.1).float().mean():.0%}"]
        rows.append([name, len(ratios), *cells, f"{(ratios > 1.3).float().mean():.1%}", f"{ratios.max():.2f}"])
        print(*rows[-1], flush=True)
    header = [
        "network",
        "scores",
        "saving in points",
        "within 10% of the full score",
        "over 30% too high",
        "largest ratio",
    ]
    publish("stopping.md", "tolerance", header, rows)


if __name__ == "__main__":
    if real.DATA is None:
        sys.exit("Set PYCLEVER_TEST_DATA to the folder of real models and data.")
    warnings.filterwarnings("ignore", "With only", CleverWarning)
    functions = (simulation, screening, steadiness, precision, imagenet, tolerance, seeds)
    parts = {part.__name__: part for part in functions}
    for part in sys.argv[1:] or parts:
        parts[part]()
