"""Norms, activations and rotary embeddings are known by what they compute."""

import contextvars
import copy
import random
import sys
import time

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import apex
from tests.fuse.hand_written import GPT, assert_same_step, kernels_of, pair


class Formula(nn.Module):
    def __init__(self, formula, tensors="wb", shape=(24,)):
        super().__init__()
        self.formula = formula
        for name in tensors:
            self.register_parameter(name, nn.Parameter(torch.randn(shape)))

    def forward(self, x):
        return self.formula(self, x)


def unit(x, dim=-1, eps=1e-5):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def centered(x, dim=-1):
    return unit(x - x.mean(dim, keepdim=True), dim)


NORMS = {
    "cast, then weight": ("RMSNorm", "w", lambda m, x: m.w * unit(x.float()).to(x.dtype)),
    "weight, then cast": ("RMSNorm", "w", lambda m, x: (m.w * unit(x.float())).to(x.dtype)),
    "offset weight": ("RMSNorm", "w", lambda m, x: (unit(x.float(), eps=0.3) * (1 + m.w.float())).type_as(x)),
    "no weight": ("RMSNorm", "", lambda m, x: unit(x.float()).type_as(x)),
    "with a bias": ("RMSNorm", "bw", lambda m, x: m.b + unit(x) * m.w),
    "mean, no bias": ("LayerNorm", "w", lambda m, x: centered(x) * m.w),
    "offset LayerNorm": ("LayerNorm", "wb", lambda m, x: functional.layer_norm(x, (24,), m.w + 1, m.b, 0.1)),
    "by variance": (
        "LayerNorm",
        "wb",
        lambda m, x: (x - x.mean(-1, True)) / (x.var(-1, unbiased=False, keepdim=True) + 1e-6).sqrt() * m.w + m.b,
    ),
}


@pytest.mark.parametrize("kind", NORMS)
def test_a_norm_is_found_and_keeps_its_dtypes_and_layout(device, kind):
    form, tensors, formula = NORMS[kind]
    fused, plain = pair(Formula(formula, tensors), device)
    assert apex.fusion_report(fused).swapped == {"": form}
    x = torch.randn(4, 6, 24, device=device, requires_grad=True)
    assert_same_step(fused, plain, x)
    for probe in (x, x[0], x.transpose(0, 1), x.bfloat16()):
        if kind == "offset LayerNorm":  # torch's own takes no mix of dtypes
            fused, plain = fused.to(probe.dtype), plain.to(probe.dtype)
        ours, theirs = fused(probe), plain(probe)
        assert kernels_of(fused, probe) == ["norm_forward"]
        assert_close(ours, theirs, rtol=0.05, atol=0.05, check_stride=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: centered(x, 1) * m.w[:, None, None] + m.b[:, None, None],
        lambda m, x: functional.layer_norm(x.permute(0, 2, 3, 1), (24,), m.w, m.b).permute(0, 3, 1, 2),
    ],
)
def test_channels_first(device, formula, layout):
    fused, plain = pair(Formula(formula), device)
    x = torch.randn(2, 24, 5, 24, device=device).contiguous(memory_format=layout)
    assert kernels_of(fused, x) == ["norm_forward"]
    assert_close(fused(x), plain(x), check_stride=True)
    assert_same_step(fused, plain, x)


def counting(module, x):
    module.calls = 1
    return unit(x) * module.w


class Factor:
    value = 1

    def __call__(self):
        return self.value


