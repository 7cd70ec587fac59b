"""Layers and blocks in FP8 against the float64 reference of the same quantisation."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import apex
from apex.optimizers import FusedAdam
from tests.fp8.support import RECIPES, Block, Mlp, assert_alike, assert_alike_on_some, fuse, native_calls, pair, step
from tests.op_contract import KERNEL_DTYPES, OpContract, error_of, misaligned, run

pytestmark = pytest.mark.kernels
both_recipes = pytest.mark.parametrize("recipe", RECIPES)


def assert_same_step(model, twin, x, run=step):
    """For several layers in fp32. FP8 moves a result by 4% or more, so on a CPU a wide product in its place would show.

    A GPU's GEMM sums in fewer bits, and with scales by rows writes bf16, so there many values round the other way.
    """
    assert_alike_on_some([x, torch.randn_like(x), torch.randn_like(x)], run, model, twin, 2e-3 if x.is_cpu else 0.09)


@both_recipes
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("shape", [(1, 64), (3, 7, 64), (160, 64)])
def test_one_layer(device, recipe, dtype, shape):
    model, twin = pair(nn.Linear(64, 48).to(device, dtype), recipe)
    x = torch.randn(shape, device=device).to(dtype)
    assert_alike(step(model, x), step(twin, x), 1e-6 if (device.type, dtype) == ("cpu", torch.float32) else 6e-3)


@both_recipes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_layer_under_autocast(device, recipe, dtype):
    model, twin = pair(nn.Linear(64, 48).to(device), recipe)
    x = torch.randn(21, 64, device=device)
    with torch.autocast(device.type, dtype):
        assert_alike(step(model, x), step(twin, x), 6e-3)


@both_recipes
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("form", ["gate first", "up first", "halves", "halves, gate last", "plain"])
def test_blocks(device, recipe, form, bias):
    model, twin = pair(Block(form, bias).to(device), recipe)
    x = torch.randn(3, 23, 32, device=device)
    assert_same_step(model, twin, x)


@both_recipes
@pytest.mark.parametrize("frozen", ["mlp.gate", "mlp.down", "k", "mlp.gate mlp.up", "q k v w out mlp"])
def test_frozen_layers(kernel_device, recipe, frozen):
    block = Block().to(kernel_device)
    for name in frozen.split():
        block.get_submodule(name).requires_grad_(False)
    (model, twin), x = pair(block, recipe), torch.randn(69, 32, device=kernel_device)
    assert_same_step(model, twin, x)


@both_recipes
@pytest.mark.parametrize("case", ["mlp.up", "mlp.down", "k", "unused", "hook"])
def test_groups_that_are_not_whole(kernel_device, recipe, case):
    block = Block().to(kernel_device)
    block.uses_all = case != "unused"
    if case == "hook":
        block.mlp.up.register_forward_hook(lambda module, args, output: 2 * output)
    model, twin = pair(block, recipe, fp8_exclude=[] if case in ("unused", "hook") else [case])
    x = torch.randn(69, 32, device=kernel_device)
    assert_same_step(model, twin, x)


@pytest.mark.parametrize("trained", ["down", "up"])
def test_an_input_without_a_gradient(kernel_device, trained):
    mlp = Mlp("gate first").to(kernel_device).requires_grad_(False)
    mlp.get_submodule(trained).requires_grad_()
    models, x = pair(mlp, "tensorwise"), torch.randn(69, 32, device=kernel_device)

    def gradient(model, x):
        return torch.autograd.grad(model(x).square().sum(), model.get_submodule(trained).weight)

    assert_same_step(*models, x, gradient)


@both_recipes
@pytest.mark.parametrize("case", ["bf16", "autocast", "fp16 autocast"])
def test_16_bits(device, recipe, case):
    dtype = torch.bfloat16 if case == "bf16" else torch.float32
    model, twin = pair(Block(bias=case != "bf16").to(device, dtype), recipe)
    x = torch.randn(3, 23, 32, device=device).to(dtype)
    with torch.autocast(device.type, torch.float16 if "fp16" in case else torch.bfloat16, case != "bf16"):
        assert_alike(step(model, x), step(twin, x), 0.1)


def test_what_is_cast_and_kept(kernel_device):
    block, x = Block().to(kernel_device, torch.bfloat16), torch.randn(512, 32, device=kernel_device).bfloat16()
    wide, block = apex.fuse(copy.deepcopy(block)), fuse(block, "tensorwise")
    step(block, x)
    calls = native_calls(lambda: step(block, x))
    names = [name for name, _ in calls]
    assert names.count("fp8_cast_gated") == names.count("fp8_cast_gated_gradients") == 1
    assert not {"gated_forward", "gated_backward"} & set(names)
    # One cast for q, k and v, one for w, and one for gate and up, each with the maxima from a norm.
    assert sum(name == "fp8_cast" and args[4] is not None for name, args in calls) == 3

    def kept(model):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
            model(x.requires_grad_())
        return [tensor for tensor in saved.values() if tensor.numel() >= x.numel()]

    assert [tensor.dtype for tensor in kept(block)].count(torch.float8_e4m3fn) == 4
    assert sum(tensor.nbytes for tensor in kept(block)) < sum(tensor.nbytes for tensor in kept(wide))


@both_recipes
@pytest.mark.parametrize("way", ["data", "replaced", "state_dict", "optimizer", "flat buffer"])
def test_a_cast_is_never_stale(device, recipe, way):
    model, x = fuse(Block().to(device), recipe), torch.randn(40, 32, device=device)
    before = step(model, x)[0]
    if way == "state_dict":
        model.load_state_dict(Block().state_dict())
    elif way == "optimizer":
        FusedAdam(model.parameters(), lr=0.1).step()
    for parameter in model.parameters():
        if way == "data":
            parameter.data.mul_(3)
        elif way in ("replaced", "flat buffer"):
            parameter.data = misaligned(parameter.data * 3) if way == "flat buffer" else parameter.data * 3
    fresh = Block().to(device)
    fresh.load_state_dict(model.state_dict())
    assert_alike(step(model, x), step(fuse(fresh, recipe), x), 0.02 if way == "flat buffer" else 0)
    assert error_of(model(x), before) > 0.1


@both_recipes
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_accumulation(device, recipe, reentrant):
    model, x = fuse(Block("plain").to(device), recipe), torch.randn(40, 32, device=device, requires_grad=True)
    results = []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        model.zero_grad()
        for _ in range(1 if call is model else 2):
            torch.manual_seed(0)
            call(x).square().sum().backward()
        results.append([parameter.grad * (2 if call is model else 1) for parameter in model.parameters()])
    assert_alike(*results, 0)


@both_recipes
def test_zeros_outliers_and_tiny_gradients(device, recipe):
    model, x = fuse(Block().to(device), recipe), torch.randn(40, 32, device=device)
    for each in (torch.zeros_like(x), x.index_fill(1, torch.tensor([3], device=device), 1e4)):
        assert all(result.isfinite().all() for result in step(model, each))
    usual, tiny = (torch.autograd.grad(model(x).sum() * size, list(model.parameters())) for size in (1, 2.0**-70))
    assert_alike([grad * 2.0**70 for grad in tiny], usual, 1e-6)


@both_recipes
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("place", ["input", "weight", "gradient"])
def test_inf_and_nan_reach_every_weights_gradient(device, recipe, bad, place):
    model, x = fuse(Mlp("gate first").to(device), recipe), torch.randn(40, 32, device=device)
    grad = torch.randn_like(x)
    {"input": x, "weight": model.up.weight.data, "gradient": grad}[place][5, 7] = bad
    model(x).backward(grad)
    assert not any(layer.weight.grad.isfinite().all() for layer in (model.gate, model.down))


def test_a_block_may_be_differentiated_twice(device):
    wide, x = Block().to(device), torch.randn(40, 32, device=device, requires_grad=True)

    def penalty_gradient(model):
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [model.q.weight, model.mlp.up.weight])

    assert_alike(penalty_gradient(fuse(copy.deepcopy(wide), "tensorwise")), penalty_gradient(wide), 0.15)


@both_recipes
def test_compiled_blocks_stay_in_fp8(device, recipe):
    torch.compiler.reset()
    (model, twin), x = pair(Mlp("gate first", True).to(device), recipe), torch.randn(69, 32, device=device)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(model, twin, x)


def test_wrong_inputs_get_torchs_errors(device):
    layer = fuse(nn.Linear(32, 16).to(device), "tensorwise")
    for x in (torch.ones(4, 48), torch.ones(4, 32).bfloat16()):
        with pytest.raises(RuntimeError, match="mat1"):
            layer(x.to(device))


class TestContract(OpContract):
    node = "Fp8Linear"

    def module(self, device, dtype=torch.float32):
        torch.manual_seed(0)
        return fuse(nn.Linear(64, 16).to(device, dtype), "tensorwise")

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(batch, 64, device=device).to(dtype)]

    # It follows autocast as a linear layer does, a cast's maxima are no output when they are given, and the next
    # test stands for the five that compare what runs wide with what does not.
    test_autocast_changes_nothing = test_kernels_run_both_ways_and_pass_opcheck = None
    test_inductor_gives_the_kernels_own_results = None  # it compiles the portable form
    test_double_backward = test_batched_gradients = test_function_transforms = None
    test_export_at_another_batch_size = test_trace_saves_and_runs_at_another_batch_size = None

    @pytest.mark.filterwarnings("ignore:.*torch.jit.*", "error::torch.jit.TracerWarning")
    def test_what_needs_torchs_operators_runs_wide(self, device):
        layer, (x,) = self.module(device), self.inputs(device)
        y, grad = run(lambda x: nn.functional.linear(x, layer.weight, layer.bias), x)
        for other in (torch.export.export(layer, (x,)).module(), torch.jit.trace(layer, x, check_trace=False)):
            assert_close(run(other, x), (y, grad))
        assert_close(torch.func.vmap(layer)(x[None])[0], y)
        x, ones = x.requires_grad_(), torch.ones_like(y)
        assert_close(torch.autograd.grad(layer(x), x, ones, create_graph=True)[0], ones @ layer.weight)
        assert_close(torch.autograd.grad(layer(x), x, ones[None], is_grads_batched=True)[0][0], ones @ layer.weight)
