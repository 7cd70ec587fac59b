import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from apex._ops import batch_norm
from apex.contrib.cudnn_gbn import GroupBatchNorm2d
from apex.contrib.groupbn import BatchNorm2d_NHWC
from apex.parallel import SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group
from tests.processes import rank_device

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def compare(layer, sizes, place, shape, dtype=torch.float32, adds=False, order=None, averages=False, device=None):
    """Runs `layer` on batch `place` of those with `sizes`, and torch's layer in float64 on them all.

    `shape` is one sample's, with the channels first. `order` is that of the input's dimensions in memory.
    """
    device = device or next((tensor.device for tensor in layer.state_dict().values()), rank_device())
    reference = nn.BatchNorm1d(shape[0], layer.eps, layer.momentum, layer.affine, layer.track_running_stats).double()
    with torch.no_grad():
        for param in layer.parameters():
            param.copy_(torch.randn(shape[0]))
    reference.train(layer.training).load_state_dict(layer.state_dict())
    x, z, dy = (torch.randn(sum(sizes), *shape).to(dtype).double().requires_grad_() for _ in range(3))
    rows = slice(sum(sizes[:place]), sum(sizes[: place + 1]))

    def local(whole):
        part = whole.detach()[rows].to(device, dtype)
        return part.movedim(1, -1).contiguous() if layer.channel_last else part

    my_x, my_z = local(x), local(z).requires_grad_()
    if order:
        my_x = my_x.permute(order).contiguous().permute(torch.tensor(order).argsort().tolist())
    got = layer(my_x.requires_grad_(), *[my_z] * adds)
    got.backward(local(dy))

    y = reference(x.unsqueeze(-1).flatten(2)).view(x.shape) + (z if adds else 0)
    if layer.fuse_relu:
        y = y * (y > 0)
    share = (y * dy).sum() / len(sizes) if averages else (y * dy)[rows].sum()
    params = list(reference.parameters())
    expected_grads = torch.autograd.grad(share, params, retain_graph=True) if params else ()
    y.backward(dy)

    limit = max(TOLERANCE[tensor.dtype] for tensor in (got, *layer.buffers()) if tensor.is_floating_point())
    assert_close(got, local(y), atol=limit, rtol=limit)
    if order and got.numel() and my_x.is_contiguous(memory_format=torch.channels_last):
        assert got.is_contiguous(memory_format=torch.channels_last)
    loosely = {"atol": limit, "rtol": limit, "check_dtype": False, "check_device": False}
    assert_close([my_x.grad, my_z.grad], [local(x.grad), local(z.grad) if adds else None], **loosely)
    assert_close(layer.state_dict(), reference.state_dict(), **loosely)
    loosely["atol"] *= (x.numel() / shape[0]) ** 0.5
    assert_close([param.grad for param in layer.parameters()], list(expected_grads), **loosely)


def compare_variants(device, sizes):
    def check(shape, dtype=torch.float32, layer_dtype=torch.float32, adds=False, order=None, **options):
        layer = SyncBatchNorm(shape[0], **options).to(device, layer_dtype)
        compare(layer, sizes, dist.get_rank(), shape, dtype, adds, order, device=device)

    for dtype, last in itertools.product(TOLERANCE, (False, True)):
        for shape in ((3,), (5, 7), (3, 4, 5), (2, 3, 1, 2), (1, 1, 1)):
            check(shape, dtype, torch.promote_types(dtype, torch.float32), channel_last=last)
        check((3, 4, 5), dtype, dtype, channel_last=last, momentum=None)
        check((3, 4, 5), dtype, channel_last=last, affine=False, eps=0.3)
    for order in ((0, 2, 3, 1), (3, 2, 1, 0)):
        check((3, 4, 5), order=order, track_running_stats=False)
    for last in (False, True):
        check((3, 4), adds=True, channel_last=last)
        check((3, 4, 2), adds=True, channel_last=last, fuse_relu=True)
    check((3, 2), layer_dtype=torch.bfloat16)
    check((65, 20, 20), channel_last=True)


@pytest.mark.parametrize("sizes", [(3, 3), (0, 5), (1, 0, 6, 2)])
def test_equals_batch_norm_of_the_joined_batches(processes, device, sizes):
    processes.run(len(sizes), compare_variants, device, sizes)


