"""FusedMuon on DTensors equals FusedMuon in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex._ops import newton_schulz
from apex.optimizers import FusedMuon, muon_groups
from tests.optimizers.table import assert_equal, clones, make_params, random_grads, take_step
from tests.optimizers.test_muon import assert_moved_alike, build, iterate_as_a_gpu
from tests.optimizers.test_sharded import spread, train, whole_of
from tests.processes import rank_device


def tolerance_on(device):
    """A GPU's products round otherwise in a batch of another size."""
    return 0.03 if torch.device(device).type == "cuda" else 1e-3


def twins(mesh):
    """On four ranks, the shards are uneven and some are empty."""
    from torch.distributed.fsdp import fully_shard

    widths = [9, 5, 9, 5, 9, 2, 3]
    whole = nn.Sequential(*map(nn.Linear, widths, widths[1:])).to(mesh.device_type)
    return whole, fully_shard(copy.deepcopy(whole), mesh=mesh)


def set_up(shape):
    return dist.init_device_mesh(rank_device(), shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def compare_under_fsdp(shape):
    whole, sharded = twins(set_up(shape))
    start, batches = clones(whole.parameters()), torch.randn(3, 32, 9)
    for model in (whole, sharded):
        # Gradients of low rank would leave the result to rounding.
        optimizer = FusedMuon(muon_groups(model), lr=0.02, max_grad_norm=0.1, ns_steps=2)
        train(model, optimizer, batches)
    assert_moved_alike(whole_of(sharded.parameters()), list(whole.parameters()), start, tolerance_on(rank_device()))


@pytest.mark.parametrize(("ranks", "shape"), [(2, (2,)), (4, (4,)), (4, (2, 2))])
def test_equals_one_process_under_fsdp(processes, ranks, shape):
    processes.run(ranks, compare_under_fsdp, shape)


def compare_placements(is_16_bit):
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh = dist.init_device_mesh(rank_device(), (2, 2))
    cases = [
        *[((6, 17), [Replicate(), Shard(0)])] * 5,
        ((6, 17), [Shard(1), Replicate()]),
        ((6, 17), [Shard(0), Shard(1)]),
        ((8, 17), [_StridedShard(0, split_factor=2), Shard(0)]),
        ((6, 17), [Replicate()] * 2),
        ((6, 17), None),
        ((1, 6, 17), [Replicate(), Shard(0)]),
        ((3, 6, 17), [Shard(0), Shard(1)]),
        ((6, 2, 3, 3), [Shard(0), Replicate()]),
        ((7,), [Shard(0), Replicate()]),
    ]
    shapes, placements = zip(*cases, strict=True)
    whole = make_params(rank_device(), [torch.bfloat16], shapes)
    start, sharded = clones(whole), [each.detach().requires_grad_() for each in spread(whole, mesh, placements)]
    optimizers = [build(params, {"parts": 2}, master_weights=True) for params in (sharded, whole)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(newton_schulz, "BATCH_ELEMENTS", 110)
        if is_16_bit:
            iterate_as_a_gpu(patch)
        for grads in [random_grads(whole) for _ in range(2)]:
            take_step(optimizers[0], spread(grads, mesh, placements))
            take_step(optimizers[1], grads)
    got, want = ([state["master_param"] for state in each.state.values()] for each in optimizers)
    got = [master.full_tensor() if hasattr(master, "placements") else master for master in got]
    assert_moved_alike(got, want, start, 0.03 if is_16_bit else tolerance_on(rank_device()))


@pytest.mark.parametrize("is_16_bit", [False, True])
def test_any_mix_of_placements(processes, is_16_bit):
    processes.run(4, compare_placements, is_16_bit)


def count_own_matrices(device):
    from torch.distributed.tensor import DTensor, Shard

    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device.type)

    def own(tensor):
        return tensor.detach().chunk(2)[dist.get_rank()].clone()

    def shard(tensor):
        return DTensor.from_local(own(tensor), mesh, [Shard(0)], shape=tensor.shape, stride=tensor.stride())

    whole = make_params(device, shapes=[(7, 24)] * 5)
    start, grads, sharded = list(map(own, whole)), random_grads(whole), list(map(shard, whole))
    take_step(FusedMuon(whole, lr=0.1), grads)
    seen, usual = [], newton_schulz.orthogonalise
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            newton_schulz, "orthogonalise", lambda x, *args: seen.append(x[0].matrices.shape) or usual(x, *args)
        )
        take_step(FusedMuon(sharded, lr=0.1), list(map(shard, grads)))
    assert_moved_alike([param.to_local() for param in sharded], list(map(own, whole)), start, tolerance_on(device))
    return seen


def test_each_matrix_is_orthogonalised_whole_on_one_rank(processes, device):
    assert processes.run(2, count_own_matrices, device) == [[(2, 7, 24)], [(3, 7, 24)]]


def overflow_and_pending_sums():
    from torch.distributed.tensor import DTensor, Partial, Replicate

    _, model = twins(mesh := set_up((2,)))
    optimizer, before = FusedMuon(muon_groups(model), max_grad_norm=1.0), whole_of(model.parameters())
    model(torch.randn(5, 9)).sum().backward()
    if dist.get_rank() == 1:
        model[0].weight.grad.to_local().fill_(torch.nan)
    optimizer.step()
    assert_equal(whole_of(model.parameters()), before)

    weight = DTensor.from_local(torch.ones(2, 2), mesh, [Replicate()]).requires_grad_()
    weight.grad = DTensor.from_local(torch.ones(2, 2), mesh, [Partial()])
    with pytest.raises(RuntimeError, match="placed unlike their gradients"):
        FusedMuon([weight]).step()


def test_skips_on_every_rank_and_refuses_pending_sums(processes):
    processes.run(2, overflow_and_pending_sums)


def use_a_distributed_checkpoint(folder, resumes, moment_dtype):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    whole, model = twins(set_up((dist.get_world_size(),)))
    groups, batches = muon_groups(model, parts={"1": (4, 5)}), torch.randn(4, 32, 9)
    optimizer = FusedMuon(
        groups, lr=0.02, moment_dtype=moment_dtype, ns_coefficients=[(2.0, -1.5, 0.5), (1.5, -0.5, 0.0)]
    )
    if not resumes:
        train(model, optimizer, batches[:2])
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    (checkpoint.load if resumes else checkpoint.save)(saved, checkpoint_id=folder)
    if resumes:
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    train(model, optimizer, batches[2:])
    return clones(whole_of(model.parameters())), clones(whole.parameters())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.03), (torch.int8, 0.1)])
def test_a_distributed_checkpoint_resumes_on_fewer_ranks(processes, tmp_path, dtype, tolerance):
    pytest.importorskip("numpy", reason="torch.distributed.checkpoint needs it")
    unbroken, start = processes.run(4, use_a_distributed_checkpoint, tmp_path, False, dtype)[0]
    resumed, _ = processes.run(2, use_a_distributed_checkpoint, tmp_path, True, dtype)[0]
    assert_moved_alike(resumed, unbroken, start, tolerance)
