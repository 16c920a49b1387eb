import numpy as np
import pytest
import torch
from torch import nn

import real
from pyclever import CleverWarning, clever
from pyclever.scoring.seed_interval import seed_factor


def coverage(model, x, **options):
    a, b = (clever(model, x, seed=seed, **options) for seed in (0, 1))
    assert ((a.seed_low > 0) & (a.seed_low <= a.score) & (a.score <= a.seed_high) & (a.seed_high <= a.radius)).all()
    inside = [(one.seed_low <= other.score) & (other.score <= one.seed_high) for one, other in ((a, b), (b, a))]
    return torch.cat(inside).double().mean(), (a.seed_high / a.seed_low).median()


def test_the_factor_follows_the_documented_rule_in_any_unit():
    maxima = np.array([[9.0, 11, 9, 11, 10], [2, 2, 2, 2, 2], [0, 0, 0, 0, 0]])
    expected = [np.exp(3 * 0.8**0.5 / 10 + 0.1 * 2 / 4), 1, 1]
    for unit in (1e-6, 1, 1e6):
        assert seed_factor(maxima * unit) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("norm", [1, 2, "inf"])
def test_no_seed_moves_the_score_of_a_linear_model(norm):
    torch.manual_seed(0)
    assert coverage(nn.Linear(12, 4), torch.rand(6, 12), norm=norm) == pytest.approx((1, 1), rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"norm": "inf", "target": "top2"}, {"tolerance": 0.05}, {"radius": 0.5}])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_it_holds_another_seeds_score_and_is_narrow(activation, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 64), activation(), nn.Linear(64, 5))
    covered, width = coverage(model, torch.rand(100, 20), samples=16, **options)
    assert covered >= 0.85
    assert width < 1.6


def test_a_failed_score_has_no_interval():
    with pytest.warns(CleverWarning, match="Every gradient is zero"):
        result = clever(lambda x: x.round() * torch.tensor([1.0, 2.0]), torch.full((1, 2), 0.9), radius=0.01)
    assert result.seed_low.isnan().all()
    assert result.seed_high.isnan().all()


@pytest.mark.skipif(real.DATA is None, reason="PYCLEVER_TEST_DATA is not set")
def test_on_a_real_network():
    covered, width = coverage(*real.model_and_inputs("mnist_convsmall_pgd", 25), samples=16)
    assert covered >= 0.85
    assert width < 1.6
