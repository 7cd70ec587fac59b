"""Whole models in FP8: transformers' families, LoRA, graphs and ranks."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

import apex
from apex.optimizers import FusedAdam
from tests import stand_ins
from tests.fp8.support import RECIPES, Block, assert_alike, assert_alike_on_some, fuse, in_fp8, native_calls, pair
from tests.fuse import models
from tests.graphs.cpu_pool import graphs_on
from tests.graphs.runs import compare, with_graphs
from tests.processes import rank_device

pytestmark = pytest.mark.kernels
both_recipes = pytest.mark.parametrize("recipe", RECIPES)


def assert_same_step(model, twin, device):
    """On a GPU the GEMMs' own rounding tips some values, and attention this sharp magnifies that."""
    batches, tolerance = (
        torch.randint(1, models.VOCABULARY, (3, 3, 9)).to(device),
        0.01 if device.type == "cpu" else 0.3,
    )
    assert_alike_on_some(batches, lambda model, x: models.step(model, input_ids=x, labels=x), model, twin, tolerance)


@both_recipes
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3_text", "phi3", "gpt2"])
def test_families(device, recipe, family):
    model, twin = pair(models.build(family, device), recipe)
    assert len(in_fp8(model)) == (8 if family in ("phi3", "gpt2") else 14)
    assert apex.fusion_report(model).left == {"lm_head": "not in FP8, since it is the head"}
    assert_same_step(model, twin, device)


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options))


@both_recipes
@pytest.mark.parametrize("case", ["plain", "dropout", "trained base", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora(device, recipe, case):
    model = adapted(
        models.build("gpt2" if case == "gpt2" else "llama", device), r=16, lora_dropout=0.2 * (case == "dropout")
    )
    model, twin = pair(model.requires_grad_() if case == "trained base" else model, recipe)
    assert all(name.endswith("base_layer") for name in in_fp8(model))
    assert_same_step(model, twin, device)
    with model.disable_adapter(), twin.disable_adapter():
        assert_alike([model(**models.batch(device)).loss], [twin(**models.batch(device)).loss], 0.03)


def test_adapters_that_come_later_stay_wide(kernel_device):
    early = fuse(adapted(models.build("llama", kernel_device), r=16), "tensorwise")
    late = adapted(fuse(models.build("llama", kernel_device), "tensorwise"), r=16)
    assert apex.fusion_report(late) == apex.fusion_report(early)
    inputs = models.batch(kernel_device)
    assert_alike(models.step(late, **inputs), models.step(early, **inputs), 0)
    assert "fp8_cast" in dict(native_calls(lambda: models.step(late, **inputs)))


@both_recipes
@pytest.mark.parametrize("entries", ["model", "step", "both"])
@pytest.mark.filterwarnings("error:.*runs without a CUDA graph")
def test_graphs_follow_the_weights(kernel_device, recipe, entries):
    whole_step = entries != "model"

    def program(entry):
        has_graphs = entries == "both" and entry is apex.capture
        model = fuse(Block().to(kernel_device, torch.bfloat16), recipe, graphs=has_graphs)
        optimizer = FusedAdam(model.parameters(), lr=0.02)

        def train_step(x):
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        step, losses = entry(train_step) if whole_step else entry(model) and train_step, []
        for x in [torch.randn(21, 32).to(kernel_device, torch.bfloat16) for _ in range(8)]:
            losses.append(step(x))
            model.q.weight.data.mul_(2)
        return losses, model.state_dict()

    with graphs_on(kernel_device):
        compare(program, apex.capture if whole_step else with_graphs, replays=3)


def train_on_ranks(wrapper, recipe):
    """Beside a copy that takes every rank's batch by itself."""
    device, ranks = torch.device(rank_device()), distributed.get_world_size()
    torch.manual_seed(0)
    model = fuse(nn.Sequential(Block(), Block()).to(device), recipe)
    alone = copy.deepcopy(model)
    if wrapper == "fsdp":
        mesh = distributed.init_device_mesh(device.type, (ranks,))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
    wrapped = nn.parallel.DistributedDataParallel(model) if wrapper == "ddp" else model
    assert in_fp8(model) == in_fp8(alone)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, alone)]
    for _ in range(2):
        batches = torch.randn(ranks, 21, 32).to(device)
        wrapped(batches[distributed.get_rank()]).square().mean().backward()
        for x in batches:
            (alone(x).square().mean() / ranks).backward()
        grads = [each.grad.full_tensor() if wrapper == "fsdp" else each.grad for each in model.parameters()]
        assert_alike(grads, [each.grad for each in alone.parameters()], 1e-6)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def on_kernels(*args):
    if torch.device(rank_device()).type == "cuda":
        return train_on_ranks(*args)
    with stand_ins.active():
        return train_on_ranks(*args)


@pytest.mark.parametrize(("wrapper", "recipe"), [("ddp", "tensorwise"), ("fsdp", "tensorwise"), ("fsdp", "rowwise")])
def test_ranks(processes, wrapper, recipe):
    processes.run(2, on_kernels, wrapper, recipe)
