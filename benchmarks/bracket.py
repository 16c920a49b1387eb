"""Draws docs/bracket.png from an audit with certificates. It needs PYCLEVER_TEST_DATA, and a few minutes."""

import sys
from pathlib import Path

import pyclever

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests" / "support"))
import real  # noqa: E402

if __name__ == "__main__":
    if real.DATA is None:
        sys.exit("set PYCLEVER_TEST_DATA to the folder of real models and data")
    model, data = real.zoo().load_model("cifar10_resnet4b_pgd"), real.zoo().load_data("cifar10", 50)
    options = {"norm": "inf", "batches": 20, "samples": 32, "certify": True}
    run = pyclever.run("audit", model, data, ROOT / "build" / "bracket", progress=True, **options)
    run.plot().savefig(ROOT / "docs" / "bracket.png", dpi=220)
