"""What programs rely on besides the arithmetic: torch's conventions, upstream's attributes, and errors."""

import copy
import importlib
import json
import pickle

import amp_C
import pytest
import torch

from apex.optimizers import FusedAdam, FusedLAMB, FusedMixedPrecisionLamb, FusedNovoGrad, FusedSGD
from tests.optimizers.table import (
    ADAM,
    assert_equal,
    assert_follows,
    clones,
    every_class,
    make_params,
    random_grads,
    set_grads,
    take_step,
)


@every_class
def test_zero_grad(entry):
    param = torch.ones(2)
    optimizer = entry.build([param])
    param.grad = torch.ones(2)
    optimizer.zero_grad(set_to_none=False)
    assert param.grad.tolist() == [0, 0]
    optimizer.zero_grad()
    assert param.grad is None
    if entry.kind is FusedMixedPrecisionLamb:
        assert not hasattr(optimizer, "set_grad_none")
        return
    assert optimizer.set_grad_none is (entry.kind is not FusedSGD)
    optimizer, param.grad = entry.build([param], set_grad_none=False), torch.ones(2)
    optimizer.zero_grad()
    assert param.grad.tolist() == [0, 0]
    optimizer.zero_grad(set_to_none=True)
    assert param.grad is None


def test_zero_grad_reaches_a_mixin():
    class Counting(torch.optim.Optimizer):
        def zero_grad(self, set_to_none):
            self.asked = set_to_none

    optimizer = type("Mixed", (FusedAdam, Counting), {})([torch.ones(2)])
    optimizer.zero_grad()
    assert optimizer.asked is True


