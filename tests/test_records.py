"""An attack, a defence and a kind of run are each one file and one line. The rest follows from their records."""

import json
import sys

import numpy as np
import pytest
import torch

import pyclever
import record_tables
from pyclever.attacks.registry import ATTACKS
from pyclever.cli.main import main
from pyclever.defences.registry import DEFENCES
from pyclever.runs.kinds.registry import KINDS
from toys import labelled, linear

NEW_ATTACK = """
from pyclever.arguments import positive_number
from pyclever.attacks.record import AttackRecord

def darken(criterion, balls, generators, budget, share):
    return balls.project(balls.centers - share * balls.radii[:, None] * (balls.centers == balls.centers.amax(1, True)))

DARKEN = AttackRecord(
    darken, "Lowers the largest element.", {"share": (1.0, positive_number)},
    norms=(float("inf"),), budget=None, needs_gradients=False, random=False,
)
"""
NEW_DEFENCE = """
import torch
from pyclever.arguments import positive_number
from pyclever.defences.record import DefenceRecord

DITHER = DefenceRecord(
    apply=lambda x, step: (x / step + torch.rand_like(x)).floor() * step,
    summary="Rounds at random.", options={"step": (0.01, positive_number)}, random=True, has_gradients=False,
)
"""
NEW_KIND = """
from statistics import fmean
from pyclever import clever
from pyclever.runs.kinds.base import Measured, Summary, Task

class MarginTask(Task):
    NAME, FUNCTIONS, NEEDS_LABELS = "margin", (clever,), False
    COLUMNS, NUMBERS, STATISTICS = ("predicted", "status", "gap"), ("gap",), ("mean_gap",)

    def measure(self, x, labels, advance, keep):
        top = self.model(x).topk(2)
        advance(len(x))
        gaps = (top.values[:, 0] - top.values[:, 1]).tolist()
        return Measured({"predicted": top.indices[:, 0].tolist(), "status": ["ok"] * len(x), "gap": gaps}, {})

    def summarise(self, rows):
        mean = fmean(row["gap"] for row in rows)
        return Summary([f"mean gap {mean:.3g}"], {"mean_gap": mean}, 0, (0, 0), [])
"""
DATA = "--model net.py:build --data data.npz --quiet"


