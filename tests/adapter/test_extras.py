"""Further arguments of the model follow their input."""

from collections import namedtuple

import pytest
import torch
from torch import nn

import pyclever
from toys import assert_close, distances, linear, quick


class Pooled(nn.Module):
    """Averages the tokens that its mask keeps."""

    def __init__(self, classes=4):
        super().__init__()
        self.token, self.head = nn.Linear(3, 8), nn.Linear(8, classes)

    def forward(self, x, keep=None, *, gain=1.0):
        keep = torch.ones_like(x[:, :, 0]) if keep is None else keep
        return gain * self.head((self.token(x).tanh() * keep[:, :, None]).sum(1) / keep.sum(1, keepdim=True))


@pytest.fixture
def padded():
    lengths = [5, 2, 4, 1, 2]
    return torch.randn(5, 5, 3), torch.arange(5) < torch.tensor(lengths)[:, None], lengths


@pytest.mark.parametrize(
    "options",
    [{}, {"chunk": 7}, {"norm": 1, "tolerance": 0.1, "samples": 8}, {"order": 2, "batches": 20, "samples": 1}],
)
@pytest.mark.parametrize("classes", [4, 40])
def test_a_padded_batch_scores_as_its_inputs_do_one_by_one(padded, options, classes):
    (x, keep, lengths), model = padded, Pooled(classes)
    options = {"bounds": None, "radius": "auto", "target": "top2" if "order" in options else None, **options}
    found = quick(model, x, model_args=(keep,), model_kwargs={"gain": 3.0}, mask=keep[:, :, None], **options)
    alone = [quick(model, one[None, :length], **options).score for one, length in zip(x, lengths, strict=True)]
    assert_close(found.score, torch.cat(alone), rtol=0.01)
    assert found.settings["model_arguments"] == [0, "gain"]


def shifted(model):
    return lambda z, shift: model(z) + shift


def own_attack(model, x, y, eps):
    order = torch.arange(len(x)).flip(0)
    leaf = x[order].requires_grad_()
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(leaf), y[order]), leaf)
    return x + eps * gradient[order].sign()


@pytest.mark.parametrize("attack", ["auto", "square", own_attack])
def test_attacks_and_proofs_give_each_input_its_own(attack):
    model, x, shift = linear(classes=2), torch.rand(8, 12), 3 * torch.randn(8, 2)
    logits = model(x).detach() + shift
    expected = logits.diff().abs()[:, 0] / model[1].weight.diff(dim=0).abs().sum().detach()
    options = {"norm": "inf", "bounds": None, "model_kwargs": {"shift": shift.numpy()}, "chunk": 3}
    eps = expected.quantile(0.5).item()
    found = pyclever.evaluate(
        shifted(model), x, logits.argmax(1), eps=eps, attack=attack, steps=10, queries=200, **options
    )
    assert [status == "broken" for status in found.status] == (expected < eps).tolist()
    if attack == "auto":
        audit = pyclever.audit(shifted(model), x, batches=20, samples=1, steps=20, queries=10, certify=True, **options)
        for figure in (audit.clever, audit.refined, audit.attack_distance, audit.certified_radius):
            assert_close(figure, expected, rtol=0.011)


@pytest.mark.filterwarnings("ignore:The model's outputs differ")
def test_they_pass_a_random_defence_and_a_fixed_size_of_batch():
    model, x = linear(classes=2), torch.rand(5, 12)
    shift = 50 * nn.functional.one_hot(y := torch.tensor([0, 1, 1, 0, 1])).float()
    defended = pyclever.Defended(shifted(model), "smoothing", sigma=0.1)
    options = {"model_args": [shift], "norm": 2}
    assert pyclever.evaluate(defended, x, y, eps=0.1, steps=2, eot=2, **options).robust_accuracy == 1
    assert torch.equal(pyclever.certify(defended, x, samples=50, **options).predicted, y)
    fixed = quick(lambda z, shift: model(z.view(4, 12)) + shift, x, **options)
    assert torch.equal(fixed.predicted, y)


def test_shared_arguments_keep_the_fast_engine():
    model, x = linear(), torch.rand(3, 12)
    found = quick(lambda z, gain: gain * model(z), x, model_kwargs={"gain": 2.0})
    assert found.settings["engine"] == "lanes"
    assert_close(found.score, distances(model, x, 2).amin(1))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model_args": torch.ones(2, 5)}, "model_args must be a tuple"),
        ({"model_args": (torch.ones(1, 5),)}, r"model_args\[0\] holds a tensor of shape \(1, 5\)"),
        ({"model_kwargs": {"keep": [3, 5]}}, "a list with a number for each input"),
        ({"model_kwargs": {"keep": namedtuple("Pair", "a")(torch.ones(2, 5))}}, "holds tensors in a Pair"),
        ({"model_kwargs": [1]}, "must be a dict"),
    ],
)
def test_what_could_not_follow_its_input_is_refused(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        quick(Pooled(), torch.rand(2, 5, 3), **options)