def test_a_profile_names_the_step_and_zero_grad():
    param = torch.ones(2)
    optimizer, param.grad = FusedAdam([param]), torch.ones(2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        optimizer.step()
        optimizer.zero_grad()
    names = {event.name for event in profile.events()}
    assert {"Optimizer.step#FusedAdam.step", "Optimizer.zero_grad#FusedAdam.zero_grad"} <= names


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_runs_for_as_long_as_it_is_registered(when, is_global):
    optimizer, calls = FusedSGD([torch.ones(2)], lr=1), []
    register = getattr(optimizer, f"register_step_{when}_hook")
    if is_global:
        register = getattr(importlib.import_module("torch.optim.optimizer"), f"register_optimizer_step_{when}_hook")
    optimizer.step()
    with register(lambda *arguments: calls.append(arguments)):
        optimizer.step()
    optimizer.step()
    assert calls == [(optimizer, (optimizer,), {})]


@every_class
def test_closure_hooks_and_added_groups(entry, device):
    first, second = make_params(device, shapes=[(3,), (4,)])
    optimizer, calls = entry.build([first]), []
    optimizer.add_param_group({"params": [second], "lr": 0.0})
    optimizer.add_param_group({"params": []})
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    before = clones([first, second])

    def closure():
        (first.sum() + second.sum()).backward()
        return "loss"

    with torch.no_grad():
        assert optimizer.step(closure) == "loss"
    assert calls == ["hook"]
    assert (first != before[0]).all()
    assert_equal(second, before[1])


@every_class
@pytest.mark.parametrize("place", ["cpu", None])
def test_a_tensor_rate_is_read_at_each_step(entry, place, device, backend):
    params = make_params(device)
    optimizer, model = (
        entry.build(params, lr=torch.tensor([0.05], device=place or device)),
        entry.build_reference(params),
    )
    for rate in (0.05, 0.01):
        optimizer.param_groups[0]["lr"].fill_(rate)
        model.options["lr"], grads = rate, random_grads(params)
        take_step(optimizer, grads)
        model.step(grads)
    assert_follows(params, model)


def test_tensors_and_groups_may_be_swapped_between_steps(device, backend):
    params = make_params(device, shapes=[(5,), (6,)])
    optimizer, model = ADAM[0].build([{"params": [param]} for param in params]), ADAM[0].build_reference(params)
    groups = optimizer.param_groups
    for _ in range(3):
        grads = random_grads(params)
        for param, grad, group in zip(params, grads, groups, strict=True):
            param.data, group["params"], optimizer.param_groups = param.data.clone(), [param], [group]
            optimizer.state[param] = {key: value.clone() for key, value in optimizer.state[param].items()}
            take_step(optimizer, [grad])
        model.step(grads)
    assert_follows(params, model)


def test_the_count_lives_in_the_group():
    optimizer = FusedAdam([{"params": [torch.ones(1)]}, {"params": []}])
    assert "step" not in optimizer.param_groups[0]
    optimizer.step()
    assert [group.get("step") for group in optimizer.param_groups] == [1, None]
    assert not optimizer.state


@every_class
def test_a_step_invalidates_saved_parameters(entry, device, backend):
    (param,) = make_params(device, shapes=[(3,)])
    loss = param.square().sum()
    take_step(entry.build([param]), random_grads([param]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_attributes_for_subclasses(device):
    params = make_params(device)
    adam = FusedAdam(params, adam_w_mode=False)
    assert_equal(adam._dummy_overflow_buf, torch.zeros(1, dtype=torch.int32, device=device))
    assert (adam.adam_w_mode, adam.capturable, adam.master_weights) == (0, False, False)
    assert adam.multi_tensor_adam is amp_C.multi_tensor_adam
    assert adam.multi_tensor_adam_capturable_master is amp_C.multi_tensor_adam_capturable_master
    assert FusedLAMB(params).multi_tensor_lamb is amp_C.multi_tensor_lamb
    assert FusedMixedPrecisionLamb(params).multi_tensor_lamb is amp_C.multi_tensor_lamb_mp
    assert FusedNovoGrad(params).moment_mode == 1


@every_class
def test_a_step_inside_a_compiled_region(entry, device):
    params = make_params(device, shapes=[(3,), (4,)])
    twins = clones(params)
    optimizer, eager = entry.build(params, max_grad_norm=1.0), entry.build(twins, max_grad_norm=1.0)

    @torch.compile(backend="aot_eager")
    def step():
        optimizer.step()
        return params[0] * 2

    for _ in range(3):
        grads = random_grads(params)
        set_grads(optimizer, grads)
        take_step(eager, grads)
        assert_equal(step(), twins[0] * 2)
    torch.compiler.reset()


@every_class
def test_meta_parameters(entry):
    params = make_params("meta")
    optimizer = entry.build(params, max_grad_norm=1.0)
    take_step(optimizer, random_grads(params))
    assert all(value.is_meta for param in params for value in optimizer.state[param].values())


@pytest.mark.gpu
@every_class
def test_replaying_a_cuda_graph_equals_eager_steps(entry):
    options = {"max_grad_norm": 1.0, "bf16_mode": "stochastic"}
    options |= {} if entry.kind is FusedMixedPrecisionLamb else {"capturable": True}
    params = make_params("cuda", (torch.float32, torch.bfloat16))
    twins = clones(params)
    optimizer, eager = entry.build(params, **options), entry.build(twins, **options)
    weight = torch.ones((), device="cuda")

    def train(stepped, tensors):
        (sum(tensor.float().square().sum() for tensor in tensors) * weight).backward()
        stepped.step()
        stepped.zero_grad()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(optimizer, params)
    torch.cuda.current_stream().wait_stream(side)
    train(eager, twins)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        train(optimizer, params)
    for rate, factor in [(0.05, 1.0), (0.02, torch.inf), (0.01, 2.0)]:
        weight.fill_(factor)
        for stepped in (optimizer, eager):
            stepped.param_groups[0]["lr"].fill_(rate)
        graph.replay()
        train(eager, twins)
    assert_equal(params, twins)
    assert optimizer.param_groups[0]["step"].item() == 3


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(("warm", "cure"), [(False, "one step before capturing"), (True, "capturable=True")])
def test_a_capture_that_would_replay_wrongly_is_refused(warm, cure):
    params = make_params("cuda")
    optimizer = FusedAdam(params, capturable=not warm)
    set_grads(optimizer, random_grads(params))
    if warm:
        optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=cure):
        optimizer.step()


@pytest.mark.gpu
@every_class
def test_a_step_allocates_under_a_megabyte(entry):
    params = [torch.randn(1 << 24, device="cuda") for _ in range(3)]
    optimizer = entry.build(params, max_grad_norm=1.0)
    take_step(optimizer, params)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - held < 1e6


def make_sparse(param, optimizer):
    param.grad = param.grad.to_sparse()


def shrink(param, optimizer):
    param.data = param.data[:2]


def free(param, optimizer):
    param.untyped_storage().resize_(0)


def expand(param, optimizer):
    param.data = param.data[:1].expand(4)


def make_complex(param, optimizer):
    param.data = param.data.to(torch.complex64)


def spoil_rate(param, optimizer):
    optimizer.param_groups[1]["lr"] = float("nan")


@every_class
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (make_sparse, RuntimeError, "gradient of parameter 1 of group 1 is sparse.*SparseAdam"),
        (shrink, RuntimeError, r"parameter 1 of group 1 has shape \(4,\), beside a tensor of shape \(2,\)"),
        (free, RuntimeError, "parameter 1 of group 1 has had its memory freed"),
        (expand, RuntimeError, "parameter 1 of group 1 is an expanded view"),
        (make_complex, RuntimeError, "parameter 1 of group 1 has dtype torch.complex64"),
        (spoil_rate, ValueError, "group 1: lr is nan"),
    ],
)
def test_a_bad_parameter_changes_no_other(entry, spoil, error, message, device, backend):
    good, frozen, bad = make_params(device, shapes=[(4,)] * 3)
    optimizer = entry.build([{"params": [good]}, {"params": [frozen, bad]}])
    take_step(optimizer, [torch.ones_like(good), None, torch.ones_like(bad)])
    before = good.detach().clone()
    spoil(bad, optimizer)
    with pytest.raises(error, match=message):
        optimizer.step()
    assert_equal(good, before)
    assert optimizer.param_groups[0].get("step", 1) == 1


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (FusedAdam, {"amsgrad": True}, RuntimeError, "amsgrad"),
        (FusedLAMB, {"amsgrad": True}, RuntimeError, "amsgrad"),
        (FusedAdam, {"lr": -1}, ValueError, "lr is -1"),
        (FusedAdam, {"lr": "1e-3"}, ValueError, "lr is '1e-3'"),
        (FusedAdam, {"lr": torch.ones(2)}, ValueError, r"lr has shape \(2,\)"),
        (FusedAdam, {"betas": (0.9, 1.0)}, ValueError, r"betas is \(0.9, 1.0\)"),
        (FusedAdam, {"betas": 0.9}, ValueError, "betas is 0.9"),
        (FusedAdam, {"eps": -1}, ValueError, "eps is -1"),
        (FusedAdam, {"max_grad_norm": -1}, ValueError, "max_grad_norm is -1"),
        (FusedAdam, {"bf16_mode": "kahan"}, ValueError, "bf16_mode is 'kahan'"),
        (FusedAdam, {"bf16_mode": "remainder", "master_weights": True}, ValueError, "leave out master_weights"),
        (FusedNovoGrad, {"norm_type": 1}, RuntimeError, "norm_type is 1"),
        (FusedSGD, {}, ValueError, "has no lr"),
        (FusedSGD, {"lr": 1, "momentum": -1}, ValueError, "momentum is -1"),
        (FusedSGD, {"lr": 1, "weight_decay": -1}, ValueError, "weight_decay is -1"),
        (FusedSGD, {"lr": 1, "nesterov": True}, ValueError, "nesterov came with momentum=0"),
    ],
)
def test_bad_settings(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind([torch.ones(1)], **options)


def test_keywords_of_step():
    optimizer = FusedAdam([torch.ones(1)])
    optimizer.step(closure=None, grad_scaler=None, grads=None)
    with pytest.raises(RuntimeError, match="no longer takes scale"):
        optimizer.step(scale=2.0)
    with pytest.raises(TypeError, match="'grad_scaler'"):
        FusedSGD([torch.ones(1)], lr=1).step(grad_scaler=None)


@pytest.mark.parametrize("kind", [FusedAdam, FusedSGD, FusedNovoGrad])
def test_an_infinite_weight_without_decay_stays_infinite(kind, device, backend):
    param = torch.tensor([-torch.inf, 1.0], device=device)
    take_step(kind([param], lr=0.1), [param.new_tensor([0.0, 1.0])])
    assert param[0] == -torch.inf


def test_sgd_keeps_no_state_without_momentum_and_fills_a_missing_buffer():
    param = torch.ones(1)
    optimizer = FusedSGD([param], lr=0.1)
    take_step(optimizer, [torch.ones(1)])
    assert not optimizer.state
    optimizer.param_groups[0]["momentum"], optimizer.state[param]["momentum_buffer"] = 0.9, None
    optimizer.step()
    assert optimizer.state[param]["momentum_buffer"] == 1


def test_a_capturable_rate_returns_to_the_device(device):
    params = make_params(device)
    optimizer = FusedAdam(params, capturable=True)
    optimizer.param_groups[0]["lr"] = 0.5
    take_step(optimizer, random_grads(params))
    assert_equal(optimizer.param_groups[0]["lr"], torch.tensor(0.5, device=device))


def test_state_is_complete_once_masters_are_read_or_assigned():
    param, master = torch.ones(1, dtype=torch.float16), torch.full((1,), 2.0)
    optimizer = FusedAdam([param], lr=0.5, master_weights=True)
    assert optimizer.param_groups_master[0]["params"][0] == 1
    assert set(optimizer.state[param]) == {"exp_avg", "exp_avg_sq", "master_param"}
    optimizer.param_groups_master = [{"params": [master]}]
    take_step(optimizer, [torch.ones_like(param)])
    assert param.item() == 1.5


def test_a_count_that_skips_acts_as_a_number_and_as_a_tensor(device):
    params = make_params(device)
    optimizer, counts = FusedLAMB(params), []
    for factor in (1, torch.inf, 1):
        take_step(optimizer, [grad * factor for grad in random_grads(params)])
        counts.append(optimizer.param_groups[0]["step"])
    assert counts == [1, 1, 2]
    count = counts[-1]
    numbers = [count + 1, 1 - count / 8, 0.5**count, 7 // count, count % 2, max(count - 5, 0), -count, count > 1]
    assert json.dumps(numbers) == "[3, 0.75, 0.25, 3, 0, 0, -2, true]"
    assert (f"{count} {count:03d}", str(count), {2: "found"}[count], "abc"[count]) == ("2 002", "2", "found", "c")
    assert (count.item(), int(count), count.tolist()) == (2, 2, [2])
    assert [type(each) for each in (copy.deepcopy(count), pickle.loads(pickle.dumps(count)))] == [int, int]
    count.fill_(10)
    optimizer.step()
    optimizer.param_groups[0]["step"] += 5
    optimizer.step()
    assert optimizer.state_dict()["param_groups"][0]["step"] == 17


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 9.0}, {"capturable": True}])
def test_a_copied_group_has_its_own_count_and_rate(options, device):
    params = make_params(device, shapes=[(2,)] * 2)
    optimizer = FusedAdam([{"params": params[:1]}], lr=0.5, **options)
    take_step(optimizer, random_grads(params[:1]))
    optimizer.add_param_group({**optimizer.param_groups[0], "params": params[1:]})
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        take_step(optimizer, random_grads(params))
        schedule.step()
        optimizer.param_groups[1]["step"] = optimizer.param_groups[0]["step"]
    assert [(int(group["step"]), float(group["lr"])) for group in optimizer.param_groups] == [(3, 0.125)] * 2


