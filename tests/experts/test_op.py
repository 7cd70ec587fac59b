"""The op behind fused experts, and its kernels."""

import functools
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from apex._ops import activation, experts
from apex._ops.experts import EXPERTS, Spec
from tests.experts.support import can_capture
from tests.op_contract import KERNEL_DTYPES, NativeCalls, OpContract, error_of, misaligned, run
from tests.reference.dense import ACTIVATIONS
from tests.reference.experts import experts as reference

SILU, ops = Spec(activation.SILU), torch.ops.apex
#: Of the error's norm. Each result passes through at most five roundings.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


def sample(device, dtype, tokens=37, choices=3, count=5, width=24, inner=16):
    x, weights = torch.randn(tokens, width), torch.rand(tokens, choices) + 0.1
    gate_up, down = torch.randn(count, 2 * inner, width) / width**0.5, torch.randn(count, width, inner) / inner**0.5
    x, weights, gate_up, down = (tensor.to(device, dtype) for tensor in (x, weights, gate_up, down))
    return [x, torch.randint(count, (tokens, choices)).to(device), weights, gate_up, down]


def both_ways(function, tensors, layout=lambda grad: grad):
    """The output and four gradients."""
    leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    output = function(*leaves)
    cotangent = (torch.arange(output.numel(), device=output.device).view(output.shape) % 7 - 3).to(output.dtype)
    grads = torch.autograd.grad(output, [leaf for leaf in leaves if leaf.requires_grad], layout(cotangent))
    return [output.detach(), *grads]


def fused(*tensors, spec=SILU):
    if spec.is_transposed:
        tensors = (*tensors[:3], *(matrices.mT.contiguous() for matrices in tensors[3:]))
    assert EXPERTS.why_not(spec, *tensors) is None
    return EXPERTS(spec, *tensors)


def assert_right(tensors, spec=SILU, curve=functional.silu, layout=lambda grad: grad):
    ours = both_ways(lambda *leaves: fused(*leaves, spec=spec), tensors, layout)
    wide = [tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu() for tensor in tensors]
    exact = both_ways(lambda *leaves: reference(*leaves, curve), wide)
    assert [result.dtype for result in ours] == [tensors[place].dtype for place in (0, 0, 2, 3, 4)]
    for result, expected in zip(ours, exact, strict=True):
        assert result.shape == expected.shape
        assert error_of(result.cpu(), expected) <= TOLERANCES[tensors[0].dtype]
    return ours


@pytest.fixture
def dirty(kernel_device, monkeypatch):
    """What torch's grouped GEMM need not write is NaN, and so is the memory that a GPU hands out next."""
    plain = functional.grouped_mm

    def grouped_mm(a, b, *, offs):
        result = plain(a, b, offs=offs)
        if b.dim() == 2:
            result[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        else:
            result[int(offs[-1]) :] = torch.nan
        return result

    monkeypatch.setattr(functional, "grouped_mm", grouped_mm)
    spoiled = [torch.full((2**18,), torch.nan, dtype=torch.bfloat16, device=kernel_device) for _ in range(16)]
    del spoiled


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("tokens", "choices", "width", "inner"), [(1, 1, 64, 64), (37, 3, 24, 16), (70, 9, 72, 264)])
def test_matches_float64(kernel_device, dtype, is_transposed, tokens, choices, width, inner):
    tensors = sample(kernel_device, dtype, tokens, choices, 11, width, inner)
    if tokens == 1:  # else the weight's one gradient is a sum that may cancel
        tensors[4] = tensors[4].abs() * (torch.arange(width, device=kernel_device) % 7 - 3).sign()[:, None]
        tensors[0], tensors[3] = tensors[0].abs(), tensors[3].abs()
    assert_right(tensors, Spec(activation.SILU, is_transposed))


@pytest.mark.parametrize(
    ("kind", "name"), [(activation.GELU_TANH, "gelu"), (activation.GELU_ERF, "exact gelu"), (activation.RELU, "relu")]
)
def test_other_activations(kernel_device, kind, name):
    assert_right(sample(kernel_device, torch.float32), Spec(kind), ACTIVATIONS[name])


