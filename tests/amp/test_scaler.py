"""The loss scaler, as other libraries drive it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.amp.scaler import LossScaler
from tests.op_contract import NativeCalls


@pytest.mark.kernels
@given(overflows=st.lists(st.booleans(), max_size=30), window=st.integers(1, 3), factor=st.sampled_from([2, 4]))
def test_the_schedule(device, overflows, window, factor):
    scaler = LossScaler("dynamic", 2**20, factor, window, min_loss_scale=2, max_loss_scale=64)
    scaler._move_to(device)
    scale, clean = 64, 0
    for overflow in overflows:
        scaler._has_overflow = overflow
        scale, clean = (max(scale / factor, 2), 0) if overflow else (scale, clean + 1)
        if clean == window:
            scale, clean = min(scale * factor, 64), 0
        assert (scaler.update_scale(), scaler.loss_scale(), scaler._unskipped) == (overflow, scale, clean)


@pytest.mark.kernels
def test_fields_can_be_assigned(device):
    scaler = LossScaler("dynamic")
    scaler._loss_scale, scaler._overflow_buf = 2.0**40, torch.ones(1, dtype=torch.int32, device=device)
    assert (scaler.update_scale(), scaler._loss_scale) == (True, 2.0**39)
    scaler.clear_overflow_state()
    scaler._unskipped, scaler._max_loss_scale = 1999, 2.0**50
    assert (scaler.update_scale(), scaler._loss_scale, scaler._unskipped) == (False, 2.0**40, 0)


@pytest.mark.parametrize(("overflow", "start", "end"), [(1, 2.0**-126, 2.0**-126), (0, 2.0**127, torch.finfo().max)])
def test_one_launch_keeps_the_scale_finite_and_above_zero(kernel_device, overflow, start, end):
    scaler = LossScaler("dynamic", start, scale_window=1, max_loss_scale=float("inf"))
    scaler._move_to(kernel_device)
    scaler._has_overflow = overflow
    with NativeCalls() as native:
        assert (scaler.update_scale(), scaler.loss_scale()) == (overflow, end)
    assert len(native.calls) == 1


def test_a_static_scale_stays():
    scaler = LossScaler(0.1)
    scaler._has_overflow = True
    assert (scaler.dynamic, scaler.update_scale(), scaler.loss_scale()) == (False, False, 0.1)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda scaler, model, stashed, master: scaler.unscale([*model, None], [*master, None], None), 2),
        (lambda scaler, model, stashed, master: scaler.unscale(model, master, None, scale_override=2), 4),
        (lambda scaler, model, stashed, master: scaler.unscale_python(model, master, 8), 1),
        (lambda scaler, *lists: scaler.unscale_with_stashed(*lists), 5),
        (lambda scaler, *lists: scaler.unscale_with_stashed(*lists, scale_override=(8, 2, 4)), 10),
        (lambda scaler, *lists: scaler.unscale_with_stashed_python(*lists, 2, 3), 25),
    ],
)
@pytest.mark.parametrize("last", [8, torch.inf])
def test_unscaling_flags_the_models_gradients(device, backend, call, expected, last):
    scaler, master = LossScaler("dynamic", init_scale=4), torch.empty(2, device=device)
    stashed = torch.tensor([3, torch.inf], device=device)
    call(scaler, [torch.tensor([8, last], dtype=torch.float16, device=device)], [stashed], [master])
    assert (master[0].item(), scaler._has_overflow) == (expected, last != 8)
