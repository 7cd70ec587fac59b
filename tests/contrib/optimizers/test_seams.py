"""Where torch, or the program, reaches for gradients and weights that a sharded optimizer has made its own."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import clip_grad_norm_ as imported_before_any_optimizer
from torch.testing import assert_close

from apex import amp
from apex.contrib import clip_grad
from apex.contrib.optimizers import DistributedFusedAdam, DistributedFusedLAMB
from apex.parallel import DistributedDataParallel
from apex.parallel.LARC import LARC
from tests.contrib.optimizers import support
from tests.contrib.optimizers.support import BF16, F32, REMAINDERS, STORAGE, backward, draw_grads, train, twin_networks
from tests.optimizers.table import assert_equal, assert_follows, clones, make_params
from tests.processes import rank_device
from tests.reference import optimizers as reference

RULE = {"lr": 0.05, "weight_decay": 0.1, "eps": 0.1}  # with this eps, a gradient's size matters
KINDS = [
    (DistributedFusedAdam, reference.Adam, RULE),
    (DistributedFusedLAMB, reference.Lamb, RULE | {"max_grad_norm": 9}),
]


def zero_through_the_model():
    for options in ({}, {"contiguous_grad_buffer": True}, {"overlap_grad_sync": False}):
        network, _ = twin_networks(layers=2)
        params = list(network.parameters())
        optimizer, model = DistributedFusedAdam(params, **RULE, **options), reference.Adam(params, **RULE)
        for step in range(4):
            (dropped, dropped_mean), (own, mean) = draw_grads(params), draw_grads(params)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                for layer in network:
                    layer.zero_grad(set_to_none=step % 2 == 0)
                backward(params, dropped)
                if step % 2:
                    optimizer.clip_grad_norm(1e-3)  # whose factor must go too
                (network if step % 2 else network[0]).zero_grad()
                backward(params, own)
            optimizer.step()
            kept = [0, 0, 0, 0] if step % 2 else [0, 0, *dropped_mean[2:]]
            model.step([a + b for a, b in zip(mean, kept, strict=True)])
        assert_follows(params, model)
    params[0].grad = torch.ones_like(params[0])
    with pytest.warns(RuntimeWarning, match=r"optimizer\.zero_grad\(\)"):
        optimizer.step()


def refuse_what_misses_the_gradients():
    for kind, _, _ in KINDS:
        network, other = twin_networks(layers=1)
        optimizer = kind(network.parameters())
        for each in (network, other):
            each(torch.ones(6)).sum().backward()
        for clip in (imported_before_any_optimizer, nn.utils.clip_grad_value_, clip_grad.clip_grad_norm_):
            with pytest.raises(RuntimeError, match=r"clip_grad_norm.* max_grad_norm"):
                clip((param for each in (other, network) for param in each.parameters()), 0.1)
        assert nn.utils.clip_grad_norm_(parameters=other.parameters(), max_norm=1.0).item() == pytest.approx(42**0.5)
        with pytest.raises(RuntimeError, match="DistributedFusedLAMB"):
            LARC(optimizer)
        handle = amp.init()
        try:
            with (
                pytest.raises(RuntimeError, match="GradScaler"),
                handle.scale_loss(network(torch.ones(6)).sum(), optimizer),
            ):
                pass
        finally:
            handle._deactivate()


def switch_to_an_ordinary_optimizer():
    weight = torch.zeros(2, requires_grad=True)
    old, new = DistributedFusedAdam([weight]), torch.optim.SGD([weight], lr=1.0)
    weight.sum().backward()
    new.step()
    assert (weight.tolist(), old.grad_norm().item()) == ([-1, -1], pytest.approx(2**0.5))


def compile_the_loop():
    network, other = twin_networks(layers=1)
    optimizer = DistributedFusedAdam(network.parameters())

    @torch.compile(backend="eager")
    def clip_and_zero(clipped):
        nn.utils.clip_grad_norm_(clipped.parameters(), 1.0)
        network.zero_grad()

    network(torch.ones(6)).sum().backward()
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        clip_and_zero(network)
    clip_and_zero(other)
    assert optimizer.grad_norm() == 0


def test_compiled_code_reaches_the_optimizer_too(processes):
    processes.run(1, compile_the_loop)


def refuse_changed_groups():
    first, second = make_params(rank_device(), shapes=[(4,), (4,)])
    optimizer = DistributedFusedAdam([{"params": [first]}, {"params": [second], "lr": 0.0}])
    optimizer.param_groups.reverse()
    with pytest.raises(RuntimeError, match="add_param_group"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="share memory"):
        DistributedFusedLAMB([first, nn.Parameter(first.detach()[1:])])


def clip_with_torch_under_a_wrapper():
    """A wrapper leaves the mean in `.grad`, where torch finds it."""
    for wrap in (DistributedDataParallel, nn.parallel.DistributedDataParallel):
        ours, whole = twin_networks(layers=2)
        wrapped, batches = wrap(ours), torch.randn(dist.get_world_size(), 6)
        compiled = torch.compile(wrapped, backend="eager")
        optimizers = DistributedFusedAdam(ours.parameters(), **RULE), torch.optim.AdamW(whole.parameters(), **RULE)
        for model, batch, optimizer in zip(
            (compiled, whole), (batches[dist.get_rank()], batches), optimizers, strict=True
        ):
            for _ in range(2):
                model.zero_grad()
                model(batch).square().mean().backward()
                assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
                optimizer.step()
        assert_close(ours.state_dict(), whole.state_dict())


class ByHelper:
    def __init__(self, inner):
        self.inner = inner

    def look_up(self, name):
        return getattr(self.inner, name)

    def __getattr__(self, name):
        return self.look_up(name)


class Opaque:
    def __init__(self, inner):
        self.param_groups, self.step = inner.param_groups, lambda: inner.step()


def step_through_a_scaler():
    """As accelerate does, this takes a step that was not called for a skipped one."""
    for kind, rule, options in KINDS:
        for wrap in (lambda inner: inner, ByHelper, Opaque):
            params = make_params(rank_device(), shapes=[(3, 4), (5,)])
            optimizer, model = kind(params, **options), rule(params, **options)
            stepped, scaler, calls = wrap(optimizer), torch.amp.GradScaler(rank_device(), init_scale=8.0), []
            stepped.step = lambda step=stepped.step, calls=calls: calls.append(None) or step()
            for overflows in (False, True, False):
                own, mean = draw_grads(params)
                if overflows and dist.get_rank() == 0:
                    own[1][0] = torch.nan
                if kind is DistributedFusedAdam or wrap is Opaque:
                    optimizer.zero_grad()
                backward(params, own, scaler.scale)
                if kind is DistributedFusedAdam and wrap is ByHelper:
                    stepped.unscale_grads(grad_scaler=scaler)
                scaler.step(stepped)
                scaler.update()
                if not overflows:
                    model.step(mean)
            assert (len(calls), scaler.get_scale()) == (2, 4)
            assert_follows(params, model)


def see_unscaled_gradients():
    class Clipping(DistributedFusedAdam):
        def step(self):
            norms.append(self.grad_norm().item())
            super().step()

    for kind in (DistributedFusedAdam, Clipping):
        weight, norms = torch.zeros(4, requires_grad=True), []
        optimizer, scaler = kind([weight]), torch.amp.GradScaler(rank_device())
        if kind is DistributedFusedAdam:
            optimizer.register_step_pre_hook(lambda own, *_, norms=norms: norms.append(own.grad_norm().item()))
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(weight.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert norms == pytest.approx([2, 2])
        assert optimizer.state["step"] * 0.5 == 1
        with pytest.raises(RuntimeError, match="zero_grad"):
            scaler.step(optimizer)


def skip_by_attribute():
    for kind, _, _ in KINDS:
        weight = torch.ones(4, requires_grad=True)
        optimizer = kind([weight])
        weight.sum().backward()
        optimizer.found_inf = torch.tensor(float(dist.get_rank() == 0))
        optimizer.step()
        assert weight.tolist() == [1] * 4


def keep_newer_weights():
    cases = [(DistributedFusedAdam, dtypes, options) for dtypes, options, _ in STORAGE]
    for kind, dtypes, options in [*cases, (DistributedFusedLAMB, [BF16, F32], {})]:
        params = make_params(rank_device(), dtypes, [(3, 4), (5,), (7,)])
        optimizer = kind(params, lr=1e-3, **options)
        train(optimizer, params, 1)
        for value, how in enumerate(["in place", "replaced", "unseen", "saved", "loaded"], 2):
            if how == "loaded":
                optimizer.load_state_dict(optimizer.state_dict())
            for param in params[:2]:
                if how == "replaced":
                    param.data = torch.full_like(param, value)
                else:
                    (param.data if how == "unseen" else param.detach()).fill_(value)
            if how == "unseen":
                optimizer.refresh_masters()
            if how == "saved":
                optimizer.load_state_dict(optimizer.state_dict())
            untouched = params[2].detach().clone()
            train(optimizer, params, 1)
            assert all((param - value).abs().max() < 0.05 for param in params[:2]), (dtypes, options, how)
            assert (params[2] - untouched).abs().max() < 0.05


def keep_masters_of_reloaded_weights():
    """Loading the model after the optimizer, with the same values, must cost no bit."""
    for options in ({}, REMAINDERS, {"param_sync_dtype": BF16, "contiguous_param_buffer": True}):
        params = make_params(rank_device(), [BF16 if "contiguous_param_buffer" not in options else F32], [(9,)])
        optimizer = DistributedFusedAdam(params, lr=0.0, **options)
        saved = optimizer.state_dict()
        master = saved["state"][0]["param"].copy_(1 + torch.arange(9) / 2**10)  # the fifth is a tie
        optimizer.load_state_dict(saved)
        for _ in range(2):
            train(optimizer, params, 1)
            assert_equal(optimizer.state_dict()["state"][0]["param"], master)
            optimizer.load_state_dict(saved)
            params[0].detach().copy_(params[0].detach().clone())


@pytest.mark.parametrize(
    "check",
    [
        zero_through_the_model,
        refuse_what_misses_the_gradients,
        refuse_changed_groups,
        switch_to_an_ordinary_optimizer,
        step_through_a_scaler,
        see_unscaled_gradients,
        skip_by_attribute,
        keep_newer_weights,
        keep_masters_of_reloaded_weights,
    ],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_is_right_or_refused(processes, check, ranks):
    processes.run(ranks, check)


def test_torchs_clipping_under_a_wrapper(processes):
    processes.run(2, clip_with_torch_under_a_wrapper)


def change_a_weight_between_replays():
    weight = torch.ones(9, dtype=BF16, device="cuda", requires_grad=True)
    optimizer, grad = DistributedFusedAdam([weight], capturable=True), torch.ones_like(weight)

    def step():
        optimizer.zero_grad()
        weight.grad = grad
        optimizer.step()

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        step()
    weight.data.fill_(5)
    graph.replay()
    assert weight.tolist() == [5] * 9


@pytest.mark.gpu
def test_a_graph_keeps_newer_weights(processes):
    processes.run(1, change_a_weight_between_replays, backend="nccl")


def live_through(events, options):
    params = make_params(rank_device(), shapes=[(3, 4), (5,)])
    model, scaler = reference.Adam(params, **RULE), torch.amp.GradScaler(rank_device(), init_scale=2.0**8)
    groups = [list(params)]
    optimizer = DistributedFusedAdam(params, **RULE, **options)
    for event in events:
        if event == "freeze":
            params[0].requires_grad_(not params[0].requires_grad)
        elif event == "cast":
            for param in params:
                param.data = param.data.to(F32 if param.dtype == torch.float64 else torch.float64)
        elif event == "write":
            for weight in (params[1].detach(), model.params[1]):
                weight[:2] = 0.5
        elif event == "add":
            groups.append(added := [torch.ones(2, dtype=params[0].dtype, requires_grad=True)])
            optimizer.add_param_group({"params": added})
            params += added
            model.params.append(torch.ones(2, dtype=torch.float64, device="cpu"))
            model.state.append({})
        elif event == "resume":
            saved = copy.deepcopy(optimizer.state_dict())
            optimizer = DistributedFusedAdam([{"params": group} for group in groups], **RULE, **options)
            optimizer.load_state_dict(saved)
        own, mean = draw_grads(params)
        if event == "overflow" and dist.get_rank() == 0:
            own[1][0] = torch.inf
        optimizer.zero_grad()
        backward(params, own, scaler.scale)
        scaler.step(optimizer)
        scaler.update()
        if event != "overflow":
            model.step([grad if param.requires_grad else None for grad, param in zip(mean, params, strict=True)])
        assert_follows(params, model, 1e-5)
    support.assert_same_on_all_ranks(params)


@settings(max_examples=15)
@given(
    ranks=st.integers(1, 2),
    events=st.lists(st.sampled_from(["freeze", "cast", "write", "add", "resume", "overflow"]), min_size=4, max_size=8),
    options=st.sampled_from([{}, support.TINY_BUCKETS, support.BUFFERS]),
)
def test_any_history_follows_float64(processes, ranks, events, options):
    processes.run(ranks, live_through, events, options)


def cast_to_16_bits():
    params = make_params(rank_device(), shapes=[(4,), (3,)])
    optimizer = DistributedFusedAdam(params, lr=1e-5)
    train(optimizer, params, 1)
    params[0].data = params[0].data.bfloat16()
    with pytest.raises(RuntimeError, match="cast the model before"):
        optimizer.step()
    params[1].data = params[1].data.bfloat16()
    before = clones(params)
    train(optimizer, params, 2)
    assert 0 < (optimizer.state_dict()["state"][0]["param"] - before[0].cpu()).abs().max() < 1e-4


def test_a_cast_to_16_bits_gets_masters(processes):
    processes.run(2, cast_to_16_bits)


class Overrides(DistributedFusedAdam):
    def _make_post_backward_hook(self, param, group, index):
        return lambda *_: None


class Inherits(Overrides):
    pass


class ReadsFragments(DistributedFusedAdam):
    @torch.no_grad()
    def sync(self, params):
        return [self.state[param]["fragments"] for param in params]


@pytest.mark.parametrize(("kind", "member"), [(Inherits, "_make_post_backward_hook"), (ReadsFragments, "fragments")])
def test_a_subclass_that_needs_upstreams_insides_is_refused(kind, member):
    with pytest.raises(RuntimeError, match=f"{member}.* not served; use"):
        kind([torch.ones(1, requires_grad=True)])
