import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.contrib.sparsity import _search, create_mask


def kept(matrix):
    return float(matrix.double().unflatten(1, (-1, 4)).topk(2).values.sum())


@given(st.integers(1, 9), st.integers(2, 4), st.integers(0, 99))
def test_no_new_split_of_two_groups_gains(rows, groups, seed):
    matrix = torch.randint(50, (rows, 4 * groups), generator=torch.Generator().manual_seed(seed)).float()
    assert _search.kept_magnitude(matrix) == kept(matrix)
    order = _search.better_order(matrix)
    if order is not None:
        assert sorted(order.tolist()) == list(range(4 * groups))
        assert kept(matrix[:, order]) > kept(matrix)
        matrix = matrix[:, order]
    splits = torch.tensor([[*half, *({*range(8)} - {*half})] for half in itertools.combinations(range(8), 4)])
    for pair in itertools.combinations(matrix.split(4, 1), 2):
        totals = torch.cat(pair, 1)[:, splits].unflatten(2, (2, 4)).topk(2).values.sum((0, 2, 3))
        assert totals.max() == totals[0]


@pytest.mark.parametrize("windows", [False, True])
def test_finds_a_hidden_pattern(windows, device, monkeypatch):
    if windows:
        monkeypatch.setattr(_search, "_WIDEST", 16)
        monkeypatch.setattr(_search, "_WINDOW", 16)
    matrix = (torch.rand(9, 40, device=device) + 1) * (torch.arange(40, device=device) % 8 < 4)
    assert kept(matrix[:, _search.better_order(matrix)]) == pytest.approx(float(matrix.sum()))


@pytest.mark.parametrize("scale", [1, 2.0**-60, 2.0**60])
def test_the_order_is_the_same_on_any_device_and_for_any_order_of_rows(scale, device):
    matrix = torch.randn(300, 32).abs()
    assert _search.better_order(scale * matrix.flip(0).to(device)).tolist() == _search.better_order(matrix).tolist()


def test_leaves_pruned_and_broken_weights_alone():
    matrix = torch.rand(8, 16)
    for each in (matrix * create_mask(matrix) + 1e-5 * matrix, 0 * matrix, matrix / 0):
        assert _search.better_order(each) is None
