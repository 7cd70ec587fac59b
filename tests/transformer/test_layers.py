import copy
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

from apex import normalization
from apex.contrib import layer_norm
from apex.transformer import layers as norms
from apex.transformer import parallel_state
from apex.transformer.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding, layers
from tests.transformer.support import own_shard, run

SEQUENCE = {"sequence_parallel_enabled": True}
SYNCHRONOUS = {"no_async_tensor_model_parallel_allreduce": True}
# The options, and the dimensions along which the input and the output are cut.
LINEARS = [
    (ColumnParallelLinear, {}, None, None),
    (ColumnParallelLinear, {"gather_output": False, **SYNCHRONOUS}, None, -1),
    (ColumnParallelLinear, {"gather_output": False, **SYNCHRONOUS, **SEQUENCE}, 0, -1),
    (RowParallelLinear, {}, None, None),
    (RowParallelLinear, {"input_is_parallel": True, **SEQUENCE}, -1, 0),
]


def cut(whole, dim):
    return whole if dim is None else own_shard(whole, dim)


def build(kind, options, weight, bias, dtype):
    layer = kind(weight.shape[1], weight.shape[0], params_dtype=dtype, **options)
    layer.weight.detach().copy_(cut(weight, layer.weight.partition_dim))
    layer.bias.detach().copy_(cut(bias, getattr(layer.bias, "partition_dim", None)))
    return layer


def check_linear(device, kind, options, input_dim, output_dim, precision, fused, skip_bias):
    # Small integers are exact in every dtype.
    x, weight, bias, dy = (
        torch.randint(-2, 3, shape).to(device, torch.float64) for shape in [(4, 3, 6), (8, 6), (8,), (4, 3, 8)]
    )
    dtype = torch.float32 if precision == "autocast" else precision
    options = {**options, "gradient_accumulation_fusion": fused, "skip_bias_add": skip_bias}
    layer = build(kind, options, weight, bias, dtype)
    own_x = cut(x, input_dim).to(dtype, copy=True).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
        y, returned_bias = layer(own_x)
    if fused:
        layer.weight.main_grad = torch.ones_like(layer.weight, dtype=torch.float32)
    y.mul_(1).backward(cut(dy, output_dim).to(y.dtype))

    assert y.dtype == (torch.bfloat16 if precision == "autocast" else dtype)
    assert returned_bias is (layer.bias if skip_bias else None)
    assert torch.equal(y.double(), cut(F.linear(x, weight, None if skip_bias else bias), output_dim))
    assert torch.equal(own_x.grad.double(), cut(dy @ weight, input_dim))
    assert (layer.weight.grad is None) == fused
    dweight = layer.weight.main_grad - 1 if fused else layer.weight.grad
    assert torch.equal(dweight.double(), cut(dy.flatten(0, 1).t() @ x.flatten(0, 1), layer.weight.partition_dim))
    if not skip_bias:
        if getattr(layer.bias, "sequence_parallel_enabled", False):
            dist.all_reduce(layer.bias.grad, group=parallel_state.get_tensor_model_parallel_group())
        assert torch.equal(layer.bias.grad.double(), cut(dy.sum((0, 1)), getattr(layer.bias, "partition_dim", None)))


def check_linears(device):
    for linear, *more in itertools.product(LINEARS, [torch.float32, torch.bfloat16, "autocast"], *[[False, True]] * 2):
        check_linear(device, *linear, *more)


@pytest.mark.parametrize("ranks", [1, 2])
def test_linear_layers(processes, device, ranks):
    run(processes, check_linears, device, tensor=ranks, device=device)


@pytest.mark.gpu
def test_linear_layers_on_nccl(processes):
    run(processes, check_linears, torch.device("cuda", 0), device="cuda", backend="nccl")


