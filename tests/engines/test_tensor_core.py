"""The engine on differences against autograd in float64: in Triton's interpreter, or on a GPU where there is one."""

import copy
import math

import pytest
import torch
from torch import nn

from architectures import STEPS, Residual, headed, random_network
from pyclever.adapter.model import Model
from pyclever.engines.tensor_core.program import Program
from pyclever.graph.capture import capture
from toys import NORMS, Wrapped, assert_close, convnet, distances, linear, quick, with_statistics

pytest.importorskip("triton", minversion="3.6")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter reports deliberate overflows.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def on_tensor_cores(model, x, **options):
    return quick(copy.deepcopy(model).to(DEVICE), x, backend="triton", engine="tensor_core", **options)


def errors(model, x, **options):
    """At every point, for each input's deciding rival. No input may have needed the original model."""
    options = {"samples": 1, "screen": False, "anchor": False, **options}
    found = on_tensor_cores(model, x, **options)
    expected = quick(model, x, **{**options, "engine": "plain", "precision": "float64"})
    assert found.settings["engine_reason"] is None
    assert_close(found.class_lipschitz.nanmedian(), expected.class_lipschitz.nanmedian(), rtol=0.02)
    assert torch.equal(found.target, expected.target)
    return (found.maxima / expected.maxima - 1).nan_to_num(0).abs()


def radius_for(norm):
    return 0.3 if norm == math.inf else 3.0


@pytest.mark.parametrize("seed", range(12))
def test_random_architectures(seed):
    model, shape = random_network(seed)
    found = errors(model, torch.rand(2, *shape), norm=NORMS[seed % 3], radius=radius_for(NORMS[seed % 3]))
    assert found.median() < 1e-3
    assert found.quantile(0.9) < 3e-3


@pytest.mark.parametrize("step", STEPS)
def test_other_steps(step):
    body = Wrapped(nn.Conv2d(2, 4, 3), lambda convolution, x: step(convolution(x)))
    assert errors(headed(body, (2, 8, 8)), torch.rand(2, 2, 8, 8), radius=3.0).quantile(0.9) < 1e-3


def test_a_residual_network_in_float32_is_exact():
    found = errors(with_statistics(Residual()), torch.rand(1, 3, 6, 5), precision="float32", target="top2")
    assert found.quantile(0.9) < 1e-5


@pytest.mark.parametrize("norm", NORMS)
def test_a_linear_model_gives_its_distances(norm):
    model, x = linear(), torch.rand(3, 12)
    result = on_tensor_cores(model, x, norm=norm, radius=1e3, bounds=None)
    assert_close(result.score, distances(model, x, norm).amin(1), rtol=1e-3)
    assert result.settings["precision"] == "float16"


def test_a_perturbation_that_half_precision_would_round_away_still_switches_a_neuron():
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1))
    weights = [[1.0], [1.0]], [0.0, -(0.75 + 2**-17)], [[1.0, 9.0]], [0.0]
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights), strict=True)))
    result = on_tensor_cores(model, torch.tensor([[0.75]]), norm="inf", radius=2**-15, samples=1)
    assert set(result.maxima[0].tolist()) == {1.0, 10.0}
    assert torch.equal(result.maxima, quick(model, torch.tensor([[0.75]]), norm="inf", radius=2**-15, samples=1).maxima)


def test_any_number_of_points_and_rivals():
    model = nn.Sequential(nn.Linear(5, 9), nn.ReLU(), nn.Linear(9, 19))
    assert errors(model, torch.rand(3, 5), batches=23, samples=3, chunk=131).median() < 1e-3


def test_screening_and_the_automatic_radius():
    model, x = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 40)), torch.rand(2, 8)
    options = {"norm": 1, "radius": None, "samples": 3}
    assert_close(on_tensor_cores(model, x, **options).score, quick(model, x, **options).score, rtol=0.01)


def test_bounds_for_each_element_and_a_transposed_input():
    model, x = Wrapped(convnet(), lambda net, z: net(z.permute(0, 3, 1, 2))), torch.rand(1, 8, 8, 3)
    assert errors(model, x, bounds=(x[0] - 0.3 * torch.rand(8, 8, 3), x[0] + 0.01), radius=50.0).median() < 1e-3


def test_the_bits_do_not_depend_on_the_chunk_the_order_or_the_other_inputs():
    model, x = convnet(), torch.rand(3, 3, 8, 8)
    x[1] *= 1e-6
    expected = on_tensor_cores(model, x, target="top2", samples=1).maxima
    assert torch.equal(on_tensor_cores(model, x, target="top2", samples=1).maxima, expected)
    assert torch.equal(
        on_tensor_cores(model, x[:2].flip(0), target="top2", samples=1, chunk=17).maxima, expected[[1, 0]]
    )


