"""load_model() and load_data()."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image

import pyclever
from pyclever.loaders import models
from pyclever.loaders.loaded import LoadedModel
from toys import linear

SOURCE = """
import torch
def module():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 4))
def function():
    return lambda x: 2 * x
"""


@pytest.fixture
def pets(tmp_path):
    for name, level in (("cat", 0), ("dog", 255)):
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("RGB", (6, 4), (level, 9, 99)).save(tmp_path / "pets" / name / "one.png")
    return tmp_path / "pets"


@pytest.fixture
def resizing(monkeypatch):
    """As a library's model, which wants images of 2 x 2 and has the classes in another order."""
    loaded = LoadedModel(linear(12, 2), lambda image: image.resize((2, 2)), 3, class_names=("dog", "cat"))
    monkeypatch.setattr(models, "load_model", lambda *_: loaded)
    return pyclever.load_model("timm:any")


def test_a_model_is_a_module_in_eval_mode_with_its_weights(tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    saved, x = linear(), torch.rand(2, 12)
    torch.save(saved.state_dict(), tmp_path / "weights.pt")
    model = pyclever.load_model(f"{tmp_path}/net.py:module", str(tmp_path / "weights.pt"))
    assert not model.training
    assert torch.equal(model(x), saved(x))
    assert model.state_dict().keys() == saved.state_dict().keys()
    function = pyclever.load_model(f"{tmp_path}/net.py:function")
    assert isinstance(function, torch.nn.Module)
    assert torch.equal(function(x), 2 * x)


def test_a_zero_shot_model_takes_class_names(tiny_clip, pets):
    with pytest.raises(ValueError, match="pass class_names"):
        pyclever.load_model(f"open_clip:{tiny_clip}")
    model = pyclever.load_model(f"open_clip:{tiny_clip}", class_names=["dog", "bird", "cat"])
    x, label = pyclever.load_data(pets, model)[0]
    assert (model(x[None]).shape, label) == ((1, 3), 2)


def test_data_are_a_dataset(tmp_path, pets):
    data = pyclever.load_data(pets)
    x, y = next(iter(torch.utils.data.DataLoader(data, 2)))
    assert (x.shape, x[:, 0, 0, 0].tolist(), y.tolist()) == ((2, 3, 4, 6), [0, 1], [0, 1])
    assert (list(data.ids), data.classes) == (["cat/one.png", "dog/one.png"], ("cat", "dog"))
    assert [label for _, label in pyclever.load_data(pets, class_names=["dog", "cat"])] == [1, 0]
    np.save(tmp_path / "x.npy", np.eye(3))
    np.save(tmp_path / "y.npy", [2, 0, 1])
    assert [label for _, label in pyclever.load_data(tmp_path / "x.npy")] == [-1] * 3
    assert pyclever.load_data(str(tmp_path / "x.npy"), labels=str(tmp_path / "y.npy"))[-1][1] == 1
    with pytest.raises(TypeError, match="model must be a model"):
        pyclever.load_data(pets, "timm:resnet18")


def test_data_are_read_as_their_model_wants_them(pets, resizing):
    for model in (resizing, copy.deepcopy(resizing), pyclever.Defended(resizing, "flip")):
        assert [(x.shape, label) for x, label in pyclever.load_data(pets, model)] == [((3, 2, 2), 1), ((3, 2, 2), 0)]


def test_a_run_keeps_the_ids_and_labels(tmp_path, pets, resizing):
    for name, data in (("path", pets), ("dataset", pyclever.load_data(pets, resizing))):
        rows = pyclever.run("score", resizing, data, tmp_path / name, batches=20, samples=1, radius=5.0).rows()
        assert [(row["id"], row["label"]) for row in rows] == [("cat/one.png", 1), ("dog/one.png", 0)]


def test_data_that_were_read_without_the_model_get_its_order_of_classes(tmp_path, pets):
    (tmp_path / "net.py").write_text(SOURCE.replace("12, 4", "72, 2"))
    model = pyclever.load_model(f"{tmp_path}/net.py:module", class_names=["dog", "cat"])
    run = pyclever.run("score", model, pyclever.load_data(pets), tmp_path / "run", batches=20, samples=1, radius=5.0)
    assert [row["label"] for row in run.rows()] == [1, 0]


def test_videos_are_sampled_once_and_for_their_model(tmp_path):
    model, videos = pyclever.VideoModel(linear(3 * 2 * 5 * 5), frames=2, stride=3), torch.rand(2, 3, 8, 5, 5)
    data, options = pyclever.load_data(videos, model), {"batches": 20, "samples": 1, "radius": 5.0}
    direct, loaded = (pyclever.run("score", model, one, tmp_path / str(id(one)), **options) for one in (videos, data))
    assert [row["score"] for row in loaded.rows()] == [row["score"] for row in direct.rows()]
    with pytest.raises(ValueError, match="not read for this model"):
        pyclever.run("score", copy.deepcopy(model), data, tmp_path / "other", **options)
