"""Every optimizer with settings that reach each branch of its rule, and the helpers that step them."""

import contextlib
from typing import NamedTuple

import pytest
import torch

from apex import optimizers
from tests.reference import optimizers as reference

# Around the tile sizes of both drivers, with an empty tensor and a 0-dim one.
SHAPES = [(3, 5), (0,), (), (33,), (2, 1025), (5, 1000), (1,)]


class Entry(NamedTuple):
    kind: type
    reference: type
    options: dict

    def build(self, params, **options):
        return self.kind(params, **{"lr": 0.05, **self.options, **options})

    def build_reference(self, params, **options):
        return self.reference(params, **{"lr": 0.05, **self.options, **options})


def entries(kind, model, *variations):
    return [Entry(kind, model, options) for options in variations]


ADAM = entries(
    optimizers.FusedAdam,
    reference.Adam,
    {"weight_decay": 0.1},
    {"weight_decay": 0.1, "adam_w_mode": False, "eps": 0.01},
    {"bias_correction": False, "betas": (0.0, 0.5)},
)
SGD = entries(
    optimizers.FusedSGD,
    reference.Sgd,
    {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "wd_after_momentum": True},
    {"dampening": 0.3},
)
ADAGRAD = entries(
    optimizers.FusedAdagrad,
    reference.Adagrad,
    {"weight_decay": 0.1, "eps": 0.01},
    {"weight_decay": 0.1, "adagrad_w_mode": True},
)
LAMB = entries(
    optimizers.FusedLAMB,
    reference.Lamb,
    {},
    {"weight_decay": 0, "max_grad_norm": None},
    {"weight_decay": 0, "use_nvlamb": True, "grad_averaging": False},
    {"adam_w_mode": False, "bias_correction": False, "max_grad_norm": 1e6, "eps": 0.01},
)
MIXED_LAMB = entries(optimizers.FusedMixedPrecisionLamb, reference.Lamb, {})
NOVOGRAD = entries(
    optimizers.FusedNovoGrad,
    reference.NovoGrad,
    {"weight_decay": 0.1},
    {"weight_decay": 0.1, "reg_inside_moment": True, "norm_type": 0},
    {"init_zero": True, "grad_averaging": False, "bias_correction": False, "betas": (0.5, 0.5)},
)
FAMILIES = [ADAM, SGD, ADAGRAD, LAMB, MIXED_LAMB, NOVOGRAD]


def _over(chosen):
    return pytest.mark.parametrize("entry", chosen, ids=lambda entry: entry.kind.__name__)


every_setting = _over([entry for family in FAMILIES for entry in family])
every_class = _over([family[0] for family in FAMILIES])


def make_params(device, dtypes=(torch.float32,), shapes=SHAPES):
    return [torch.randn(shape).to(device, dtypes[at % len(dtypes)]).requires_grad_() for at, shape in enumerate(shapes)]


def clones(params):
    return [param.detach().clone().requires_grad_() for param in params]


def random_grads(params):
    return [torch.randn(param.shape).to(param) for param in params]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_grads(optimizer, grads):
    for param, grad in zip(params_of(optimizer), grads, strict=True):
        param.grad = None if grad is None else grad.clone()


def take_step(optimizer, grads):
    set_grads(optimizer, grads)
    optimizer.step()


def with_masters(entry, dtype):
    is_mixed = entry.kind is optimizers.FusedMixedPrecisionLamb
    return {"reduced_precision_dtype": dtype} if is_mixed else {"master_weights": True}


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def assert_follows(params, model, tolerance=None):
    for param, want in zip(params, model.params, strict=True):
        reference.assert_near(param, want, tolerance)


@contextlib.contextmanager
def no_host_sync(device):
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
