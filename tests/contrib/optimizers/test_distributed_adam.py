"""DistributedFusedAdam's arithmetic and options, against one process in float64."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from apex.contrib.optimizers import DistributedFusedAdam, DistributedFusedLAMB
from apex.contrib.optimizers.distributed_fused_adam import _disable_pre_forward_hook, _multi_tensor_copy
from tests.contrib.optimizers import support
from tests.contrib.optimizers.support import (
    BF16,
    F16,
    F32,
    F64,
    REMAINDERS,
    RULE,
    STORAGE,
    TINY_BUCKETS,
    awkward_params,
    backward,
    draw_grads,
    train,
)
from tests.optimizers.table import assert_equal, assert_follows, clones, make_params, no_host_sync
from tests.processes import rank_device
from tests.reference import optimizers as reference


def follow_reference(device, backend):
    with support.on_backend(backend):
        for dtypes, options, tolerance in STORAGE:
            params = awkward_params(device, dtypes)
            model = reference.Adam(params, **RULE)
            train(DistributedFusedAdam(params, **RULE, **options), params, 3, model)
            assert_follows(params, model, tolerance)
            assert all(param.grad is None for param in params)
            support.assert_same_on_all_ranks(params)


@pytest.mark.parametrize("ranks", [1, 2])
def test_equals_one_process_on_the_mean_gradient(processes, device, backend, ranks):
    processes.run(ranks, follow_reference, device, backend)


def test_equals_one_process_on_four_ranks(processes, device):
    processes.run(4, follow_reference, device, "native")


def follow_on_shapes(shapes, cap, rule):
    params = make_params(rank_device(), shapes=shapes)
    model = reference.Adam(params, **RULE, **rule)
    train(DistributedFusedAdam(params, **RULE, **rule, bucket_cap_mb=cap / 2**18), params, 2, model)
    assert_follows(params, model)


@settings(max_examples=12)
@given(
    ranks=st.integers(1, 4),
    shapes=st.lists(st.lists(st.sampled_from([0, 1, 2, 3, 37]), max_size=3).map(tuple), min_size=1, max_size=6),
    cap=st.sampled_from([1, 50, 5000]),
    rule=st.fixed_dictionaries({"adam_w_mode": st.booleans(), "bias_correction": st.booleans(), "eps": st.just(0.01)}),
)
def test_any_shapes_buckets_and_ranks(processes, ranks, shapes, cap, rule):
    processes.run(ranks, follow_on_shapes, shapes, cap, rule)


def use_groups_and_sums():
    first, second = make_params(rank_device()), make_params(rank_device())
    models = reference.Adam(first, lr=0.1, eps=1.0), reference.Adam(second, lr=0.01, eps=1.0, weight_decay=0.5)
    with torch.no_grad():
        for param in first + second:
            param.add_(dist.get_rank())  # construction must undo this
    optimizer = DistributedFusedAdam(first, lr=0.2, eps=1.0, average_grad_sync=False)
    optimizer.add_param_group({"params": second, "lr": 0.02, "weight_decay": 0.5})
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    own, mean = draw_grads(first + second)
    assert optimizer.step(lambda: backward(first + second, own) or "loss") == "loss"
    models[0].step([2 * grad for grad in mean[: len(first)]])
    models[1].step([2 * grad for grad in mean[len(first) :]])
    assert_follows(first, models[0])
    assert_follows(second, models[1])
    assert optimizer.state["step"] == 1
    assert optimizer.parameter(1, 2) is second[2]
    assert list(map(id, optimizer.parameters())) == list(map(id, first + second))


def test_groups_schedulers_closures_and_sums(processes):
    processes.run(2, use_groups_and_sums)


def shard_and_replicate():
    rank = dist.get_rank()
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    alone = [dist.new_group([each]) for each in range(4)][rank]
    for sharding, replicating in [(pairs[rank // 2], pairs[2 + rank % 2]), (alone, dist.group.WORLD)]:
        params = awkward_params(rank_device())
        model = reference.Adam(params, **RULE)
        groups = {"distributed_process_group": sharding, "redundant_process_group": replicating}
        optimizer = DistributedFusedAdam(params, **RULE, **groups, **TINY_BUCKETS)
        train(optimizer, params, 2, model)
        assert_follows(params, model)
        own, mean = draw_grads(params)
        optimizer.zero_grad()
        backward(params, own)
        reference.assert_near(optimizer.grad_norm(), torch.nn.utils.get_total_norm(mean))
    weight = torch.full((3,), float(rank), requires_grad=True)
    DistributedFusedAdam([weight], process_group=pairs[rank // 2])
    assert weight.tolist() == [rank // 2 * 2] * 3
    with pytest.raises(RuntimeError, match="product must be the 4"):
        DistributedFusedAdam([weight], distributed_process_group=pairs[rank // 2])
    with pytest.raises(RuntimeError, match="not in"):
        DistributedFusedAdam([weight], process_group=pairs[1 - rank // 2])


def test_state_is_sharded_over_one_group_and_repeated_over_another(processes):
    processes.run(4, shard_and_replicate)


def keep_precision(device):
    """Updates far below a bf16 weight's last place, and moments far below fp16's range."""
    results = []
    for options in ({"param_sync_dtype": BF16}, REMAINDERS, {"store_params": False}):
        torch.manual_seed(0)
        params = [torch.ones(33, dtype=BF16, device=device, requires_grad=True)]
        optimizer = DistributedFusedAdam(params, lr=1e-4, **options)
        train(optimizer, params, 5)
        results.append(optimizer.state_dict()["state"][0])
    assert_equal(results[0], results[1])
    assert (results[0]["param"] != 1).any()
    assert (results[2]["param"] == 1).all()
    for dtype in (F16, BF16):
        weight = torch.ones(5, device=device, requires_grad=True)
        optimizer = DistributedFusedAdam([weight], dtype=dtype, grad_sync_dtype=F32, with_scaled_states=True)
        weight.grad = torch.full_like(weight, 1e-6)
        optimizer.step()
        want = torch.full((5,), 1e-15)
        torch.testing.assert_close(optimizer.state_dict()["state"][0]["exp_avg_sq"], want, rtol=1e-4, atol=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_remainders_equal_masters_and_scaled_state_keeps_its_range(processes, device, ranks):
    processes.run(ranks, keep_precision, device)


def place_by_hand():
    params = make_params(rank_device(), shapes=[(40,), (7,), (9,)])
    model = reference.Adam(params, **RULE)
    optimizer = DistributedFusedAdam(params, **RULE)
    optimizer.init_params(params[0], param_sync_dtype=BF16)
    optimizer.init_params_bucket(params[:2], dtype=F64)
    optimizer.init_param_buffer()
    assert len({param.untyped_storage().data_ptr() for param in params}) == 1
    train(optimizer, params, 1, model)
    params[2].data = params[2].detach().clone()  # it leaves the buffer
    train(optimizer, params, 1, model)
    assert_equal(params[0], params[0].bfloat16().float())
    reference.assert_near(params[0], model.params[0], 1e-2)
    torch.testing.assert_close(params[1:], [param.float() for param in model.params[1:]], check_device=False)
    assert [optimizer.state_dict()["state"][index]["exp_avg"].dtype for index in range(3)] == [F32, F64, F32]


def test_init_params_and_the_parameter_buffer(processes):
    processes.run(2, place_by_hand)


def unscale_and_clip(device):
    weight, other = (torch.zeros(2, device=device, requires_grad=True) for _ in range(2))
    optimizer = DistributedFusedAdam([weight, other], betas=(0.0, 0.0))
    weight.grad = 1024 * torch.tensor([3.0, 4.0], device=device)
    assert optimizer.unscale_grads(torch.tensor(1 / 1024), None, False) == {weight.device: 0}
    assert optimizer.clip_grad_norm(1.0).item() == pytest.approx(5)
    assert optimizer.grad_norm().item() == pytest.approx(1)
    optimizer.step()
    torch.testing.assert_close(optimizer.state_dict()["state"][0]["exp_avg"], torch.tensor([0.6, 0.8]))

    optimizer.zero_grad()
    backward([weight, other], torch.tensor([[3.0, 4.0], [12.0, 0.0]], device=device))
    norms = [optimizer.grad_norm([weight]), optimizer.grad_norm(), optimizer.grad_norm(force=True)]
    backward([weight], torch.tensor([[2.0, -4.0]], device=device))
    assert [norm.item() for norm in [*norms, optimizer.grad_norm(weight)]] == pytest.approx([5, 5, 13, 5])
    assert optimizer.clip_grad_norm(2.5).shape == ()
    optimizer.step()
    torch.testing.assert_close(optimizer.state_dict()["state"][1]["exp_avg"], torch.tensor([6.0, 0.0]))


@pytest.mark.parametrize("ranks", [1, 2])
def test_unscaling_clipping_and_the_cached_norm(processes, device, ranks):
    processes.run(ranks, unscale_and_clip, device)


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def overflow_on_one_rank(device):
    rule = {**RULE, "eps": 0.1}  # so that a wrong scale shows
    for (dtypes, options, tolerance), use in zip(STORAGE, ["plain", "unscale", "wrapped", "bare"] * 3, strict=True):
        params = make_params(device, dtypes)
        model, before = reference.Adam(params, **rule), clones(params)
        optimizer = DistributedFusedAdam(params, **rule, **options)
        scaler = torch.amp.GradScaler(device.type, init_scale=8.0)
        for overflows in (True, False, True, False):
            own, mean = draw_grads(params)
            if overflows and dist.get_rank() == dist.get_world_size() - 1:
                own[0][0, 0] = torch.inf
            optimizer.zero_grad()
            backward(params, own, scaler.scale)
            if use == "unscale":
                assert optimizer.unscale_grads(grad_scaler=scaler)[params[0].device] == overflows
            if use == "bare":
                scaler.unscale_(optimizer)
                assert overflows or optimizer.grad_norm().item() == pytest.approx(
                    torch.nn.utils.get_total_norm(mean).item(), rel=0.01
                )
            with warnings.catch_warnings():
                warnings.simplefilter("error", FutureWarning)
                scaler.step(Wrapper(optimizer) if use == "wrapped" else optimizer)
            scaler.update()
            if overflows:
                assert_equal(params, before)
            else:
                model.step(mean)
            before = clones(params)
        assert_follows(params, model, tolerance)
        assert (scaler.get_scale(), optimizer.state_dict()["state"]["step"]) == (2.0, 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_overflow_on_one_rank_skips_the_step_on_all(processes, device, ranks):
    processes.run(ranks, overflow_on_one_rank, device)


def scale_by_hand():
    for kind, rule in [(DistributedFusedAdam, reference.Adam), (DistributedFusedLAMB, reference.Lamb)]:
        params, options = make_params(rank_device()), {**RULE, "eps": 0.1, "max_grad_norm": 0}
        model, optimizer = rule(params, **options), kind(params, **RULE, eps=0.1)
        own, mean = draw_grads(params)
        backward(params, own, lambda loss: 8 * loss)
        optimizer.grad_scale = torch.tensor(8.0)
        optimizer.step()
        model.step(mean)
        assert_follows(params, model)


def test_the_grad_scale_attribute_is_honoured(processes):
    processes.run(2, scale_by_hand)


def share_of_state(kind, dtype, bytes_per_element, options):
    shapes = [(503, 96), (64, 96), *[(288, 96), (288,), (96, 96), (96,), (96,), (1,), (3,)] * 3]
    params = make_params(rank_device(), [dtype], shapes)
    optimizer = kind(params, **options)
    train(optimizer, params, 1)
    optimizer.zero_grad()
    return support.held_bytes(optimizer, params) / (bytes_per_element * sum(param.numel() for param in params))


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    "case",
    [
        (DistributedFusedAdam, F32, 8, {"bucket_cap_mb": 0.1}),
        (DistributedFusedAdam, BF16, 12, {}),
        (DistributedFusedAdam, BF16, 10, REMAINDERS),
        (DistributedFusedLAMB, F16, 12, {}),
    ],
)
def test_each_rank_holds_its_share_of_the_state(processes, ranks, case):
    assert processes.run(ranks, share_of_state, *case) == pytest.approx([1 / ranks] * ranks, rel=0.01)


def refuse_bad_input():
    weight = torch.ones(3, requires_grad=True)
    for options, kind, text in [
        ({"amsgrad": True}, RuntimeError, "amsgrad"),
        ({"lr": -1}, ValueError, "lr is -1"),
        ({"dtype": torch.int8}, RuntimeError, "dtype is torch.int8"),
        ({"bucket_cap_mb": 0}, ValueError, "bucket_cap_mb is 0"),
        ({"store_param_remainders": True}, RuntimeError, "store_params=True"),
        ({"with_scaled_states": True}, RuntimeError, "16-bit"),
    ]:
        with pytest.raises(kind, match=text):
            DistributedFusedAdam([weight], **options)
    with pytest.raises(RuntimeError, match=r"parameter 1 of group 0 has dtype torch\.int64"):
        DistributedFusedAdam([weight, torch.ones(1, dtype=torch.int64)])
    with pytest.raises(RuntimeError, match="differ between ranks"):
        DistributedFusedAdam([torch.ones(1 + dist.get_rank(), requires_grad=True)])
    optimizer = DistributedFusedAdam([weight])
    for call, kind, text in [
        (lambda: optimizer.grad_norm(norm_type=1), ValueError, "norm_type is 1"),
        (lambda: optimizer.grad_norm([torch.ones(2)]), RuntimeError, "not one of its parameters"),
        (lambda: optimizer.clip_grad_norm(-1), ValueError, "max_norm is -1"),
        (lambda: optimizer.grad_buffer_view(weight), RuntimeError, "contiguous_grad_buffer=True"),
        (optimizer.unscale_grads, ValueError, "exactly one"),
        (lambda: optimizer.step(scale=2), TypeError, "'scale'"),
        (lambda: copy.deepcopy(optimizer), TypeError, "state_dict"),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert weight.tolist() == [1, 1, 1]


def test_bad_input_is_refused(processes):
    processes.run(2, refuse_bad_input)


def test_helpers_that_clients_import(device):
    sources = [torch.randn(2, 3, device=device), torch.arange(4, device=device), torch.randn(5, device=device)]
    targets = [torch.empty(6, dtype=BF16), torch.empty(4, dtype=torch.uint8), torch.empty(5)]
    targets = [target.to(device) for target in targets]
    with _disable_pre_forward_hook(sources[0]):
        _multi_tensor_copy(sources, targets)
    assert_equal(targets, [source.flatten().to(target) for source, target in zip(sources, targets, strict=True)])
    with pytest.raises(RuntimeError, match="sizes"):
        _multi_tensor_copy(sources, targets[::-1])
    assert isinstance(DistributedFusedAdam.ParameterFragment, type)
    assert isinstance(DistributedFusedAdam.ParameterBucket, type)


def step_without_waiting():
    device = torch.device("cuda", 0)
    for kind in (DistributedFusedAdam, DistributedFusedLAMB):
        params = make_params(device, [F32, BF16])
        grads, _ = draw_grads(params)
        optimizer, scaler = kind(params, **RULE), torch.amp.GradScaler("cuda", init_scale=8.0)
        for guarded in (False, False, True):
            with no_host_sync(device if guarded else torch.device("cpu")):
                optimizer.zero_grad()
                backward(params, grads, scaler.scale)
                if kind is DistributedFusedAdam:
                    optimizer.unscale_grads(grad_scaler=scaler)
                    optimizer.clip_grad_norm(1.0)
                scaler.step(optimizer)
                scaler.update()


def replay_a_graph():
    params = make_params("cuda")
    model, (grads, mean) = reference.Adam(params, **RULE), draw_grads(params)
    optimizer = DistributedFusedAdam(params, **RULE, capturable=True)

    def step():
        optimizer.zero_grad()
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    graph.replay()
    graph.replay()
    for _ in range(3):
        model.step(mean)
    assert_follows(params, model)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("check", [step_without_waiting, replay_a_graph])
def test_on_nccl(processes, check, ranks):
    processes.run(ranks, check, backend="nccl")
