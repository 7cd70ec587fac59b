import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from apex._ops import index_mul
from apex.contrib.index_mul_2d import index_mul_2d
from tests.op_contract import KERNEL_DTYPES, Call, NativeCalls, OpContract, error_of, misaligned
from tests.reference.comparison import TOLERANCE, assert_matches, strided

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def _sort_at_any_size(monkeypatch):
    """The inputs here are too few to reach the sorting kernel by themselves."""
    monkeypatch.setattr(index_mul, "_LEAST_TO_SORT", 0)


def check(index, table_rows, width, device, dtype, **options):
    results = assert_matches(
        lambda in1, in2: index_mul_2d(in1, in2, index.to(device)),
        lambda in1, in2: in1[index.long()] * in2,
        [torch.randn(rows, width).to(device, dtype) for rows in (table_rows, len(index))],
        **options,
    )
    assert {result.dtype for result in results} == {dtype}


@pytest.mark.parametrize("dtype", [*KERNEL_DTYPES, torch.float64])
@pytest.mark.parametrize(
    ("table_rows", "rows", "width"), [(50, 301, 64), (9, 130, 5), (3, 2000, 8), (2, 900, 3), (4, 6, 1032), (5, 0, 8)]
)
def test_values(device, dtype, table_rows, rows, width):
    check(torch.randint(table_rows, (rows,)), table_rows, width, device, dtype)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_few_rows_go_without_the_sort(device, dtype, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)  # the stand-ins turn it on
    with NativeCalls() as native:
        check(torch.randint(3, (2000,)), 3, 8, device, dtype)
    assert not [op for op, _ in native.calls if "scatter" in str(op)]


@pytest.mark.parametrize("table_rows", [2**15 - 1, 2**15, 70_000])
def test_tables_at_the_limits_of_the_sort_keys(device, table_rows):
    check(torch.tensor([table_rows - 1, 0, table_rows - 1, 30_000]), table_rows, 4, device, torch.float32)


@pytest.mark.parametrize("layout", [misaligned, strided])
def test_layouts(device, layout):
    check(strided(torch.randint(2, (600,), dtype=torch.int32)), 3, 16, device, torch.float16, layout=layout)


@given(
    st.lists(st.sampled_from([0, 1, 5, 127, 128, 129, 256, 300]), min_size=1, max_size=5), st.sampled_from([0, 7, 8])
)
def test_groups_of_any_size(device, sizes, width):
    index = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    check(index[torch.randperm(len(index))], len(sizes), width, device, torch.float32)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_second_and_third_derivatives(device, dtype):
    index = torch.randint(30, (90,), device=device)

    def derivatives(function, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        grads = [function(*leaves, index)]
        for _ in range(3):
            grads = torch.autograd.grad(sum(grad.square().sum() for grad in grads) / 2, leaves, create_graph=True)
            yield from grads

    inputs = [(torch.randn(rows, 8, device=device) / 2).to(dtype).double() for rows in (30, 90)]
    exact = list(derivatives(lambda in1, in2, index: in1[index] * in2, torch.float64))
    if dtype == torch.float16:
        exact = exact[:4]  # the third overflows
    assert max(map(error_of, derivatives(index_mul_2d, dtype), exact)) < 4 * TOLERANCE[dtype]


def test_bad_arguments(device):
    in1, in2, index = torch.zeros(3, 8, device=device), torch.zeros(2, 8, device=device), torch.arange(2, device=device)
    for arguments, error, message in [
        ((in1[0], in2, index), RuntimeError, r"not \[8\]"),
        ((in1, in2, index[None]), RuntimeError, r"\[1, 2\]"),
        ((in1[:, :1], in2, index), RuntimeError, r"not \[3, 1\]"),
        ((in1.half(), in2, index), RuntimeError, "one floating dtype"),
        ((in1, in2, index.float()), RuntimeError, "idx1 is torch.float32"),
        ((in1, in2, index[:1]), AssertionError, "2 rows and idx1 1"),
    ]:
        with pytest.raises(error, match=message):
            index_mul_2d(*arguments)


@pytest.mark.parametrize("index", [-1, 3])
def test_index_out_of_range(index):
    with pytest.raises(RuntimeError, match=rf"entry \[1\] is {index}"):
        index_mul_2d(torch.zeros(3, 8), torch.zeros(2, 8), torch.tensor([0, index]))


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_two_billion_elements():
    rows = 2**21 + 3
    in1, in2 = (torch.randn(n, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True) for n in (1000, rows))
    index = torch.randint(1, 1000, (rows,), device="cuda")
    index[-2:] = 0
    output = index_mul_2d(in1, in2, index)
    (grad,) = torch.autograd.grad(output, in1, in2.detach())
    assert_close(output[-5:], in1[index[-5:]] * in2[-5:])
    assert_close(grad[0], in2[-2:].float().square().sum(0).bfloat16())


class TestContract(OpContract):
    node = "GatherMultiply"
    launches = 3

    def module(self, device, dtype=torch.float32):
        return Call(lambda x, index: index_mul_2d(x[:5] / 4, x, index))

    def inputs(self, device, dtype=torch.float32, batch=2):
        rows = 70 * batch
        return [torch.randn(rows, 16, device=device, dtype=dtype), torch.randint(5, (rows,), device=device)]


class TestScatterContract(TestContract):
    """The table's gradient, which is an op of its own so that it can be differentiated."""

    node = "ScatterMultiply"
    test_empty_batch = None  # the table keeps its rows
    test_keeps_at_most_one_activation = None  # it keeps both factors

    def module(self, device, dtype=torch.float32):
        return Call(lambda x, index: index_mul.SCATTER(index_mul.ScatterSpec(5), x, x.view_as(x), index) / 64)
