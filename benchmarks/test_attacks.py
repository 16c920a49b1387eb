"""attack="auto" against ART's AutoAttack on the first 100 test images of the real networks, and the shield's cost."""

import contextlib
import time

import pytest
import torch

from pyclever import ClipAligner, MultiShield, evaluate
from strength import CASES
from subjects import network, real

PATIENCE = 2  # ART is stopped after this many times our time: its whole run can take most of an hour.


@pytest.mark.skipif(real.DATA is None, reason="set PYCLEVER_TEST_DATA to the folder of real models and data")
@pytest.mark.parametrize(("name", "norm", "eps"), [case[:3] for case in CASES])
def test_auto(timed, name, norm, eps):
    from art.attacks.evasion import AutoAttack
    from art.estimators.classification import PyTorchClassifier

    model, (x, y) = real.zoo().load_model(name), real.zoo().load_data(name.split("_")[0], 100)
    began = time.perf_counter()
    result = timed(lambda: evaluate(model, x, y, norm=norm, eps=eps), "attacks", name, "ours", units=1, rounds=1)
    allowed = PATIENCE * (time.perf_counter() - began)

    def watch(*_):
        if time.perf_counter() > began + allowed:
            raise TimeoutError

    model.requires_grad_(False).register_forward_pre_hook(watch)
    classifier = PyTorchClassifier(
        model, torch.nn.CrossEntropyLoss(), x.shape[1:], 10, clip_values=(0, 1), device_type="cpu"
    )
    attack = AutoAttack(
        classifier, norm=result.settings["norm"], eps=result.eps, eps_step=result.eps / 4, batch_size=100
    )
    began = time.perf_counter()
    with contextlib.suppress(TimeoutError):
        attack.generate(x.numpy(), y.numpy())
    seconds = time.perf_counter() - began
    timed.notes.update(art=seconds, stopped=seconds > allowed)


@pytest.mark.parametrize("who", ["models", "own"])
def test_shield(timed, who):
    """The shield's own part is timed on stored outputs: as a difference of two timings it would drown in noise."""
    model, x = network("ResNet-20")
    aligner = ClipAligner.from_pretrained(
        "google/siglip-base-patch16-224",
        [f"{i} cats" for i in range(10)],
    )
    with torch.no_grad():
        logits, similarities = model(x[:1]), aligner(x[:1])
        shield = MultiShield(lambda _: logits, lambda _: similarities)
        run = {"models": lambda: (model(x[:1]), aligner(x[:1])), "own": lambda: shield(x[:1])}
        timed(run[who], "shield", "cost", who, units=1, rounds=10)
