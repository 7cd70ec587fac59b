"""The largest |y| of each row, which a norm's forward pass can write as it goes."""

import pytest
import torch

from apex._ops import backend, norm_rows

pytestmark = pytest.mark.kernels


def check(x, addend, weight, bias, centered, y_dtype, offset=0.0):
    for kernel in {backend.on_kernel(x), False}:
        spec = norm_rows.Spec(x.shape[-1:], 1e-5, centered, x.dtype, y_dtype, kernel, offset=offset)
        row_max = torch.full((x.shape[:-1].numel(),), -1.0, device=x.device)
        y = norm_rows.forward(spec, x, addend, weight, bias, row_max)[0]
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(row_max, y.abs().amax(-1).flatten().float(), **exactly)
        torch.testing.assert_close(y, norm_rows.forward(spec, x, addend, weight, bias)[0], **exactly)
    return row_max


@pytest.mark.parametrize("width", [1, 24, 197, 772, 4096, 20001, 40000, 150000])
@pytest.mark.parametrize(
    ("dtype", "y_dtype"),
    [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.float16), (torch.float32, torch.float32)],
)
def test_it_is_the_largest_magnitude_as_stored(device, width, dtype, y_dtype):
    x, addend = torch.randn(2, 1, 7, width, device=device).to(dtype)
    weight, bias = torch.randn(2, width, device=device).to(dtype)
    check(x, None, weight, None, False, y_dtype)
    check(x + 100, addend, weight, bias, True, y_dtype)
    check(x + 100, None, weight / 1000 - 1, None, True, y_dtype, offset=1.0)  # small beside what lies past the end


@pytest.mark.parametrize("width", [33, 2048, 40000])
def test_nan_and_overflow_show_in_their_rows_alone(device, width):
    x, weight = torch.randn(3, width, device=device), torch.ones(width, device=device)
    x[:, -1], weight[-1] = torch.tensor([0.0, -1.0, 0.0]), 1e6
    x[2, 5] = torch.inf  # which makes one NaN among zeros
    row_max = check(x, None, weight, None, False, torch.float16)
    assert row_max[0].isfinite()
    assert row_max[1] == torch.inf
    assert row_max[2].isnan()


def test_a_buffer_of_another_size_is_refused(kernel_device):
    x = torch.randn(3, 8, device=kernel_device)
    spec = norm_rows.Spec((8,), 1e-5, False, x.dtype, x.dtype, True)
    with pytest.raises(RuntimeError, match="row_max"):
        norm_rows.forward(spec, x, None, None, None, x.new_empty(2))