SETTINGS, FACTOR = {"factor": 1}, 1
NEAR_MISSES = {
    "a clamp": lambda m, x: unit(x.clamp(-1e6, 1e6)) * m.w,
    "a smooth cap": lambda m, x: unit(1e3 * torch.tanh(x / 1e3)) * m.w,
    "another constant": lambda m, x: unit(x) * m.w * 1.0001,
    "another offset": lambda m, x: unit(x) * (m.w + 0.5),
    "an extra term": lambda m, x: unit(x) * m.w + 1e-7 * x,
    "eps outside the root": lambda m, x: x / (x.pow(2).mean(-1, True).sqrt() + 1e-6) * m.w,
    "an unbiased variance": lambda m, x: (x - x.mean(-1, True)) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-5) * m.w,
    "the training mode": lambda m, x: unit(x) * m.w * (1 if m.training else 2),
    "a branch on data": lambda m, x: unit(x) * m.w * (1 if x.sum() < 1e9 else 2),
    "a branch on size": lambda m, x: unit(x) * m.w * (1 if x.shape[0] * x.size(1) < 1000 else 2),
    "a stopped gradient": lambda m, x: x * torch.rsqrt(x.detach().pow(2).mean(-1, True) + 1e-5) * m.w,
    "dropout": lambda m, x: functional.dropout(unit(x) * m.w, 1e-9),
    "Python's random numbers": lambda m, x: unit(x) * m.w * (1 if random.random() < 2 else 2),
    "a side effect": counting,
    "a tiny eps outside the root": lambda m, x: x / (x.pow(2).mean(-1, True).sqrt() + 1e-15) * m.w,
    "a branch on the length": lambda m, x: unit(x) * m.w * (1 if len(x) < 1000 else 2),
    "a branch on a plain size": lambda m, x: unit(x) * m.w * (1 if int(x.shape[0]) < 1000 else 2),
    "a branch on a share of a size": lambda m, x: unit(x) * m.w * (1 if x.shape[0] / 1000 < 1 else 2),
    "a bounded slice": lambda m, x: unit(x)[..., :4096, :] * m.w,
    "a branch on a list of values": lambda m, x: unit(x) * m.w * (1 if x.sum().tolist() < 1e9 else 2),
    "a branch on requires_grad": lambda m, x: unit(x) * m.w * (2 if x.requires_grad else 1),
    "a branch on the gradient mode": lambda m, x: unit(x) * m.w * (1 if torch.is_grad_enabled() else 2),
    "a global that may change": lambda m, x: unit(x) * m.w * SETTINGS["factor"],
    "an object that may change": lambda m, x, factor=Factor(): unit(x) * m.w * factor(),  # noqa: B008
    "a clock": lambda m, x: unit(x) * m.w * (1 if time.time() > 0 else 2),
}


@pytest.mark.parametrize("kind", NEAR_MISSES)
def test_a_near_miss_is_left_alone_and_untouched(kind):
    module = Formula(NEAR_MISSES[kind], "w")
    before = (torch.get_rng_state().tolist(), random.getstate(), list(vars(module)))
    assert type(apex.fuse(module)) is Formula
    assert (torch.get_rng_state().tolist(), random.getstate(), list(vars(module))) == before


def times_global(x):
    return x * FACTOR


@pytest.mark.parametrize("place", ["global", "class", "closure", "absent attribute", "code"])
def test_a_change_in_anything_that_a_norm_reads_counts(device, monkeypatch, place):
    factor = 1
    formula = lambda m, x: times_global(unit(x)) * m.w * Factor.value * factor * getattr(m, "gain", 1)  # noqa: E731
    (fused, plain), x = pair(Formula(formula, "w"), device), torch.randn(4, 6, 24, device=device)
    assert kernels_of(fused, x) == ["norm_forward"]
    factor += place == "closure"
    for owner, name, value in {
        "global": [(sys.modules[__name__], "FACTOR", 2)],
        "class": [(Factor, "value", 2)],
        "absent attribute": [(fused, "gain", 2), (plain, "gain", 2)],
        "code": [(times_global, "__code__", (lambda x: x * 2).__code__)],
    }.get(place, []):
        monkeypatch.setattr(owner, name, value, raising=False)
    assert kernels_of(fused, x) == []
    assert_close(fused(x), plain(x))


def test_a_lazy_layer_and_a_registry_of_classes_are_undisturbed():
    class Registered(Formula):
        def __init_subclass__(cls):
            raise KeyError(f"{cls.__name__} is registered already")

    model = apex.fuse(nn.Sequential(nn.LazyLinear(24), nn.LazyBatchNorm1d(), Registered(NORMS["no weight"][2], "")))
    assert apex.fusion_report(model).swapped == {"2": "RMSNorm"}
    assert model(torch.randn(4, 5)).shape == (4, 24)


def test_a_norm_that_differs_in_another_dtype_runs_its_own_code_there(device):
    fused, plain = pair(Formula(lambda m, x: unit(x) * m.w * (1 if x.dtype == torch.float32 else 2), "w"), device)
    x = torch.randn(4, 6, 24, device=device)
    assert [kernels_of(fused, probe) for probe in (x, x.bfloat16())] == [["norm_forward"], []]
    assert_close(fused(x.bfloat16()), plain(x.bfloat16()))


