"""The pool must report what goes wrong on a rank, or every test that uses it would pass."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.processes import Pool, RankFailure


def total(scale):
    value = torch.tensor(scale * dist.get_rank())
    dist.all_reduce(value)
    return value.item()


def fail_on_the_last_rank():
    assert dist.get_rank() < dist.get_world_size() - 1, "the last rank fails"
    dist.barrier()


def test_ranks_communicate_before_and_after_a_failure(processes):
    assert processes.run(4, total, 2) == [12] * 4
    with pytest.raises(RankFailure, match="the last rank fails"):
        processes.run(2, fail_on_the_last_rank)
    assert processes.run(3, total, scale=1) == [3] * 3


def test_the_ranks_use_the_back_end_that_was_asked_for(processes, pytestconfig):
    expected = "nccl" if pytestconfig.getoption("--nccl") else "gloo"
    assert processes.run(2, dist.get_backend) == [expected] * 2


@pytest.mark.parametrize(("function", "timeout", "message"), [(time.sleep, 0.1, "not finish"), (os._exit, 60, "died")])
def test_a_hang_or_a_death_is_a_failure(tmp_path, function, timeout, message):
    with pytest.raises(RankFailure, match=message):
        Pool(tmp_path).run(1, function, 60, backend=None, timeout=timeout)
