"""FSDP2's DTensor parameters, on more ranks than a weight has rows."""

import contextlib
import copy

import amp_C
import pytest
import torch
import torch.distributed as dist

from apex import _native
from apex._ops.multi_tensor.operands import Operands
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedMixedPrecisionLamb, FusedNovoGrad, FusedSGD
from apex.parallel.LARC import LARC
from tests.optimizers.table import assert_equal, clones, make_params, random_grads
from tests.processes import rank_device


def larc(params, **options):
    return LARC(FusedSGD(params, **options), clip=False)


OPTIONS = {"lr": 0.05, "weight_decay": 0.1}
PAIRS = [
    (FusedAdam, torch.optim.AdamW, {}),
    (FusedAdam, FusedAdam, {"max_grad_norm": 0.1}),
    (FusedLAMB, FusedLAMB, {}),
    (FusedNovoGrad, FusedNovoGrad, {"norm_type": 0}),
    (FusedNovoGrad, FusedNovoGrad, {}),
    (FusedMixedPrecisionLamb, FusedMixedPrecisionLamb, {}),
    (FusedSGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    (FusedAdagrad, torch.optim.Adagrad, {}),
    (larc, larc, {"momentum": 0.9}),
]


@contextlib.contextmanager
def only_on(backend, device):
    """With the native library, no row may take the portable form."""
    with pytest.MonkeyPatch.context() as patch:
        if backend == "portable":
            patch.setattr(_native, "serves", lambda device: False)
        elif _native.serves(torch.device(device)):
            patch.delattr(Operands, "_run_portable")
        yield


def twin_networks(mesh):
    from torch.distributed.fsdp import fully_shard

    whole = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 1)).to(mesh.device_type)
    return whole, fully_shard(copy.deepcopy(whole), mesh=mesh)


def train(model, optimizer, batches):
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.load_state_dict(optimizer.state_dict())


def whole_of(params):
    return [param.full_tensor() for param in params]


def compare_with_one_process(shape, backend, device=None):
    device = device or rank_device()
    mesh = dist.init_device_mesh(torch.device(device).type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    with only_on(backend, device):
        for sharded_kind, whole_kind, options in PAIRS:
            whole, sharded = twin_networks(mesh)
            batches = torch.randn(3, 5, 4).to(device)
            for model, kind in [(whole, whole_kind), (sharded, sharded_kind)]:
                train(model, kind(model.parameters(), **OPTIONS, **options), batches)
            torch.testing.assert_close(whole_of(sharded.parameters()), list(whole.parameters()))


def test_equals_unsharded_training(processes):
    processes.run(2, compare_with_one_process, (2,), "native")


@pytest.mark.parametrize(("shape", "backend"), [((2, 2), "native"), ((4,), "portable")])
def test_equals_unsharded_training_on_four_ranks(processes, shape, backend):
    processes.run(4, compare_with_one_process, shape, backend)


@pytest.mark.gpu
def test_equals_unsharded_training_on_nccl(processes):
    processes.run(1, compare_with_one_process, (1,), "native", "cuda:0", backend="nccl")


def spread(tensors, mesh, placements):
    """None among the placements leaves a plain tensor."""
    from torch.distributed.tensor import distribute_tensor

    return [
        distribute_tensor(tensor.detach().clone(), mesh, placement, src_data_rank=None) if placement else tensor.clone()
        for tensor, placement in zip(tensors, placements, strict=True)
    ]


def mix_placements():
    from torch.distributed.tensor import Replicate, Shard

    mesh = dist.init_device_mesh(rank_device(), (2, 2))
    placements = [[Shard(0), Shard(1)], None, [Replicate(), Shard(1)], [Replicate()] * 2, [Shard(0), Shard(1)]]
    for kind, dtype, options in [
        (FusedLAMB, torch.float32, {}),
        (FusedLAMB, torch.bfloat16, {"master_weights": True}),
        (FusedAdam, torch.bfloat16, {"bf16_mode": "remainder"}),
        (FusedSGD, torch.float32, {"lr": 0.1}),
    ]:
        whole = make_params(rank_device(), [dtype], [(5, 7), (3,), (4, 1), (2, 3), (1, 1)])
        sharded = [tensor.detach().requires_grad_() for tensor in spread(whole, mesh, placements)]
        grads, norms = random_grads(whole), []
        with only_on("native", rank_device()):
            for params, own in [(sharded, spread(grads, mesh, placements)), (whole, grads)]:
                for param, grad in zip(params, own, strict=True):
                    param.grad = grad
                norms.append(clip_grad_norm_(params, 1.0))
                kind(params, **options).step()
        torch.testing.assert_close(*norms)
        torch.testing.assert_close([p.full_tensor() if hasattr(p, "placements") else p for p in sharded], whole)


def test_norms_span_any_mix_of_placements(processes):
    processes.run(4, mix_placements)


def clip_like_torch():
    whole, sharded = twin_networks(dist.init_device_mesh(rank_device(), (2,)))
    batch = torch.randn(5, 4)
    for model in (whole, sharded):
        model(batch).square().mean().backward()
    with only_on("native", rank_device()):
        norm = clip_grad_norm_(sharded.parameters(), 0.01)
    torch.testing.assert_close(norm.full_tensor(), torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.01))
    torch.testing.assert_close(whole_of(p.grad for p in sharded.parameters()), [p.grad for p in whole.parameters()])