def check_unusual_uses():
    x, weight, bias = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(4, 6), (8, 6), (8,)])

    def penalty_gradients(function, x, weight):
        first = torch.autograd.grad(function(x).sin().sum(), (x, weight), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), (x, weight))

    expected_dx, expected_dweight = penalty_gradients(lambda x: F.linear(x, weight, bias), x, weight)
    for kind, options, input_dim, _ in LINEARS:
        layer = build(kind, options, weight.detach(), bias.detach(), torch.float64)
        dx, dweight = penalty_gradients(lambda x, layer=layer: layer(x)[0], cut(x, input_dim), layer.weight)
        assert_close((dx, dweight), (cut(expected_dx, input_dim), cut(expected_dweight, layer.weight.partition_dim)))

    layer = ColumnParallelLinear(6, 8, gradient_accumulation_fusion=True)
    with pytest.raises(RuntimeError, match=r"main_grad.* \[4, 6\]"):
        layer(torch.ones(6))[0].sum().backward()
    with pytest.raises(RuntimeError, match=r"\[\.\.\., 6\], not \[6, 2\]"):
        layer(torch.ones(6, 2))
    layer.weight.requires_grad_(False)
    for shape in [(6,), (0, 6), (2, 1, 1, 6)]:
        layer(torch.ones(shape))[0].sum().backward()
    assert layer.bias.grad.tolist() == [3] * 4

    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        ColumnParallelLinear(6, 8, **LINEARS[2][1])(torch.ones(5, 1, 6))
    assert kept == [5 * 6, 4 * 6]  # the input's shard, not the gathered whole


def test_second_derivatives_frozen_weights_and_odd_inputs(processes):
    run(processes, check_unusual_uses, tensor=2)


