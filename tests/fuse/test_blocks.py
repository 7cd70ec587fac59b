"""Blocks, MLPs and attention: their own code runs, and the layers that it calls are computed together."""

import collections
import contextlib
import importlib.util
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import apex
from tests.fuse import hand_written as own
from tests.fuse.hand_written import GPT, WIDTH, assert_same_step, batch, kernels_of, pair, step
from tests.op_contract import error_of

BLOCKS = [own.PreNorm, own.PostNorm, own.Sandwich]
each_block = pytest.mark.parametrize(
    ("block", "feed"), list(zip(BLOCKS, [own.Apart, own.Plain, own.Merged], strict=True))
)


def activations(device):
    return torch.randn(3, 11, WIDTH, device=device, requires_grad=True)


def nodes_behind(tensor):
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return collections.Counter(type(node).__name__ for node in seen)


@pytest.mark.parametrize(("block", "feed"), list(itertools.product(BLOCKS, [own.Plain, own.Apart, own.Merged])))
def test_a_step_is_the_same_and_draws_the_same_dropout(device, block, feed):
    fused, plain = pair(GPT(block, feed, rate=0.25), device)
    report = apex.fusion_report(fused)
    mlp = {own.Plain: "MLP", own.Apart: "SwiGLU", own.Merged: "GeGLU"}[feed]
    assert [report.swapped[f"blocks.1{name}"] for name in ("", ".mixer", ".feed")] == ["block", "rotary embedding", mlp]
    assert (report.swapped[""], report.left) == ("linear cross-entropy", {})
    assert_same_step(fused, plain, *batch(device))
    with torch.no_grad():
        assert_close(fused.eval()(*batch(device)), plain.eval()(*batch(device)), rtol=1e-4, atol=1e-4)


def test_a_block_is_two_nodes_with_each_norm_in_its_neighbours_kernel(device):
    block, x = pair(own.PreNorm(own.Apart, 0.1), device)[0], activations(device)
    nodes = nodes_behind(block(x))
    assert nodes["_FusedBackward"] == 2
    assert not any(name.startswith(("Add", "Mul", "Mm", "NativeDropout")) for name in nodes)
    assert kernels_of(block, x) == ["norm_forward", *["qk_rotary_forward"] * 2, "norm_forward", "gated_forward"]


@each_block
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
def test_each_gradient_is_as_exact_as_before(device, block, feed, weights, autocast):
    if device.type == "cpu" and autocast and weights not in (autocast, torch.float32):
        pytest.skip("a CPU's autocast refuses to mix 16-bit dtypes")
    fused, plain = (model.to(weights) for model in pair(block(feed, 0.0), device))
    x = activations(device).detach().to(weights)
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        ours, theirs = ([tensor.clone() for tensor in step(model, x)] for model in (fused, plain))
    for a, b, exact in zip(ours, theirs, step(plain.double(), x.double()), strict=True):
        assert a.dtype == b.dtype
        assert error_of(a, exact) < 3 * error_of(b, exact) + 1e-5


@each_block
def test_any_parameters_may_be_frozen(device, block, feed):
    models, x = pair(block(feed, 0.2), device), activations(device)
    count = len(list(models[0].parameters()))

    @given(st.lists(st.booleans(), min_size=count, max_size=count).filter(any))
    def check(trained):
        for model in models:
            for parameter, is_trained in zip(model.parameters(), trained, strict=True):
                parameter.requires_grad_(is_trained)
        assert_same_step(*models, x.detach())

    check()


@each_block
def test_double_backward(device, block, feed):
    results = []
    for model in pair(GPT(block, feed, rate=0.2), device):
        torch.manual_seed(0)
        parameters = list(model.parameters())
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            first = torch.autograd.grad(model(*batch(device))[1], parameters, create_graph=True)
        results.append([*first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), parameters)])
    assert_close(*results, rtol=1e-3, atol=1e-3)


