"""Each optimizer against its float64 formula, across dtypes, layouts and sizes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex._ops.multi_tensor import table
from apex.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedSGD
from tests.optimizers.table import (
    ADAM,
    FAMILIES,
    assert_equal,
    assert_follows,
    clones,
    every_class,
    every_setting,
    make_params,
    random_grads,
    take_step,
)
from tests.reference.optimizers import assert_near

ALL_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def run_beside_reference(entry, params, grads_at=lambda step, grads: grads, steps=3):
    optimizer, model = entry.build(params), entry.build_reference(params)
    for step in range(steps):
        grads = grads_at(step, random_grads(params))
        take_step(optimizer, grads)
        model.step(grads)
    assert_follows(params, model)
    return optimizer


@every_setting
def test_fp32_follows_the_formula(entry, device, backend):
    run_beside_reference(entry, make_params(device))


@every_class
@pytest.mark.parametrize("dtypes", [ALL_DTYPES[:3], ALL_DTYPES[::-1], ALL_DTYPES[3:]], ids=["kernel", "all", "float64"])
def test_dtypes_mix_in_a_group(entry, dtypes, device, backend):
    params = make_params(device, dtypes)
    options = {"lr": 1 / 16}  # exact also where the rate is kept in fp32
    if ALL_DTYPES[3] in dtypes and len(dtypes) > 1 and "max_grad_norm" in entry.build(params).defaults:
        options["max_grad_norm"] = None  # the joint norm is only as exact as its fp32 parts
    run_beside_reference(entry._replace(options=entry.options | options), params)


@every_class
def test_gradients_that_come_late_or_sometimes(entry, device, backend):
    def drop_some(step, grads):
        return [None if (at + step) % 3 == 0 or step == 2 else grad for at, grad in enumerate(grads)]

    run_beside_reference(entry, make_params(device), drop_some, steps=5)


LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "reversed": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "gapped": lambda x: torch.stack([x, x], dim=-1)[..., 0],
}


@every_class
@pytest.mark.parametrize("param_layout", LAYOUTS)
def test_any_layout_of_parameter_and_gradient(entry, param_layout, device, backend):
    params = [LAYOUTS[param_layout](torch.randn(6, 5, 9, 11, device=device)).requires_grad_() for _ in LAYOUTS]
    strides = [param.stride() for param in params]
    optimizer, model = entry.build(params), entry.build_reference(params)
    for _ in range(2):
        for param, layout in zip(params, LAYOUTS.values(), strict=True):
            param.grad = layout(torch.randn(param.shape, device=device))
        model.step([param.grad for param in params])
        optimizer.step()
    assert_follows(params, model)
    assert [param.stride() for param in params] == strides


def test_state_in_another_layout_and_an_expanded_gradient(device, backend):
    param = torch.randn(7, 5, device=device, requires_grad=True)
    optimizer, model = ADAM[0].build([param]), ADAM[0].build_reference([param])
    mean = torch.zeros(5, 7, device=device).t()
    optimizer.state[param] = {"exp_avg": mean, "exp_avg_sq": torch.zeros(35, device=device)}
    param.grad = torch.randn(5, device=device).expand(7, 5)
    optimizer.step()
    model.step([param.grad])
    assert_follows([param], model)
    assert_near(mean, model.state[0]["m"])


@given(
    entry=st.sampled_from([entry for family in FAMILIES for entry in family]),
    pieces=st.lists(st.tuples(st.integers(0, 9000), st.integers(1, 8)), min_size=1, max_size=5),
    dtype=st.sampled_from(ALL_DTYPES[:3]),
)
def test_views_of_one_buffer_leave_their_neighbours_alone(entry, pieces, dtype, device, backend):
    torch.manual_seed(0)
    buffer = torch.randn(sum(map(sum, pieces)) + 8).to(device, dtype)
    is_gap, params, start = torch.ones_like(buffer, dtype=torch.bool), [], 0
    for size, gap in pieces:
        start += gap
        params.append(buffer[start : start + size])
        is_gap[start : start + size] = False
        start += size
    gaps = buffer[is_gap]
    run_beside_reference(entry, params, steps=1)
    assert_equal(buffer[is_gap], gaps)


@pytest.mark.parametrize("empty_at", [0, 1, 511, 512, 513, 1023, 1024, 1099])
def test_an_empty_tensor_among_many(empty_at, device):
    params = [torch.ones(0 if at == empty_at else 4, device=device) for at in range(1100)]
    take_step(FusedAdam(params, lr=0.1), [torch.ones_like(param) for param in params])
    assert_near(torch.cat(params), torch.full((4 * 1099,), 0.9))


@every_class
def test_per_tensor_values_past_one_launch(entry, device):
    run_beside_reference(entry, make_params(device, shapes=[(at % 7,) for at in range(600)]), steps=2)


@every_class
def test_a_tensor_that_several_threads_share(entry, device):
    run_beside_reference(entry, make_params(device, shapes=[(150_001,), (3,)]), steps=2)


@pytest.mark.parametrize(
    ("ours", "torchs", "options"),
    [
        (FusedAdam, torch.optim.AdamW, {"weight_decay": 0.1}),
        (FusedSGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
        (FusedAdagrad, torch.optim.Adagrad, {"weight_decay": 0.1, "eps": 0.01}),
    ],
)
def test_equals_torch_under_a_scheduler(ours, torchs, options, device, backend):
    params = make_params(device)
    twins = clones(params)
    optimizers = [ours(params, lr=0.05, **options), torchs(twins, lr=0.05, **options)]
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5) for optimizer in optimizers]
    for _ in range(5):
        grads = random_grads(params)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            take_step(optimizer, grads)
            scheduler.step()
    torch.testing.assert_close(params, twins)


@every_class
@pytest.mark.parametrize("switch", ["_can_borrow_handles", "_has_avx2"])
def test_every_native_route_gives_the_same_bits(entry, switch, device, monkeypatch):
    params = make_params(device, ALL_DTYPES[:3])
    twins, grads = clones(params), random_grads(params)
    take_step(entry.build(params), grads)
    monkeypatch.setattr(table, switch, lambda: False)
    take_step(entry.build(twins), grads)
    assert_equal(params, twins)


@every_class
def test_results_do_not_depend_on_the_thread_count(entry):
    params = make_params("cpu", shapes=[(200_000,), (70_000,)])
    twins, grads, threads = clones(params), random_grads(params), torch.get_num_threads()
    try:
        for count, tensors in [(1, params), (3, twins)]:
            torch.set_num_threads(count)
            take_step(entry.build(tensors, max_grad_norm=1.0), grads)
    finally:
        torch.set_num_threads(threads)
    assert_equal(params, twins)


@pytest.mark.gpu
@every_class
@pytest.mark.parametrize("first", ["cpu", "cuda"])
def test_devices_mix_in_a_group(entry, first):
    places = [first, "cpu", "cuda", "cuda", "cpu", f"cuda:{torch.cuda.device_count() - 1}", "cuda"]
    params = [param.detach().to(place) for param, place in zip(make_params("cpu"), places, strict=True)]
    run_beside_reference(entry._replace(options={**entry.options, "max_grad_norm": 2.0}), params)


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB])
def test_more_than_two_to_the_31_elements(kind):
    param = torch.ones(2**31 + 1, dtype=torch.float16, device="cuda")
    param.grad = torch.ones_like(param)
    optimizer = kind([param], lr=0.1, max_grad_norm=1e9)
    optimizer.step()
    assert param.min() == param.max() == torch.tensor(0.9, dtype=torch.float16)
    assert optimizer.grad_norm.item() == pytest.approx(2**15.5, rel=1e-5)
    del param, optimizer
    torch.cuda.empty_cache()
