import json
from pathlib import Path

import pytest
import torch

import pyclever
from toys import distances, linear

SHARED = {"norm": "inf", "bounds": None}
EPS = [0.02, 0.06]


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Of a linear model that gets 24 of 30 inputs right; and its true accuracy at each eps."""
    monkeypatch.chdir(tmp_path)
    model, x = linear(), torch.rand(30, 1, 3, 4)
    y = (model(x).argmax(1) + (torch.arange(30) < 6)) % 4
    pyclever.run("certify", model, (x, y), "proofs", **SHARED)
    pyclever.run("score", model, (x, y), "scores", batches=20, samples=2, radius=5.0, **SHARED)
    pyclever.run("attack", model, (x, y), "attacks", eps=EPS, attack="fmn", steps=10, **SHARED)
    true = [(distances(model, x, torch.inf).amin(1)[6:] > eps).sum().item() / 30 for eps in EPS]
    assert 0.8 > true[0] > true[1] > 0
    return model, (x, y), true


def test_a_linear_models_band_closes_on_its_true_accuracy(runs, browser):
    import browsing

    section = pyclever.report(["attacks", "proofs", "scores"], "page.html", names=["<b>a</b>"] * 3).sections[-1]
    assert [[one[key] for key in ("proved", "CLEVER", "unbroken")] for one in section["bands"]] == [
        [share] * 3 for share in runs[2]
    ]
    assert section["alarms"] == []
    page = browsing.show(browser, Path("page.html"))
    assert browsing.texts(page, "section:last-child .legendtext") == [
        "certificate (lower bound)",
        "CLEVER score (estimate)",
        "attack (upper bound)",
    ]
    assert browsing.texts(page, "section:last-child h3")[-1] == "<b>a</b>"


def test_a_band_takes_only_runs_of_its_model_and_a_proof_at_one_eps_holds_below_it(runs):
    model, data, true = runs
    pyclever.run("certify", linear(), data, "other", **SHARED)
    pyclever.run("certify", pyclever.Defended(model, "smoothing"), data, "smoothed", samples=10, norm=2, bounds=None)
    pyclever.run("score", model, data, "l2", batches=20, samples=2, radius=5.0, bounds=None)
    for folders in (["attacks", "other"], ["smoothed", "l2"]):
        assert not any("bands" in one for one in pyclever.report(folders).sections)
    pyclever.run("certify", model, data, "once", eps=EPS[0], **SHARED)
    assert [one["proved"] for one in pyclever.report(["attacks", "once"]).sections[-1]["bands"]] == [true[0], 0]


def test_an_example_within_a_proved_radius_raises_an_alarm(runs):
    (journal,) = Path("proofs/rows").iterdir()
    lines = [json.loads(line) for line in journal.read_text().splitlines()]
    journal.write_text("".join(json.dumps({**one, "radius": 1.0} if "radius" in one else one) + "\n" for one in lines))
    assert (
        "an example lies within the proved radius" in pyclever.report(["attacks", "proofs"]).sections[-1]["alarms"][0]
    )
