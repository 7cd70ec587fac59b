"""amp_C's scaling and norms, and the checks that all its functions share."""

import itertools

import amp_C
import apex_C
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.multi_tensor_apply import multi_tensor_applier as apply
from tests.optimizers.table import assert_equal, make_params, no_host_sync
from tests.reference.optimizers import assert_near

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture
def flag(device):
    return torch.zeros((1, 1), dtype=torch.int32, device=device)


@pytest.mark.parametrize(("source", "target"), list(itertools.product([*DTYPES, torch.float64], repeat=2)))
def test_scale_rounds_once(source, target, device, backend, flag):
    xs, ys = make_params(device, [source]), make_params(device, [target])
    factor = torch.tensor([0.25], device=device)
    with no_host_sync(device):
        apply(amp_C.multi_tensor_scale, flag, [xs, ys], factor)
    assert_equal(ys, [(x.double() / 4).to(target) for x in xs])
    assert flag.item() == 0


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("avx2", [False, True])
def test_conversions_equal_torchs_for_every_16_bit_value(dtype, avx2, device, flag, monkeypatch):
    if not avx2:
        monkeypatch.setattr("apex._ops.multi_tensor.table._has_avx2", lambda: False)
    narrow = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    wide = torch.empty_like(narrow, dtype=torch.float32)
    apply(amp_C.multi_tensor_scale, flag, [[narrow], [wide]], 1.0)
    assert_equal(wide, narrow.float())
    ties = (wide[1:] / 2 + wide[:-1] / 2).view(torch.int32)
    values = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    values = torch.cat([values, wide, wide.new_tensor([65519.9, 65520, 3.4e38, 1e-30])])
    rounded = torch.empty_like(values, dtype=dtype)
    apply(amp_C.multi_tensor_scale, flag, [[values], [rounded]], 1.0)
    assert_equal(rounded, values.to(dtype))


@given(size=st.integers(1, 9000), where=st.floats(0, 1), value=st.sampled_from([torch.inf, -torch.inf, torch.nan]))
def test_one_bad_element_sets_the_flag(size, where, value, device, backend, flag):
    x, clean = torch.ones(size, device=device), torch.ones(size, device=device)
    x[round(where * (size - 1))] = value
    out = torch.empty_like(x)
    for function, lists, args, want in [
        (amp_C.multi_tensor_scale, [[x], [out]], [2.0], 1),
        (amp_C.multi_tensor_l2norm, [[clean, x]], [False], 1),
        (amp_C.multi_tensor_l2norm_scale, [[x], [out]], [2.0, False], 1),
        (amp_C.multi_tensor_axpby, [[x], [clean], [out]], [1.0, 1.0, 0], 1),
        (amp_C.multi_tensor_axpby, [[x], [clean], [out]], [1.0, 1.0, 1], 0),
        (amp_C.multi_tensor_axpby, [[clean], [x], [out]], [1.0, 1.0, 0], 0),
        (amp_C.multi_tensor_axpby, [[clean], [x], [out]], [1.0, 1.0, -1], 1),
    ]:
        apply(function, flag.zero_(), lists, *args)
        assert flag.item() == want
    assert out.isfinite().sum() == size - 1


def test_axpby_onto_its_input(device, backend, flag):
    xs, ys = make_params(device, DTYPES), make_params(device, DTYPES[::-1])
    want = [2 * x.double() - 3 * y.double() for x, y in zip(xs, ys, strict=True)]
    apply(amp_C.multi_tensor_axpby, flag, [xs, ys, ys], 2.0, -3.0, -1)
    for y, wanted in zip(ys, want, strict=True):
        assert_near(y, wanted)


@pytest.mark.parametrize("dtypes", [DTYPES, [torch.float32, torch.float64]])
def test_norms(dtypes, device, backend, flag):
    xs = make_params(device, dtypes, [(0,), (), (5, 7), (300_001,), (4096,)])
    each = torch.stack([x.detach().double().norm() for x in xs]).float()
    want = each.norm().reshape(1), each
    close = {"rtol": 1e-6, "atol": 0}
    torch.testing.assert_close(apply(amp_C.multi_tensor_l2norm, flag, [xs], True), want, **close)
    torch.testing.assert_close(apply(amp_C.multi_tensor_l2norm_mp, flag, [xs], None), (want[0], each[:0]), **close)
    unscaled = apply(amp_C.multi_tensor_unscale_l2norm, flag, [xs], torch.tensor([0.5], device=device), True)
    torch.testing.assert_close(unscaled, (want[0] / 2, each / 2), **close)
    ys = [torch.empty_like(x) for x in xs]
    torch.testing.assert_close(apply(amp_C.multi_tensor_l2norm_scale, flag, [xs, ys], 2.0, True), want, **close)
    assert_equal(ys, [x * 2 for x in xs])
    assert flag.item() == 0


def test_each_tensor_has_its_own_dtype(device, backend, flag):
    xs = [torch.tensor([3.0], dtype=torch.bfloat16, device=device), torch.tensor([4.0], device=device)]
    assert [apply(amp_C.multi_tensor_l2norm, flag, [order], False)[0].item() for order in (xs, xs[::-1])] == [5, 5]


def test_empty_lists(flag):
    apply(amp_C.multi_tensor_scale, flag, [[], []], 2.0)
    total, each = apply(amp_C.multi_tensor_l2norm, flag, [[]], True)
    assert (total.tolist(), each.tolist(), total.device) == ([0], [], flag.device)


