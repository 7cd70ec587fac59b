"""Whatever a module's own code does with its tensors means the same once it is fused."""

import contextvars
import functools
import gc
import linecache
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import apex
from tests.fuse import hand_written as own
from tests.fuse.hand_written import WIDTH, assert_same_step, kernels_of, pair
from tests.fuse.test_blocks import nodes_behind


def activations(device):
    return torch.randn(3, 11, WIDTH, device=device, requires_grad=True)


class Block(own.PreNorm):
    """Its code is a function of itself and its input."""

    def __init__(self, code):
        super().__init__(own.Apart, 0.3)
        self.code, self.kept = code, []

    def forward(self, x):
        return self.code(self, x + x)


def returns_it(m, x):
    normed = m.a(x)
    return x + m.mixer(normed), normed


def stores_it(m, x):
    summed = x + m.mixer(x)
    y = m.feed(m.b(summed))
    m.last = summed
    return y, m.last


def lists_an_alias(m, x):
    x = m.a(x)
    alias = x
    for _ in range(2):
        x = m.feed(x)
    m.kept.append(alias)
    return x, m.kept.pop()


def passes_it_on(m, x):
    return returns_its_argument(m, m.b(x))


def returns_its_argument(m, x):
    y = m.feed(x)
    results = (y,)
    if m.training:
        results += (x,)
    return results


@pytest.mark.parametrize("code", [returns_it, stores_it, lists_an_alias, passes_it_on])
def test_a_value_that_is_handed_out_has_its_whole_gradient(device, code):
    x, results = activations(device), []
    for model in pair(Block(code), device):
        y, inner = model(x)
        results.append(torch.autograd.grad(y.sin().sum() + inner.sum(), inner))
    assert_close(*results, rtol=1e-4, atol=1e-4)


def hooks_it_late(m, x):
    normed = m.a(x)
    y = m.mixer(normed)
    normed.register_hook(torch.neg)
    return y


def idle_dropout(m, x):
    m.drop(m.a(x)).size()
    return m.drop(m.feed(m.b(x)))


def changes_the_shape(m, x):
    y = m.feed(m.a(x))
    y.transpose_(0, 1)
    return y.reshape(y.shape[0], -1)


def sets_the_data(m, x):
    y = m.feed(m.a(x))
    y.data = y.data * 2
    y @= m.mixer.out.weight
    return y


@pytest.mark.parametrize("code", [hooks_it_late, idle_dropout, changes_the_shape, sets_the_data])
def test_unusual_code(device, code):
    fused, plain = pair(Block(code), device)
    assert "norm_forward" in kernels_of(fused, activations(device))
    assert_same_step(fused, plain, activations(device))


def adds_in_place(m, x):
    normed = m.b(x)
    x += m.feed(normed)
    x += m.feed(m.b(x))
    return x + normed


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_residual_sum_in_place(device, mode):
    x, results = activations(device).detach().bfloat16(), []
    for model in pair(Block(adds_in_place), device):
        with mode():
            results.append([y := model.bfloat16()(x)])
        if y.requires_grad:
            results[-1] += torch.autograd.grad(y.sum(), model.b.gamma)
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


def normalises_its_choices(m, x):
    normed = m.b(x)
    weights, _ = m.feed(normed).sigmoid().topk(2)
    weights /= weights.sum(-1, keepdim=True)
    return normed * weights[..., :1]


def divides_what_a_norm_has_read(m, x):
    chosen, _ = x.topk(WIDTH)
    y = m.feed(m.b(chosen))
    chosen /= y.detach().abs() + 1
    return y + chosen


@pytest.mark.parametrize(("code", "copies"), [(normalises_its_choices, False), (divides_what_a_norm_has_read, True)])
def test_only_a_change_to_what_is_kept_costs_copies(device, code, copies):
    y = pair(Block(code), device)[0].bfloat16()(activations(device).bfloat16())
    assert ("CloneBackward0" in nodes_behind(y)) == copies
    y.sum().backward()


def test_a_closure_of_one_step_is_not_kept(device):
    def closure_over(offset):
        def code(m, x):
            return m.feed(m.a(x)) + offset

        return code

    model, offset = pair(Block(None), device)[0], torch.ones(WIDTH, device=device)
    model.code, reference = closure_over(offset), weakref.ref(offset)
    assert kernels_of(model, activations(device)) == ["norm_forward", "gated_forward"]
    del model.code, offset
    gc.collect()
    assert reference() is None


class Asserting(own.Apart):
    def forward(self, x):
        assert x.size(-1) == WIDTH, "pytest rewrites this"
        return self.w2(functional.silu(self.w1(x)) * self.w3(x))


