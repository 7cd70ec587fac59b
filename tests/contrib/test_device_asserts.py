"""A bad index, label or length stops its kernel. That ends a process's use of the GPU, so each case has its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.subprocesses import run_python

SCRIPT = """
import torch
from torch import ones, tensor
from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.index_mul_2d import index_mul_2d
from apex.contrib.transducer import TransducerJoint, TransducerLoss

torch.set_default_device("cuda")
{}.cpu()
"""

CASES = {
    "a target is not below": "focal_loss(ones(1, 8), tensor([8]), ones(1), 8, 0.25, 2.0)",
    "an index is not a row": "index_mul_2d(ones(2, 8), ones(1, 8), tensor([2]))",
    "f_len is out of range": "TransducerJoint()(ones(1, 2, 8), ones(1, 2, 8), tensor([3]), tensor([2]))",
    "a label is not a class": "TransducerLoss()(ones(1, 2, 2, 8), tensor([[8]]), tensor([2]), tensor([1]), 0)",
}


@pytest.mark.gpu
def test_bad_values_fail_an_assert_that_names_them():
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda call: run_python("-c", SCRIPT.format(call)), CASES.values())
    for message, done in zip(CASES, results, strict=True):
        assert done.returncode != 0
        assert message in done.stderr
