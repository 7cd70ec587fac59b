"""A checkpoint that is mismatched, incomplete or impossible changes nothing, whoever holds the optimizer."""

import copy
from functools import partial

import pytest
import torch

from apex import amp, fp16_utils, optimizers
from apex.contrib import optimizers as older
from tests.optimizers.table import assert_equal, take_step

SGD = {"lr": 0.1, "momentum": 0.9}
# Those of one list have the same rule.
RULES = [
    [optimizers.FusedAdam, older.FusedAdam, torch.optim.Adam, torch.optim.AdamW],
    [partial(kind, **SGD) for kind in (optimizers.FusedSGD, older.FusedSGD, torch.optim.SGD)],
    [optimizers.FusedAdagrad, torch.optim.Adagrad],
    [optimizers.FusedLAMB, optimizers.FusedMixedPrecisionLamb, older.FusedLAMB],
    [optimizers.FusedNovoGrad],
    [optimizers.FusedMuon, partial(optimizers.FusedMuon, moment_dtype=torch.int8), torch.optim.Muon],
    *([kind] for kind in (torch.optim.RMSprop, torch.optim.Adamax, torch.optim.NAdam, torch.optim.RAdam)),
]
OURS = [kind for rule in RULES for kind in rule if getattr(kind, "func", kind).__module__.startswith("apex")]


def stepped(kind, steps=1):
    optimizer = kind([torch.ones(shape) for shape in ((3, 5), (5, 3))])
    for _ in range(steps):
        take_step(optimizer, [torch.randn(3, 5), torch.randn(5, 3)])
    return optimizer


@pytest.mark.parametrize("steps", [0, 1])
def test_only_the_same_rules_checkpoints_load(steps):
    saved = [(rule, stepped(kind, steps).state_dict()) for rule in RULES for kind in rule]
    for kind in OURS:
        for rule, checkpoint in saved:
            optimizer = stepped(kind, 0)
            if kind in rule:
                optimizer.load_state_dict(checkpoint)
                assert len(optimizer.state) == len(checkpoint["state"])
            else:
                with pytest.raises(ValueError, match="another optimizer's"):
                    optimizer.load_state_dict(checkpoint)
                assert not optimizer.state