def rescaled(first, second, third):
    """A network whose layers' outputs are so many times their usual size."""
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3))
    for layer, before, after in zip(model[::2], (1, first, second), (first, second, third), strict=True):
        layer.weight.data *= torch.as_tensor(after).view(-1, 1) / before
        layer.bias.data *= after
    return model


@pytest.mark.parametrize("sizes", [(1e9, 1e-6, 1e12), (1e-12, 1e7, 1e-9), (1e10, 1e20, 1e25), (1e-8, 1e-16, 1e-24)])
@pytest.mark.parametrize("radius", [1e-9, 2.0])
def test_each_layer_has_its_own_scale(sizes, radius):
    assert errors(rescaled(*sizes), torch.rand(2, 6), radius=radius).median() < 1e-3


def test_channels_too_far_apart_for_half_precision_are_refused():
    model = rescaled(torch.tensor([1e-6, 1e6]).repeat(8), 1.0, 1.0)
    with pytest.raises(ValueError, match="span more than float16 can hold"):
        on_tensor_cores(model, torch.rand(1, 6))


@pytest.mark.parametrize("small", [1e-8, 1e-14])
def test_an_input_whose_gradient_underflows_is_redone_on_the_original(small):
    """The first input reaches a steep neuron. The second has only one that is flatter than half precision can tell."""
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 1, bias=False))
    model[0].weight.data, model[2].weight.data = torch.eye(2), torch.tensor([[1.0, small]])
    result = on_tensor_cores(model, torch.tensor([[3.0, -3.0], [-3.0, 3.0]]), bounds=None, radius=1.0)
    assert_close(result.lipschitz, torch.tensor([1.0, small]), rtol=1e-6)
    assert result.settings["engine_reason"] == "1 of 2 inputs failed a check of tensor_core, and were redone on plain"


def test_an_input_near_the_limit_of_float32_is_left_to_the_original():
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1))
    model.load_state_dict({name: torch.full_like(value, 1e10) for name, value in model.state_dict().items()})
    result = on_tensor_cores(model, torch.tensor([[1.0], [3e18]]), bounds=None, radius=1.0)
    assert "1 of 2 inputs failed a check" in result.settings["engine_reason"]
    assert_close(result.lipschitz, torch.tensor([1e20, 1e20]), rtol=1e-3)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (nn.Sequential(nn.Linear(4, 4), nn.GELU()), {}, "it calls gelu"),
        (nn.Linear(4, 4), {"transform": lambda z: z}, "a transform must run"),
    ],
)
def test_what_it_refuses(model, options, reason):
    with pytest.raises(ValueError, match=f"engine='tensor_core' cannot run this model: {reason}"):
        on_tensor_cores(model, torch.rand(1, 4), **options)


def test_a_precision_that_it_lacks_is_refused():
    with pytest.raises(ValueError, match="computes in float16 or float32"):
        on_tensor_cores(linear(), torch.rand(1, 12), precision="bfloat16")


def test_the_count_of_bytes_and_operations():
    model = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 16)).requires_grad_(False)
    graph = capture(Model(model, torch.float32, torch.device("cpu"), torch.Size([128])), torch.rand(128))
    program = Program(graph, torch.float16, torch.device("cpu"))
    assert [(cost.bytes, cost.operations) for cost in map(program.cost, program.steps)] == [
        (2 * (128 + 64) + 8, 2 * 128 * 64),
        (2 * (64 + 16), 2 * 64 * 16),
        (2 * (16 + 64) + 8, 2 * 32 * 64),  # A block is at least 32 deep.
        (2 * 64 + 4, 2 * 64 * 128),  # The gradient leaves as one norm.
    ]


@pytest.mark.parametrize(
    ("name", "norm", "radius"),
    [("mlp", 2, None), ("mlp", 1, 20.0), ("mlp", "inf", 0.1), ("convsmall", 2, None), ("convsmall", 2, 2.0)],
)
def test_real_networks(zoo, name, norm, radius):
    model, x = zoo.load_model(f"mnist_{name}_standard"), zoo.load_data("mnist", 1 if radius is None else 4)[0]
    radius = radius or quick(model, x, radius=None).radius.item()
    assert errors(model, x, norm=norm, radius=radius, target="top2", batches=30).median() < 1e-3
