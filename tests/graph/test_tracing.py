import weakref

import torch
from torch import nn

import pyclever


class Watchful(nn.Module):
    """Counts, at the end of each pass, the sums that are still in memory. No backward pass needs one."""

    def __init__(self, report):
        super().__init__()
        self.convolution, self.report = nn.Conv2d(1, 2, 3), report

    def forward(self, x):
        sums = []
        for _ in range(5):
            x = x + 0.1
            sums.append(weakref.ref(x))
        x = x + 0.1
        self.report(sum(one() is not None for one in sums))
        return self.convolution(x).flatten(1)


def test_a_trace_frees_activations_as_any_pass_does():
    torch.manual_seed(0)
    held = []
    result = pyclever.clever(
        Watchful(held.append).eval(), torch.rand(1, 1, 3, 3), radius=0.1, batches=20, samples=2, engine="folded"
    )
    assert result.settings["engine"] == "folded"
    assert set(held) == {0}