def held(holder):
    """An optimizer after one step, and the paths in its checkpoint to the plain checkpoint and to its second master."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 5, bias=False), torch.nn.Linear(5, 3, bias=False))
    inputs, inner = torch.ones(1, 3).half(), torch.optim.Adam if "torch" in holder else optimizers.FusedAdam
    if "amp" in holder:
        optimizer = amp.initialize(model, inner(model.parameters()), opt_level="O2", loss_scale=2, verbosity=0)[1]
        with amp.scale_loss(model(inputs).sum(), optimizer) as loss:
            loss.backward()
        paths = (), ("amp_master_params", 1)
    elif holder == "masters":
        optimizer = inner(model.half().parameters(), master_weights=True)
        model(inputs).sum().backward()
        paths = (), ("state", 1, "master_param")
    else:
        wrapper, inner = (
            (older.FP16_Optimizer, older.FusedAdam) if holder == "older" else (fp16_utils.FP16_Optimizer, inner)
        )
        optimizer = wrapper(inner(model.half().parameters()), verbose=False)
        optimizer.backward(model(inputs).sum())
        paths = ("optimizer_state_dict",), ("fp32_groups" if holder == "older" else "fp32_from_fp16", 0, 1)
    optimizer.step()
    return optimizer, *paths


def edited(saved, path, change):
    for key in path[:-1]:
        saved = saved[key]
    if change is None:
        del saved[path[-1]]
    else:
        saved[path[-1]] = change(saved[path[-1]])


def comparable(optimizer):
    saved = optimizer.state_dict()
    scaler = saved.pop("loss_scaler", None)
    return copy.deepcopy(saved), scaler.loss_scale() if scaler else 0


SECOND = "parameter 1 of group 0"
FAULTS = [
    (("state", 1, "exp_avg"), torch.Tensor.t, rf"exp_avg of {SECOND} has shape \(5, 3\) in place of \(3, 5\)"),
    (("state", 1, "exp_avg_sq"), None, f"{SECOND} (is missing|lacks exp_avg_sq)"),
    (("state", 1, "exp_avg_sq"), lambda value: value - 1e6, f"exp_avg_sq of {SECOND} holds -"),
    (("state", 1, "exp_avg"), lambda value: value * torch.nan, f"{SECOND} holds nan"),
    (("state", 1, "exp_avg"), lambda value: value + torch.inf, f"{SECOND} holds inf"),
    (("state", 1, "exp_avg"), torch.Tensor.long, f"{SECOND} has dtype torch.int64"),
    (("state", 1, "exp_avg"), torch.Tensor.tolist, f"{SECOND} is a list"),
    (("state",), lambda state: state | {7: state[0]}, "state for parameter 7"),
    (("state",), lambda state: {str(key): value for key, value in state.items()}, "state for parameter '0'"),
    (("state", 1), lambda _: {"step": 1, "state1": torch.ones(3, 5)}, f"{SECOND} lacks exp_avg, exp_avg_sq, so it"),
    (("state",), None, "lacks state"),
    (("param_groups", 0, "lr"), None, "group 0 of the checkpoint lacks lr"),
    (("param_groups", 0, "params"), lambda _: [0, 0], f"{SECOND} under another's number"),
    (("param_groups", 0, "betas"), lambda _: (0.9, 2), "betas is"),
    (("param_groups", 0, "lr"), lambda _: torch.nan, "lr is nan"),
    (("param_groups", 0, "betas"), None, "another optimizer's"),
]


@pytest.mark.parametrize("holder", ["masters", "amp", "amp torch", "wrapper", "wrapper torch", "older"])
def test_a_damaged_checkpoint_changes_nothing(holder):
    source, inner, master = held(holder)
    optimizer = held(holder)[0]
    before = comparable(optimizer)
    count = ("state", 1, "step") if holder == "older" or "torch" in holder else ("param_groups", 0, "step")
    faults = [(inner + path, *rest) for path, *rest in FAULTS]
    faults += [(inner + count, lambda _, value=value: value, "a count is a whole") for value in (-1, 1.5, torch.nan)]
    faults += [(inner + count, None, "no step count|lacks step")]
    faults += [(master, torch.Tensor.t, f"{SECOND} has shape"), (master, lambda x: x / 0, f"{SECOND} holds -?inf")]
    if holder != "masters":
        faults += [(master, None, "1 master weights|sizes")]
    if inner:
        faults += [(("dynamic_loss_scale",), None, "lacks dynamic_loss_scale")]
        faults += [(("cur_scale" if holder == "older" else "loss_scaler",), lambda _: 0, "is 0")]
    for path, change, message in faults:
        saved = copy.deepcopy(source.state_dict())
        edited(saved, path, change)
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
        assert_equal(comparable(optimizer), before)
    optimizer.load_state_dict(source.state_dict())
    assert_equal(comparable(optimizer), comparable(source))


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        (optimizers.FusedNovoGrad, "exp_avg_sq", torch.tensor(-1.0)),
        (optimizers.FusedNovoGrad, "exp_avg_sq", torch.ones(5, 3)),
        (optimizers.FusedAdagrad, "sum", -torch.ones(5, 3)),
        (partial(optimizers.FusedSGD, **SGD), "momentum_buffer", torch.ones(15)),
        (partial(optimizers.FusedLAMB, bf16_mode="remainder"), "param_remainder", torch.ones(5, 3)),
    ],
)
def test_each_kind_of_state_is_checked(kind, key, value):
    saved = stepped(kind).state_dict()
    saved["state"][1][key] = value
    with pytest.raises(ValueError, match=f"{key} of {SECOND}"):
        stepped(kind, 0).load_state_dict(saved)


def test_named_parameters_in_another_order_are_refused():
    named = [("up", torch.ones(2)), ("down", torch.ones(2))]
    with pytest.raises(ValueError, match="has up in place of down"):
        optimizers.FusedAdam(named[::-1]).load_state_dict(optimizers.FusedAdam(named).state_dict())


def test_sound_oddities_load():
    mask = torch.tensor([-torch.inf, 1]).half()
    optimizer = optimizers.FusedAdam([mask], master_weights=True)
    take_step(optimizer, [torch.tensor([0, 1]).half()])
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[mask]["master_param"][0] == -torch.inf

    megatrons = optimizers.FusedAdam([{"params": [mask], "wd_mult": 1.0}])
    placeholders = dict.fromkeys(("exp_avg", "exp_avg_sq"), -torch.ones(2))
    megatrons.load_state_dict(megatrons.state_dict() | {"state": {0: placeholders}})
    assert megatrons.state[mask].keys() == placeholders.keys()


@pytest.mark.parametrize("kind", [optimizers.FusedAdam, optimizers.FusedMuon])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
@pytest.mark.parametrize("shape", [(3, 5), (4, 8)])
def test_codes_of_another_shape_with_as_many_blocks_are_refused(kind, dtype, shape):
    saved = stepped(partial(kind, moment_dtype=torch.int8)).state_dict()
    optimizer = kind([torch.ones(3, 5), torch.ones(shape)], moment_dtype=dtype)
    with pytest.raises(ValueError, match=rf"{SECOND} is for shape \(5, 3\)"):
        optimizer.load_state_dict(saved)
    assert not optimizer.state


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_flat", [False, True])
def test_codes_and_their_shapes_pass_through_a_distributed_checkpoint(tmp_path, is_flat):
    pytest.importorskip("numpy", reason="torch.distributed.checkpoint needs it")
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    states = pytest.importorskip("torch.distributed.checkpoint.state_dict")
    options = states.StateDictOptions(flatten_optimizer_state_dict=is_flat)
    model = torch.nn.Linear(3, 5)
    source, resumed = (optimizers.FusedAdam(model.parameters(), moment_dtype=torch.int8) for _ in range(2))
    take_step(source, [torch.randn(5, 3), torch.randn(5)])
    model.zero_grad()
    dcp.save(states.get_optimizer_state_dict(model, source, options=options), checkpoint_id=tmp_path)
    dcp.load(saved := states.get_optimizer_state_dict(model, resumed, options=options), checkpoint_id=tmp_path)
    states.set_optimizer_state_dict(model, resumed, saved, options=options)
    assert_equal(resumed.state_dict(), source.state_dict())
    assert "coded_shapes" not in resumed.param_groups[0]


@pytest.mark.parametrize("given", [None, "optimizer.pt"])
def test_what_is_no_checkpoint_is_refused(given):
    with pytest.raises(ValueError, match=r"pass what state_dict\(\) returned"):
        stepped(optimizers.FusedAdam).load_state_dict(given)


def test_another_muons_momentum_is_not_sgds():
    saved = stepped(optimizers.FusedMuon).state_dict()
    saved["param_groups"] = [{"params": [0, 1], "use_muon": True, **SGD}]
    with pytest.raises(ValueError, match="has use_muon, so it is another optimizer's"):
        stepped(partial(optimizers.FusedSGD, **SGD)).load_state_dict(saved)


def test_a_setting_that_the_checkpoint_lacks_stays_the_groups_own():
    optimizer = stepped(lambda params: optimizers.FusedAdam([{"params": params, "bias_correction": False}]))
    optimizer.load_state_dict(stepped(torch.optim.AdamW).state_dict())
    assert optimizer.param_groups[0]["bias_correction"] is False


class Inheriting(torch.optim.AdamW):
    pass


class Clipping(Inheriting):
    @torch.no_grad()
    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        return super().step(closure)


class RowMomentum(torch.optim.Adam):
    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param] = {"step": 1, "exp_avg": param.grad.mean(1)}


@pytest.mark.parametrize(
    "kind", [torch.optim.Muon, torch.optim.ASGD, torch.optim.Rprop, torch.optim.Adafactor, Inheriting, Clipping]
)
def test_a_wrapper_checks_for_torchs_other_optimizers(kind):
    optimizer, saved = fp16_utils.FP16_Optimizer(stepped(kind, 0), verbose=False), stepped(kind).state_dict()

    def load(inner):
        optimizer.load_state_dict(optimizer.state_dict() | {"optimizer_state_dict": inner})

    with pytest.raises(ValueError, match="another optimizer's"):
        load(stepped(optimizers.FusedLAMB).state_dict())
    with pytest.raises(ValueError, match="parameter 0 of group 0 has shape"):
        load(saved | {"state": {0: saved["state"][1], 1: saved["state"][0]}})
    assert not optimizer.state
    load(saved)
    assert len(optimizer.state) == 2


@pytest.mark.parametrize("level", ["O0", "O2"])
@pytest.mark.parametrize(
    ("kind", "index", "key", "change", "message"),
    [
        (torch.optim.Adafactor, 0, "row_var", torch.Tensor.t, r"shape \(1, 5\) in place of \(5, 1\)"),
        (torch.optim.Adafactor, 0, "col_var", None, "lacks col_var"),
        (torch.optim.Adafactor, 0, "step", None, "lacks step"),
        (torch.optim.Adafactor, 1, "variance", torch.neg, "variance of parameter 1 of group 0 holds -"),
        (Clipping, 0, "exp_avg", torch.Tensor.t, "has shape"),
        (Clipping, 1, "exp_avg_sq", None, "lacks exp_avg_sq"),
        (RowMomentum, 0, "exp_avg", lambda value: value * torch.nan, "holds nan"),
        (RowMomentum, 0, "step", lambda _: -1, "a count is a whole"),
    ],
)
def test_amp_checks_for_adafactor_and_subclasses(level, kind, index, key, change, message):
    model = torch.nn.Linear(3, 5, bias=kind is not RowMomentum)
    optimizer = amp.initialize(model, kind(model.parameters()), opt_level=level, loss_scale=1, verbosity=0)[1]
    with amp.scale_loss(model(torch.ones(1, 3)).sum(), optimizer) as loss:
        loss.backward()
    optimizer.step()
    sound, damaged = (copy.deepcopy(optimizer.state_dict()) for _ in range(2))
    edited(damaged, ("state", index, key), change)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(damaged)
    assert_equal(optimizer.state_dict()["state"], sound["state"])
    optimizer.state.clear()
    optimizer.load_state_dict(sound)
    assert len(optimizer.state) == len(sound["state"])


def with_wide_weights(kind, options, grad):
    optimizer = kind([torch.ones(3, 5).bfloat16() for _ in range(2)], max_grad_norm=1.0, **options)
    take_step(optimizer, [torch.full((3, 5), grad).bfloat16()] * 2)
    return optimizer


wide_weights = pytest.mark.parametrize("options", [{"master_weights": True}, {"bf16_mode": "remainder"}], ids=str)


@wide_weights
@pytest.mark.parametrize(
    "kind", [optimizers.FusedAdam, optimizers.FusedLAMB, optimizers.FusedAdagrad, optimizers.FusedMuon]
)
def test_a_master_without_its_moments_is_refused(kind, options):
    optimizer = with_wide_weights(kind, options, 1.0)
    saved = optimizer.state_dict()
    saved["state"][1] = {key: value for key, value in saved["state"][1].items() if "param" in key}
    with pytest.raises(ValueError, match=f"{SECOND} lacks (exp_avg|sum|momentum_buffer)"):
        optimizer.load_state_dict(saved)
    optimizer.load_state_dict(with_wide_weights(kind, options, torch.inf).state_dict())


@wide_weights
@pytest.mark.parametrize(
    "kind",
    [
        partial(optimizers.FusedSGD, lr=0.1),
        partial(optimizers.FusedSGD, dampening=0.5, **SGD),
        optimizers.FusedNovoGrad,
    ],
)
def test_a_master_alone_loads_where_a_rule_saves_one(kind, options):
    saved, optimizer = with_wide_weights(kind, options, torch.inf).state_dict(), with_wide_weights(kind, options, 1.0)
    assert len(saved["state"][1]) == 1
    optimizer.load_state_dict(saved)
    assert_equal(optimizer.state_dict()["state"], saved["state"])


@pytest.mark.parametrize("kind", [optimizers.FusedAdam, optimizers.FusedMuon])
@pytest.mark.parametrize("shape", [(3, 5), (4, 8)])
@pytest.mark.parametrize("way", ["stepped", "loaded", "copied"])
def test_codes_do_not_pass_to_a_reshaped_parameter(kind, shape, way):
    optimizer = stepped(partial(kind, moment_dtype=torch.int8))
    if way == "loaded":
        optimizer.load_state_dict(stepped(kind).state_dict())
    optimizer = copy.deepcopy(optimizer) if way == "copied" else optimizer
    first, second = optimizer.param_groups[0]["params"]
    second.data, before, grads = torch.ones(shape), first.clone(), [torch.ones(3, 5), torch.ones(shape)]
    with pytest.raises(RuntimeError, match=rf"{SECOND} has shape .* are for \(5, 3\); delete the state"):
        take_step(optimizer, grads)
    assert_equal(first, before)
    with pytest.raises(ValueError, match=rf"{SECOND} is for shape \(5, 3\)"):
        optimizer.load_state_dict(optimizer.state_dict())
    del optimizer.state[second]
    take_step(optimizer, grads)
    assert second.max() < 1
