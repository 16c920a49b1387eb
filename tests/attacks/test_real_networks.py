import math

import pandas
import pytest
import torch

import real
from pyclever import audit, evaluate


@pytest.mark.parametrize(
    ("name", "norm", "eps", "clean", "robust"),
    [
        ("cifar10_resnet4b_pgd", "inf", "8/255", 51, 25),
        ("mnist_convsmall_pgd", "inf", 0.2, 100, 30),
        ("mnist_cnn7_distilled", "inf", 0.2, 100, 4),
        ("mnist_convsmall_standard", 2, 1.5, 100, 56),
    ],
)
def test_as_strong_as_autoattack(zoo, name, norm, eps, clean, robust):
    """The counts are the authors' standard AutoAttack's. Square is cut short here, which can only weaken ours."""
    x, y = zoo.load_data(name.split("_")[0], 100)
    model = zoo.load_model(name)
    result = evaluate(model, x, y, norm=norm, eps=eps, queries=100)
    assert result.clean_accuracy == clean / 100
    assert result.status.count("robust") == (model(result.adversarial).argmax(1) == y).sum() <= robust + 1
    assert (result.adversarial - x).flatten(1).norm(float(norm), dim=1).max() <= result.eps * 1.00001
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1


@pytest.mark.parametrize("name", ["mnist_convsmall_diffai", "mnist_mlp_standard"])
def test_published_counterexamples_behind_flat_regions_are_matched(zoo, name):
    table = pandas.read_csv(real.DATA / "verified_distances.csv").query("network == @name").head(8)
    model, (x, y) = zoo.load_model(name), zoo.load_data("mnist", 10)
    for index, upper in zip(table["index"], table.upper, strict=True):
        assert evaluate(model, x[[index]], y[[index]], eps=upper).status == ("broken",)
    found = audit(model, x[table["index"].tolist()], norm="inf", batches=20, samples=1, queries=1).attack_distance
    assert (found.numpy() >= table.lower).all()
    assert (found.numpy() / table.upper).median() <= 1


def test_ddn_breaks_what_foolboxs_does(zoo):
    foolbox = pytest.importorskip("foolbox")
    model, (x, y) = zoo.load_model("mnist_convsmall_standard"), zoo.load_data("mnist", 20)
    found = foolbox.attacks.DDNAttack(steps=100).run(foolbox.PyTorchModel(model, (0, 1), "cpu"), x, y)
    distance = torch.where(model(found).argmax(1) != y, (found - x).flatten(1).norm(dim=1), math.inf)
    near = distance < 1.55
    assert near.sum() > 5
    assert evaluate(model, x, y, norm=2, eps=1.6, attack="ddn").distance.isfinite()[near].all()


@pytest.mark.parametrize(("norm", "theirs"), [(1, "L1FMNAttack"), (2, "DDNAttack"), (math.inf, "LInfFMNAttack")])
def test_distances_match_foolboxs(zoo, norm, theirs):
    foolbox = pytest.importorskip("foolbox")
    model, (x, y) = zoo.load_model("mnist_convsmall_standard"), zoo.load_data("mnist", 16)
    found = getattr(foolbox.attacks, theirs)(steps=500).run(foolbox.PyTorchModel(model, (0, 1), "cpu"), x, y)
    distance = torch.where(model(found).argmax(1) != y, (found - x).flatten(1).norm(norm, dim=1), math.inf)
    ours = audit(model, x, norm=norm, batches=20, samples=2, queries=1).attack_distance
    assert 0.5 < (ours / distance)[distance.isfinite()].median() <= 1.02


@pytest.mark.parametrize(("norm", "eps"), [(math.inf, 0.06), (2, 1.2)])
def test_square_alone_comes_near_the_gradient_attacks(zoo, norm, eps):
    model, (x, y) = zoo.load_model("mnist_mlp_standard"), zoo.load_data("mnist", 50)
    blind, sighted = (evaluate(model, x, y, norm=norm, eps=eps, attack=one) for one in ("square", "apgd-ce"))
    assert blind.attack_success_rate >= 0.8 * sighted.attack_success_rate > 0.5
