"""Against verifiers and auto_LiRPA on a few inputs. benchmarks/certification.py takes all of them."""

import csv

import pytest
import torch

import real
from pyclever import certify


def column(file, name, **wanted):
    with (real.DATA / file).open(encoding="utf-8") as lines:
        rows = [row for row in csv.DictReader(lines) if wanted.items() <= row.items()]
    return {int(row["index"]): float(row[name]) for row in rows}


@pytest.mark.parametrize("name", ["mlp_standard", "convsmall_standard", "convsmall_pgd", "convsmall_diffai"])
def test_radii_lie_between_auto_lirpas_and_the_published_counterexamples(zoo, name):
    model, x = real.model_and_inputs(f"mnist_{name}", 3)
    for norm, least in (("inf", 0.99), ("2", 1.1)):
        radius = certify(model, x, norm=float(norm)).radius
        theirs = column("crown_radii.csv", "radius", network=f"mnist_{name}", norm=norm, method="CROWN")
        assert (radius / torch.tensor([theirs[i] for i in range(3)])).median() >= least
        if norm == "inf":
            upper = column("verified_distances.csv", "upper", network=f"mnist_{name}")
            assert all(radius[i] < upper[i] for i in range(3))


def test_wong_and_kolters_network_is_certified_at_the_eps_that_it_was_trained_for(zoo):
    x, y = zoo.load_data("mnist", 50)
    found = certify(zoo.load_model("mnist_convpadded_wongkolter"), x, eps=0.1)
    assert (found.certified & (found.predicted == y)).sum() >= 47