def on_one_rank():
    """The layer does not communicate when it is alone, so this calls the op."""
    x = torch.randn(4, 3, 5, device="cuda", requires_grad=True)
    dy = torch.randn_like(x)
    got = batch_norm.synchronized(x, None, None, batch_norm.Spec(None, None, 0.1, 1e-5, dist.group.WORLD))
    expected = nn.functional.batch_norm(x, None, None, training=True)
    assert_close(*((y, torch.autograd.grad(y, x, dy)) for y in (got, expected)), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_nccl(processes):
    processes.run(1, on_one_rank, backend="nccl")


def normalize(batches, device):
    layer = SyncBatchNorm(1).to(device)
    x = torch.tensor(batches[dist.get_rank()], dtype=torch.float32, device=device).view(-1, 1).requires_grad_()
    y = layer(x)
    y.sum().backward()
    assert layer.weight.grad.isfinite().all()
    return [*y.flatten().tolist(), layer.running_mean.item(), layer.running_var.item()]


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([[1], [2, 3, 6]], [[-1.069043, 0.3, 1.366667], [-0.534522, 0, 1.603565, 0.3, 1.366667]]),
        ([[1], [3]], [[-0.999995, 0.2, 1.1], [0.999995, 0.2, 1.1]]),
        ([[], []], [[0, 1], [0, 1]]),
        (
            [[10000, 10001], [10002, 10003]],
            [[-1.341635, -0.447212, 1000.15, 1.066667], [0.447212, 1.341635, 1000.15, 1.066667]],
        ),
    ],
)
def test_known_values(processes, device, batches, expected):
    assert_close(processes.run(2, normalize, batches, device), expected, atol=1e-5, rtol=1e-6, check_dtype=False)


def refuses_a_single_value():
    layer = SyncBatchNorm(2)
    with pytest.raises(ValueError, match="1 value per channel"):
        layer(torch.ones(dist.get_rank(), 2))
    assert_close(layer.state_dict(), SyncBatchNorm(2).state_dict())


def evaluates_alone():
    if dist.get_rank() == 0:
        for tracks in (True, False):
            compare(SyncBatchNorm(3, track_running_stats=tracks).eval(), [4], 0, (3, 2))


def differentiates_twice():
    whole, dy = torch.randn(2, 4, 3, 2, dtype=torch.float64)
    rows, results = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2), []
    for layer, part in ((SyncBatchNorm(3), rows), (nn.BatchNorm1d(3), slice(None))):
        x = whole.clone().requires_grad_()
        (grad,) = torch.autograd.grad(layer.double()(x[part]), x, dy[part], create_graph=True)
        grad.square().sum().backward()
        results.append([x.grad[rows], layer.weight.grad])
    dist.all_reduce(results[0][1])
    assert_close(*results)


def compiles():
    layer, x = SyncBatchNorm(3, fuse_relu=True), torch.randn(2, 4, 3)[dist.get_rank()]
    assert_close(torch.compile(copy.deepcopy(layer), backend="aot_eager")(x), layer(x))


@pytest.mark.parametrize("case", [refuses_a_single_value, evaluates_alone, differentiates_twice, compiles])
def test_on_two_ranks(processes, case):
    processes.run(2, case)


def compare_blocks(device):
    block, place = divmod(dist.get_rank(), 2)
    torch.manual_seed(block)
    group = create_syncbn_process_group(2)
    assert dist.get_process_group_ranks(group) == [2 * block, 2 * block + 1]
    compare(copy.deepcopy(SyncBatchNorm(3, process_group=group)).to(device), (2, 3), place, (3, 4))
    compare(BatchNorm2d_NHWC(3, True, 2).to(device), (2, 3), place, (3, 4, 2), adds=True, averages=True)
    compare(GroupBatchNorm2d(3, 2, eps=0.1, momentum=0.5).to(device), (3, 1), place, (3, 4, 2), averages=True)
    compare(GroupBatchNorm2d(3, 1).to(device), (3,), 0, (3, 4, 2))
    with pytest.raises(ValueError, match="divides the 4 ranks"):
        create_syncbn_process_group(3)
    stranger = SyncBatchNorm(3, process_group=dist.new_group([0]))
    if dist.get_rank():
        with pytest.raises(ValueError, match="not in process_group"):
            stranger(torch.ones(2, 3))


