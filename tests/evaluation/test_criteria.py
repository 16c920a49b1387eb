"""top_k and multi-label models, on linear models whose answers are known."""

from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import optimize
from torch import nn

import pyclever
from toys import DUAL, NORMS, assert_close, linear, quick


def distance_out_of_the_top(model, single, label, k):
    """In L-infinity: the least, over all sets of k classes, of a linear program."""
    weight, logits = model[1].weight.detach().double().numpy(), model(single[None])[0].detach().double().numpy()
    size, best = len(single), np.inf
    box = np.hstack([np.vstack([np.eye(size), -np.eye(size)]), -np.ones((2 * size, 1))])
    for ahead in map(list, combinations(set(range(len(logits))) - {label}, k)):
        rows = np.vstack([np.hstack([weight[label] - weight[ahead], np.zeros((k, 1))]), box])
        limits = np.append(logits[ahead] - logits[label], np.zeros(2 * size))
        best = min(best, optimize.linprog(np.eye(size + 1)[-1], rows, limits, bounds=(None, None)).fun)
    return best


def test_top_k_is_broken_where_a_linear_program_says():
    model, x = linear(classes=5), 3 * torch.randn(16, 12)
    y = model(x).topk(4).indices[torch.arange(16), [0, 1] * 7 + [3, 3]]
    expected = torch.tensor(
        [distance_out_of_the_top(model, one, int(label), 3) for one, label in zip(x, y, strict=True)]
    )
    eps = expected[:14].quantile(0.5).item()
    found = pyclever.evaluate(model, x, y, eps=eps, top_k=3, bounds=None, queries=100)
    broken = torch.tensor([status == "broken" for status in found.status])
    assert (found.clean_accuracy, found.settings["top_k"]) == (14 / 16, 3)
    assert not broken[expected > eps].any()
    assert broken[:14][expected[:14] < 0.97 * eps].all()
    assert (model(found.adversarial[broken]).topk(3).indices != y[broken, None]).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"top_k": 4}, "has only 4 classes"),
        ({"top_k": 2, "target": 1}, "takes no target"),
        ({"top_k": 0}, "top_k must"),
    ],
)
def test_a_top_k_without_a_meaning_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        pyclever.evaluate(linear(), torch.rand(2, 12), [0, 0], eps=0.1, **options)


@pytest.mark.parametrize("norm", NORMS)
def test_any_flipped_label_is_a_change(norm):
    model, x = linear(), torch.randn(6, 12)
    logits = model(x).detach()
    by_label = logits.abs() / model[1].weight.detach().norm(DUAL[norm], dim=1)
    expected, nearest = by_label.min(1)
    options = {"norm": norm, "bounds": None, "output_kind": "multi_label"}
    for engine in ("lanes", "plain"):
        scores = quick(model, x, screen=False, radius=100, engine=engine, **options)
        assert_close(scores.class_scores[:, :4], by_label)
        assert (scores.predicted.tolist(), scores.target.tolist()) == ([4] * 6, nearest.tolist())
    audit = pyclever.audit(model, x, batches=20, samples=1, steps=20, queries=10, certify=True, **options)
    assert_close(audit.attack_distance, expected, rtol=0.005)
    assert_close(audit.certified_radius, expected, rtol=0.011)
    assert ((model(audit.adversarial) > 0) != (logits > 0)).any(1).all()

    y, eps = logits > 0, expected.quantile(0.5).item()
    y[expected.argmax(), 2] ^= True
    found = pyclever.evaluate(model, x, y, eps=eps, steps=20, queries=10, certify=True, **options)
    statuses = np.where(expected == expected.max(), "misclassified", np.where(expected < eps, "broken", "robust"))
    assert list(found.status) == statuses.tolist()
    assert found.certified[:, 0].tolist() == (statuses == "robust").tolist()


def test_what_a_multi_label_model_cannot_take_is_refused():
    model, x, options = linear(), torch.rand(2, 12), {"output_kind": "multi_label", "eps": 0.1}
    with pytest.raises(ValueError, match="Remove its final sigmoid"):
        quick(nn.Sequential(model, nn.Sigmoid()), x, output_kind="multi_label")
    with pytest.raises(ValueError, match="a row of zeros and ones"):
        pyclever.evaluate(model, x, [0, 1], **options)
    with pytest.raises(ValueError, match="y has 3 labels for each input, but the model has 4"):
        pyclever.evaluate(model, x, torch.ones(2, 3), **options)
    with pytest.raises(ValueError, match="takes no target"):
        pyclever.evaluate(model, x, torch.ones(2, 4), target=1, **options)