ROUTINGS = {
    "idle experts": lambda chosen: chosen % 2 * 2 + 1,
    "all on the first": torch.zeros_like,
    "all on the last": lambda chosen: torch.full_like(chosen, 4),
    "some on another rank's": lambda chosen: chosen * 2 - 2,
    "all on another rank's": lambda chosen: chosen + 2**32,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_uneven_routing_on_dirty_memory(kernel_device, dirty, dtype, routing):
    tensors = sample(kernel_device, dtype)
    chosen = tensors[1] = ROUTINGS[routing](tensors[1])
    _, _, grad_weights, *grads = assert_right(tensors)
    idle = [expert for expert in range(5) if expert not in chosen]
    assert idle
    assert not any(grad[idle].any() for grad in grads)
    assert not grad_weights[(chosen < 0) | (chosen > 4)].any()


@pytest.mark.parametrize("layout", [misaligned, lambda x: torch.stack([x, x], -1)[..., 0], lambda x: x.T.clone().T])
def test_any_layout_with_fp32_weights_and_int32_choices(kernel_device, layout):
    x, chosen, weights, *matrices = sample(kernel_device, torch.bfloat16)
    assert_right([layout(x), layout(chosen.int()), layout(weights.float()), *matrices], layout=layout)


@given(st.integers(8, 70), st.integers(1, 6), st.integers(1, 9), st.integers(1, 5), st.integers(1, 40), st.booleans())
def test_any_sizes(kernel_device, tokens, choices, count, width, inner, is_transposed):
    tensors = sample(kernel_device, torch.float32, tokens, choices, count, 4 * width, 4 * inner)
    tensors[1][::3, 0] = count
    assert_right(tensors, Spec(activation.SILU, is_transposed))


@pytest.mark.parametrize(("pairs", "count"), [(0, 3), (1, 1), (33, 4), (1025, 70), (8192, 8), (40001, 300)])
def test_the_sort_is_stable(kernel_device, pairs, count):
    chosen = torch.randint(-1, count + 1, (pairs, 1))
    rows, ends = (torch.full(shape, -7, dtype=torch.int32, device=kernel_device) for shape in ((pairs, 1), (count,)))
    ops.experts_sort(chosen.to(kernel_device), count, rows, ends)
    groups = [(chosen[:, 0] == expert).nonzero()[:, 0] for expert in range(count)]
    expected, order = torch.full((pairs,), -1), torch.cat(groups)
    expected[order] = torch.arange(len(order))
    assert rows.flatten().tolist() == expected.tolist()
    assert ends.tolist() == list(itertools.accumulate(map(len, groups)))


def test_kernels_skip_rows_that_are_out_of_range(kernel_device):
    rows = torch.tensor([[2, 4], [-5, 2**31 - 1]], dtype=torch.int32, device=kernel_device)
    x, weights, projected = (torch.ones(shape, device=kernel_device) for shape in ((2, 3), (2, 2), (4, 6)))
    of_rows, sums, grad_weights = (
        torch.empty(4, 3, device=kernel_device),
        torch.empty_like(x),
        torch.empty_like(weights),
    )
    ops.experts_spread(rows, x, of_rows)
    ops.experts_collect(rows, of_rows, sums)
    assert sums.tolist() == [[1, 1, 1], [0, 0, 0]]
    ops.experts_gate_forward(rows, weights, 2 * projected, activation.RELU, of_rows)
    ops.experts_gate_backward(rows, weights, projected, activation.RELU, of_rows, projected.clone(), grad_weights)
    assert grad_weights.tolist() == [[12, 0], [0, 0]]


@pytest.mark.parametrize("count", [3, 8 * 4099])
def test_only_idle_experts_are_cleared(kernel_device, count):
    grad = torch.ones(4, 1, count, dtype=torch.bfloat16, device=kernel_device)
    ops.experts_clear_idle(torch.tensor([0, 2, 2, 3], dtype=torch.int32, device=kernel_device), grad)
    assert (grad.cpu() == torch.tensor([0, 1, 0, 1])[:, None, None]).all()


@pytest.mark.parametrize(("place", "products"), [(0, 2), (2, 1), (3, 2), (4, 2)])
def test_a_frozen_tensor_costs_no_product(kernel_device, monkeypatch, place, products):
    tensors, calls, plain = sample(kernel_device, torch.bfloat16), [], functional.grouped_mm
    expected = both_ways(fused, tensors)[max(place, 1)]
    tensors[place].requires_grad_()
    output = fused(*tensors)
    monkeypatch.setattr(functional, "grouped_mm", lambda *args, **named: calls.append(0) or plain(*args, **named))
    output.backward((torch.arange(output.numel(), device=kernel_device).view(output.shape) % 7 - 3).bfloat16())
    assert len(calls) == products
    assert torch.equal(tensors[place].grad, expected)


def test_the_portable_form_agrees():
    tensors = sample("cpu", torch.float64, width=5, inner=3)
    tensors[1] = tensors[1] * 2 - 2
    expected = both_ways(reference, tensors)
    assert_close(both_ways(lambda *leaves: EXPERTS(SILU, *leaves), tensors), expected)
    transposed = Spec(activation.SILU, True)
    assert_close(both_ways(lambda x, c, w, a, b: EXPERTS(transposed, x, c, w, a.mT, b.mT), tensors), expected)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x, c, w, a, b: (x, c, w, a[0], b[0]), "not a matrix for each"),
        (lambda x, c, w, a, b: (x, c, w, a[1:], b), "do not fit"),
        (lambda x, c, w, a, b: (x, c, w, a[:0], b[:0]), "1 to 1023 experts"),
        (lambda x, c, w, a, b: (x, c, w, a[:, :8], b[..., :4]), "multiples of 8"),
        (lambda x, c, w, a, b: (x.float(), c, w, a, b), "differ in dtype"),
        (lambda x, c, w, a, b: (x, c.float(), w, a, b), "int64 or int32"),
        (lambda x, c, w, a, b: (x[1:], c, w, a, b), "a row for each token"),
        (lambda x, c, w, a, b: (x, c, w[:, 1:], a, b), "a row for each token"),
        (lambda x, c, w, a, b: (x, c[:, :0], w[:, :0], a, b), "no token or no choice"),
    ],
)
def test_each_reason_against_the_kernels(kernel_device, change, reason):
    assert reason in EXPERTS.why_not(SILU, *change(*sample(kernel_device, torch.bfloat16)))


