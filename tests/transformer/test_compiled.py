"""Compiled code gets the same gradients as eager code."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from apex.transformer.tensor_parallel import mappings, vocab_parallel_cross_entropy
from tests.transformer.support import run


def loss_of(x, labels):
    summed = mappings.reduce_from_tensor_model_parallel_region(x.sin())
    return vocab_parallel_cross_entropy(mappings.copy_to_tensor_model_parallel_region(summed) * x, labels).sum()


def check_compiled():
    x, labels = (torch.randn(3, 2, 4) + dist.get_rank()).requires_grad_(), torch.randint(4, (3, 2))
    torch.compiler.reset()
    compiled = torch.compile(loss_of, backend="aot_eager")
    assert_close(torch.autograd.grad(compiled(x, labels), x), torch.autograd.grad(loss_of(x, labels), x))


@pytest.mark.parametrize("ranks", [1, 2])
def test_mappings_and_cross_entropy(processes, ranks):
    run(processes, check_compiled, tensor=ranks)
