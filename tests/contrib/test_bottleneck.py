"""The bottleneck block, and the halo exchanges of `bottleneck` and `peer_memory`."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.testing import assert_close

from apex.contrib.bottleneck import (
    Bottleneck,
    HaloExchangerAllGather,
    HaloExchangerNoComm,
    HaloExchangerPeer,
    HaloExchangerSendRecv,
    SpatialBottleneck,
)
from apex.contrib.bottleneck.bottleneck import FrozenBatchNorm2d
from apex.contrib.bottleneck.halo_exchangers import HaloPadder
from apex.contrib.peer_memory import PeerHaloExchanger1d, PeerMemoryPool


def randomized(block, device="cpu"):
    for buffer in block.state_dict(keep_vars=True).values():
        if not buffer.requires_grad:
            buffer.uniform_(0.5, 1.5)
    return block.to(device, torch.float64)


def reference(block, x):
    state, nhwc = block.state_dict(keep_vars=True), block.explicit_nhwc

    def stage(x, conv, norm, **options):
        weight = state[f"{conv}.weight"]
        y = functional.conv2d(x, weight.movedim(-1, 1) if nhwc else weight, **options)
        mean, var, scale, bias = (
            state[f"{norm}.{name}"].view(-1, 1, 1) for name in ("running_mean", "running_var", "weight", "bias")
        )
        return (y - mean) / var.sqrt() * scale + bias

    x = x.movedim(-1, 1) if nhwc else x
    y = stage(x, "conv1", "bn1", stride=block.stride).relu()
    y = stage(stage(y, "conv2", "bn2", padding=1).relu(), "conv3", "bn3")
    if "downsample.0.weight" in state:
        x = stage(x, "downsample.0", "downsample.1", stride=block.stride)
    return (x + y).relu().movedim(1, -1) if nhwc else (x + y).relu()


@pytest.mark.parametrize(("outputs", "stride"), [(4, 1), (6, 1), (4, 2)])
@pytest.mark.parametrize("nhwc", [False, True])
@pytest.mark.parametrize("kind", [Bottleneck, SpatialBottleneck])
def test_values_and_gradients(device, kind, outputs, stride, nhwc):
    block = randomized(kind(4, 2, outputs, stride, explicit_nhwc=nhwc), device)
    assert block.conv2.weight.shape == ((2, 3, 3, 2) if nhwc else (2, 2, 3, 3))
    assert len(block.state_dict()) == (15 if (outputs, stride) == (4, 1) else 20)
    x = torch.randn(2, 4, 5, 4, dtype=torch.float64, device=device, requires_grad=True)
    results = block(x), reference(block, x)
    assert_close(*((y, torch.autograd.grad(y.square().sum(), [x, *block.parameters()])) for y in results))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits(device, dtype):
    block, x = randomized(Bottleneck(4, 2, 6), device), torch.randn(2, 4, 5, 4, device=device)
    expected = reference(block, x.double()).to(dtype)
    with torch.autocast(device.type, dtype):
        assert_close(block.float()(x), expected, atol=0.1, rtol=0.05)
    assert_close(block.to(dtype)(x.to(dtype)), expected, atol=0.1, rtol=0.05)


def test_cached_norms_change_only_when_refreshed():
    block, x = Bottleneck(4, 2, 6).double(), torch.randn(2, 4, 5, 4, dtype=torch.float64)
    refresh, before = block.get_scale_bias_callable(), reference(block, x)
    assert len(block.state_dict()) == 20
    assert_close(randomized(block)(x), before)
    refresh()
    assert_close(block(x), reference(block, x))


def test_frozen_batch_norm_has_no_eps():
    norm = FrozenBatchNorm2d(2)
    norm.running_var.fill_(1e-6)
    norm.running_mean.fill_(1)
    assert_close(norm(torch.full((1, 2, 1, 1), 3.0)).flatten().tolist(), [2000.0, 2000.0], atol=1e-2, rtol=0)
    assert [part.shape for part in norm.get_scale_bias(True)] == [(1, 1, 1, 2)] * 2


def exchangers(ranks):
    place = ranks.index(dist.get_rank())
    pool = PeerMemoryPool(0, 0)
    assert pool.peer_ranks == sorted(ranks)
    return place, [
        HaloExchangerAllGather(ranks, place, dist.group.WORLD),
        HaloExchangerSendRecv(ranks, place),
        HaloExchangerPeer(ranks, place, pool, False),
    ]


def compare_slices(device, ranks):
    place, kinds = exchangers(ranks)
    heights = [2] * (len(ranks) - 1) + [3]
    for exchanger, stride, nhwc in itertools.product(kinds, (1, 2), (False, True)):
        split = (len(ranks), place, None, exchanger, 1, False)
        block = randomized(SpatialBottleneck(4, 3, 4, stride, explicit_nhwc=nhwc, spatial_parallel_args=split), device)
        dim = 1 if nhwc else 2
        x = torch.randn(2, 4, sum(heights), 4, dtype=torch.float64).movedim(2, dim).to(device).requires_grad_()
        got, expected = block(x.split(heights, dim)[place]), reference(block, x)
        assert_close(got, expected.split([-(-height // stride) for height in heights], dim)[place])
        grads = [torch.autograd.grad(y.square().sum(), [x, *block.parameters()]) for y in (got, expected)]
        totals = [grad.contiguous() for grad in grads[0]]
        for total in totals:
            dist.all_reduce(total)
        assert_close(totals, list(grads[1]))


def compare_padding(device, ranks):
    place, kinds = exchangers(ranks)
    for nhwc, splits_height, halo in itertools.product((False, True), (False, True), (0, 1, 2)):
        dim = (1 if nhwc else 2) + (not splits_height)
        whole = torch.randn(2, 3, 4, 2 * len(ranks)).to(device, torch.float16)
        expected = functional.pad(whole, (halo, halo)).narrow(3, 2 * place, 2 + 2 * halo).movedim(3, dim)
        inner = expected.narrow(dim, halo, 2)
        for exchanger in kinds:
            padder = HaloPadder(exchanger)
            padded = padder(inner, halo, nhwc, splits_height)
            padder.wait()
            assert torch.equal(padded, expected)
        y = torch.full_like(expected, torch.nan)
        y.narrow(dim, halo, 2).copy_(inner)
        PeerHaloExchanger1d(ranks, place, None, halo)(y, splits_height, nhwc)
        assert torch.equal(y, expected)
    with pytest.raises(ValueError, match="this is rank"):
        HaloExchangerSendRecv(ranks, (place + 1) % len(ranks)).left_right_halo_exchange(inner, inner)


@pytest.mark.parametrize("ranks", [[0, 1], [2, 0, 3, 1]])
@pytest.mark.parametrize("case", [compare_slices, compare_padding])
def test_slices_equal_the_whole_image(processes, device, case, ranks):
    processes.run(len(ranks), case, device, ranks)


def test_exchanges_without_a_neighbour():
    left, right = torch.randn(2, 3)
    assert_close(HaloExchangerNoComm([0, 1], 0).left_right_halo_exchange(left, right), (right, left))
    assert HaloExchangerSendRecv([0], 0).left_right_halo_exchange(left, right, *(filled := torch.ones(2, 3))) is None
    assert not filled.any()


def test_the_pool_gives_each_peer_a_tensor():
    first, second = PeerMemoryPool(0, 0, [4, 5]).allocate_peer_tensors([2, 3, 4, 5], torch.float16, True, True)
    assert (first.shape, first.dtype, first.stride(1)) == ((2, 3, 4, 5), torch.float16, 1)
    first.fill_(1)
    assert not second.any()


def write_to_each_peer():
    tensors = PeerMemoryPool(0, 0).allocate_peer_tensors([2, 3], torch.float16, False, False)
    own, other = tensors[dist.get_rank()], tensors[1 - dist.get_rank()]
    own.fill_(1)
    for write in (lambda: other.copy_(own), lambda: other[0].add_(1), lambda: torch.neg(own, out=other)):
        with pytest.raises(RuntimeError, match="share no memory"):
            write()
    assert (other.shape, other.any().item(), own.all().item()) == ((2, 3), False, True)


def test_a_write_to_another_ranks_tensor_is_refused(processes):
    processes.run(2, write_to_each_peer)


def test_bad_arguments():
    x, exchanger = torch.ones(1, 4, 3, 3), HaloExchangerNoComm([0, 1], 0)
    uneven = SpatialBottleneck(4, 2, 4, 2, spatial_parallel_args=(2, 0, None, exchanger, 1, False))
    for call, error, message in [
        (lambda: Bottleneck(4, 2, 4, groups=2), RuntimeError, "groups is 2"),
        (lambda: Bottleneck(4, 2, 4, norm_func=torch.nn.BatchNorm2d), RuntimeError, "BatchNorm2d"),
        (lambda: SpatialBottleneck(4, 2, 4, spatial_parallel_args=(2, 0, None, None, 1, False)), ValueError, "pass"),
        (lambda: uneven(x), ValueError, "multiple of the stride"),
        (lambda: HaloExchangerSendRecv([0, 1], 2), ValueError, "rank_in_group is 2"),
        (lambda: HaloExchangerSendRecv([0, 1], 0).left_right_halo_exchange(x, x), RuntimeError, "init_process_group"),
        (lambda: exchanger.left_right_halo_exchange(x, x, x), ValueError, "two or four"),
        (lambda: HaloPadder(exchanger)(x, 4, False, True), ValueError, "half_halo is 4"),
        (lambda: PeerHaloExchanger1d([0], 0, None, 2)(x), ValueError, "half_halo is 2"),
    ]:
        with pytest.raises(error, match=message):
            call()