@pytest.fixture
def add(tmp_path, monkeypatch):
    """In a folder with a model whose class is its larger element, and two inputs with gaps of 0.8 and 0.1."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "net.py").write_text("def build():\n    return lambda x: 2 * x\n")
    np.savez("data.npz", x=np.float32([[0.9, 0.1], [0.45, 0.55]]), y=[0, 1])

    def one_file_and_one_line(registry, name, source, attribute):
        (tmp_path / f"new_{name}.py").write_text(source)
        monkeypatch.delitem(sys.modules, f"new_{name}", raising=False)
        monkeypatch.setitem(registry.homes, name, f"new_{name}:{attribute}")

    return one_file_and_one_line


def help_of(command, capsys):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    return capsys.readouterr().out


def suite(tmp_path, tables):
    head = 'clever = false\n[data]\nsource = "data.npz"\n[defaults]\neps = 0.2\n[[models]]\nmodel = "net.py:build"\n'
    (tmp_path / "suite.toml").write_text(head + tables)
    return pyclever.bench("suite.toml", "out")


def test_a_new_attack(add, tmp_path, capsys):
    add(ATTACKS, "darken", NEW_ATTACK, "DARKEN")
    x, black_box = torch.tensor([[0.9, 0.1], [0.45, 0.55]]), lambda z: 2 * z.numpy()
    assert pyclever.evaluate(black_box, x, [0, 1], eps=0.2, attack="darken").status == ("robust", "broken")
    assert (
        pyclever.evaluate(black_box, x, [0, 1], eps=0.2, attack=pyclever.Attack("darken", share=0.1)).robust_accuracy
        == 1
    )
    with pytest.raises(ValueError, match="the attack darken is for Linf"):
        pyclever.evaluate(black_box, x, [0, 1], eps=0.2, attack="darken", norm=2)
    with pytest.raises(ValueError, match=r"These attacks need none: .*darken"):
        pyclever.evaluate(black_box, x, [0, 1], eps=0.2)
    assert "darken" in help_of(["attack"], capsys)
    assert main(f"attack {DATA} --eps 0.2 --attack darken --out run".split()) == 0
    assert pyclever.Run.open("run").statistics["robust_accuracy"] == 0.5
    assert suite(tmp_path, '[[attacks]]\nattack = "darken"\nshare = 0.9').cells[0]["robust_accuracy"] == 0.5
    with pytest.raises(ValueError, match="share must be above 0"):
        suite(tmp_path, '[[attacks]]\nattack = "darken"\nshare = -1')
    assert (
        "Lowers the largest element. | Linf |  |  | `share=1`"
        in dict(record_tables.pages())[record_tables.DOCS / "attacks.md"]
    )


def test_a_new_defence_gets_eot_and_bpda(add, tmp_path, capsys):
    add(DEFENCES, "dither", NEW_DEFENCE, "DITHER")
    defended, x = pyclever.Defended(lambda z: 2 * z, "dither", step=0.02), torch.tensor([[0.9, 0.1], [0.45, 0.55]])
    result = pyclever.evaluate(defended, x, [0, 1], eps=0.2, attack="fgsm", eot=3)
    assert (result.status, result.settings["eot"], result.attack[1]) == (("robust", "broken"), 3, "fgsm")
    assert "dither" in help_of(["attack"], capsys)
    assert main(f"attack {DATA} --eps 0.2 --attack fgsm --defence dither step=0.02 --out run".split()) == 0
    assert pyclever.Run.open("run").settings["defence"] == "dither(step=0.02)"
    cells = suite(tmp_path, '[[attacks]]\nattack = "fgsm"\n[[defences]]\ndefence = "dither"').cells
    assert [(cell["mode"], cell["robust_accuracy"]) for cell in cells[1:]] == [("blind", 0.5), ("adaptive", 0.5)]


def test_a_defence_with_one_draw_for_a_batch_is_drawn_anew_for_each_vote(add):
    add(DEFENCES, "shift", NEW_DEFENCE.replace("rand_like(x)", "rand(x.shape[1:])"), "DITHER")
    x = torch.tensor([[0.9, 0.45]])  # A step of 1 gives class 1 in 4.5% of the draws, and the vote never does.
    defended = pyclever.Defended(lambda z: 2 * z + torch.tensor([0.1, 0]), "shift", step=1)
    found = {pyclever.evaluate(defended, x, [0], eps=0, attack="fgsm", seed=seed).status for seed in range(60)}
    assert found == {("robust",)}


def test_a_new_kind_of_run(add, tmp_path, capsys, monkeypatch):
    add(KINDS, "margin", NEW_KIND, "MarginTask")
    found = pyclever.run("margin", lambda z: 2 * z, "data.npz", "first")
    assert found.statistics == {"mean_gap": pytest.approx(0.9)}
    assert "margin" in help_of([], capsys)
    assert main(f"margin {DATA} --out second --limit 1".split()) == 0
    assert main(f"margin {DATA} --out second --fail-below mean_gap=1".split()) == 3
    assert (tmp_path / "second" / "results.csv").read_text().startswith("id,label,predicted,status,gap,")
    assert "mean gap" in pyclever.report(["first", "second"], "report.html").text
    assert "output kind" in (tmp_path / "report.html").read_text(encoding="utf-8")  # Every option of its own.
    monkeypatch.delitem(KINDS.homes, "margin")
    for use in (pyclever.Run.open, pyclever.report):
        with pytest.raises(ValueError, match=r"has the command 'margin', and this pyclever knows .*audit"):
            use("first")
    assert json.loads((tmp_path / "first" / "run.json").read_text())["format"] == 1


def test_the_docs_tables_are_those_of_the_records():
    stale = [path.name for path, text in record_tables.pages() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run python tests/support/record_tables.py"


def test_every_kind_is_registered_under_its_name():
    assert [kind.NAME for kind in KINDS.values()] == list(KINDS)


@pytest.mark.parametrize("name", DEFENCES)
def test_a_defence_is_as_random_and_as_differentiable_as_its_record_says(name):
    record, x = DEFENCES[name], torch.rand(8, 3, 6, 8, 8)
    options = {key: usual for key, (usual, _) in record.options.items()} | (
        {"layout": "CTHW"} if record.needs_layout else {}
    )
    assert torch.equal(record.apply(x, **options), record.apply(x, **options)) != bool(record.random)
    if record.random:
        twins = record.apply(x[[0] * 32], **options)
        assert (twins != twins[0]).any() == record.draws_by_row
    output = record.apply(x.requires_grad_() if record.has_gradients else x, **options)
    if record.has_gradients:
        assert torch.autograd.grad(output.square().sum(), x)[0].any()
    else:  # It is constant almost everywhere.
        assert (record.apply(x + 1e-6, **options) == output).float().mean() > 0.5


@pytest.mark.filterwarnings("ignore:.*(no adversarial starting point|No attack gave a valid|outside eps)")
@pytest.mark.parametrize("name", [name for name in ATTACKS if name != "lpips"])  # That needs its network.
def test_an_attack_is_what_its_record_says(name):
    record, model, passes = ATTACKS[name], linear(3 * 4 * 8 * 8, 2), []
    x, y = labelled(model, 2, 3, 4, 8, 8)
    needed = {"surrogate": model, "data": (1 - x, y)}
    attack = pyclever.Attack(name, **{key: needed[key] for key in list(record.needs_one_of)[:1]})

    def count_passes(**options):
        def watched(z):
            passes.append(z.requires_grad)
            return model(z) + torch.tensor([1e3, 0])  # Never broken.

        passes.clear()
        options = {"steps": 4, "queries": 70, "norm": record.norms[-1], **options}
        pyclever.evaluate(
            watched, x, [0, 0], eps=0.01 if options["norm"] else 1, attack=attack, layout="CTHW", **options
        )
        return len(passes)

    calls = count_passes()
    assert (sum(passes) > 1) == record.needs_gradients  # The probe tries one such pass.
    assert (count_passes(restarts=2) > calls) == record.random
    for limit in ("steps", "queries") if not record.needs_one_of and name != "fmn" else ():
        assert (count_passes(**{limit: 140}) > calls) == (record.budget == limit)