def test_blocks_of_ranks(processes, device):
    processes.run(4, compare_blocks, device)


@given(
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=5),
    flags=st.tuples(*[st.booleans()] * 5),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_without_a_process_group_it_is_batch_norm(device, shape, flags, dtype):
    affine, last, relu, adds, training = flags
    torch.manual_seed(0)
    layer = SyncBatchNorm(shape[0], affine=affine, channel_last=last, fuse_relu=relu).to(device).train(training)
    compare(layer, [6], 0, shape, dtype, adds)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("affine", [False, True])
def test_a_16_bit_input_with_fp32_weights(device, dtype, affine):
    compare(SyncBatchNorm(3, affine=affine).to(device), [8], 0, (3,), dtype)


def test_odd_channels_on_a_large_map(device):
    compare(SyncBatchNorm(65, channel_last=True).to(device), [1], 0, (65, 100, 100))


@pytest.mark.filterwarnings("ignore")
def test_compile_export_and_trace():
    layer, example, x = SyncBatchNorm(3, channel_last=True, fuse_relu=True), torch.randn(2, 4, 3), torch.randn(5, 4, 3)
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    exported = torch.export.export(layer.eval(), (example,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert_close([exported.module()(x), torch.jit.trace(layer, example)(x)], [layer(x)] * 2)


def test_bad_input_changes_nothing():
    layer = SyncBatchNorm(3)
    for inputs, error, message in [
        ([torch.ones(3)], ValueError, "a batch and a channel"),
        ([torch.ones(2, 4, 3)], ValueError, "4 channels in its second"),
        ([torch.ones(2, 3, dtype=torch.int64)], TypeError, "floating"),
        ([torch.ones(2, 3), torch.ones(3)], ValueError, "z has shape"),
        ([torch.ones(2, 3, device="meta")], ValueError, "on meta"),
    ]:
        with pytest.raises(error, match=message):
            layer(*inputs)
    assert_close(layer.state_dict(), SyncBatchNorm(3).state_dict())


def test_conversion():
    shared, frozen = nn.BatchNorm1d(3, eps=0.2, momentum=None), nn.BatchNorm1d(3).requires_grad_(False).eval()
    bare = nn.BatchNorm1d(3, affine=False, track_running_stats=False)
    model = nn.Sequential(shared, nn.Sequential(frozen, bare), nn.InstanceNorm1d(3), shared).double()
    x = torch.randn(4, 3, 5, dtype=torch.float64)
    model(x)
    original = copy.deepcopy(model)
    assert convert_syncbn_model(model) is model
    assert [type(layer) for layer in (model[0], *model[1], model[2])] == [SyncBatchNorm] * 3 + [nn.InstanceNorm1d]
    assert model[0] is model[3]
    assert model[0].weight is shared.weight
    assert_close((model(x), model.state_dict()), (original(x), original.state_dict()))
    root = convert_syncbn_model(nn.BatchNorm2d(3), "group", True)
    assert (type(root), root.process_group, root.channel_last) == (SyncBatchNorm, "group", True)
    again = convert_syncbn_model(BatchNorm2d_NHWC(3, fuse_relu=True))
    assert (again.channel_last, again.fuse_relu) == (True, True)
    with pytest.raises(ValueError, match="run one batch"):
        convert_syncbn_model(nn.LazyBatchNorm1d())


def test_groups_need_torch_distributed():
    assert create_syncbn_process_group(0) is None
    for build in (create_syncbn_process_group, lambda size: GroupBatchNorm2d(3, size)):
        with pytest.raises(RuntimeError, match="init_process_group"):
            build(2)


def test_group_batch_norm_follows_autocast(device):
    layer = GroupBatchNorm2d(3, 1).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        for form in (layer, torch.compile(layer, fullgraph=True, backend="eager")):
            assert form(torch.randn(2, 3, 4, 4, device=device)).dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"\[N, C, H, W\]"):
        layer(torch.ones(2, 3))
