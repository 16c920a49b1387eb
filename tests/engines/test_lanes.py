import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from architectures import STEPS, Residual, headed, random_network
from pyclever.compiled import core
from pyclever.engines.lanes import program
from toys import NORMS, Wrapped, assert_close, quick, with_statistics

KNOWN_SETS = ["portable", "avx2", "avx512"]  # A processor that has one has those before it.
INSTRUCTION_SETS = KNOWN_SETS[: KNOWN_SETS.index(core().instruction_set()) + 1]


def assert_matches_float64(model, shape, norm=2):
    """Compares the gradient norm at every point, for every rival, with autograd's in float64."""
    x = torch.rand(3, *shape)
    options = {"norm": norm, "radius": 0.3 if norm == float("inf") else 3, "samples": 1, "screen": False, "batches": 21}
    found = quick(model, x, engine="lanes", **options)
    expected = quick(model, x, engine="plain", precision="float64", **options)
    assert torch.equal(found.target, expected.target)
    errors = (found.maxima / expected.maxima - 1).nan_to_num(0).abs().flatten()
    assert errors.sort().values[-2] < 2e-5  # Rounding may flip one ReLU.
    assert_close(found.class_scores, expected.class_scores, rtol=0.01)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
def test_a_residual_network_with_every_kind_of_step(norm, instructions, monkeypatch):
    kinds, operation, best = set(), program._operation, core().instruction_set()
    monkeypatch.setattr(program, "_operation", lambda step: kinds.add(operation(step)["kind"]) or operation(step))
    core().select_instruction_set(instructions)
    try:
        assert_matches_float64(with_statistics(Residual()), (3, 23, 21), norm)
    finally:
        core().select_instruction_set(best)
    assert kinds == set(program.KINDS)


@given(st.data())
def test_any_convolution(data):
    def each(least, most):
        return tuple(data.draw(st.integers(least, most)) for _ in range(rank))

    rank, channels, width = (data.draw(st.integers(1, most)) for most in (3, 4, 14))
    kernel, stride, padding, dilation = each(1, 4), each(1, 3), each(0, 2), each(1, 2)
    shape = (channels, *(d * (k - 1) + extra for d, k, extra in zip(dilation, kernel, each(3, 6), strict=True)))
    torch.manual_seed(0)
    convolution = getattr(nn, f"Conv{rank}d")(channels, width, kernel, stride, padding, dilation)
    assert_matches_float64(headed(nn.Sequential(convolution, nn.LeakyReLU(0.2)), shape), shape)


@pytest.mark.parametrize("padding", [0, 1, 2, (3, 0), "same", "valid"])
@pytest.mark.parametrize(("channels", "size"), [((24, 31), (11, 16)), ((70, 97), (7, 10))])
def test_winograd_tiles_at_every_edge(padding, channels, size, monkeypatch):
    tiled, winograd = [], program._winograd
    monkeypatch.setattr(program, "_winograd", lambda *args: tiled.append(winograd(*args)) or tiled[-1])
    body = nn.Sequential(nn.Conv2d(2, channels[0], 1), nn.ReLU(), nn.Conv2d(*channels, 3, 1, padding), nn.ReLU())
    assert_matches_float64(headed(body, (2, *size)), (2, *size))
    assert tiled[0] is not None


@pytest.mark.parametrize("step", STEPS)
def test_other_steps(step):
    body = Wrapped(nn.Conv2d(2, 4, 3), lambda convolution, x: step(convolution(x)))
    assert_matches_float64(headed(body, (2, 8, 8)), (2, 8, 8))


@pytest.mark.parametrize("classes", [1, 2, 13])
def test_dense_networks(classes):
    layers = nn.Linear(9, 40), nn.BatchNorm1d(40), nn.ReLU(), nn.Linear(40, 17), nn.ReLU()
    assert_matches_float64(headed(nn.Sequential(*layers), (9,), classes), (9,))


def test_the_bits_do_not_depend_on_chunk_order_or_threads(threads):
    model, x = with_statistics(Residual()), torch.rand(3, 3, 12, 12)
    expected = quick(model, x, engine="lanes", target="top2")
    threads(3)
    assert torch.equal(quick(model, x.flip(0), engine="lanes", target="top2", chunk=7).maxima.flip(0), expected.maxima)


def test_overflow_is_a_failure_and_not_a_score():
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1))
    model.load_state_dict({name: torch.full_like(value, 1e10) for name, value in model.state_dict().items()})
    with pytest.warns(match="NaN or infinite in the ball around input 1"):
        result = quick(model, torch.tensor([[2e18], [3e18]]), bounds=None, radius=1e18, engine="lanes")
    assert result.status == ("capped", "nonfinite_gradient")


@pytest.mark.parametrize("seed", range(30))
def test_random_architectures(seed):
    assert_matches_float64(*random_network(seed), NORMS[seed % 3])
