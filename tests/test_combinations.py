"""Every optimizer, under every kind of loss scaling and every wrapper, follows float64 or is refused at once."""

import contextlib
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex import amp, fp16_utils, optimizers, parallel
from apex.contrib.optimizers import DistributedFusedAdam, DistributedFusedLAMB
from tests.contrib.optimizers.support import assert_same_on_all_ranks, draw_grads
from tests.reference import optimizers as reference

RULE = {"lr": 0.05, "weight_decay": 0.1, "eps": 0.5}  # with this eps, a gradient's size matters
LAMB = {**RULE, "max_grad_norm": 1.0}
OPTIMIZERS = {
    "torch's AdamW": (torch.optim.AdamW, reference.Adam, RULE),
    "FusedAdam": (optimizers.FusedAdam, reference.Adam, RULE),
    "FusedLAMB": (optimizers.FusedLAMB, reference.Lamb, LAMB),
    "FusedSGD": (optimizers.FusedSGD, reference.Sgd, {"lr": 0.05, "momentum": 0.9}),
    "sharded Adam": (DistributedFusedAdam, reference.Adam, RULE),
    "sharded Adam, buffer": (
        functools.partial(DistributedFusedAdam, contiguous_grad_buffer=True),
        reference.Adam,
        RULE,
    ),
    "sharded LAMB": (DistributedFusedLAMB, reference.Lamb, LAMB),
}
WRAPPERS = {
    "none": lambda model: model,
    "apex's DDP": functools.partial(parallel.DistributedDataParallel, message_size=1),
    "apex's DDP, views": functools.partial(parallel.DistributedDataParallel, retain_allreduce_buffers=True),
    "torch's DDP": nn.parallel.DistributedDataParallel,
    "torch's DDP, views": functools.partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True),
}
LEVELS = ("O0", "O1", "O2", "O3")
SCALINGS = ("none", *LEVELS, "FP16_Optimizer", "GradScaler", "GradScaler, unscale_", "GradScaler, hook")
IN_FP16 = ("O2", "O3", "FP16_Optimizer")
SKIPS_OVERFLOWS = ("O1", "O2", "FP16_Optimizer", "GradScaler", "GradScaler, unscale_", "GradScaler, hook")
REFUSED_IF_SHARDED = ("O1", "O2", "FP16_Optimizer")


class Model(nn.Module):
    """Its inputs are its gradients."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.randint(-8, 9, shape) / 8) for shape in [(3, 5), (3,)])

    def forward(self, grads):
        return sum((param * grad).float().sum() for param, grad in zip(self.parameters(), grads, strict=True))


@contextlib.contextmanager
def accumulating(model):
    if isinstance(model, parallel.DistributedDataParallel):
        model.disable_allreduce()
        yield
        model.enable_allreduce()
    else:
        with getattr(model, "no_sync", contextlib.nullcontext)():
            yield


def train(device, name, scaling, wrapper):
    kind, rule, options = OPTIMIZERS[name]
    model = Model().to(device, torch.float16 if scaling == "FP16_Optimizer" else torch.float32)
    params = list(model.parameters())
    optimizer, expected = kind(params, **options), rule(params, **options)
    scaler = torch.amp.GradScaler(device.type, init_scale=8.0, enabled=scaling.startswith("GradScaler"))
    is_refused = name.startswith("sharded") and scaling in REFUSED_IF_SHARDED
    with pytest.raises(RuntimeError, match="GradScaler") if is_refused else contextlib.nullcontext():
        if scaling in LEVELS:
            amp.initialize(model, optimizer, opt_level=scaling, max_loss_scale=8.0, verbosity=0)
        elif scaling == "FP16_Optimizer":
            optimizer = fp16_utils.FP16_Optimizer(optimizer, 1.0, True, {"init_scale": 8.0}, verbose=False)
        elif scaling == "GradScaler, hook":
            optimizer.register_step_pre_hook(lambda *_: None)
    if is_refused:
        assert scaling == "FP16_Optimizer" or model.weight.dtype == torch.float32
        return
    model = WRAPPERS[wrapper](model)

    def backward(grads, is_last):
        loss = model(grads)
        if scaling in LEVELS:
            with amp.scale_loss(loss, optimizer, delay_unscale=not is_last) as scaled:
                scaled.backward()
        elif scaling == "FP16_Optimizer":
            optimizer.backward(loss, update_master_grads=is_last)
        else:
            scaler.scale(loss).backward()

    for step in range(3):
        (first, first_mean), (second, second_mean) = draw_grads(params), draw_grads(params)
        overflows = step == 1 and scaling in SKIPS_OVERFLOWS
        if overflows and dist.get_rank() == 1:
            first[1][0] = torch.inf
        (model if step == 2 else optimizer).zero_grad()
        with accumulating(model):
            backward(first, False)
        backward(second, True)
        if scaling == "GradScaler, unscale_":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if not overflows:
            expected.step([a + b for a, b in zip(first_mean, second_mean, strict=True)])
    got = [param.detach().cpu().double() for param in params]
    torch.testing.assert_close(got, expected.params, rtol=0, atol=3e-3 if scaling in IN_FP16 else 1e-5)
    assert_same_on_all_ranks(params)
    assert scaler.get_scale() == (4 if scaler.is_enabled() else 1)


def train_every_way(device, wrapper):
    for name, scaling in itertools.product(OPTIMIZERS, SCALINGS):
        if wrapper == "none" and not name.startswith("sharded"):
            continue  # nothing would average its gradients
        try:
            train(device, name, scaling, wrapper)
        except BaseException as error:
            raise AssertionError(f"{name} under {scaling}") from error
        finally:
            amp.initialize(nn.Identity(), opt_level="O0", verbosity=0)  # ends O1's casts in this worker


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_it_follows_float64_or_is_refused(processes, device, wrapper):
    processes.run(2, train_every_way, device, wrapper)
