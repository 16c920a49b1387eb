"""A rewrite is used only where it is right, and the result says what ran."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pyclever.graph import rules
from toys import Wrapped, assert_close, convnet, quick, with_statistics


@pytest.fixture
def x():
    return torch.rand(2, 3, 8, 8)


def smooth():
    body = (
        nn.Conv2d(3, 6, 3),
        nn.BatchNorm2d(6),
        nn.Softplus(),
        nn.Conv2d(6, 6, 3, groups=3, bias=False),
        nn.BatchNorm2d(6),
    )
    return with_statistics(nn.Sequential(*body, nn.Flatten(), nn.Linear(96, 6)))


def assert_same_as_plain(model, x, **options):
    result, expected = (quick(model, x, screen=False, **extra) for extra in (options, {"engine": "plain"}))
    assert_close(result.class_scores, expected.class_scores, rtol=1e-3)
    return result.settings


def test_auto_takes_the_fastest_that_applies(x):
    assert assert_same_as_plain(convnet(), x)["engine"] == "lanes"
    settings = assert_same_as_plain(smooth(), x)
    assert (settings["engine"], settings["engine_reason"]) == ("folded", "not lanes: it calls softplus")
    assert quick(convnet(), x, chunk=8).settings["engine"] == "folded"
    assert quick(convnet(), x, backend="reference", target="top2").settings["engine"] == "plain"


@pytest.mark.parametrize("engine", ["folded", "stacked"])
def test_views_run_no_batch_norm_and_stack_if_asked(x, engine):
    with torch.profiler.profile() as profile:
        assert quick(smooth(), x, engine=engine, chunk=2, screen=False, samples=1).settings["engine"] == engine
    calls = {event.key: event.count for event in profile.key_averages()}
    assert calls["aten::conv2d"] > 40
    assert calls["aten::batch_norm"] < 30  # Predictions, probes, spot checks and anchors use the original.
    assert (calls["aten::convolution_backward"] < 3 * calls["aten::conv2d"]) == (engine == "stacked")
    assert_same_as_plain(smooth(), x, engine=engine)


def test_folding_a_model_that_forbids_channels_last_or_reads_a_convolution_twice(x):
    def forward(net, z):
        h = net[0](z)
        return net[6](net[4](net[3](net[1](h).tanh() + h)).view(len(z), -1))

    assert assert_same_as_plain(Wrapped(smooth(), forward), x, engine="folded")["engine"] == "folded"


def test_compiled_follows_a_change_of_weights():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), torch.rand(2, 4)
    for _ in range(2):
        assert assert_same_as_plain(model, x, engine="compiled")["engine"] == "compiled"
        model[0].weight.data.normal_()


class HalfGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.relu()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def in_place_through_a_view(net, z):
    h = net[0](z)
    h[:, :2].relu_()
    return net[4:](h)


def rescaling_some_logits(net, z):
    logits = net(z)
    logits[:, 2:3].mul_(4)
    return logits


def counting(net, z):
    net.calls = getattr(net, "calls", 0) + 1
    return net(z)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda net, z: net(z if z.max() < 2 else -z), "can depend on their values"),
        (lambda net, z: net(HalfGradient.apply(z)), "backward pass of its own"),
        (in_place_through_a_view, "in place"),
        (rescaling_some_logits, "in place"),
        (counting, "changes its attributes"),
        (lambda net, z: net(z / (z + 1)), "multiplies two functions"),
        (lambda net, z: net(z.flip(0).flip(0)), "calls flip"),
        (lambda net, z: net(z.transpose(0, 1).transpose(0, 1)), "across the batch"),
        (lambda net, z: net(F.pad(z[..., 1:], (1, 0), value=1.0)), "unusual form"),
        (lambda net, z: net(F.pad(z, (1, 1, 1, 1), mode="reflect")[..., 1:9, :8].add(z, alpha=2)), "unusual form"),
        (lambda net, z: net(F.max_pool2d(F.pad(z, (0, 7, 0, 7)), 2, ceil_mode=True)), "unusual form"),
    ],
)
def test_what_cannot_be_translated_runs_as_it_is(x, forward, reason):
    model = Wrapped(convnet(), forward)
    settings = assert_same_as_plain(model, x)
    assert settings["engine"] != "lanes"
    assert reason in settings["engine_reason"]
    with pytest.raises(ValueError, match=f"engine='lanes' cannot run this model.*{reason}"):
        quick(model, x, engine="lanes")


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: lambda z: net(z)])
def test_hooks_are_left_alone(x, wrap):
    model = convnet().eval()
    model[0].register_forward_hook(lambda module, inputs, output: None)
    settings = assert_same_as_plain(wrap(model), x)
    assert settings["engine"] == "plain"
    assert "has hooks" in settings["engine_reason"]


def test_functions_are_traced_as_modules_are(x):
    net, scale = convnet().eval(), nn.Parameter(torch.rand(3) + 0.5)
    for function in (
        lambda z: net((z - 0.5) * (2 * scale).view(3, 1, 1)),
        net.forward,
        partial(F.linear, weight=x[0, 0]),
    ):
        inputs = x[:, 0, 0] if isinstance(function, partial) else x
        assert assert_same_as_plain(function, inputs)["engine"] == "lanes"
    assert all(weight.requires_grad and weight.grad is None for weight in (scale, *net.parameters()))


def test_a_function_that_keeps_a_log_sees_every_point(x):
    net, rows = convnet().eval(), []
    settings = quick(lambda z: (rows.append(len(z)), net(z))[1], x, target="top2", batches=50).settings
    assert "changes its attributes" in settings["engine_reason"]
    assert sum(rows) > len(x) * 50 * settings["samples"]


def test_a_wrong_rewrite_is_caught_by_the_probe(x, monkeypatch):
    def wrong(*args, **kwargs):
        right = rules.batch_norm(*args, **kwargs)
        return replace(right, scale=1.01 * right.scale)

    monkeypatch.setitem(rules.RULES, "batch_norm", wrong)
    settings = assert_same_as_plain(convnet(), x)
    assert settings["engine"] == "plain"
    assert settings["engine_reason"].count("differ from the original's") == 2


@pytest.mark.parametrize("engine", ["auto", "folded", "stacked"])
def test_no_rewrite_outlives_an_optimiser_step(x, engine):
    model = convnet()
    before = quick(model, x, engine=engine).score
    model(torch.rand(8, 3, 8, 8)).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    after = quick(model, x, engine=engine).score
    assert not torch.allclose(before, after, rtol=0.01)
    assert_close(after, quick(copy.deepcopy(model), x, engine="plain").score, rtol=1e-3)
