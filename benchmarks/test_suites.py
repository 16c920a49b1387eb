"""What a suite adds to the time of its attacks, and the memory of a video's score. The latter in a fresh process."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch

import pyclever
from pyclever.loaders.models import load_model
from pyclever.runs.kinds.cost import costing
from subjects import network, real

MODELS, ATTACKS = ("convsmall", "cnn7"), ("apgd-ce", "nes", "ssim")
BUDGET = {"eps": 0.1, "steps": 20, "queries": 200}


def model(name):
    return network(name)[0]


def data():
    if real.DATA:
        return real.zoo().load_data("mnist", 200)
    x = network(MODELS[0])[1][torch.arange(200) % 64]
    return x, model(MODELS[0])(x).argmax(1)


def alone(folder):
    for name, attack in product(MODELS, ATTACKS):
        defended = pyclever.Defended(model(name), "jpeg")
        for one, adaptive in ((model(name), True), (defended, False), (defended, True)):
            pyclever.evaluate(one, *data(), attack=attack, adaptive=adaptive, **BUDGET)


def in_a_suite(folder):
    lines = [
        "clever = false",
        "[data]",
        f'source = "{__file__}:data"',
        "[defaults]",
        *(f"{key} = {value}" for key, value in BUDGET.items()),
    ]
    lines += [
        f'[[models]]\nname = "{name}"\nmodel = "{__file__}:model"\noptions = {{ name = "{name}" }}' for name in MODELS
    ]
    lines += [*(f'[[attacks]]\nattack = "{name}"' for name in ATTACKS), '[[defences]]\ndefence = "jpeg"']
    (folder / "suite.toml").write_text("\n".join(lines))
    assert not pyclever.bench(folder / "suite.toml", mkdtemp(dir=folder)).failed


@pytest.mark.parametrize(("way", "function"), [("evaluate()", alone), ("bench()", in_a_suite)])
def test_suite(timed, tmp_path, way, function):
    timed(lambda: function(tmp_path), "suite", way, "ours", units=1, rounds=2)


@pytest.mark.parametrize("name", ["mvit_v2_s", "swin3d_t", "r2plus1d_18"])
def test_video(timed, tmp_path, name):
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    torch.save(torchvision.models.get_model(name).state_dict(), tmp_path / "weights.pt")
    command = [sys.executable, __file__, name, str(tmp_path / "weights.pt")]
    output = timed(lambda: subprocess.check_output(command), "video", name, "ours", units=1, rounds=1)
    timed.notes.update(json.loads(output))


if __name__ == "__main__":
    clip = torch.rand(1, 3, 16, 224, 224, generator=torch.Generator().manual_seed(0))
    with costing(clip.device) as cost:
        network = load_model(f"torchvision:{sys.argv[1]}", Path(sys.argv[2])).model.network
        result = pyclever.clever(network, clip, radius=8 / 255, norm="inf", target="top2", batches=20, samples=1)
    assert result.score.isfinite().all()
    print(json.dumps(vars(cost)))
