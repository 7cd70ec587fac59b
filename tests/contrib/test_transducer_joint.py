import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from apex.contrib.transducer import TransducerJoint
from tests.op_contract import KERNEL_DTYPES, Call, OpContract, misaligned, run
from tests.reference import transducer as reference
from tests.reference.comparison import assert_matches, strided

pytestmark = pytest.mark.kernels

LENGTHS = [(9, 3), (0, 2), (4, 6), (5, 0), (1, 1)]


def call(module, f, g, frames, positions, spare_rows=0):
    ends = (frames * positions).cumsum(0)
    return module(f, g, frames.to(f.device), positions.to(f.device), ends.to(f.device), int(ends[-1]) + spare_rows)


def check(lengths, width, device, dtype, packed, relu, dropout=0.0, spare_rows=0, **options):
    frames, positions = torch.tensor(lengths, dtype=torch.int32).T
    module = TransducerJoint(packed, relu, dropout > 0, dropout_prob=dropout, probe_mask=True)

    def exact(f, g):
        output = reference.joint(f, g, frames, positions, relu)
        is_cell = reference.joint(0 * f, 0 * g, frames, positions, relu) == 0
        if packed:
            output = torch.cat([reference.pack(output, frames, positions), f.new_full((spare_rows, width), -1)])
            is_cell = torch.arange(len(output))[:, None] < len(output) - spare_rows
        return torch.where(is_cell, output * module.mask_probe[0].cpu() / (1 - dropout), -1) if dropout else output

    inputs = [torch.randn(len(lengths), int(n.max()) + 1, width).to(device, dtype) for n in (frames, positions)]
    results = assert_matches(lambda f, g: call(module, f, g, frames, positions, spare_rows), exact, inputs, **options)
    assert {result.dtype for result in results} == {dtype}


@pytest.mark.parametrize("dtype", [*KERNEL_DTYPES, torch.float64])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("relu", "dropout"), [(False, 0), (True, 0), (False, 0.25), (True, 0.25)])
def test_values(device, dtype, packed, relu, dropout):
    for width in (5, 24):
        check(LENGTHS, width, device, dtype, packed, relu, dropout, spare_rows=width % 2 * 3)


@pytest.mark.parametrize("width", [0, 131, 1040])
def test_widths(device, width):
    check([(5, 2), (2, 3)], width, device, torch.bfloat16, True, True, 0.5)


@pytest.mark.parametrize("layout", [misaligned, strided])
def test_layouts(device, layout):
    check(LENGTHS, 16, device, torch.float16, False, True, layout=layout)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=6), st.booleans(), st.booleans())
def test_any_lengths(device, lengths, packed, relu):
    check(lengths, 8, device, torch.float32, packed, relu, spare_rows=1)


@pytest.mark.parametrize("packed", [False, True])
def test_padding_may_hold_anything(device, packed):
    f, g = (torch.full((1, 3, 8), torch.nan, device=device) for _ in range(2))
    f[:, :2], g[:, :1] = 1, 2
    output = call(TransducerJoint(packed, True), f.requires_grad_(), g.requires_grad_(), *torch.tensor([[2], [1]]), 2)
    assert output.unique().tolist() == [-1, 3]
    grads = torch.autograd.grad(output, (f, g), torch.where(output < 0, torch.nan, 1))
    assert [grad[0, :, 0].tolist() for grad in grads] == [[1, 1, 0], [2, 0, 0]]


def test_dropout_and_its_probe(device):
    f, g = (torch.ones(1, 40, 16, device=device) for _ in range(2))
    lengths = torch.tensor([[40], [30]])
    module = TransducerJoint(dropout=True, dropout_prob=0.25, probe_mask=True)
    outputs = [call(module, f, g, *lengths) for _ in range(2)]
    first, second = module.mask_probe
    assert (first.dtype, first.shape) == (torch.uint8, outputs[0].shape)
    assert first[:, :, :30].float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert not first[:, :, 30:].any()
    assert not torch.equal(first, second)
    assert call(module.eval(), f, g, *lengths).unique().tolist() == [-1, 2]
    assert len(module.mask_probe) == 2
    assert call(TransducerJoint(dropout=True, dropout_prob=1), f, g, *lengths).unique().tolist() == [-1, 0]
    assert TransducerJoint(probe_mask=True).mask_probe is TransducerJoint(relu=True).mask_probe is None