def clip_partial_sums():
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = dist.init_device_mesh(rank_device(), (2,))
    param = DTensor.from_local(torch.zeros(2), mesh, [Replicate()]).requires_grad_()
    param.grad = DTensor.from_local(torch.tensor([1.5, 2.0]), mesh, [Partial()])
    assert clip_grad_norm_(param, 1.0).full_tensor() == 5
    torch.testing.assert_close(param.grad.full_tensor(), torch.tensor([0.6, 0.8]))


def test_clips_gradients_that_are_partial_sums(processes):
    processes.run(2, clip_partial_sums)


def overflow_on_one_rank():
    for options, scaled in [({"max_grad_norm": 1.0}, False), ({}, True)]:
        _, model = twin_networks(dist.init_device_mesh(rank_device(), (2,)))
        params, scaler = list(model.parameters()), torch.amp.GradScaler(rank_device(), enabled=scaled)
        optimizer, before = FusedAdam(params, **options), whole_of(params)
        scaler.scale(model(torch.randn(5, 4)).sum()).backward()
        if dist.get_rank() == 1:
            params[0].grad.to_local().fill_(torch.nan)
        grads = [param.grad for param in params]
        for function, *arguments in [(amp_C.multi_tensor_l2norm, [grads]), (amp_C.multi_tensor_scale, [grads] * 2, 1)]:
            flag = torch.zeros(1, dtype=torch.int32)
            function(0, flag, *arguments)
            assert flag == 1
        scaler.step(optimizer)
        assert_equal(whole_of(params), before)
        assert optimizer.state_dict()["param_groups"][0]["step"] == 0


