"""DistributedFusedLAMB, against one process in float64."""

import pytest
import torch
import torch.distributed as dist

from apex.contrib.optimizers import DistributedFusedLAMB
from tests.contrib.optimizers import support
from tests.contrib.optimizers.support import awkward_params, backward, draw_grads, train
from tests.optimizers.table import assert_equal, assert_follows, clones, make_params
from tests.processes import rank_device
from tests.reference import optimizers as reference

RULE = {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": 1.0}
VARIATIONS = [
    {},
    {"weight_decay": 0, "max_grad_norm": 0},
    {"weight_decay": 0, "use_nvlamb": True, "grad_averaging": False},
    {"adam_w_mode": False, "bias_correction": False, "max_grad_norm": 1e6},
]


def follow_reference(device, backend):
    with support.on_backend(backend):
        for options, steps in zip(VARIATIONS, [20 if backend == "native" else 2, 2, 2, 2], strict=True):
            params = awkward_params(device, [torch.float32, torch.float16])
            model = reference.Lamb(params, **RULE | options)
            train(DistributedFusedLAMB(params, **RULE | options), params, steps, model)
            assert_follows(params, model)
            support.assert_same_on_all_ranks(params)


@pytest.mark.parametrize("ranks", [1, 2])
def test_equals_one_process_on_the_mean_gradient(processes, device, backend, ranks):
    processes.run(ranks, follow_reference, device, backend)


def test_equals_one_process_on_four_ranks(processes, device):
    processes.run(4, follow_reference, device, "native")


def drive_as_upstreams_callers_do(device):
    decayed, plain = make_params(device), make_params(device)
    params, rule = decayed + plain, RULE | {"max_grad_norm": 0}
    models = reference.Lamb(decayed, **rule), reference.Lamb(plain, **rule | {"weight_decay": 0})
    optimizer = DistributedFusedLAMB([{"params": decayed}, {"params": plain, "weight_decay": 0}], **rule)
    optimizer.set_global_scale(torch.full((1,), 4.0, device=device))
    assert (optimizer.global_scale.item(), optimizer._lr.item()) == pytest.approx((4, 0.05))
    for step, rate in enumerate([0.05, 0.02, 0.01]):
        if step == 1:
            optimizer._lr.fill_(rate)
        if step == 2:
            optimizer._lr = torch.tensor(rate, device=device)
        (first, first_mean), (second, second_mean) = draw_grads(params), draw_grads(params)
        optimizer._lazy_init_stage1()
        optimizer.set_is_accumulation_step(True)
        backward(params, first, lambda loss: 4 * loss)
        assert_equal(params[0].grad, 4 * first[0])
        optimizer.set_is_accumulation_step(False)
        optimizer.set_last_step(step == 2)
        backward(params, second, lambda loss: 4 * loss)
        optimizer._lazy_init_stage2()
        optimizer.complete_reductions()
        mean = [a + b for a, b in zip(first_mean, second_mean, strict=True)]
        reference.assert_near(optimizer.L2_grad_norm, 4 * torch.nn.utils.get_total_norm(mean))
        optimizer.step()  # and no zero_grad
        for model, grads in zip(models, (mean[: len(decayed)], mean[len(decayed) :]), strict=True):
            model.options["lr"] = rate
            model.step(grads)
    assert_follows(decayed, models[0])
    assert_follows(plain, models[1])


@pytest.mark.parametrize("ranks", [1, 2])
def test_scale_rate_and_accumulation(processes, device, ranks):
    processes.run(ranks, drive_as_upstreams_callers_do, device)


def overflow_on_one_rank(device, clip_after_ar):
    params = make_params(device)
    model = reference.Lamb(params, **RULE | {"max_grad_norm": clip_after_ar})
    optimizer = DistributedFusedLAMB(params, **RULE, clip_after_ar=clip_after_ar)
    scaler = torch.amp.GradScaler(device.type, init_scale=8.0)
    for overflows in (True, False, True, False):
        every = [[torch.randn(param.shape) * size for param in params] for size in (1.0, 0.001)]
        own, before = [grad.to(device, copy=True) for grad in every[dist.get_rank()]], clones(params)
        if overflows and dist.get_rank() == 1:
            own[0][0, 0] = torch.inf
        backward(params, own, scaler.scale)
        optimizer.complete_reductions()
        scaler.step(optimizer)
        scaler.update()
        if overflows:
            assert_equal(params, before)
        else:
            factor = 1 if clip_after_ar else 1 / torch.nn.utils.get_total_norm(every[0])  # the other is below the limit
            model.step([(a * factor + b) / 2 for a, b in zip(*every, strict=True)])
    assert_follows(params, model)
    assert (scaler.get_scale(), optimizer.state_dict()["step"].item()) == (2.0, 2)


@pytest.mark.parametrize("clip_after_ar", [True, False])
def test_clipping_and_an_overflow_on_one_rank(processes, device, clip_after_ar):
    processes.run(2, overflow_on_one_rank, device, clip_after_ar)


def refuse_bad_input():
    params = make_params(rank_device())
    with pytest.raises(ValueError, match="max_grad_norm is -1"):
        DistributedFusedLAMB(params, max_grad_norm=-1)
    optimizer = DistributedFusedLAMB(params)
    with pytest.raises(ValueError, match="global_scale is 0"):
        optimizer.set_global_scale(0)
    with pytest.raises(ValueError, match="lr has shape"):
        optimizer._lr = torch.ones(2)


def test_bad_input_is_refused(processes):
    processes.run(1, refuse_bad_input)