@every_class
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_updated_once(entry, device):
    params = make_params(device, shapes=[(30,)])
    optimizer, model = entry.build(params * 2), entry.build_reference(params)
    for _ in range(2):
        grads = random_grads(params)
        take_step(optimizer, grads * 2)
        model.step(grads)
        optimizer.load_state_dict(optimizer.state_dict())
    assert_follows(params, model)


def test_parameters_that_share_memory_are_refused(device):
    memory = torch.ones(6, device=device).half()
    halves, overlapping = ([memory[:stop].requires_grad_(), memory[3:].requires_grad_()] for stop in (3, 4))
    take_step(FusedSGD(halves, lr=1), random_grads(halves))
    with pytest.raises(RuntimeError, match="parameters 0 and 1 of group 0 share memory"):
        take_step(FusedSGD(overlapping, lr=1), random_grads(overlapping))
    with pytest.raises(RuntimeError, match="share memory, and their master weights would not"):
        FusedAdam([{"params": [param]} for param in overlapping], master_weights=True)


def test_get_momentums_makes_the_buffers_that_the_step_uses():
    param = torch.zeros(1)
    optimizer = FusedSGD([param], lr=1, momentum=0.5, dampening=0.5)
    (buffer,), is_first = optimizer.get_momentums([param])
    take_step(optimizer, [torch.ones(1)])
    assert (is_first, buffer.item(), optimizer.get_momentums([param])) == (True, 1, ([buffer], False))
