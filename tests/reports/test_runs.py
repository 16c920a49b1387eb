import json
import shutil
from pathlib import Path

import pytest
import torch

import pyclever
from pyclever.cli.main import main
from toys import distances, linear

SCORING = {"batches": 20, "samples": 2, "norm": "inf", "bounds": None}
ATTACKING = {"eps": 0.05, "attack": "fmn", "steps": 10, "bounds": None}


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Four linear models that mostly agree, and data that the first labels."""
    monkeypatch.chdir(tmp_path)
    models = [linear() for _ in range(4)]
    for model in models[1:]:
        for weight, first in zip(model.parameters(), models[0].parameters(), strict=True):
            weight.data = first.data + 0.15 * weight.data
    x = torch.rand(40, 1, 3, 4)
    return models, (x, models[0](x).argmax(1))


def test_a_ranking_of_runs_has_the_closed_forms_and_each_models_own_score(lab):
    models, (x, y) = lab
    for i, model in enumerate(models):
        pyclever.run("attack", model, (x, y), f"a{i}", **ATTACKING)
        pyclever.run("score", model, (x, y), f"s{3 - i}", radius=5.0, **SCORING)
    ranking, compared, *_ = pyclever.report(sorted(Path().iterdir())).sections
    right = [model(x).argmax(1) == y for model in models]
    nearest = [distances(model, x, torch.inf).amin(1) for model in models]
    robust = {f"a{i}": (right[i] & (nearest[i] > 0.05)).double() for i in range(4)}
    for one in ranking["models"]:
        i = int(one["name"][1])
        assert one["robust_accuracy"] == pytest.approx(robust[one["name"]].mean().item())
        assert one["clever"] == pytest.approx(nearest[i][right[i]].quantile(0.5).item(), rel=1e-4)
        assert one["reconciled"]
    assert len(ranking["paired"]) == len(compared["paired"]) == 6
    for pair in ranking["paired"]:
        assert pair["value"] == pytest.approx((robust[pair["model"]] - robust[pair["minus"]]).mean().item())
    for pair in compared["paired"]:
        i, j = (int(pair[key][1]) for key in ("model", "minus"))
        expected = (nearest[i] - nearest[j])[right[i] & right[j]].quantile(0.5).item()
        assert pair["value"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("command", "change", "named"),
    [
        ("score", {"norm": 2}, "the norm: Linf against L2"),
        ("score", {"bounds": (0, 255)}, r"the input scale \(bounds\): none against 0 to 255"),
        ("score", {"radius": 5.0}, "the radius: auto against 5"),
        ("score", {"target": "top2"}, "the target: untargeted against top2"),
        ("score", {"limit": 30}, "the inputs: 10 are only in a, such as 30"),
        ("score", {"data": lambda x, y: (x.flip(1, 2), y)}, "the inputs: 40 have other data"),
        ("score", {"data": lambda x, y: (x.flatten(1), y)}, "the inputs' shape: 1 × 3 × 4 against 12"),
        ("attack", {"eps": "8/255"}, "the largest eps: 0.05 against 8/255"),
    ],
)
def test_runs_that_differ_are_refused_unless_forced(lab, capsys, command, change, named):
    (models, data), options = lab, SCORING if command == "score" else ATTACKING
    change = dict(change)
    pyclever.run(command, models[0], data, "a", **options)
    pyclever.run(command, models[1], change.pop("data", lambda *same: same)(*data), "b", **{**options, **change})
    with pytest.raises(ValueError, match=f"a and b differ in {named}"):
        pyclever.report(["a", "b"], "report.html")
    assert not Path("report.html").exists()
    assert main(["report", "a", "b", "--force", "--json", "--out", "report.html"]) == 0
    first, second, *_ = json.loads(capsys.readouterr().out)["sections"]
    assert "a and b differ in" in first["alarms"][0]
    assert "forced" in second["alarms"][0]


def test_random_targets_compare_only_under_one_seed(lab):
    models, data = lab
    for name, model, seed in zip("abc", models, (0, 0, 1), strict=False):
        pyclever.run("score", model, data, name, target="random", seed=seed, **SCORING)
    assert len(pyclever.report(["a", "b"]).sections[0]["paired"]) == 1
    with pytest.raises(ValueError, match="differ in the target: drawn with seed 0 against seed 1"):
        pyclever.report(["a", "c"])


def test_automatic_radii_compare_and_unequal_effort_is_noted(lab):
    models, data = lab
    pyclever.run("score", models[0], data, "a", **SCORING)
    pyclever.run("score", models[1], data, "b", **{**SCORING, "samples": 3, "radius": "auto", "seed": 5})
    assert pyclever.Run.open("a").rows()[0]["radius"] != pyclever.Run.open("b").rows()[0]["radius"]
    found = pyclever.report(["a", "b"], names=["one", "two"]).sections[0]
    assert {found["paired"][0][key] for key in ("model", "minus")} == {"one", "two"}
    assert found["alarms"] == ["The runs differ in samples. The model that was tested less hard may look more robust."]
    with pytest.raises(ValueError, match="two runs are both called 'a'"):
        pyclever.report(["a", "a"])


def test_an_unfinished_run_says_so_and_leads_nothing(lab):
    models, data = lab
    pyclever.run("attack", models[0], data, "half", shard=(0, 2), **ATTACKING)
    pyclever.run("attack", models[1], data, "whole", **ATTACKING)
    shutil.copytree("half", "empty", ignore=shutil.ignore_patterns("rows"))
    found = pyclever.report(["half", "whole", "empty"], "report.html")
    ranks = {one["name"]: one["clean_rank"] for one in found.sections[0]["models"]}
    assert ranks == {"whole": 1, "half": None, "empty": None}
    assert "half has no rank: unfinished." in found.text
    assert "This run is unfinished. Its figures cover the 20 inputs" in Path("report.html").read_text()


def test_a_failed_attack_is_no_robustness(lab):
    models, data = lab
    pyclever.run("attack", models[0], data, "good", **ATTACKING)
    with pytest.warns(pyclever.CleverWarning):
        pyclever.run("attack", models[1], data, "failed", **{**ATTACKING, "attack": lambda model, x, y, eps: x + 1})
    found = pyclever.report(["failed", "good"])
    assert [(one["name"], one["robust_rank"]) for one in found.sections[0]["models"]] == [("good", 1), ("failed", None)]
    assert "The run has no result: robust accuracy is unknown" in found.text


def test_the_stored_format_is_shown():
    sample = Path(__file__).parent.parent / "runs" / "format-1"
    median = pyclever.report(sample).sections[0]["median"]
    assert median["value"] == pytest.approx(pyclever.Run.open(sample).statistics["median"])
