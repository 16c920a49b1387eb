"""Saying how to read a model, on the command line and in a suite."""

import numpy as np
import pytest

import pyclever
from pyclever.cli.main import main

NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.tensor([[4.0, -4.0]]))

    def forward(self, x):
        features = 1 * x
        return features, torch.nn.functional.linear(features, self.weight).sigmoid()

def build():
    return Net()
"""
SUITE = """
clever = { batches = 20, samples = 1, radius = "3/4" }
[data]
source = "data.npz"
[defaults]
eps = 0.2
steps = 5
[[models]]
name = "net"
model = "net.py:build"
output = 1
output_kind = "probabilities"
[[attacks]]
attack = "transfer"
surrogate = "net"
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "suite.toml").write_text(SUITE)
    np.savez("data.npz", x=np.float32([[0.9, 0.1], [0.4, 0.6]]), y=[1, 0])


def test_flags(capsys):
    line = "score --model net.py:build --data data.npz --norm inf --batches 20 --samples 1 --quiet --out run"
    assert main(line.split()) == 1
    assert "pass output=1" in capsys.readouterr().err
    assert main(f"{line} --output 1 --output-kind probabilities".split()) == 0
    assert [row["score"] for row in pyclever.Run.open("run").rows()] == pytest.approx([0.4, 0.1], rel=1e-4)
    assert main(f"{line} --output 0".split()) == 1
    assert "output was 1 and is now 0" in capsys.readouterr().err


def test_suite_keys(tmp_path):
    assert main(["bench", "suite.toml", "--out", "out", "--quiet"]) == 0
    found = {run.command: run.statistics for run in map(pyclever.Run.open, (tmp_path / "out" / "cells").iterdir())}
    assert (found["attack"]["clean_accuracy"], found["attack"]["robust_accuracy"]) == (1.0, 0.5)
    assert found["score"]["mean"] == pytest.approx(0.25, rel=1e-4)
