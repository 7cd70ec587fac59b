import fused_weight_gradient_mlp_cuda as extension
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

FP32, FP16 = extension.wgrad_gemm_accum_fp32, extension.wgrad_gemm_accum_fp16
FORMS = [
    (FP32, torch.float32, torch.float32),
    (FP32, torch.float16, torch.float32),
    (FP32, torch.bfloat16, torch.float32),
    (FP16, torch.float16, torch.float16),
    (FP16, torch.bfloat16, torch.bfloat16),
]
LAYOUTS = {
    "contiguous": lambda buffer, rows, columns: buffer[: rows * columns].view(rows, columns),
    "unaligned": lambda buffer, rows, columns: buffer[1 : 1 + rows * columns].view(rows, columns),
    "transposed": lambda buffer, rows, columns: buffer[: rows * columns].view(columns, rows).t(),
    "strided": lambda buffer, rows, columns: buffer[: 2 * rows * columns : 2].view(rows, columns),
}


def check(form, leading, inputs, outputs, layout, device):
    function, dtype, total_dtype = form
    x = torch.randn(*leading, inputs, device=device).to(dtype)
    dy = torch.randn(*leading, 2 * outputs, device=device).to(dtype)[..., ::2]
    buffer = torch.randn(2 * inputs * outputs + 1, device=device).to(total_dtype)
    expected = buffer.double()
    LAYOUTS[layout](expected, outputs, inputs).add_(
        dy.double().reshape(-1, outputs).t() @ x.double().reshape(-1, inputs)
    )
    assert function(x, dy, LAYOUTS[layout](buffer, outputs, inputs)) is None
    # With an fp32 total this is far too tight for a product that was rounded to 16 bits.
    share = 2e-5 if total_dtype == torch.float32 else 2 * torch.finfo(total_dtype).eps
    torch.testing.assert_close(buffer.double(), expected, rtol=0, atol=share * expected.abs().max().item())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS)
def test_adds_to_its_view_alone(device, form, layout):
    check(form, (3, 401), 24, 17, layout, device)
    check(form, (0, 2), 8, 8, layout, device)


@given(
    st.sampled_from(FORMS),
    st.lists(st.integers(0, 4), max_size=3),
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from(list(LAYOUTS)),
)
def test_any_shape(form, leading, inputs, outputs, layout):
    check(form, leading, inputs, outputs, layout, "cpu")


def test_autograd_and_autocast_are_left_out(device):
    x, total = torch.full((1, 1), 1 + 2**-20, device=device, requires_grad=True), torch.zeros(1, 1, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        FP32(x, torch.ones_like(x), total)
    assert (total.item(), total.requires_grad) == (1 + 2**-20, False)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_takes_no_temporary(form):
    function, dtype, total_dtype = form
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no bf16 GEMM, so the operands are widened first")
    x, dy = torch.ones(2, 4, 64, 2048, device="cuda", dtype=dtype)
    total = torch.zeros(2048, 2048, device="cuda", dtype=total_dtype)
    function(x, dy, total)  # cuBLAS takes its workspace at the first call
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(x, dy, total)
    assert torch.cuda.max_memory_allocated() == before
    assert total.eq(512).all()


@pytest.mark.parametrize(
    ("function", "x", "dy", "total", "message"),
    [
        (FP32, torch.ones(4, 2), torch.ones(4, 3), torch.ones(2, 3), r"\[4, 2\], \[4, 3\] and \[2, 3\]"),
        (FP32, torch.ones(5, 2), torch.ones(4, 3), torch.ones(3, 2), "as many rows"),
        (FP32, torch.ones(4, 2).half(), torch.ones(4, 3), torch.ones(3, 2), "one dtype"),
        (FP32, torch.ones(4, 2, device="meta"), torch.ones(4, 3), torch.ones(3, 2), "one device"),
        (FP32, torch.ones(4, 2).half(), torch.ones(4, 3).half(), torch.ones(3, 2).half(), "use wgrad_gemm_accum_fp16"),
        (FP16, torch.ones(4, 2), torch.ones(4, 3), torch.ones(3, 2), "use wgrad_gemm_accum_fp32"),
        (FP16, torch.ones(4, 2).half(), torch.ones(4, 3).half(), torch.ones(3, 2).bfloat16(), "one dtype"),
    ],
)
def test_bad_operands(function, x, dy, total, message):
    with pytest.raises(RuntimeError, match=message):
        function(x, dy, total)
    assert total.eq(1).all()