CELL = """\
import torch
class Feed(own.Apart):
    def forward(self, x):
        return self.w2(torch.nn.functional.silu(self.w1(x)) * self.w3(x))
"""


def test_the_source_may_be_a_test_file_or_a_notebooks_cell(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", (len(CELL), None, CELL.splitlines(True), "<cell>"))
    names = {"torch": torch, "own": own}
    exec(compile(CELL.replace("import torch", ""), "<cell>", "exec"), names)  # each statement is compiled alone
    for kind in (Asserting, names["Feed"]):
        assert apex.fusion_report(apex.fuse(kind())).swapped == {"": "SwiGLU"}


class Decorated(own.PreNorm):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return x + self.feed(self.a(x))


class Enclosed(own.Apart):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.w2(functional.silu(self.w1(x)) * self.w3(x))


class Clamped(own.Apart):
    def forward(self, x):
        return self.w2(functional.silu(self.w1(x).clamp(max=7)) * self.w3(x))


@pytest.mark.parametrize(
    ("build", "reason"),
    [(lambda: Decorated(own.Apart, 0.0), "`with`"), (Enclosed, "`with`"), (Clamped, "between its layers")],
)
def test_the_report_says_why_a_module_is_left(build, reason):
    assert reason in apex.fusion_report(apex.fuse(build())).left[""]


def doubled_if_outermost(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        return forward(self, x) * (2 if type(self).forward is wrapper else 1)

    return wrapper


class Outermost(own.PreNorm):
    forward = doubled_if_outermost(own.PreNorm.forward)


class Exact(own.PreNorm):
    def forward(self, x):
        return x + self.feed(self.a(x)) * (2 if self.__class__ is Exact else 1)


class ByOwnClass(own.PreNorm):
    def forward(self, x):
        return x + super(type(self), self).forward(x)


class ExactNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) * 2 if type(self) in {ExactNorm} else super().forward(x)


class Named(own.PreNorm):
    def forward(self, x):
        if x.dim() != 3:
            raise ValueError(f"{type(self).__name__}, {self.__class__} and {type(self)!r} take 3-D, not {type(x)}")
        return x + super().forward(x)


@pytest.mark.parametrize("kind", [Outermost, Exact, ByOwnClass, ExactNorm])
def test_a_module_that_asks_for_its_exact_class_keeps_it(device, kind):
    block = own.PreNorm(own.Apart, 0.0)
    block.a = kind(WIDTH) if kind is ExactNorm else kind(own.Apart, 0.0)
    fused, plain = pair(block, device)
    report = apex.fusion_report(fused)
    assert report.swapped[""] == "block"
    assert "exact class" in report.left["a"]
    assert_same_step(fused, plain, activations(device))
    assert_same_step(fused.a, plain.a, activations(device))


def test_graphs_refuse_such_a_model_before_anything_changes():
    model = Exact(own.Apart, 0.0)
    with pytest.raises(ValueError, match=r"Exact.*exact class.*apex\.capture"):
        apex.fuse(model, graphs=True)
    assert not apex.fusion_report(model).swapped


def test_a_module_may_name_its_class():
    assert apex.fusion_report(apex.fuse(Named(own.Apart, 0.0))).swapped[""] == "block"


@pytest.mark.parametrize("part", ["feed", "b"])
def test_a_decorator_on_a_fused_class_is_called(device, monkeypatch, part):
    fused, plain = pair(own.PreNorm(own.Apart, 0.0), device)
    for model in (fused, plain):
        kind = type(getattr(model, part))
        monkeypatch.setattr(kind, "forward", doubled_if_outermost(kind.forward))
    assert_same_step(fused, plain, activations(device))


CALLER = contextvars.ContextVar("caller", default=None)


class Announcing(own.PreNorm):
    def forward(self, x):
        notes, normed = {}, self.a(x)
        notes["caller"] = id(self)
        notes["normed"] = normed
        token = CALLER.set(notes)
        try:
            return x + self.feed(normed) * CALLER.get()["normed"]
        finally:
            CALLER.reset(token)


def test_a_context_variable_may_be_set_around_a_block(device):
    fused, plain = pair(Announcing(own.Apart, 0.0), device)
    assert apex.fusion_report(fused).swapped[""] == "block"
    assert_same_step(fused, plain, activations(device))
    assert CALLER.get() is None


def norm(x):
    return functional.rms_norm(x, (x.size(-1),))


class WithoutNormLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.feed = own.Apart()

    def forward(self, x):
        return x + self.feed(norm(x))


def test_a_blocks_norm_may_be_a_function(device):
    fused, plain = pair(WithoutNormLayers(), device)
    assert kernels_of(fused, activations(device)) == ["norm_forward", "gated_forward"]
    assert_same_step(fused, plain, activations(device))
