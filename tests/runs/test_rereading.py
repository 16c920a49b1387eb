"""Data that change while a run reads them."""

import numpy as np
import pytest
import torch
from PIL import Image

import pyclever
from pyclever import CleverWarning, Run

BUDGET = {"batches": 20, "samples": 1, "radius": 50.0}


def stored_array(folder, x):
    np.save(folder / "x.npy", x)
    return folder / "x.npy"


def stored_images(folder, x):
    (folder / "images").mkdir(exist_ok=True)
    for i, one in enumerate(x):
        Image.fromarray(np.uint8(255 * one[0])).save(folder / f"images/{i}.png")
    return folder / "images"


@pytest.mark.parametrize("store", [stored_array, stored_images, lambda _, x: x])
def test_a_run_whose_data_were_rewritten_is_never_complete(tmp_path, store):
    x, rewritten = np.random.default_rng(0).random((6, 1, 64, 64), np.float32), []

    def model(batch):
        if not rewritten and (tmp_path / "run/rows").exists():
            np.subtract(1, x, out=x)
            rewritten.append(store(tmp_path, x))
        return batch.flatten(1)[:, :2]

    data = store(tmp_path, x)
    with pytest.raises(ValueError, match=r"the data changed during the run .*the input 0"):
        pyclever.run("score", model, data, tmp_path / "run", **BUDGET)
    assert not Run.open(tmp_path / "run").complete
    with pytest.raises(ValueError, match="holds another run"):
        pyclever.run("score", model, data, tmp_path / "run", **BUDGET)


def test_a_dataset_that_augments_is_measured_with_a_warning(tmp_path):
    class Noisy:
        def __len__(self):
            return 2

        def __getitem__(self, i):
            return np.random.default_rng().random(2, np.float32)

    with pytest.warns(CleverWarning, match="differs each time that it is read"):
        assert pyclever.run("score", torch.nn.Identity(), Noisy(), tmp_path, **BUDGET).complete
