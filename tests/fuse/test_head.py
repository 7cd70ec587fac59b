"""The fused loss follows a model's own code from its head to cross-entropy."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import apex
from apex._fuse import deferred
from apex.optimizers import FusedAdam
from tests.fuse.hand_written import GPT, VOCABULARY, WIDTH, assert_same_step, batch, kernels_of, pair, step


class Head(nn.Module):
    def __init__(self, loss_of):
        super().__init__()
        self.embed, self.out, self.loss_of = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY), loss_of
        self.extra = nn.Parameter(torch.zeros(1, VOCABULARY))

    def forward(self, tokens, targets):
        logits = self.out(self.embed(tokens))
        return logits, self.loss_of(self, logits, targets)


def loss(logits, targets, **options):
    return functional.cross_entropy(logits.reshape(-1, VOCABULARY), targets.flatten(), ignore_index=-1, **options)


FUSED = {
    "plain": lambda m, z, y: loss(z.float(), y),
    "scaled": lambda m, z, y: loss(3 * z / 0.5, y),
    "capped": lambda m, z, y: loss(torch.tanh(z * 4 / 1.5) * 1.5, y),
    "shifted": lambda m, z, y: loss(z[..., :-1, :].contiguous(), y[:, 1:]),
    "masked": lambda m, z, y: loss(z[:, 1:][y[:, 1:] > 9], y[:, 1:][y[:, 1:] > 9], reduction="sum"),
    "classes second": lambda m, z, y: functional.cross_entropy(z.transpose(1, 2), y, ignore_index=-1, reduction="none"),
    "sequence first": lambda m, z, y: loss(z.permute(1, 0, 2), y.t(), reduction="none", label_smoothing=0.1),
    "another bias": lambda m, z, y: loss(z * 2 + m.extra, y),
    "two losses": lambda m, z, y: loss(z, y) + nn.CrossEntropyLoss(ignore_index=-1)(z[0], y[1]),
}


def overwritten(model, logits, targets):
    view, copy = logits.view(-1, VOCABULARY), logits * 1
    logits[..., 0] = 5
    return loss(view, targets) + 2 * loss(copy, targets)


def hooked(model, logits, targets):
    logits.register_hook(lambda grad: 2 * grad)
    return loss(logits, targets)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.detach())
    backward = staticmethod(lambda ctx, grad: -grad)


UNFUSED = {
    "logsumexp": lambda m, z, y: loss(z, y) + z.logsumexp(-1).square().mean(),
    "clamp": lambda m, z, y: loss(z.clamp(max=0.1), y),
    "cross_entropy": lambda m, z, y: loss(z, y, weight=torch.linspace(1, 2, VOCABULARY, device=z.device)),
    "__getitem__": lambda m, z, y: loss(z[[0, 0, 1]], y),
    "__setitem__": overwritten,
    "register_hook": hooked,
}


@pytest.mark.filterwarnings("error:apex.fuse")
@pytest.mark.parametrize("kind", FUSED)
def test_what_lies_between_head_and_loss_is_followed(device, kind):
    fused, plain = pair(Head(FUSED[kind]), device)
    assert_same_step(fused, plain, *batch(device))
    assert apex.fusion_report(fused).swapped == {"": "linear cross-entropy"}
    assert fused(*batch(device))[0].computed is None


@pytest.mark.parametrize("reader", UNFUSED)
def test_anything_else_gets_the_logits_with_one_warning(device, reader):
    fused, plain = pair(Head(UNFUSED[reader]), device)
    with pytest.warns(UserWarning, match=f"go to {reader}.*keep_logits=True") as caught:
        [assert_same_step(fused, plain, *batch(device)) for _ in range(2)]
    assert len(caught) == 1
    assert reader in apex.fusion_report(fused).left[""]
    assert type(fused(*batch(device))[0]) is torch.Tensor


@pytest.mark.filterwarnings("ignore:apex.fuse")
def test_a_slice_of_the_classes_counts(device):
    def loss_of(model, logits, targets):
        return functional.cross_entropy(logits[:, :, :40, ...].flatten(0, 1), targets.flatten() % 40)

    assert_same_step(*pair(Head(loss_of), device), *batch(device))


def test_a_function_that_changes_only_the_gradient_counts(device):
    assert_same_step(*pair(Head(lambda m, z, y: loss(Reversed.apply(z * 2).float(), y)), device), *batch(device))


def test_a_hand_written_models_logits_may_be_used_later(device):
    results = []
    for model in pair(Head(FUSED["capped"]), device):
        logits, value = model(*batch(device))
        (value + logits.square().mean()).backward()
        later, value = model(*batch(device))
        value.backward()
        FusedAdam(model.parameters(), lr=0.1).step()
        results.append([later.detach().clone(), model.out.weight.grad, model.embed.weight.grad])
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_read", [False, True])
def test_the_caller_may_ask_for_the_gradient_of_returned_logits(device, is_read):
    results = []
    for model in pair(Head(FUSED["shifted"]), device):
        logits, value = model(*batch(device))
        value = value + logits.square().mean() if is_read else value
        (asked,) = torch.autograd.grad(value, logits, retain_graph=True)
        logits.retain_grad()
        logits.register_hook(lambda grad: 2 * grad)
        value.backward()
        results.append([asked, logits.grad, model.out.weight.grad, model.embed.weight.grad])
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_kept_rows_are_plain_and_the_report_tells_of_them(device):
    model = pair(Head(FUSED["plain"]), device)[0]
    assert type(model(*batch(device))[0][:, -1].detach()) is torch.Tensor
    assert "__getitem__" in apex.fusion_report(model).left[""]


class Checkpointed(Head):
    def forward(self, tokens, targets):
        return None, checkpoint(lambda x: loss(self.out(x), targets), self.embed(tokens), use_reentrant=False)


def test_a_checkpoint_around_the_head_keeps_its_logits(device):
    with pytest.warns(UserWarning, match="under a checkpoint"):
        assert_same_step(*pair(Checkpointed(None), device), *batch(device))


class WithItsOwnOption(Head):
    def forward(self, tokens, targets, skip_logits=False):
        return "skipped" if skip_logits else super().forward(tokens, targets)


@pytest.mark.filterwarnings("ignore:apex.fuse")
def test_a_models_own_skip_logits_reaches_it():
    assert apex.fuse(WithItsOwnOption(None))(*batch(), skip_logits=True) == "skipped"


def test_a_head_may_be_padded(device):
    model = Head(lambda m, z, y: functional.cross_entropy(z.flatten(0, 1), y.flatten(), ignore_index=-1))
    model.out = nn.Linear(WIDTH, 64)
    assert "linear_cross_entropy" in kernels_of(pair(model, device)[0], *batch(device))


def test_the_options_choose_the_calls_that_skip_the_logits(device):
    def is_fused(model, **options):
        return isinstance(model(*batch(device), **options)[0], (deferred.Logits, type(None)))

    model = pair(Head(FUSED["plain"]), device)[0]
    assert (is_fused(model), is_fused(model, skip_logits=False)) == (True, False)
    assert not is_fused(apex.fuse(model, keep_logits=True))
    with torch.no_grad():
        assert model.eval()(*batch(device), skip_logits=True)[0] is None
        assert (is_fused(apex.fuse(model)), is_fused(apex.fuse(model, eval_logits=False))) == (False, True)
    with pytest.raises(ValueError, match="contradict"):
        apex.fuse(model, keep_logits=True, eval_logits=False)


def test_backward_may_run_twice_and_frees_the_heads_operands(device):
    model = pair(Head(FUSED["shifted"]), device)[0]
    logits, value = model(*batch(device))
    snapshot = weakref.ref(logits.recipe.terms[0][0])
    first = torch.autograd.grad(value, model.out.weight, retain_graph=True)
    gc.disable()
    try:
        del logits
        value.backward()
        assert snapshot() is None
    finally:
        gc.enable()
    assert_close(first[0], model.out.weight.grad)


def test_an_error_in_forward_leaves_the_head_as_it_was(device):
    model = pair(Head(lambda m, z, y: 1 / 0), device)[0]
    with pytest.raises(ZeroDivisionError):
        model(*batch(device))
    assert "forward" not in vars(model.out)


def with_idle_calls(model, logits, targets):
    """Each of these returns the very tensor that it is given."""
    return loss(logits.float().contiguous().to(logits.dtype).flatten(0, 0), targets)


@pytest.mark.parametrize("loss_of", [FUSED["capped"], with_idle_calls], ids=["capped", "idle calls"])
def test_the_loss_is_one_op_under_the_compiler(device, loss_of):
    torch.compiler.reset()
    fused, plain = pair(Head(loss_of), device)
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_same_step(compiled, plain, *batch(device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*batch(device))
    assert "apex::linear_cross_entropy" in {event.name for event in profile.events()}


def step_under_fsdp2(kind, units):
    torch.manual_seed(0)
    fused, plain = pair(GPT(), kind)
    for model in (fused, plain):
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    mesh = init_device_mesh(kind, (torch.distributed.get_world_size(),))
    for unit in (*fused.blocks, *{"root": [], "head": [fused.head], "both": [[fused.last, fused.head]]}[units], fused):
        fully_shard(unit, mesh=mesh)
    expected = step(plain, *batch(kind))
    for _ in range(2):
        value, *grads = step(fused, *batch(kind))
        assert_close([value, *(grad.full_tensor() for grad in grads)], expected, rtol=2e-4, atol=2e-4)
    return apex.fusion_report(fused).swapped.get("")


@pytest.mark.parametrize("units", ["root", "head", "both"])
def test_fsdp2(processes, device, units):
    backend = "nccl" if device.type == "cuda" else "gloo"
    assert processes.run(2, step_under_fsdp2, device.type, units, backend=backend) == ["linear cross-entropy"] * 2


def test_a_model_that_leaves_the_loss_to_its_caller_is_told_so():
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY))
    with pytest.warns(UserWarning, match="computes no loss"):
        assert "computes no loss" in apex.fusion_report(apex.fuse(model)).left[""]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Head(lambda m, z, y: z)

    def forward(self, tokens, targets):
        return None, loss(self.inner(tokens, targets)[0], targets)


@pytest.mark.filterwarnings("error:apex.fuse")
def test_the_loss_may_be_computed_by_a_module_around_the_model(device):
    fused, plain = pair(Classifier(), device)
    assert_same_step(fused, plain, *batch(device))
    assert "linear_cross_entropy" in kernels_of(fused, *batch(device))


def test_no_op_of_ours_runs_with_keep_logits(device):
    model = pair(Head(FUSED["plain"]), device, keep_logits=True)[0]
    assert kernels_of(model, *batch(device)) == []
