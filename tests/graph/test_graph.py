"""The graph computes what the model does, at any size of batch, or says why there is none."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from architectures import FURTHER_STEPS, STEPS, Residual, headed, random_network
from pyclever.adapter.model import Model
from pyclever.diagnostics.networks import SHAPES, untrained
from pyclever.errors import UnsupportedError
from pyclever.graph.capture import capture
from pyclever.graph.interpreter import as_recorded, by_definition, run
from pyclever.graph.operations import Affine, Convolution, Dense, Index
from pyclever.graph.passes import fold_affine
from toys import Wrapped, with_statistics


def graph_of(model, shape):
    model = model.double().eval().requires_grad_(False)
    return capture(Model(model, torch.float64, torch.device("cpu"), torch.Size(shape)), torch.rand(shape).double())


def assert_same_function(model, shape):
    """Logits and gradients, before and after folding, by both rules, at sizes of batch that were not traced."""
    graph = graph_of(model, shape)
    for rows in (1, 5):
        x = torch.rand(rows, *shape, dtype=torch.float64, requires_grad=True)
        expected = model(x.clone())
        expected = F.pad(expected, (1, 0)) if expected.shape[1] == 1 else expected
        weights = torch.randn_like(expected)
        (slope,) = torch.autograd.grad(expected, x, weights)
        for one in (graph, fold_affine(graph)):
            for rule in (by_definition, as_recorded):
                found = run(one, x, rule)
                torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)
                torch.testing.assert_close(torch.autograd.grad(found, x, weights)[0], slope, rtol=1e-10, atol=1e-12)
    return graph


def after_a_convolution(step):
    return headed(Wrapped(nn.Conv2d(2, 4, 3), lambda convolution, x: step(convolution(x))), (2, 8, 8)), (2, 8, 8)


def kinds(graph, kind):
    return [node for node in graph.nodes if isinstance(node.operation, kind)]


@pytest.mark.parametrize("step", STEPS + FURTHER_STEPS)
def test_typed_operations(step):
    assert assert_same_function(*after_a_convolution(step)).obstacle() is None


@pytest.mark.parametrize("seed", range(25))
def test_random_architectures(seed):
    assert assert_same_function(*random_network(seed)).obstacle() is None


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_grouped_convolutions_and_uneven_padding(rank):
    body, shape = getattr(nn, f"Conv{rank}d")(4, 6, 2, padding="same", dilation=3, groups=2), (4, *[5] * rank)
    assert assert_same_function(headed(body, shape), shape).obstacle() is None


def accumulating(h):
    total = torch.zeros(len(h), 4, 6, 6, dtype=h.dtype)
    total += h
    total *= h
    return total


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda h: h.max(1)[0] + h.sort(1).values[:, 1], "calls max"),
        (lambda h: h.flatten(2).gather(2, h.flatten(2).topk(3)[1]), "calls topk"),
        (lambda h: h.reshape(h.shape[0] * 4, 1, 6, 6).relu().view(h.size(0), -1), "across the batch"),
        (
            lambda h: torch.cat([torch.ones(1, 1, 6, 6).to(h).expand(len(h), -1, -1, -1), h], 1),
            "calls cat in an unusual form",
        ),
        (lambda h: h[torch.arange(len(h)), h.sum((2, 3)).argmax(1)], "calls sum"),
        (lambda h: h.clone().sin_() + h, "calls sin"),
        (lambda h: h[:, [0, 1], :, [1, 2]].transpose(0, 1), "across the batch"),
        (lambda h: h + h.mean((2, 3), keepdim=True), "calls add in an unusual form"),
        (lambda h: F.avg_pool2d(h, 3, 2, 1, count_include_pad=False), "unusual form"),
        (lambda h: h.float().to(h.dtype), "calls float"),
    ],
)
def test_opaque_calls_keep_their_edges_and_the_batch_stays_a_symbol(step, reason):
    assert reason in assert_same_function(*after_a_convolution(step)).obstacle()


def test_a_sum_that_starts_from_a_batch_of_zeros_is_typed():
    assert assert_same_function(*after_a_convolution(accumulating)).obstacle() is None


def test_a_transformer():
    assert assert_same_function(untrained("transformer"), SHAPES["transformer"]).obstacle()


def test_each_result_of_a_split_is_a_typed_view_of_its_source():
    graph = graph_of(*after_a_convolution(lambda h: h.chunk(3, 2)[2] + h.chunk(3, 2)[0]))
    assert [node.operation.key[-1] for node in kinds(graph, Index)] == [slice(4, 6), slice(0, 2)]
    assert {node.inputs[0] for node in kinds(graph, Index)} == set(kinds(graph, Convolution))


def test_folding_leaves_only_the_scalings_whose_operand_others_read():
    model = with_statistics(Residual())
    before = {name: value.clone() for name, value in model.double().state_dict().items()}
    graph = assert_same_function(model, (3, 12, 12))
    assert (len(kinds(graph, Affine)), len(kinds(fold_affine(graph), Affine))) == (5, 2)  # The input's, and the last.
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_folding_reaches_frames_and_dense_layers():
    frames = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2))
    body = Wrapped(frames, lambda net, x: net(x.reshape(-1, 1, 5, 5)).reshape(len(x), -1))
    model = headed(nn.Sequential(body, nn.Linear(54, 7), nn.BatchNorm1d(7)), (3, 5, 5))
    folded = fold_affine(assert_same_function(model, (3, 5, 5)))
    assert not kinds(folded, Affine)
    assert [node.multiple for node in kinds(folded, Convolution | Dense)] == [3, 1, 1]


def changing_a_constant(h):
    offset = torch.ones(6, dtype=h.dtype)
    h = h + offset
    return h * offset.mul_(2)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda h: h.relu() if len(h) > 2 else h.tanh(), "path depends on the size of the batch"),
        (lambda h: h * len(h) ** 2, "depends on the size of the batch"),
        (lambda h: h + torch.arange(len(h) + 1).sum(), "constants depends"),
        (lambda h: h * (1 + len(h[h > 0])), "shape that depends on its activations"),
        (lambda h: h if torch.where(h.sum((1, 2, 3)) > 0)[0].numel() else -h, "shape that depends"),
        (lambda h: h * h[:, : h[0].sum((1, 2)).argmax()].size(1), "shape that depends"),
        (lambda h: sum((row for row in h.nonzero()[:, 0] * 0), h), "can depend on their values"),
        (changing_a_constant, "changes a constant in place"),
    ],
)
def test_what_has_no_graph(step, reason):
    with pytest.raises(UnsupportedError, match=reason):
        graph_of(*after_a_convolution(step))
