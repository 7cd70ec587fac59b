import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from apex.contrib.transducer import TransducerLoss
from tests.op_contract import KERNEL_DTYPES, Call, OpContract, misaligned, run
from tests.reference import transducer as reference
from tests.reference.comparison import assert_matches, strided

pytestmark = pytest.mark.kernels

LENGTHS = [(9, 3), (1, 0), (4, 5), (6, 0), (1, 4)]


def sample(lengths, classes):
    """Logits, labels, f_len and y_len. The padding holds NaN, and labels that are no class."""
    f_len, y_len = torch.tensor(lengths, dtype=torch.int32).T
    x = torch.randn(len(lengths), int(f_len.max()), int(y_len.max()) + 1, classes)
    labels = torch.randint(classes, (len(lengths), int(y_len.max())), dtype=torch.int32)
    for index, (frames, labelled) in enumerate(lengths):
        x[index, frames:], x[index, :, labelled + 1 :], labels[index, labelled:] = torch.nan, torch.nan, -1
    return x, labels, f_len, y_len


def call(x, labels, f_len, y_len, blank, packed, **options):
    if packed:
        options.update(batch_offset=(f_len * (y_len + 1)).cumsum(0).to(x.device), max_f_len=x.shape[1])
        x = torch.cat([reference.pack(x, f_len, y_len + 1), x.new_full((2, x.shape[-1]), torch.nan)])
    integers = (tensor.to(x.device) for tensor in (labels, f_len, y_len))
    return TransducerLoss(packed_input=packed)(x, *integers, blank, **options)


def check(lengths, classes, blank, device, dtype, packed, method=reference.by_recursion, **options):
    x, *rest = sample(lengths, classes)
    # A float32 α rounds by a share of its size, and the gradient is the exponential of such numbers.
    slack = 3 * max(map(sum, lengths)) if dtype == torch.float32 else 1
    results = assert_matches(
        lambda x: call(x, *rest, blank, packed),
        lambda x: reference.loss(x, *rest, blank, method),
        [x.to(device, dtype)],
        slack,
        **options,
    )
    assert {result.dtype for result in results} == {dtype}


@pytest.mark.parametrize("dtype", [*KERNEL_DTYPES, torch.float64])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("classes", "blank"), [(3, 0), (29, 28), (40, 17), (257, 256), (1040, 0)])
def test_values(device, dtype, packed, classes, blank):
    check(LENGTHS, classes, blank, device, dtype, packed)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=3), st.booleans())
def test_equals_the_sum_over_all_alignments(device, lengths, packed):
    check(lengths, 4, 1, device, torch.float32, packed, reference.by_enumeration)


@pytest.mark.parametrize("lengths", [[(70, 40), (33, 31)], [(3, 511), (2, 512), (11, 1030)]])
def test_lattices_wider_than_a_warp_and_a_block(device, lengths):
    check(lengths, 4, 0, device, torch.float32, True)


@pytest.mark.parametrize("layout", [misaligned, strided])
def test_layouts(device, layout):
    check(LENGTHS, 16, 3, device, torch.float16, False, layout=layout)


@pytest.mark.parametrize("packed", [False, True])
def test_debug_list(device, packed):
    x, labels, f_len, y_len = sample(LENGTHS, 5)
    paths, occupied = [], [None]
    losses = call(x.to(device), labels, f_len, y_len, 2, packed, debug_list=paths).cpu()
    call(x.to(device), labels, f_len, y_len, 2, packed, debug_list=occupied)
    assert occupied == [None]
    alpha, beta = (lattice.cpu() for lattice in paths)
    assert alpha.shape == beta.shape == x.shape[:3]
    assert torch.equal(alpha.isneginf() & beta.isneginf(), x[..., 0].isnan())
    for b, (frames, labelled) in enumerate(LENGTHS):
        logits, label = x[b, :frames, : labelled + 1].double(), labels[b, :labelled]
        assert_close(alpha[b, :frames, : labelled + 1], reference.alpha(logits, label, 2).float())
        t, u = frames // 2, labelled // 2
        assert_close(beta[b, t, u], -reference.by_recursion(logits[t:, u:], label[u:], 2).float())
    assert_close(beta[:, 0, 0], -losses)