def test_packed_under_compile_and_double_backward(device):
    frames, positions = torch.tensor([[3, 2], [2, 3]], device=device)
    module, ends = TransducerJoint(True, True), (frames * positions).cumsum(0)

    def function(x):
        return module(x, x.flip(1), frames, positions, ends, 13)

    def penalty_gradient(x):
        (grad,) = torch.autograd.grad(function(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    x = torch.randn(2, 3, 8, device=device)
    assert_close(run(torch.compile(function, fullgraph=True, backend="aot_eager"), x), run(function, x))
    assert_close(penalty_gradient(x), penalty_gradient(x.detach().double()).float(), rtol=1e-4, atol=1e-4)
    assert module(x, x, frames, positions, ends, ends[-1]).shape == (12, 8)


def test_bad_arguments(device):
    f, ones = torch.zeros(2, 3, 8, device=device), torch.ones(2, dtype=torch.int32, device=device)
    for module, arguments, message in [
        (TransducerJoint(), (f, f[:1], ones, ones), r"not \[2, 3, 8\] and \[1, 3, 8\]"),
        (TransducerJoint(), (f, f[..., :4], ones, ones), r"\[2, 3, 4\]"),
        (TransducerJoint(), (f, f.half(), ones, ones), "one floating dtype"),
        (TransducerJoint(), (f, f, ones[:1], ones), r"f_len is \[1\]"),
        (TransducerJoint(), (f, f, ones, ones.float()), "g_len is torch.float32"),
        (TransducerJoint(True), (f, f, ones, ones, None, 2), "pass batch_offset"),
        (TransducerJoint(True), (f, f, ones, ones, ones.cumsum(0)), "packed_batch"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module(*arguments)
    with pytest.raises(ValueError, match="dropout_prob is 2"):
        TransducerJoint(dropout=True, dropout_prob=2)(f, f, ones, ones)


@pytest.mark.parametrize(
    ("frames", "positions", "end", "message"),
    [(4, 1, 4, "f_len"), (-1, 1, -1, "f_len"), (1, 4, 4, "g_len"), (2, 2, 3, "cumsum"), (3, 3, 9, "packed rows")],
)
def test_bad_lengths(frames, positions, end, message):
    with pytest.raises(RuntimeError, match=message):
        TransducerJoint(True)(*torch.zeros(2, 1, 3, 8), *torch.tensor([[frames], [positions], [end]]), 8)


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_two_billion_elements():
    f, g = (torch.randn(33, 256, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    lengths, module = torch.full((33,), 256, device="cuda"), TransducerJoint(relu=True)
    whole, last = module(f, g, lengths, lengths), module(f[-1:], g[-1:], lengths[-1:], lengths[-1:])
    assert torch.equal(whole[-1:], last)
    for ours, expected in zip(*(torch.autograd.grad(y, (f, g), y.detach()) for y in (whole, last)), strict=True):
        assert torch.equal(ours[-1], expected[-1])


class TestContract(OpContract):
    node = "TransducerJoint"

    def module(self, device, dtype=torch.float32):
        joint = TransducerJoint(relu=True)
        return Call(lambda x, f_len, g_len: joint(x[:, :4], x[:, 4:], f_len, g_len))

    def inputs(self, device, dtype=torch.float32, batch=2):
        lengths = (torch.randint(1, most + 1, (batch,), device=device) for most in (4, 3))
        return [torch.randn(batch, 7, 16, device=device, dtype=dtype), *lengths]
