import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.contrib.sparsity import create_mask, sparse_masklib
from tests.reference.closeness import DTYPES

PAIRS = [(1, 3), (0, 1), (1, 2), (0, 2), (0, 3), (2, 3)]
BLOCKS = [rows for rows in itertools.product(PAIRS, repeat=4) if sorted(sum(rows, ())) == [0, 0, 1, 1, 2, 2, 3, 3]]


def kept_in_group(values):
    padded = [*map(abs, values), 0, 0, 0]
    pair = max(PAIRS, key=lambda pair: padded[pair[0]] + padded[pair[1]])
    return [float(index in pair) for index in range(len(values))]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.sampled_from(DTYPES))
def test_the_largest_two_of_four_input_channels_with_ties(shape, dtype):
    torch.manual_seed(0)
    weight = torch.randint(-2, 3, shape[::-1]).to(dtype).permute(*reversed(range(len(shape))))
    mask = create_mask(weight)
    assert (mask.shape, mask.dtype) == (weight.shape, dtype)
    dim = min(1, len(shape) - 1)
    rows, kept = (each.movedim(dim, -1).reshape(-1, shape[dim]).tolist() for each in (weight, mask))
    assert kept == [[bit for at in range(0, len(row), 4) for bit in kept_in_group(row[at : at + 4])] for row in rows]


def test_extreme_values(device):
    weight = torch.tensor([[1e30, 1, 2, 0], [math.inf, 1, 0, 2], [3, 1, math.nan, 2]], device=device)
    assert create_mask(weight).tolist() == [[1, 0, 1, 0], [1, 0, 0, 1], [1, 0, 1, 0]]


@pytest.mark.parametrize(
    ("shape", "order"), [((6, 7), (0, 1)), ((4, 8, 3), (0, 2, 1)), ((2, 4, 2, 3), (2, 3, 0, 1))], ids=str
)
def test_block_patterns(shape, order, device, monkeypatch):
    monkeypatch.setattr(sparse_masklib, "_WEIGHTS_PER_SLICE", 16)
    weight = torch.randn(shape, device=device)
    matrix, best, greedy = (
        each.permute(order).reshape(-1, shape[1]).cpu()
        for each in (weight.abs(), create_mask(weight, "m4n2_2d_best"), create_mask(weight, "m4n2_2d_greedy"))
    )
    assert len(BLOCKS) == 90
    for top, left in itertools.product(*(range(0, size, 4) for size in matrix.shape)):
        at = (slice(top, top + 4), slice(left, left + 4))
        block, want = torch.zeros(4, 4), torch.zeros(4, 4)
        block[: matrix[at].shape[0], : matrix[at].shape[1]] = matrix[at]
        cells = block.tolist()
        most = max(sum(cells[row][column] for row in range(4) for column in rows[row]) for rows in BLOCKS)
        assert float((matrix * best)[at].sum()) == pytest.approx(most)
        assert max(best[at].sum(0).max(), best[at].sum(1).max()) <= 2
        for cell in block.flatten().argsort(descending=True).tolist():
            want[cell // 4, cell % 4] = want[cell // 4].sum() < 2 and want[:, cell % 4].sum() < 2
        assert torch.equal(greedy[at], want) if matrix[at].shape == (4, 4) else greedy[at].all()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="m8n2"):
        create_mask(torch.ones(4), "m8n2")
    with pytest.raises(ValueError, match="0-dim"):
        create_mask(torch.ones(()))
    assert create_mask(torch.ones(0, 4)).shape == (0, 4)