def step_on_unreduced_gradients():
    """Tensor parallelism leaves a replicated weight's gradient as a pending sum."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = dist.init_device_mesh(rank_device(), (2,))
    whole, parts = make_params(rank_device(), shapes=[(5,)]), torch.randn(2, 5)
    weight = DTensor.from_local(whole[0].detach().clone(), mesh, [Replicate()]).requires_grad_()
    weight.grad, whole[0].grad = DTensor.from_local(parts[dist.get_rank()], mesh, [Partial()]), parts.sum(0)
    with pytest.raises(RuntimeError, match="placed unlike their gradients"):
        FusedLAMB([weight], bf16_mode="stochastic").step()
    FusedLAMB([weight]).step()
    FusedLAMB(whole).step()
    torch.testing.assert_close(weight.full_tensor(), whole[0])


def round_stochastically():
    from torch.distributed.tensor import Shard

    ones = torch.ones(20_000, dtype=torch.bfloat16)
    weight, grad = spread([ones, ones], dist.init_device_mesh(rank_device(), (2,)), [[Shard(0)]] * 2)
    weight.grad = grad
    FusedSGD([weight], lr=1e-3, bf16_mode="stochastic").step()
    assert weight.full_tensor().float().mean().item() == pytest.approx(0.999, abs=1e-4)


@pytest.mark.parametrize(
    "check", [clip_like_torch, overflow_on_one_rank, step_on_unreduced_gradients, round_stochastically]
)
def test_on_two_ranks(processes, check):
    processes.run(2, check)


def step_on_local_shards(device):
    from torch.distributed.tensor import DTensor, Shard

    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device.type)
    whole = make_params(device, shapes=[(6, 7), (2000,)])
    grads = random_grads(whole)
    sharded, sharded_grads = (
        [DTensor.from_local(t.detach().chunk(2)[dist.get_rank()].clone(), mesh, [Shard(0)]) for t in tensors]
        for tensors in (whole, grads)
    )
    with only_on("native", device):
        for params, own in [(whole, grads), (sharded, sharded_grads)]:
            for param, grad in zip(params, own, strict=True):
                param.grad = grad
            FusedLAMB(params).step()
    torch.testing.assert_close([p.to_local() for p in sharded], [p.chunk(2)[dist.get_rank()] for p in whole])


def test_norms_span_two_ranks_on_one_device(processes, device):
    processes.run(2, step_on_local_shards, device)


def use_a_distributed_checkpoint(folder, resumes):
    """Two steps, a save and two more; or a load and the same two more."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    mesh, results = dist.init_device_mesh(rank_device(), (dist.get_world_size(),)), []
    for number, (kind, _, options) in enumerate(PAIRS[1:]):
        _, model = twin_networks(mesh)
        optimizer, batches = kind(model.parameters(), **OPTIONS, **options), torch.randn(4, 5, 4)
        if not resumes:
            train(model, optimizer, batches[:2])
        saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        (checkpoint.load if resumes else checkpoint.save)(saved, checkpoint_id=folder / str(number))
        if resumes:
            set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        train(model, optimizer, batches[2:])
        results.append(clones(whole_of(model.parameters())))
    return results


def test_a_distributed_checkpoint_resumes_on_fewer_ranks(processes, tmp_path):
    pytest.importorskip("numpy", reason="torch.distributed.checkpoint needs it")
    unbroken = processes.run(4, use_a_distributed_checkpoint, tmp_path, False)[0]
    torch.testing.assert_close(processes.run(2, use_a_distributed_checkpoint, tmp_path, True)[0], unbroken)


def load_whole_state():
    whole, sharded = twin_networks(dist.init_device_mesh(rank_device(), (2,)))
    batches = torch.randn(2, 5, 4)
    optimizers = [FusedAdam(model.parameters(), **OPTIONS) for model in (whole, sharded)]
    for model, optimizer in zip((whole, sharded), optimizers, strict=True):
        train(model, optimizer, batches[:1])
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    with only_on("native", rank_device()):
        for model, optimizer in zip((whole, sharded), optimizers, strict=True):
            train(model, optimizer, batches[1:])
    torch.testing.assert_close(whole_of(sharded.parameters()), list(whole.parameters()))


def test_an_unsharded_checkpoint_is_sharded_as_it_loads(processes):
    processes.run(2, load_whole_state)


def train_after_changing_weights():
    mesh = dist.init_device_mesh(torch.device(rank_device()).type, (dist.get_world_size(),))
    from torch.distributed.tensor import Shard, distribute_tensor

    param = distribute_tensor(torch.ones(3, 2, device=rank_device()).bfloat16(), mesh, [Shard(0)]).requires_grad_()
    optimizer, seen = FusedSGD([param], lr=2**-12, master_weights=True), []
    param.grad = torch.ones_like(param)
    for change in (lambda: None, lambda: param.fill_(2), lambda: param.to_local().fill_(4)):
        with torch.no_grad():
            change()
        optimizer.step()
        seen += optimizer.state[param]["master_param"].full_tensor().unique().tolist()
    return seen


def test_sharded_masters_follow_changed_weights(processes):
    assert processes.run(2, train_after_changing_weights) == [[value - 2**-12 for value in (1, 2, 4)]] * 2
