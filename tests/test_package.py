import doctest
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pyclever

ROOT = Path(__file__).parent.parent


def python(code, *flags, **options):
    return subprocess.run([sys.executable, *flags, "-c", code], capture_output=True, text=True, **options)


def test_import_and_help_load_nothing_heavy(tmp_path):
    code = """
import sys, contextlib, pyclever
from pyclever.cli.main import main
with contextlib.suppress(SystemExit):
    main(["score", "--help"])
print(sorted({"torch", "triton", "numpy", "scipy", "timm", "sklearn", "PIL"} & set(sys.modules)))
"""
    assert python(code, cwd=tmp_path).stdout.endswith("\n[]\n")


def test_the_fit_needs_no_torch_and_survives_a_fork(tmp_path):
    code = """
import os, sys, numpy as np, pyclever
x = np.random.default_rng(0).random((64, 30))
alone = pyclever.fit_reverse_weibull(x).location
assert "torch" not in sys.modules
import torch
assert (pyclever.fit_reverse_weibull(x).location == alone).all()
if os.fork() == 0:
    os._exit(int((pyclever.fit_reverse_weibull(x).location != alone).any()))
print(os.wait()[1])
"""
    finished = python(code, cwd=tmp_path, timeout=120)
    assert finished.stdout == "0\n", finished.stderr


def test_a_checkout_without_the_core_says_so_and_the_reference_still_works(tmp_path):
    shutil.copytree(ROOT / "pyclever", tmp_path / "pyclever")
    (tmp_path / "CMakeLists.txt").touch()
    code = f"""
import sys
sys.path += {[path for path in sys.path if "-packages" in path]}
import torch, pyclever
result = pyclever.clever(torch.nn.Linear(3, 2), torch.rand(1, 3), batches=20, samples=1)
print(result.backend, result.status[0] in ("ok", "capped"), result.settings["backend_reason"])
pyclever.fit_reverse_weibull(range(20))
"""
    finished = python(code, "-S", cwd=tmp_path)
    assert re.match("reference True .*shadows", finished.stdout), finished.stderr
    assert "CleverWarning: Using the slow reference backend" in finished.stderr
    assert re.search("ImportError: .*shadows any installed copy", finished.stderr)


@pytest.mark.parametrize("name", pyclever.__all__)
def test_public_names_are_documented_and_no_module_hides_them(name):
    assert getattr(pyclever, name).__doc__
    assert not {name, f"{name}.py"} & {path.name for path in (ROOT / "pyclever").iterdir()}


@pytest.mark.parametrize(
    "function",
    [
        *("clever", "fit_reverse_weibull", "audit", "evaluate", "certify", "load_data"),
        *("BPDA", "MultiShield", "Attack", "Defended", "VideoModel"),
    ],
)
def test_docstring_examples(function):
    outcome = doctest.testmod(sys.modules[getattr(pyclever, function).__module__], optionflags=doctest.ELLIPSIS)
    assert outcome.attempted
    assert not outcome.failed
