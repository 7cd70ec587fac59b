"""Master weights, remainders, stochastic rounding and bf16 moments."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex import _native
from apex.optimizers import FusedAdam, FusedMixedPrecisionLamb, FusedSGD
from tests.optimizers.table import assert_equal, clones, every_class, make_params, random_grads, take_step, with_masters


def beside_fp32(entry, params, **options):
    """Steps `params`, and fp32 copies of them, on the same gradients."""
    wide = [param.detach().float().clone() for param in params]
    optimizer, wide_optimizer = entry.build(params, **options), entry.build(wide)
    for _ in range(4):
        grads = random_grads(params)
        take_step(optimizer, grads)
        take_step(wide_optimizer, [grad.float() for grad in grads])
    return optimizer, wide


@every_class
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_masters_train_exactly_as_fp32(entry, dtype, device, backend):
    params = make_params(device, (dtype, dtype, torch.float32))
    optimizer, wide = beside_fp32(entry, params, **with_masters(entry, dtype))
    assert_equal([optimizer.state[param].get("master_param", param) for param in params], wide)
    assert_equal(params, [want.to(param.dtype) for param, want in zip(params, wide, strict=True)])


@every_class
def test_remainders_hold_the_fp32_value_exactly(entry, device, backend):
    params = make_params(device, (torch.bfloat16, torch.bfloat16, torch.float32))
    optimizer, wide = beside_fp32(entry, params, bf16_mode="remainder")
    for param, want in zip(params, wide, strict=True):
        remainder = optimizer.state[param].get("param_remainder", 0)
        assert_equal(param.detach().float().view(torch.int32) + remainder, want.view(torch.int32))
        assert ((param - want).abs() <= (want.to(param.dtype) - want).abs()).all()


def test_small_steps_reach_a_bf16_parameter_through_its_master(device, backend):
    param = torch.ones(1, dtype=torch.bfloat16, device=device)
    optimizer = FusedAdam([param], lr=1e-4, capturable=True, master_weights=True)
    for _ in range(100):
        take_step(optimizer, [torch.ones_like(param)])
    assert optimizer.param_groups_master[0]["params"][0].item() == pytest.approx(0.99, abs=1e-5)
    assert param.item() == 0.98828125


def test_masters_are_taken_late_and_listed_by_group(device):
    half, full = torch.zeros(2, dtype=torch.float16, device=device), torch.zeros(2, device=device)
    adam = FusedAdam([{"params": [half, full]}, {"params": []}], master_weights=True)
    lamb = FusedMixedPrecisionLamb([half, full], reduced_precision_dtype=torch.float16)
    half.fill_(3)
    (master, own), none = (group["params"] for group in adam.param_groups_master)
    assert (master.dtype, master.tolist(), none) == (torch.float32, [3, 3], [])
    assert own is full
    assert_equal(lamb.param_groups_full_precision, [{"params": [master, None]}])
    assert FusedAdam([half]).param_groups_master == [{"params": [None]}]


@pytest.mark.parametrize("mode", ["remainder", "stochastic"])
def test_special_values_survive_rounding(mode, device, backend):
    values = [torch.nan, torch.inf, -torch.inf, 0.0, 1.0]
    param = torch.zeros(5, dtype=torch.bfloat16, device=device)
    take_step(FusedSGD([param], lr=1.0, bf16_mode=mode), [-param.new_tensor(values)])
    assert_equal(param, param.new_tensor(values))


def test_zeroing_a_weight_beside_its_remainder(device, backend):
    param = torch.ones(2, dtype=torch.bfloat16, device=device)
    optimizer = FusedSGD([param], lr=1e-4, bf16_mode="remainder")
    take_step(optimizer, [param.new_tensor([1, -1])])
    param.zero_()
    take_step(optimizer, [torch.zeros_like(param)])
    assert param.tolist() == [0, 0]


@given(fraction=st.floats(0.02, 0.98), sign=st.sampled_from([1, -1]), seed=st.integers(-(2**63), 2**63))
def test_stochastic_rounding_is_unbiased(fraction, sign, seed, device, backend):
    param = torch.full((40_000,), sign, dtype=torch.bfloat16, device=device)
    take_step(FusedSGD([param], lr=fraction / 128, bf16_mode="stochastic", seed=seed), [-param])
    moved = (param.abs().float() - 1) * 128
    assert set(moved.tolist()) == {0, 1}
    assert moved.mean().item() == pytest.approx(fraction, abs=0.0125)  # five standard deviations


def stochastic_rounds(device, seed, steps=2):
    """Which elements each step rounds up, from exactly halfway, in two tensors."""
    params = [torch.ones(50, 60, dtype=torch.bfloat16, device=device).t() for _ in range(2)]
    optimizer, rounds = FusedSGD(params, lr=1 / 256, bf16_mode="stochastic", seed=seed), []
    for _ in range(steps):
        take_step(optimizer, [-param.fill_(1) for param in params])
        rounds += [(param > 1).flatten().cpu() for param in params]
    return torch.stack(rounds)


def test_stochastic_rounding_is_independent_across_steps_tensors_and_seeds(device, backend):
    rounds = torch.cat([stochastic_rounds(device, seed) for seed in (0, 1)]).float()
    assert (torch.corrcoef(rounds) - torch.eye(8)).abs().max() < 0.08


def test_replicas_round_alike_whatever_their_device_and_generator(device, backend, monkeypatch):
    rounds = stochastic_rounds(device, seed=7)
    torch.manual_seed(123)
    monkeypatch.setattr(_native, "serves", lambda device: False)
    assert_equal(stochastic_rounds("cpu", seed=7), rounds)


@pytest.mark.parametrize(("mode", "want"), [("nearest", 1.0), ("remainder", 0.9), ("stochastic", 0.9)])
def test_updates_below_bf16s_resolution_add_up(mode, want, device, backend):
    param = torch.ones(2000, dtype=torch.bfloat16, device=device)
    optimizer = FusedAdam([param], lr=1e-3, bf16_mode=mode)
    for _ in range(100):
        take_step(optimizer, [torch.ones_like(param)])
    assert param.float().mean().item() == pytest.approx(want, abs=2e-3)


def test_bf16_modes_leave_other_dtypes_alone(device, backend):
    params = make_params(device, (torch.float16, torch.float32))
    grads = random_grads(params)
    results = {mode: clones(params) for mode in ("nearest", "remainder", "stochastic")}
    for mode, tensors in results.items():
        take_step(FusedAdam(tensors, bf16_mode=mode), grads)
        assert_equal(tensors, results["nearest"])


def test_groups_round_independently(device):
    params = [torch.ones(3000, dtype=torch.bfloat16, device=device) for _ in range(2)]
    optimizer = FusedSGD([{"params": [param]} for param in params], lr=1 / 256, bf16_mode="stochastic")
    take_step(optimizer, [-param for param in params])
    assert (params[0] == params[1]).float().mean().item() == pytest.approx(0.5, abs=0.05)


def moments_of(optimizer, param):
    return [optimizer.state[param][key] for key in ("exp_avg", "exp_avg_sq")]


@pytest.mark.parametrize("options", [{}, {"master_weights": True}, {"bf16_mode": "remainder"}])
def test_bf16_moments_change_only_what_is_stored(options, device, backend):
    narrow = make_params(device, (torch.bfloat16, torch.float16, torch.float32))
    wide, grads = clones(narrow), random_grads(narrow)
    ours, usual = FusedAdam(narrow, moment_dtype=torch.bfloat16, **options), FusedAdam(wide, **options)
    for optimizer in (ours, usual):
        take_step(optimizer, grads)
    assert_equal(narrow, wide)
    for param, twin in zip(narrow, wide, strict=True):
        for moment, exact in zip(moments_of(ours, param), moments_of(usual, twin), strict=True):
            assert moment.dtype == torch.bfloat16
            torch.testing.assert_close(moment.float(), exact, rtol=2**-7, atol=0)


def test_bf16_moments_decay_where_rounding_to_nearest_would_hold_them(device, backend):
    param = torch.zeros(5000, device=device)
    optimizer = FusedAdam([param], betas=(0.999, 0.999), moment_dtype=torch.bfloat16)
    take_step(optimizer, [torch.full_like(param, 1000**0.5)])
    for _ in range(100):
        take_step(optimizer, [torch.zeros_like(param)])
    moments = torch.stack(moments_of(optimizer, param)).float()
    assert moments.mean(1).tolist() == pytest.approx([0.999**100 / 1000**0.5, 0.999**100], rel=2e-3)
    assert torch.corrcoef(moments)[0, 1].abs() < 0.06


def test_replicas_round_their_moments_alike(device, backend, monkeypatch):
    def moments(device, seed):
        param = torch.ones(50, 60, dtype=torch.bfloat16, device=device).t()
        optimizer = FusedAdam([param], betas=(127 / 256, 127 / 256), moment_dtype=torch.bfloat16, seed=seed)
        take_step(optimizer, [torch.full_like(param, 3)])
        return torch.stack(moments_of(optimizer, param)).cpu()

    ours = moments(device, seed=7)
    assert not torch.equal(moments(device, seed=8), ours)
    monkeypatch.setattr(_native, "serves", lambda device: False)
    assert_equal(moments("cpu", seed=7), ours)


@pytest.mark.parametrize("source", [FusedAdam, torch.optim.AdamW])
@pytest.mark.parametrize(("dtype", "kept"), [(torch.float32, torch.bfloat16), (torch.float64, torch.float64)])
def test_a_checkpoints_moments_take_the_dtype_that_was_asked_for(source, dtype, kept, device):
    param = torch.ones(9, dtype=dtype, device=device)
    earlier, optimizer = source([param]), FusedAdam([param], moment_dtype=torch.bfloat16)
    take_step(earlier, [torch.randn_like(param)])
    optimizer.load_state_dict(copy.deepcopy(earlier.state_dict()))
    assert_equal(moments_of(optimizer, param), [moment.to(kept) for moment in moments_of(earlier, param)])
    take_step(optimizer, [torch.randn_like(param)])
    assert copy.deepcopy(optimizer).moment_dtype == torch.bfloat16

    usual = FusedAdam([param])
    usual.load_state_dict(optimizer.state_dict())
    assert_equal(moments_of(usual, param), [moment.to(dtype) for moment in moments_of(optimizer, param)])


@pytest.mark.parametrize("options", [{"moment_dtype": torch.bfloat16}, {"bf16_mode": "stochastic"}])
def test_groups_keep_their_own_seeds_when_a_checkpoint_has_none(options):
    params = [torch.ones(1), torch.ones(1)]
    earlier, optimizer = (FusedAdam([{"params": [param]} for param in params], **given) for given in ({}, options))
    optimizer.load_state_dict(earlier.state_dict())
    assert len({group["rounding_seed"] for group in optimizer.param_groups}) == 2


def test_fp16_moments_are_refused():
    with pytest.raises(ValueError, match=r"moment_dtype is torch.float16; choose torch.float32 or torch.bfloat16"):
        FusedAdam([torch.ones(1)], moment_dtype=torch.float16)


@pytest.mark.gpu
def test_large_16_bit_tensors_whose_blocks_take_several_tiles():
    sizes = [70_000_003, 5, 16_385]
    ours, expected = ([torch.ones(size, dtype=torch.bfloat16, device="cuda") for size in sizes] for _ in range(2))
    grads = [torch.randn_like(param) for param in ours]
    take_step(FusedSGD(ours, lr=0.5), grads)
    for param, grad in zip(expected, grads, strict=True):
        param.add_(grad, alpha=-0.5)
    assert_equal(ours, expected)
