"""In a graph, a fused block's weight gradients run on a second stream, and its casts on our kernel."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import apex
from apex._ops import wide_product
from tests.graphs.runs import compare, with_graphs

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*runs without a CUDA graph")]


class Block(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate, self.up, self.down = nn.Linear(width, inner), nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("rows", "width", "inner"), [(37, 24, 50), (8192, 256, 1024)])
def test_the_gradients_are_the_eager_ones_bit_for_bit(rows, width, inner, autocast, whole_step):
    dtype, streams, plain = torch.float32 if autocast else torch.bfloat16, set(), wide_product.add_product

    def program(entry):
        model = apex.fuse(nn.Sequential(*(Block(width, inner) for _ in range(4))).to("cuda", dtype))

        def train_step(x):
            model.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                loss = model(x).float().square().mean()
            loss.backward()

        step, grads = entry(train_step) if whole_step else entry(model) and train_step, []
        for _ in range(8):
            step(torch.randn(rows, width, device="cuda", dtype=dtype))
            grads += [parameter.grad.clone() for parameter in model.parameters()]
        return grads

    def add_product(*args, **kwargs):
        streams.add(torch.cuda.current_stream())
        plain(*args, **kwargs)

    with mock.patch.object(wide_product, "add_product", add_product):
        compare(program, apex.capture if whole_step else with_graphs, replays=4)
    assert len(streams) == 1