def test_equal_shapes_pair_by_index_and_others_in_memory_order(device, backend, flag):
    x = torch.arange(6.0, device=device).view(2, 3).t()
    same_shape, flat, gapped = x.new_empty(3, 2), x.new_empty(6), x.new_zeros(12)
    apply(amp_C.multi_tensor_scale, flag, [[x] * 3, [same_shape, flat, gapped[::2]]], 1.0)
    assert_equal(same_shape, x)
    assert flat.tolist() == gapped[::2].tolist() == [0, 1, 2, 3, 4, 5]
    assert not gapped[1::2].any()


@pytest.mark.gpu
def test_a_flag_on_another_device():
    for place, flag_place in [("cpu", "cuda"), ("cuda", "cpu")]:
        flag = torch.zeros(1, dtype=torch.int32, device=flag_place)
        apply(amp_C.multi_tensor_l2norm, flag, [[torch.tensor([torch.nan], device=place)]], False)
        assert flag.item() == 1


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: [[x, x]], RuntimeError, "holds 1 lists; pass 2"),
        (lambda x: [[x, x], [x]], RuntimeError, r"lengths \[2, 1\]"),
        (lambda x: [[x, x[:2]], [x, x]], RuntimeError, r"tensor 1 of list 0 has shape \(2,\), beside .* \(4,\)"),
        (lambda x: [[x, x], [x, x.int()]], RuntimeError, "tensor 1 of list 1 has dtype torch.int32"),
        (lambda x: [[x, x], [x, x.short()]], RuntimeError, "tensor 1 of list 1 has dtype torch.int16"),
        (lambda x: [[x, x.to("meta")], [x, x]], RuntimeError, "tensor 1 of list 0 is on meta"),
        (lambda x: [[x, x.to("meta")]] * 2, RuntimeError, "one call per device"),
        (lambda x: [[x, x.to_sparse()], [x, x]], RuntimeError, "tensor 1 of list 0 is sparse"),
        (lambda x: [[x, None], [x, x]], TypeError, "tensor 1 of list 0 is a NoneType"),
    ],
)
def test_bad_lists_change_nothing(spoil, error, message, device, backend, flag):
    x = torch.ones(4, device=device)
    with pytest.raises(error, match=message):
        apply(amp_C.multi_tensor_scale, flag, spoil(x), 2.0)
    assert x.tolist() == [1] * 4


def test_bad_flags_and_scalars(device, backend, flag):
    xs = [torch.ones(4, device=device) for _ in range(2)]
    with pytest.raises(RuntimeError, match=r"noop_flag has shape \(0,\)"):
        apply(amp_C.multi_tensor_scale, flag.new_empty(0), [xs, xs], 2.0)
    for count in (0, 2, 3):
        with pytest.raises(RuntimeError, match=f"scale has {count} elements"):
            apply(amp_C.multi_tensor_scale, flag, [xs, xs], xs[0].new_ones(count))
    with pytest.raises(RuntimeError, match="'2'"):
        apply(amp_C.multi_tensor_scale, flag, [xs, xs], "2")


def test_a_call_inside_a_compiled_region(device, flag):
    @torch.compile(backend="aot_eager")
    def norm_of_double(x):
        return apply(amp_C.multi_tensor_l2norm, flag, [[x * 2]], False)[0] + 1

    assert norm_of_double(torch.tensor([3.0, 4.0], device=device)).item() == 11


@pytest.mark.gpu
@pytest.mark.huge
def test_scale_past_two_to_the_31_elements():
    x = torch.ones(2**31 + 4099, dtype=torch.bfloat16, device="cuda")
    flag = torch.zeros(1, dtype=torch.int32, device="cuda")
    apply(amp_C.multi_tensor_scale, flag, [[x[1:]], [x[1:]]], 3.0)
    assert (x[0].item(), x[1:].min().item(), x.max().item()) == (1, 3, 3)


def test_scale_hysteresis(device):
    scale = torch.tensor([8.0], device=device)
    growth, patience = (torch.tensor([value], dtype=torch.int32, device=device) for value in (0, 2))
    seen = []
    for overflow in [1, 1, 1, 0, 1, 0, 0, 0]:
        found = torch.tensor([float(overflow)], device=device)
        with no_host_sync(device):
            assert amp_C.update_scale_hysteresis(scale, growth, patience, found, 4.0, 0.5, 2, 2) is scale
        seen.append(scale.item())
    assert seen == [8, 4, 2, 2, 2, 2, 8, 8]
    amp_C.update_scale_hysteresis(scale.fill_(2.0**127), growth, patience, found, 4.0, 0.5, 2, 2)
    assert (scale.item(), growth.item()) == (2.0**127, 0)


def test_flatten_and_unflatten(device):
    tensors = [torch.randn(3, 2, device=device).t(), torch.empty(0, 2, device=device), torch.randn((), device=device)]
    flat = apex_C.flatten(tensors)
    assert_equal(flat, torch._utils._flatten_dense_tensors(tensors))
    views = apex_C.unflatten(flat, tensors)
    assert_equal(views, tensors)
    assert views[0].data_ptr() == apex_C.flatten([flat]).data_ptr() == flat.data_ptr()
    with pytest.raises(RuntimeError, match=r"shape \(6,\); pass a 1-D tensor of 7"):
        apex_C.unflatten(flat[1:], tensors)
