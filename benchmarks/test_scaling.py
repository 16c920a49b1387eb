"""Time and memory as the work grows, and the first call. Each figure comes from a fresh process."""

import json
import subprocess
import sys

import pytest
import torch

from subjects import SOURCE, network

CASES = {
    "first call, default budget": ("convsmall", 1, {}),
    "base": ("resnet4b", 2, {"batches": 20, "samples": 16, "chunk": 64}),
    "10 × samples": ("resnet4b", 2, {"batches": 20, "samples": 160, "chunk": 64}),
    "10 × batches": ("resnet4b", 2, {"batches": 200, "samples": 16, "chunk": 64}),
    "10 × inputs": ("resnet4b", 20, {"batches": 20, "samples": 16, "chunk": 64}),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("case", CASES)
def test_scaling(timed, case, tmp_path):
    name, inputs, options = CASES[case]
    model, x = network(name)
    torch.save((model.state_dict(), x[:inputs].clone()), tmp_path / "subject.pt")
    command = [sys.executable, __file__, name, str(tmp_path / "subject.pt"), json.dumps(options)]
    output = timed(lambda: subprocess.check_output(command), "scaling", case, "ours", units=1, rounds=1)
    timed.notes.update(json.loads(output))


def measure(name, path, options):
    import re
    import time
    from pathlib import Path

    import pyclever
    from pyclever.diagnostics.networks import untrained

    def megabytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    weights, x = torch.load(path)
    model = network(name)[0] if SOURCE.startswith("published") else untrained(name)
    model.load_state_dict(weights)
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before, began = megabytes("VmRSS"), time.perf_counter()
    pyclever.clever(model, x, **json.loads(options))
    print(json.dumps({"seconds": time.perf_counter() - began, "megabytes": megabytes("VmHWM") - before}))


if __name__ == "__main__":
    measure(*sys.argv[1:])