def test_large_forbidden_and_undefined_logits(device):
    x, *rest = sample([(3, 2)], 8)
    x, rest[0] = (x * 8).round().to(device) / 8, torch.tensor([[1, 2]])

    def function(x):
        return call(x, *rest, 0, False)

    assert_close(run(function, x + 10_000), run(function, x))
    x[0, :, :, 7] = x[0, 0, 0, 1] = -torch.inf
    assert_close(run(function, x), run(function, x.clamp(min=-200)))
    x[0, :, :, 1] = -torch.inf
    assert function(x).item() == torch.inf
    x[0, 1, 0, 5] = torch.nan
    assert function(x).isnan()


def test_packed_under_compile_and_double_backward(device):
    labels, f_len, y_len = (torch.tensor(values, device=device) for values in ([[1], [2]], [2, 1], [1, 0]))
    module, ends = TransducerLoss(packed_input=True), (f_len * (y_len + 1)).cumsum(0)

    def function(x):
        return module(x, labels, f_len, y_len, 0, ends, 2)

    def penalty_gradient(x):
        (grad,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    x = torch.randn(5, 8, device=device)
    assert_close(run(torch.compile(function, fullgraph=True, backend="aot_eager"), x), run(function, x))
    assert_close(penalty_gradient(x), penalty_gradient(x.detach().double()).float())
    assert_close(module(x, labels, f_len, y_len, 0, ends, f_len.max()), function(x))


def test_bad_arguments(device):
    x, labels, f_len, y_len = (tensor.to(device) for tensor in sample([(3, 2), (2, 1)], 5))
    for packed, arguments, message in [
        (False, (x, labels, f_len, y_len, 5), "blank_idx is 5"),
        (False, (x, labels, f_len, y_len, -1), "blank_idx is -1"),
        (False, (x, labels[:, :1], f_len, y_len, 0), r"not \[2, 3, 3, 5\] and \[2, 1\]"),
        (False, (x, labels.float(), f_len, y_len, 0), "label is torch.float32"),
        (False, (x, labels, f_len, y_len[:1], 0), r"y_len is \[1\]"),
        (True, (x, labels, f_len, y_len, 0, f_len, 3), r"packed x \[N, V\]"),
        (True, (x.flatten(0, 2), labels, f_len, y_len, 0, None, 3), "pass batch_offset"),
        (True, (x.flatten(0, 2), labels, f_len, y_len, 0, f_len), "max_f_len"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            TransducerLoss(packed_input=packed)(*arguments)


@pytest.mark.parametrize(
    ("label", "frames", "labelled", "end", "message"),
    [
        (5, 2, 1, 4, r"label must lie in \[0, V\), but entry \[0, 0\] is 5"),
        (-1, 2, 1, 4, "label"),
        (1, 0, 1, 0, "f_len"),
        (1, 4, 0, 4, "f_len"),
        (1, 1, 2, 3, r"y_len .* is 2"),
        (1, 1, -1, 0, "y_len"),
        (1, 2, 1, 3, "cumsum"),
        (1, 3, 1, 6, "packed rows"),
    ],
)
def test_bad_values(label, frames, labelled, end, message):
    label, frames, labelled, end = torch.tensor([[label], [frames], [labelled], [end]])
    with pytest.raises(RuntimeError, match=message):
        TransducerLoss(packed_input=True)(torch.zeros(4, 5), label[None], frames, labelled, 0, end, 3)


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_two_billion_logits():
    x = torch.randn(33, 128, 64, 8192, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    rest = [torch.randint(8192, (33, 63), device="cuda"), *torch.tensor([[128] * 33, [63] * 33], device="cuda")]
    last = x[-1:].detach().requires_grad_()
    losses, expected = TransducerLoss()(x, *rest, 0), TransducerLoss()(last, *(tensor[-1:] for tensor in rest), 0)
    assert torch.equal(losses[-1:], expected)
    assert torch.equal(torch.autograd.grad(losses.sum(), x)[0][-1:], torch.autograd.grad(expected.sum(), last)[0])


class TestContract(OpContract):
    node = "TransducerLoss"

    def module(self, device, dtype=torch.float32):
        loss = TransducerLoss()
        return Call(lambda *inputs: loss(*inputs, 0))

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [
            torch.randn(batch, 2, 3, 40, device=device, dtype=dtype),
            torch.randint(40, (batch, 2), device=device),
            torch.randint(1, 3, (batch,), device=device),
            torch.randint(3, (batch,), device=device),
        ]
