"""The microbatch calculators, the samplers, and the small helpers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex.transformer._data import MegatronPretrainingRandomSampler, MegatronPretrainingSampler
from apex.transformer.layers import FusedLayerNorm
from apex.transformer.microbatches import ConstantNumMicroBatches, build_num_microbatches_calculator
from apex.transformer.pipeline_parallel import utils
from apex.transformer.pipeline_parallel.schedules.common import _get_params_for_weight_decay_optimization
from apex.transformer.tensor_parallel.utils import VocabUtility, split_tensor_along_last_dim

pytestmark = pytest.mark.usefixtures("no_groups")


@pytest.mark.parametrize(
    ("rampup", "sizes"),
    [
        (None, [32] * 6),
        (["8", "8", "90"], [8, 8, 16, 24, 32, 32]),
        ([32, 8, 90], [32] * 6),
        ([8, 8, 0], [32] * 6),
    ],
)
def test_batch_size_over_time(rampup, sizes):
    utils.setup_microbatch_calculator(0, rampup, 32, 2, 4)
    assert utils.get_current_global_batch_size() == sizes[0]
    for consumed, size in zip([0, 29, 30, 89, 90, 1000], sizes, strict=True):
        utils.update_num_microbatches(consumed)
        assert (utils.get_current_global_batch_size(), utils.get_num_microbatches()) == (size, size // 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, 30, 2, 4), "30 .* 2 .* 4"),
        ((None, 0, 2, 4), "global_batch_size is 0"),
        ((None, 8, 0, 4), "micro_batch_size is 0"),
        (([8, 5, 9], 32, 2, 4), "32 .* 8 .* 5"),
        (([40, 8, 9], 32, 2, 4), "32 .* 40"),
        (([8, 8, -1], 32, 2, 4), "-1 samples"),
        (([8, 8], 32, 2, 4), "start, increment, samples"),
    ],
)
def test_calculators_refuse(arguments, message):
    with pytest.raises(AssertionError, match=message):
        build_num_microbatches_calculator(0, *arguments)


def test_consistency_check():
    calculator = build_num_microbatches_calculator(0, [8, 4, 60], 32, 2, 4)
    with pytest.raises(AssertionError, match="size 12"):
        calculator.update(10, True)
    assert calculator.current_global_batch_size == 8
    calculator.update(10, False)
    assert (calculator.current_global_batch_size, calculator.num_micro_batches) == (12, 1)


def test_the_global_calculator_may_be_assigned():
    with pytest.raises(AssertionError, match="setup_microbatch_calculator"):
        utils.get_num_microbatches()
    utils._GLOBAL_NUM_MICROBATCHES_CALCULATOR = ConstantNumMicroBatches(6, 2, 1)
    with pytest.raises(AssertionError, match="already"):
        utils.setup_microbatch_calculator(0, None, 1, 1, 1)
    rows = torch.arange(5)
    assert [each.tolist() for each in utils.get_kth_microbatch((rows, -rows), 1)] == [[2, 3], [-2, -3]]
    with pytest.raises(AssertionError, match=r"rows 4 to 5, .* has 5 rows"):
        utils.get_kth_microbatch([rows], 2)
    for whole in (None, rows, {"rows": rows}, iter(rows)):
        assert utils.get_kth_microbatch(whole, 1) is whole


@given(st.integers(1, 60), st.integers(0, 20), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_sequential_ranks_share_out_the_samples(left, consumed, size, ranks, drop_last):
    samplers = [MegatronPretrainingSampler(consumed + left, consumed, size, r, ranks, drop_last) for r in range(ranks)]
    seen = [index for step in zip(*samplers, strict=True) for batch in step for index in batch]
    assert seen == list(range(consumed, consumed + left - (left % (size * ranks) if drop_last else 0)))
    assert len(samplers[0]) == consumed + left


@given(st.integers(16, 60), st.integers(1, 4), st.integers(1, 4), st.integers(0, 30))
def test_random_sampler_resumes(total, size, ranks, steps):
    rank, part = ranks - 1, total // (size * ranks) * size
    sampler = MegatronPretrainingRandomSampler(total, 0, size, rank, ranks)
    unbroken = [batch for _ in range(steps * size // part + 1) for batch in sampler]
    order = torch.randperm(part, generator=torch.Generator().manual_seed(sampler.epoch)) + rank * part
    assert unbroken[-part // size :] == order.view(-1, size).tolist()
    assert sampler.consumed_samples == len(unbroken) * size * ranks
    assert list(MegatronPretrainingRandomSampler(total, steps * size * ranks, size, rank, ranks)) == unbroken[steps:]


def test_sampler_size_may_change_on_the_way():
    sampler = MegatronPretrainingSampler(20, 0, 1, 1, 2)
    batches = iter(sampler)
    assert next(batches) == [1]
    sampler.local_minibatch_size = 3
    assert (next(batches), sampler.get_start_end_idx()) == ([5, 6, 7], (3, 6))


@pytest.mark.parametrize(
    "arguments", [(0, 0, 1, 0, 1), (4, 0, 0, 0, 1), (4, 0, 1, 0, 0), (4, 0, 1, 2, 2), (4, 4, 5, 0, 1)]
)
def test_samplers_refuse(arguments):
    with pytest.raises(RuntimeError, match=r"is \d"):
        MegatronPretrainingSampler(*arguments)
    with pytest.raises(ValueError, match=r"is \d|do not fill"):
        list(MegatronPretrainingRandomSampler(*arguments))


@given(st.integers(1, 3), st.integers(1, 9), st.booleans(), st.booleans(), st.booleans())
def test_masks_and_positions(batch, length, restart, separate, mask_ends):
    data = torch.randint(3, (batch, length))
    hidden, loss_mask, positions = utils.get_ltor_masks_and_position_ids(data, 0, restart, separate, mask_ends)
    assert hidden.shape == (batch if separate else 1, 1, length, length)
    assert (hidden.dtype, loss_mask.dtype, positions.dtype) == (torch.bool, torch.float32, torch.int64)
    for row, tokens in enumerate(data.tolist()):
        start = 0
        for place, token in enumerate(tokens):
            visible = range(start if separate else 0, place + 1)
            assert hidden[row if separate else 0, 0, place].tolist() == [key not in visible for key in range(length)]
            assert positions[row, place] == place - (start if restart else 0)
            assert loss_mask[row, place] == (token != 0 or not mask_ends)
            start = place + 1 if token == 0 else start


def test_weight_decay_groups():
    first, norm, tied = nn.Linear(2, 2), FusedLayerNorm(2), nn.Linear(2, 2, bias=False)
    tied.weight = first.weight
    decayed, exempt = _get_params_for_weight_decay_optimization([nn.Sequential(first, norm), tied])
    assert decayed == {"params": [first.weight]}
    assert exempt == {"params": [first.bias, norm.weight, norm.bias], "weight_decay": 0.0}


def test_unwrap_model():
    class Wrapper(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

    inner = nn.Identity()
    wrapped = Wrapper(Wrapper(inner))
    assert utils.unwrap_model(wrapped) is wrapped
    assert utils.unwrap_model([wrapped, inner], (Wrapper,)) == [inner, inner]


def test_splits():
    tensor = torch.arange(12).view(2, 6)
    views, copies = (split_tensor_along_last_dim(tensor, 3, contiguous) for contiguous in (False, True))
    assert views[1].tolist() == copies[1].tolist() == [[2, 3], [8, 9]]
    assert (views[0].data_ptr(), copies[0].is_contiguous()) == (tensor.data_ptr(), True)
    assert VocabUtility.vocab_range_from_global_vocab_size(12, 2, 3) == (8, 12)
    with pytest.raises(AssertionError, match="6 is not divisible by 4"):
        split_tensor_along_last_dim(tensor, 4)