def test_a_card_before_ampere_is_a_reason(monkeypatch):
    monkeypatch.setattr(experts, "_capability", lambda device: (7, 5))
    reason = experts.why_not_matrices(SILU, (2, 16, 8), (2, 8, 8), torch.float16, torch.device("cuda"))
    assert "compute capability 8.0" in reason


@pytest.mark.gpu
@pytest.mark.skipif(not can_capture(), reason="elsewhere torch's grouped GEMM waits for the GPU")
def test_a_large_step_never_waits_and_is_right_with_idle_experts():
    tensors = sample("cuda", torch.bfloat16, 1031, 8, 64, 256, 128)
    tensors[1] = tensors[1] // 2 * 2
    expected = assert_right(tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = both_ways(fused, tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(again, expected, rtol=0, atol=0)


class Mixture(torch.nn.Module):
    def __init__(self, device, dtype):
        super().__init__()
        self.gate_up, self.down = map(torch.nn.Parameter, sample(device, dtype)[3:])

    def forward(self, x, chosen, weights):
        return EXPERTS(SILU, x, chosen, weights, self.gate_up, self.down)


class TestContract(OpContract):
    node = "Experts"
    launches = 10
    test_autocast_changes_nothing = None  # see test_follows_autocast

    def module(self, device, dtype=torch.float32):
        return Mixture(device, dtype)

    def inputs(self, device, dtype=torch.float32, batch=2):
        return sample(device, dtype, tokens=7 * batch)[:3]

    def test_follows_autocast(self, device):
        module, (x, *rest) = self.module(device), self.inputs(device)
        with torch.autocast(device.type, torch.bfloat16):
            ours = run(module, x, *rest)
        output, grad = run(module.bfloat16(), x.bfloat16(), *rest)
        assert_close(ours, (output, grad.float()), rtol=0, atol=0)

    def test_keeps_at_most_one_activation(self, kernel_device):
        """The first product's. No gathered input, no gated product and no output of an expert."""
        module, (x, chosen, weights), saved = self.module(kernel_device), self.inputs(kernel_device, batch=50), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            module(x, chosen, weights)
        given = {tensor.data_ptr() for tensor in (x, chosen, weights, *module.parameters())}
        assert [tuple(each.shape) for each in saved if each.data_ptr() not in given] == [(350, 3), (5,), (1050, 32)]

    def test_launches_nothing_for_the_matrices_if_they_are_frozen(self, kernel_device):
        with NativeCalls() as native:
            run(self.module(kernel_device).requires_grad_(False), *self.inputs(kernel_device))
        assert len(native.calls) == self.launches - 3

    @pytest.mark.gpu
    @pytest.mark.skipif(not can_capture(), reason="elsewhere torch's grouped GEMM waits for the GPU")
    def test_cuda_graph_on_a_side_stream(self, monkeypatch):
        for name in ("module", "inputs"):
            monkeypatch.setattr(self, name, functools.partial(getattr(self, name), dtype=torch.bfloat16))
        super().test_cuda_graph_on_a_side_stream()