def test_the_output_may_be_changed_in_place_and_backward_may_run_twice_or_under_autocast(device):
    models, x = pair(own.PreNorm(own.Plain, 0.0), device), activations(device)
    for model, context in zip(models, [torch.autocast(device.type), contextlib.nullcontext()], strict=True):
        y = model(x).mul_(2)
        y.sum().backward(retain_graph=True)
        with context:
            y.square().sum().backward()
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert error_of(ours.grad, theirs.grad) < 0.02


@pytest.mark.parametrize("shape", [(1, 1, WIDTH), (2, 2, WIDTH)])
def test_awkward_sizes(device, shape):
    assert_same_step(*pair(own.PreNorm(own.Merged, 0.0), device), torch.randn(shape, device=device))


@pytest.mark.parametrize("shape", [(0, 11, WIDTH), (WIDTH,), (2, 1, 3, WIDTH)])
@pytest.mark.parametrize("feed", [own.Plain, own.Apart, own.Merged])
def test_an_mlp_takes_any_leading_dimensions(device, feed, shape):
    assert_same_step(*pair(feed(), device), torch.randn(shape, device=device))


@pytest.mark.parametrize("name", [name for name, _ in own.PreNorm(own.Merged, 0.0).named_modules()])
def test_a_hook_on_any_part_counts(device, name):
    models = pair(own.PreNorm(own.Merged, 0.1), device)
    for model in models:
        model.get_submodule(name).register_forward_hook(lambda module, args, output: output.sin())
    assert_same_step(*models, activations(device))


@pytest.mark.parametrize("name", ["a", "mixer.out", "feed", "feed.w2"])
@pytest.mark.parametrize("hook", ["removed", "added"])
def test_a_hook_may_come_or_go_between_a_checkpoint_and_its_backward(device, name, hook):
    models, x = pair(own.PreNorm(own.Apart, 0.0), device), activations(device)
    for model in models:
        with contextlib.ExitStack() as hooks:
            if hook == "removed":
                hooks.enter_context(model.get_submodule(name).register_forward_hook(lambda *_: None))
            loss = checkpoint(model, x, use_reentrant=False).sin().sum()
        if hook == "added":
            model.get_submodule(name).register_forward_hook(lambda *_: None)
        loss.backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in models), rtol=1e-3, atol=1e-3)


def test_later_changes_to_settings_and_classes_count(device, monkeypatch):
    models, x = pair(own.PreNorm(own.Merged, 0.1), device), activations(device)
    assert_same_step(*models, x)
    for model in models:
        model.a.eps, model.b.tiny, model.drop.p, model.feed.act.approximate, model.a.bias = 0.5, 0.3, 0.6, "none", None
    assert_same_step(*models, x)
    monkeypatch.setattr(own, "turn", lambda x, cos, sin: x * 2)
    monkeypatch.setattr(own.Scaled, "forward", lambda self, x: x * self.gamma)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x, stock=nn.Linear.forward: 2 * stock(self, x))
    assert_same_step(*models, x)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


class Clamped(own.Apart):
    def forward(self, x):
        return self.w2(functional.silu(self.w1(x).clamp(max=0.1)) * self.w3(x))


class AnotherConstant(own.Apart):
    def forward(self, x):
        return self.w2(functional.silu(1.702 * self.w1(x)) * self.w3(x))


class ExtraTerm(own.Apart):
    def forward(self, x):
        up = self.w3(x)
        return self.w2(functional.silu(self.w1(x)) * up + up)


class ByMode(own.Apart):
    def forward(self, x):
        gate = self.w1(x)
        return self.w2((functional.silu(gate) if self.training else functional.relu(gate)) * self.w3(x))


class ByData(own.Apart):
    def forward(self, x):
        gate = functional.silu(self.w1(x))
        return self.w2((gate if x.sum() > 0 else -gate) * self.w3(x))


