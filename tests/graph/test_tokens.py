import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from pyclever.adapter.model import Model
from pyclever.graph.capture import capture
from pyclever.graph.interpreter import as_recorded, run
from pyclever.graph.tokens import pick_token_early
from toys import assert_close, quick


class Transformer(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(6, 6), nn.Linear(6, 6), nn.LayerNorm(6)
        self.position, self.head = nn.Parameter(torch.randn(5, 6)), head

    def forward(self, x):
        h = x + (x @ x.mT).softmax(-1) @ x
        h = self.second(nn.functional.gelu(self.first(self.norm(h))).contiguous()).add_(h)
        return self.head(self.norm(h * self.position), h)


@pytest.mark.parametrize(
    ("head", "saving"),
    [
        (lambda last, h: last[:, 0], True),
        (lambda last, h: last[:, -1, :], True),
        (lambda last, h: last[:, 2] + h.mean(1), False),
        (lambda last, h: last[:, 0] + last[:, 1], False),
        (lambda last, h: last[:, :, 0], False),
        (lambda last, h: last.cumsum(1)[:, 3], False),
    ],
)
def test_only_the_token_that_is_read_is_computed(head, saving):
    net, x = Transformer(head).requires_grad_(False), torch.rand(4, 5, 6)
    graph = capture(Model(net, x.dtype, x.device, x.shape[1:]), x[0])
    products = []
    for one in (graph, pick_token_early(graph)):
        with FlopCounterMode(display=False) as counter:
            found = run(one, x.clone(), as_recorded)
        torch.testing.assert_close(found, net(x))
        products.append(counter.get_flop_counts()["Global"][torch.ops.aten.addmm])
    assert products[0] == (5 if saving else 1) * products[1]


def test_auto_takes_that_rewrite():
    net, x = Transformer(lambda last, h: last[:, 0]), torch.rand(2, 5, 6)
    found, expected = (quick(net, x, engine=engine) for engine in ("auto", "plain"))
    assert found.settings["engine"] == "folded"
    assert_close(found.maxima, expected.maxima)
