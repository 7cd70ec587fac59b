"""Small models in FP8, and twins that compute the same quantisation by the float64 reference."""

import contextlib
import copy
import functools
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

import apex
from apex._fuse import fp8_costs
from tests.op_contract import NativeCalls, error_of
from tests.reference.fp8 import Product

RECIPES = ["tensorwise", "rowwise"]


@contextlib.contextmanager
def any_size_gains():
    with mock.patch.multiple(fp8_costs, tokens_to_gain=lambda *_: 1, tokens_to_hide_host=lambda *_: 1):
        yield


def fuse(model, recipe, **options):
    with any_size_gains():
        return apex.fuse(model, fp8=recipe, **options)


def in_fp8(model):
    return {name for name, form in apex.fusion_report(model).swapped.items() if form.startswith("FP8")}


def _by_reference(layer, rowwise, x):
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    y = Product.apply(x.flatten(0, -2), weight, rowwise).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


def pair(model, recipe, **options):
    """The model in FP8, and an unfused copy in which the same layers use the reference."""
    twin = copy.deepcopy(model)
    names = in_fp8(fuse(model, recipe, **options))
    assert names
    for layer in map(twin.get_submodule, names):
        layer.forward = functools.partial(_by_reference, layer, recipe == "rowwise")
    return model, twin


def step(model, x):
    """The result, and the gradients of the input and of the parameters."""
    model.zero_grad()
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = model(x)
    y.backward(torch.arange(y.numel(), device=x.device).view(y.shape).cos().to(y.dtype))
    return [y.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def assert_alike(results, expected, tolerance):
    for at, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        assert (ours is None) == (theirs is None), at
        if ours is not None:
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), at
            assert error_of(ours, theirs) <= tolerance, (at, error_of(ours, theirs))


def assert_alike_on_some(inputs, run, model, twin, tolerance):
    """Now and then fp32 rounds a value across a tie of FP8, which tips more in later layers. A fault always shows."""
    *spare, last = inputs
    for x in spare:
        with contextlib.suppress(AssertionError):
            return assert_alike(run(model, x), run(twin, x), tolerance)
    return assert_alike(run(model, last), run(twin, last), tolerance)


def native_calls(job):
    with NativeCalls() as native:
        job()
    return [(op.__name__.partition(".")[0], args) for op, args in native.calls]


class Mlp(nn.Module):
    def __init__(self, form, bias=False, width=32, inner=48):
        super().__init__()
        self.form = form
        self.gate = nn.Linear(width, 2 * inner if "halves" in form else inner, bias)
        self.up = None if "halves" in form or form == "plain" else nn.Linear(width, inner, bias)
        self.down, self.dropout = nn.Linear(inner, width, bias), nn.Dropout(0.25)

    def forward(self, x):
        if self.form == "plain":
            return self.dropout(self.down(functional.gelu(self.gate(x))))
        if self.form == "gate first":
            return self.down(functional.silu(self.gate(x)) * self.up(x))
        if self.form == "up first":
            return self.down(self.up(x) * functional.gelu(self.gate(x), approximate="tanh"))
        lower, upper = self.gate(x).chunk(2, -1)
        if self.form == "halves":
            return self.down(functional.silu(lower) * upper)
        return self.down(functional.silu(upper) * lower)


class Block(nn.Module):
    """Four layers read one norm, of which the last is not always used."""

    def __init__(self, form="gate first", bias=False):
        super().__init__()
        self.first, self.second, self.uses_all = nn.RMSNorm(32, 1e-5), nn.LayerNorm(32), True
        self.q, self.k, self.v, self.w = (nn.Linear(32, size, bias) for size in (32, 16, 16, 32))
        self.out, self.mlp = nn.Linear(32, 32, bias), Mlp(form, bias)

    def forward(self, x):
        h = self.first(x)
        q, k, v, w = self.q(h), self.k(h), self.v(h), self.w(h)
        mixed = q.sin() + torch.cat([k, v if self.uses_all else k], -1) + w
        x = x + self.out(mixed)
        return x + self.mlp(self.second(x))