class OwnGradient(own.Apart):
    def forward(self, x):
        return self.w2(Reversed.apply(functional.silu(self.w1(x))) * self.w3(x))


class InPlace(own.Apart):
    def forward(self, x):
        up = self.w3(x)
        half = up.chunk(2, -1)[0].shape[-1]
        gate = self.w1(x)
        flat = gate.view(-1, 40)
        gate[..., :half] = 0
        up += flat.view(up.shape)
        return self.w2(functional.silu(gate) * up)


class Keeping(own.Apart):
    def forward(self, x):
        self.kept = [functional.silu(self.w1(x))]
        assert all(type(tensor) is torch.Tensor for tensor in self.kept)
        return self.w2(self.kept[0] * self.w3(x))


class WithoutGradient(own.Apart):
    def forward(self, x):
        gate = functional.silu(self.w1(x))
        with torch.no_grad():
            up = self.w3(x)
        return self.w2(gate * up)


@pytest.mark.parametrize(
    "feed", [Clamped, AnotherConstant, ExtraTerm, ByMode, ByData, OwnGradient, InPlace, Keeping, WithoutGradient]
)
def test_a_near_miss_is_left_alone_and_right_within_a_fused_block(device, feed):
    fused, plain = pair(own.PreNorm(feed, 0.0), device)
    assert type(fused.feed) is feed
    assert apex.fusion_report(fused).swapped[""] == "block"
    for sign, is_training in ((1, True), (-1, False)):
        assert_same_step(fused.train(is_training), plain.train(is_training), sign * activations(device).detach())


class NormUsedAgain(own.PreNorm):
    def forward(self, x):
        normed = self.a(x)
        return self.mixer(normed) + normed


def test_a_value_that_layers_share_may_also_be_used_later(device):
    assert_same_step(*pair(NormUsedAgain(own.Plain, 0.0), device), activations(device))


def test_a_norm_that_the_layers_read_narrow_is_still_wide_for_others(device):
    fused, plain = pair(NormUsedAgain(own.Plain, 0.0), device)
    x = activations(device)
    for model in (fused, plain):
        nn.init.zeros_(model.mixer.out.weight), nn.init.zeros_(model.mixer.out.bias)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(fused(x), plain(x))


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_own_encoder(device, norm_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 40, activation="gelu", batch_first=True, norm_first=norm_first)
    fused, plain = pair(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), device)
    assert_same_step(fused, plain, activations(device))
    assert kernels_of(fused, activations(device)).count("bias_activation_forward") == 2


def test_a_parametrised_norm_and_a_report_after_it(device):
    models = pair(own.PreNorm(own.Apart, 0.0), device)
    for model in models:
        for module in (model.a, model.feed.w1):
            nn.utils.parametrize.register_parametrization(module, "weight", nn.Tanh())
    assert_same_step(*models, activations(device))
    assert apex.fusion_report(models[0]).swapped[""] == "block"


SOURCE = """
import torch

class Feed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)

    def forward(self, x):
        return self.b(torch.nn.functional.gelu(self.a(x)))
"""


@pytest.mark.parametrize("edited", [False, True])
def test_a_file_that_was_edited_after_its_import_is_not_believed(device, tmp_path, edited):
    path = tmp_path / "мой feed.py"
    path.write_text(SOURCE, encoding="utf-8-sig", newline="\r\n")
    spec = importlib.util.spec_from_file_location("feed", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    if edited:
        path.write_text(SOURCE.replace("gelu", "silu"), encoding="utf-8")
    fused, plain = pair(module.Feed(), device)
    assert ("" in apex.fusion_report(fused).swapped) != edited
    assert_same_step(fused, plain, activations(device))


def test_an_error_points_at_the_modules_own_line(device):
    with pytest.raises(RuntimeError, match="shape") as caught:
        pair(own.Apart(), device)[0](torch.randn(3, WIDTH + 1, device=device))
    assert any("self.w1(x)" in str(entry.statement) for entry in caught.traceback)