@pytest.mark.parametrize(
    ("formula", "form"),
    [
        (lambda m, x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), "GELU"),
        (lambda m, x: 0.5 * x * (1 + torch.erf(x / 2**0.5)), "GELU"),
        (lambda m, x: x * torch.sigmoid(x), "SiLU"),
        (lambda m, x: x * torch.sigmoid(1.702 * x), None),
        (lambda m, x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.0447 * x**3))), None),
        (lambda m, x: x.relu() - (x - 1e6).relu(), None),
        (lambda m, x: x * torch.sigmoid(x) * (1 if x.shape[-1] < 100 else 2), None),
    ],
)
def test_activations(formula, form):
    fused, plain = pair(Formula(formula, ""))
    assert apex.fusion_report(fused).swapped.get("") == form
    x = torch.randn(4, 6, 24) * 3
    assert_close(fused(x), plain(x))


def test_matching_leaves_state_hooks_and_random_streams_alone():
    model, calls = GPT(rate=0.5), []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: calls.append(None))
    state, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    apex.fusion_report(apex.fuse(model))
    assert_close((model.state_dict(), torch.get_rng_state()), (state, stream), rtol=0, atol=0)
    assert not calls
    assert all(module.training and len(module._forward_pre_hooks) == 1 for module in model.modules())


def by_halves(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)


def by_pairs(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def whole(q, k, cos, sin):
    return tuple(x * cos[:, None] + by_halves(x) * sin[:, None] for x in (q, k))


def interleaved(q, k, cos, sin):
    return tuple(x * cos[:, None] + by_pairs(x) * sin[:, None] for x in (q, k))


def partial(q, k, cos, sin):
    turned = whole(q[..., : cos.shape[-1]], k[..., : cos.shape[-1]], cos, sin)
    return tuple(torch.cat((y, x[..., cos.shape[-1] :]), -1) for x, y in zip((q, k), turned, strict=True))


def interleaved_by_half_tables(q, k, cos, sin):
    return interleaved(q, k, cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1))


def scaled_keys(q, k, cos, sin):
    return whole(q, k * 1.001, cos, sin)


def clamped(q, k, cos, sin):
    return whole(q.clamp(max=1e6), k, cos, sin)


class Attention(nn.Module):
    def __init__(self, rotate):
        super().__init__()
        self.q, self.k, self.q_norm, self.k_norm = nn.Linear(8, 64), nn.Linear(8, 32), nn.RMSNorm(16), nn.RMSNorm(16)
        self.rotate = rotate

    def forward(self, x, cos, sin):
        q = self.q_norm(self.q(x).view(*x.shape[:2], -1, 16)).transpose(1, 2)
        k = self.k_norm(self.k(x).view(*x.shape[:2], -1, 16)).transpose(1, 2)
        q, k = self.rotate(q, k, cos, sin)
        return q + k.repeat(1, 2, 1, 1)


@pytest.mark.parametrize(("samples", "length"), [(1, 5), (3, 4)], ids=["shared tables", "as many heads as positions"])
@pytest.mark.parametrize(
    ("rotate", "width"),
    [(whole, 16), (interleaved, 16), (partial, 6), (interleaved_by_half_tables, 8), (scaled_keys, 16), (clamped, 16)],
)
def test_rotary_embeddings_take_in_the_norms_before_them(device, rotate, width, samples, length):
    fused, plain = pair(Attention(rotate), device)
    inputs = (torch.randn(3, length, 8, device=device), *torch.randn(2, samples, length, width, device=device))
    is_near_miss = rotate in (scaled_keys, clamped)
    assert kernels_of(fused, *inputs)[:2] == (["norm_forward"] * 2 if is_near_miss else ["qk_rotary_forward"])
    assert_same_step(fused, plain, *inputs)


def as_module(function):
    class Wrapper(nn.Module):
        def forward(self, *args):
            return (REPLACEMENT.get() or function)(*args)

    return Wrapper()


REPLACEMENT = contextvars.ContextVar("replacement", default=None)
wrapped = as_module(lambda q, k, cos, sin: whole(times_global(q), k, cos, sin))


class CallsAModule(Attention):
    def forward(self, x, cos, sin):
        q = self.q_norm(self.q(x).view(*x.shape[:2], -1, 16)).transpose(1, 2)
        q, k = wrapped(q, self.k_norm(self.k(x).view(*x.shape[:2], -1, 16)).transpose(1, 2), cos, sin)
        return q + k.repeat(1, 2, 1, 1)


def test_a_rotary_function_may_be_wrapped_and_what_it_reads_may_change(device, monkeypatch):
    fused, plain = pair(CallsAModule(None), device)
    inputs = (torch.randn(3, 5, 8, device=device), *torch.randn(2, 1, 5, 16, device=device))
    assert apex.fusion_report(fused).swapped[""] == "rotary embedding"
    assert kernels_of(fused, *inputs)[0] == "qk_rotary_forward"
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 2)
    assert_same_step(fused, plain, *inputs)
