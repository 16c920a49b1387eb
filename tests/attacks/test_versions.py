"""Version 1 finds what the release that had no other found. The figures here are that release's."""

import pytest
import torch

import pyclever
from pyclever.methods import pinned
from toys import convnet

CHEAP = {"steps": 10, "queries": 100, "eot": 2}
CASES = {  # The model around the network, the options, each input's queries, and the sum of all changes.
    "L1": (lambda net: net, {"norm": 1, "eps": 1, "restarts": 2}, [3, 229, 2, 2, 2, 6], 4.999993),
    "Linf": (lambda net: net, {"eps": 0.02, "restarts": 2}, [24, 427, 2, 13, 2, 2], 18.993357),
    "square": (lambda net: net, {"eps": 0.08, "attack": "square"}, [5, 90, 2, 1, 10, 6], 88.453712),
    "nes": (lambda net: net, {"eps": 0.08, "attack": "nes"}, [43, 85, 22, 22, 22, 22], 74.526662),
    "ssim": (lambda net: net, {"eps": 0.08, "attack": "ssim"}, [11] * 6, 13.745347),
    "random": (lambda net: pyclever.Defended(net, "crop"), {"eps": 0.03}, [0, 210, 0, 118, 22, 22], 10.031775),
    "clamp": (lambda net: lambda x: net((2 * x - 0.5).clamp(0, 1)), {"eps": 0.02}, [13, 2, 2, 2, 13, 281], 14.302929),
}


@pytest.fixture
def subject():
    return convnet().eval().double(), torch.rand(6, 3, 8, 8, dtype=torch.float64)


@pytest.mark.parametrize("name", CASES)
def test_the_attacks(subject, name):
    (network, x), (around, options, queries, changes) = subject, CASES[name]
    with pinned({}):
        result = pyclever.evaluate(around(network), x, network(x).argmax(1), **options, **CHEAP)
    assert result.queries.tolist() == queries
    assert (result.adversarial - x).abs().sum().item() == pytest.approx(changes, rel=1e-5)


def test_the_audit(subject):
    with pinned({}):
        result = pyclever.audit(*subject, norm=2, radius=1.0, batches=20, samples=1, steps=8, queries=20)
    assert result.attack_distance.tolist() == pytest.approx([0.1736, 0.2987, 0.0957, 0.1656, 0.1234, 0.1441], abs=6e-5)