def check_embedding(device):
    weight, dy = (torch.randint(-3, 4, shape).to(device, torch.bfloat16) for shape in [(6, 5), (2, 4, 5)])
    ids = torch.tensor([[0, 2, 3, 5], [5, 5, -1, 6]], device=device)
    layer = VocabParallelEmbedding(6, 5, params_dtype=torch.bfloat16)
    layer.weight.detach().copy_(weight[layer.vocab_start_index : layer.vocab_end_index])
    vectors = layer(ids)
    vectors.backward(dy)
    one_hot = (ids[..., None] == torch.arange(6, device=device)).bfloat16()
    assert torch.equal(vectors, one_hot @ weight)
    assert torch.equal(layer.weight.grad, own_shard(one_hot.flatten(0, 1).t() @ dy.flatten(0, 1), 0))
    assert ids.tolist() == [[0, 2, 3, 5], [5, 5, -1, 6]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_embedding(processes, device, ranks):
    run(processes, check_embedding, device, tensor=ranks, device=device)


def check_construction():
    rank = dist.get_rank()
    for kind, dim in ((ColumnParallelLinear, 0), (RowParallelLinear, 1)):
        torch.manual_seed(1)
        options = {"use_cpu_initialization": True, "keep_master_weight_for_test": True, "params_dtype": torch.float16}
        layer = kind(8, 8, stride=2, **options)
        torch.manual_seed(1)
        whole = torch.nn.init.xavier_normal_(torch.empty(8, 8)).half()
        assert torch.equal(layer.master_weight, whole)
        assert torch.equal(layer.weight, whole.index_select(dim, torch.tensor([0, 1, 4, 5]) + 2 * rank))
        assert vars(layer.weight) == {"tensor_model_parallel": True, "partition_dim": dim, "partition_stride": 2}
        assert vars(layer.bias) == (vars(layer.weight) if dim == 0 else {"sequence_parallel_enabled": False})
        assert not layer.bias.any()
        assert layers.param_is_not_tensor_parallel_duplicate(layer.bias) == (dim == 0 or rank == 0)

    before = torch.get_rng_state()
    layer = ColumnParallelLinear(3, 4, bias=False, init_method=torch.nn.init.normal_, keep_master_weight_for_test=True)
    assert torch.equal(layer.weight, torch.randn(2, 3, generator=torch.Generator().manual_seed(2718 + rank)))
    assert torch.equal(torch.get_rng_state(), before)
    assert layer.bias is layer.master_weight is None

    for attempt, error, message in [
        (lambda: ColumnParallelLinear(4, 5), AssertionError, "output_size 5 .* size 2"),
        (lambda: RowParallelLinear(5, 4), AssertionError, "input_size 5 .* size 2"),
        (lambda: VocabParallelEmbedding(5, 4), AssertionError, "num_embeddings 5 .* size 2"),
        (lambda: ColumnParallelLinear(4, 4, **SEQUENCE), RuntimeError, "no_async"),
        (lambda: ColumnParallelLinear(4, 4, **SEQUENCE, **SYNCHRONOUS)(torch.ones(2, 4)), AssertionError, "gather"),
        (lambda: RowParallelLinear(4, 4, **SEQUENCE), RuntimeError, "input_is_parallel"),
    ]:
        with pytest.raises(error, match=message):
            attempt()


def test_construction(processes):
    run(processes, check_construction, tensor=2, backend="gloo")  # it follows the CPU's generator


def test_warnings(one_rank):
    with pytest.warns(UserWarning, match="size of 1"):
        ColumnParallelLinear(2, 2, **SEQUENCE)
    with pytest.warns(UserWarning, match="accumulation_in_fp16"):
        RowParallelLinear(2, 2, accumulation_in_fp16=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ColumnParallelLinear(4, 6, init_method=torch.nn.init.ones_),
        lambda: RowParallelLinear(4, 6, input_is_parallel=True, init_method=torch.nn.init.ones_, **SEQUENCE),
        lambda: VocabParallelEmbedding(4, 6, torch.nn.init.ones_),
        lambda: norms.FusedLayerNorm(4, **SEQUENCE),
        lambda: norms.MixedFusedLayerNorm(4, **SEQUENCE),
        lambda: norms.FastLayerNorm(4, **SEQUENCE),
    ],
)
def test_copies_and_deferred_layers_keep_their_parameters_attributes(one_rank, make):
    layer = make().to(one_rank)
    with torch.device("meta"):
        deferred, loaded = make(), make()
    assert deferred.weight.is_meta
    deferred.to_empty(device=one_rank).reset_parameters()
    loaded.load_state_dict(layer.state_dict(), assign=True)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), deferred, loaded):
        assert_close(twin.state_dict(), layer.state_dict())
        for ours, theirs in zip(layer.parameters(), twin.parameters(), strict=True):
            assert vars(ours)
            assert vars(ours).items() <= vars(theirs).items()


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize(
    "base", [normalization.FusedLayerNorm, normalization.MixedFusedLayerNorm, layer_norm.FastLayerNorm]
)
def test_norms(base, enabled):
    layer, x = getattr(norms, base.__name__)(5, 0.1, sequence_parallel_enabled=enabled), torch.randn(2, 5)
    assert isinstance(layer, base)
    assert [each.sequence_parallel_enabled for each in (layer, layer.weight, layer.bias)] == [enabled] * 3
    assert_close(layer(x), F.layer_norm(x, [5], eps=0.1))
    assert norms.FusedLayerNorm(5, elementwise_affine=False, sequence_parallel_enabled=enabled).weight is None


def test_attribute_helpers():
    source, partial, target = torch.ones(3, 1).unbind()
    layers.set_tensor_model_parallel_attributes(source, True, 1, 3)
    with pytest.raises(AssertionError, match="already has"):
        layers.set_tensor_model_parallel_attributes(source, False, 0, 1)
    assert vars(source) == {"tensor_model_parallel": True, "partition_dim": 1, "partition_stride": 3}
    partial.partition_stride = 2
    layers.copy_tensor_model_parallel_attributes(target, partial)
    assert vars(target) == {"partition_stride": 2}
    layers.set_defaults_if_not_set_tensor_model_parallel_attributes(target)
    assert vars(target) == {"tensor_model_parallel": False, "partition_dim": -1, "partition_stride": 2}


def test_a_layer_with_a_closure_for_its_initialiser_can_be_saved(one_rank):
    layer = ColumnParallelLinear(4, 6, init_method=lambda weight: weight.fill_(2))
    twin = pickle.loads(pickle.dumps(layer))
    assert_close(twin.state_dict(), layer.state_dict())
    with pytest.raises(RuntimeError, match="cannot be pickled"):
        twin.reset_parameters()
