"""Under accumulation the weights' casts are kept, and training stays the same to the last bit."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import apex
from apex import _torch
from apex._ops import fp8_kept
from apex.optimizers import FusedAdam
from tests.fp8.support import RECIPES, Block, assert_alike, fuse, native_calls
from tests.fp8.test_models import adapted
from tests.fuse import models
from tests.graphs.cpu_pool import graphs_on
from tests.graphs.runs import compare, with_graphs

pytestmark = pytest.mark.kernels
both_recipes = pytest.mark.parametrize("recipe", RECIPES)


@pytest.fixture(autouse=True)
def _no_other_models():
    with mock.patch.multiple(fp8_kept, _kept={}, _used=set(), _reused={}):
        yield


def block(device, recipe, **options):
    torch.manual_seed(0)
    return fuse(Block().to(device, torch.bfloat16), recipe, **options)


def loss_of(model):
    weight = next(model.parameters())
    return model(torch.randn(21, 32).to(weight)).square().mean()


def train(model, loss=loss_of, micro_batches=2, steps=3):
    optimizer, losses = FusedAdam([each for each in model.parameters() if each.requires_grad], lr=0.02), []
    for _ in range(steps):
        for _ in range(micro_batches):
            losses.append(loss(model))
            losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [each.detach() for each in (*losses, *model.parameters())]


def assert_same_as_unkept(build, loss):
    with mock.patch.object(fp8_kept, "_spare_bytes", return_value=0):
        expected = train(build(), loss)
        assert not fp8_kept._kept
    assert_alike(train(model := build(), loss), expected, 0)
    stamps = [args[7] for name, args in native_calls(lambda: loss(model).backward()) if name == "fp8_cast"]
    assert sum(each is not None for each in stamps) >= 2 * len(fp8_kept._kept) > 0


def after_a_write_through_data(model):
    model.q.weight.data[3, 3] += 0.5
    return loss_of(model)


def around_a_teacher(model):
    """The weights are swapped for another's and back, between forward and backward."""
    loss, own = loss_of(model), model.mlp.down.weight.data.clone()
    model.mlp.down.weight.data.mul_(-3)
    with torch.no_grad():
        target = loss_of(model)
    model.mlp.down.weight.data.copy_(own)
    return (loss - target).abs()


def checkpointed(model):
    x = torch.randn(21, 32).to(model.q.weight)
    return checkpoint(model, x, use_reentrant=False).square().mean()


@both_recipes
@pytest.mark.parametrize("loss", [loss_of, after_a_write_through_data, around_a_teacher, checkpointed])
def test_a_block(kernel_device, recipe, loss):
    assert_same_as_unkept(lambda: block(kernel_device, recipe), loss)


def test_layers_by_themselves(kernel_device):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 48), nn.Linear(48, 32)).to(kernel_device)
        model[1].register_forward_hook(lambda *_: None)
        return fuse(model, "rowwise")

    assert_same_as_unkept(build, loss_of)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_frozen_weights_under_lora(kernel_device, family):
    def build():
        torch.manual_seed(0)
        return fuse(adapted(models.build(family, kernel_device, attn_implementation="eager"), r=16), "tensorwise")

    assert_same_as_unkept(build, lambda model: model(**models.batch(kernel_device)).loss)


def test_nothing_is_kept_without_accumulation(kernel_device):
    with graphs_on(kernel_device):
        model = block(kernel_device, "tensorwise", graphs=True)
        train(model, micro_batches=1, steps=6)
    assert not fp8_kept._kept


def test_the_casts_go_with_fp8_and_with_the_weights(kernel_device):
    train(model := block(kernel_device, "tensorwise"), steps=1)
    assert fp8_kept._kept
    train(apex.fuse(model), steps=1)
    assert not fp8_kept._kept
    train(fuse(model, "rowwise"), steps=1)
    assert fp8_kept._kept
    del model
    gc.collect()
    assert not fp8_kept._kept


def test_a_scaler_still_sees_no_hook(kernel_device):
    train(model := block(kernel_device, "tensorwise"), steps=1)
    assert not _torch.has_step_hooks(FusedAdam(model.parameters()))


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.filterwarnings("error:.*runs without a CUDA graph")
def test_graphs(kernel_device, whole_step):
    def program(entry):
        model = block(kernel_device, "tensorwise")
        optimizer = FusedAdam(model.parameters(), lr=0.02)

        def train_step(batches):
            for x in batches:
                model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        step = entry(train_step) if whole_step else entry(model) and train_step
        for batches in torch.randn(9, 5, 21, 32).to(kernel_device, torch.bfloat16):
            step(batches)
            model.q.weight.data.mul_(2)
        return model.state_dict(), [bool(kept.stamps.any()) for kept in fp8_kept._kept.values()][-4:]

    with graphs_on(kernel_device):
        assert compare(program, apex.capture if whole_step else with_graphs, replays=3)[1] == [True] * 4
