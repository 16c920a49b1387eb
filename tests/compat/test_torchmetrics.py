import math
import os
import subprocess
import sys

import pytest
import torch

import pyclever
from manual import examples
from toys import convnet, distances, labelled, linear, quick

pytest.importorskip("torchmetrics")
BUDGET = {"batches": 20, "samples": 2, "radius": 5.0}


def metric(*arguments, **options):
    from pyclever.compat.torchmetrics import CleverScore

    return CleverScore(*arguments, **BUDGET, **options)


def test_quantiles_labels_failures_and_reset():
    model = linear()
    x, y = labelled(model, 7, 12)
    y[0] = (y[0] + 1) % 4
    least = metric(0.5)
    for part in (slice(3), slice(3, 7)):
        least(model, x[part], y[part])
    assert least.compute().item() == pytest.approx(distances(model, x[1:], 2).amin(1).quantile(0.5).item(), rel=1e-4)
    least.reset()
    least.update(model, x[:1], y[:1])
    assert least.compute().isnan()
    assert metric(target=int(y[1]))(model, x).isnan()


def test_in_a_lightning_validation_step(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.robustness = convnet(), metric()

        def forward(self, x):
            return self.net(x)

        def validation_step(self, batch, _):
            self.robustness.update(self, batch)
            self.log("clever", self.robustness)

    module, x = Module(), torch.rand(5, 3, 8, 8)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path, enable_progress_bar=False)
    (logged,) = trainer.validate(module, torch.utils.data.DataLoader(x, 2), verbose=False)
    assert logged["clever"] == pytest.approx(quick(module.net, x).score.mean().item(), rel=0.01)


def test_across_ranks_with_unequal_shares(tmp_path):
    code = f"""
import sys, torch
from pyclever.compat.torchmetrics import CleverScore, RobustAccuracy
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "file://{tmp_path}/meeting", rank=rank, world_size=2)
metric = CleverScore(norm="inf", batches=20, samples=1)
x, robust = torch.tensor([[[0.9, 0.1]], [[0.6, 0.4], [0.4, 0.6]]][rank]), RobustAccuracy(0.2, attack="pgd")
metric.update(lambda x: 5 * x, x)
robust.update(lambda x: 5 * x, x, x.argmax(1))
print(round(metric.compute().item(), 4), round(robust.compute().item(), 4))
torch.distributed.destroy_process_group()
"""
    options = {
        "stdout": subprocess.PIPE,
        "text": True,
        "cwd": tmp_path,
        "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
    }
    ranks = [subprocess.Popen([sys.executable, "-c", code, str(rank)], **options) for rank in range(2)]
    assert [rank.communicate(timeout=180)[0].split()[-2:] for rank in ranks] == [["0.2", "0.3333"]] * 2


def accuracy(eps, **options):
    from pyclever.compat.torchmetrics import RobustAccuracy

    return RobustAccuracy(eps, **{"attack": "apgd-t", "steps": 20, "bounds": None, **options})


@pytest.mark.parametrize("norm", [2, math.inf])
def test_robust_accuracy_is_the_share_beyond_eps_however_the_batches_fall(norm):
    model = linear()
    x, y = labelled(model, 11, 12)
    nearest = distances(model, x, norm).amin(1)
    eps = nearest.sort().values[4:6].mean().item()
    y[nearest.argmax()] = (y[nearest.argmax()] + 1) % 4
    robust = accuracy(eps, norm=norm)
    each = [robust(model, x[part], y[part]).item() for part in (slice(2), slice(2, 11))]
    assert robust.compute().item() == pytest.approx(5 / 11)
    assert 2 * each[0] + 9 * each[1] == pytest.approx(5)
    robust.reset()
    assert robust(model, x, (model(x).argmax(1) + 1) % 4) == 0


def test_robust_accuracy_with_targets_is_that_of_evaluate():
    x, y = torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8], [0.3, 0.7]]), torch.tensor([0, 0, 1, 0])
    robust = accuracy("1/5")
    for part in (slice(1), slice(1, 4)):
        robust.update(lambda z: 5 * z, x[part], y[part], target=1)
    whole = pyclever.evaluate(lambda z: 5 * z, x, y, eps=0.2, target=1, attack="pgd")
    assert robust.compute().item() == whole.robust_accuracy == 3 / 4 * 1 / 2


def test_a_failed_attack_is_no_robustness():
    model = linear()
    x, y = labelled(model, 2, 12)
    robust = accuracy(0.001, attack=lambda model, x, y, eps: x + 1)
    with pytest.warns(pyclever.CleverWarning):
        robust.update(model, x, y)
    robust.update(model, x, y, attack="pgd")
    assert robust.compute().isnan()


def test_robust_accuracy_takes_one_eps_and_known_options():
    with pytest.raises(TypeError, match="eps"):
        accuracy([0.1, 0.2])
    with pytest.raises(ValueError, match="stepz"):
        accuracy(0.1, stepz=3)


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    (code,), names = examples("frameworks.md", "torchmetrics and Lightning", "python"), {}
    exec(code, names)
    logged, model = names["trainer"].callback_metrics, names["classifier"].cpu().net
    x, y = names["held_out"].tensors
    right = model(x).argmax(1) == y
    assert 0 < logged["robust_accuracy"] < right.float().mean()
    assert logged["robust_accuracy"] == (right & (distances(model, x, math.inf).amin(1) > 0.2)).float().mean()
    median = distances(model, x[right], math.inf).amin(1).quantile(0.5).item()
    assert logged["clever"].item() == pytest.approx(median, rel=1e-3)
