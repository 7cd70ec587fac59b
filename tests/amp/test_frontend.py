"""`initialize`: its levels, what it does to models, and what it refuses."""

import collections
import collections.abc
import copy
import gc
import inspect
import pickle
import types
import weakref

import pytest
import torch
from torch import nn

from apex import amp
from apex.fp16_utils import FP16_Optimizer
from tests.amp.support import OPTIMIZERS, assert_equal, batch, initialize, network, prepared, train

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("options", "properties", "linear", "norm", "output"),
    [
        ({"opt_level": "O0"}, (F32, False, None, False, 1.0), F32, F32, F32),
        ({}, (None, True, None, None, "dynamic"), F32, F32, F16),
        ({"cast_model_type": BF16}, (BF16, True, None, None, "dynamic"), F32, F32, BF16),
        ({"cast_model_outputs": F32, "loss_scale": "128"}, (None, True, None, None, 128.0), F32, F32, F32),
        ({"patch_torch_functions": False}, (None, False, None, None, "dynamic"), F32, F32, F32),
        ({"opt_level": "O2"}, (F16, False, True, True, "dynamic"), F16, F32, F32),
        ({"opt_level": "O2", "cast_model_type": BF16}, (BF16, False, True, True, "dynamic"), BF16, F32, F32),
        ({"opt_level": "O2", "keep_batchnorm_fp32": "False"}, (F16, False, False, True, "dynamic"), F16, F16, F32),
        ({"opt_level": "O3", "cast_model_outputs": F16}, (F16, False, False, False, 1.0), F16, F16, F16),
        ({"opt_level": "O3", "keep_batchnorm_fp32": "True"}, (F16, False, True, False, 1.0), F16, F32, F32),
    ],
)
def test_levels_and_overrides(device, options, properties, linear, norm, output):
    model = initialize(network(device), **options)
    assert tuple(amp._amp_state.opt_properties.options.values()) == (True, options.get("opt_level", "O1"), *properties)
    assert (model[0].weight.dtype, model[1].weight.dtype, model[1].running_mean.dtype) == (linear, norm, norm)
    assert model(batch(device, 0)[0]).dtype == model.forward(batch(device, 0)[0]).dtype == output


def test_arguments_come_back_as_given(capsys):
    models = [network(CPU), network(CPU)]
    optimizers = [OPTIMIZERS[name](model.parameters()) for name, model in zip(["Adam", "LARC"], models, strict=True)]
    returned = amp.initialize(models, optimizers, opt_level="O2")
    assert returned[0] is models
    assert returned[1] is optimizers
    assert all(hasattr(optimizer, "_amp_stash") for optimizer in optimizers)
    assert type(optimizers[0]) is torch.optim.Adam
    assert "O2" in capsys.readouterr().out


def test_disabled_amp_changes_nothing():
    initialize(network(CPU))
    model, optimizer = prepared(CPU, "no level", enabled=False)
    loss = model(batch(CPU, 0)[0])
    with amp.scale_loss(loss, optimizer) as scaled_loss:
        assert scaled_loss is loss
    assert loss.dtype == F32
    assert not hasattr(optimizer, "_amp_stash")
    amp.load_state_dict({"anything": 1})
    assert amp.state_dict() == {}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"opt_level": "02"}, RuntimeError, "'02'.*letter O, not zero"),
        ({"opt_level": "O1", "master_weights": True}, RuntimeError, "use opt_level='O2'"),
        ({"opt_level": "O1", "keep_batchnorm_fp32": True}, RuntimeError, "use opt_level='O2'"),
        ({"opt_level": "O1", "cast_model_type": F16}, RuntimeError, "use opt_level='O2'"),
        ({"patch_torch_functions": True}, RuntimeError, "use opt_level='O1'"),
        ({"loss_scale": "Dynamic"}, ValueError, "'Dynamic'.*\"dynamic\""),
        ({"loss_scale": 0}, ValueError, "above 0"),
        ({"keep_batchnorm_fp32": "yes"}, ValueError, "True or False"),
        ({"cast_model_type": "half"}, TypeError, "floating dtype"),
        ({"cast_model_outputs": torch.int8}, TypeError, "floating dtype"),
        ({"num_losses": 0}, ValueError, "num_losses is 0"),
        ({"min_loss_scale": 8, "max_loss_scale": 4}, ValueError, "below max_loss_scale"),
        ({"optimizers": "adam"}, TypeError, "is a str"),
    ],
)
def test_bad_options_change_nothing(options, error, message):
    model = network(CPU)
    with pytest.raises(error, match=message):
        initialize(model, **{"opt_level": "O2", **options})
    assert model[0].weight.dtype == F32
    assert not hasattr(amp._amp_state, "opt_properties")


def test_misuse_names_the_cure():
    model = network(CPU)
    optimizer = OPTIMIZERS["Adam"](model.parameters())
    with pytest.raises(RuntimeError, match="first call"):
        amp.scale_loss(torch.ones(()), optimizer).__enter__()
    with pytest.raises(RuntimeError, match="call it after"):
        amp.load_state_dict({})
    with pytest.raises(TypeError, match=r"pass a torch\.nn\.Module"):
        initialize(optimizer)
    with pytest.raises(RuntimeError, match="first, then wrap"):
        initialize(nn.DataParallel(network(CPU)))
    with pytest.raises(RuntimeError, match=r"0\.weight.*\.half\(\)"):
        initialize(network(CPU).half())
    with pytest.raises(RuntimeError, match="without that wrapper"):
        initialize(model, FP16_Optimizer(optimizer, verbose=False))
    with pytest.raises(RuntimeError, match="each optimizer once"):
        initialize(model, [optimizer, optimizer])
    initialize(model, optimizer)
    with pytest.raises(RuntimeError, match="each optimizer once"):
        initialize(model, optimizer)
    with pytest.raises(RuntimeError, match="pass it there"):
        amp.scale_loss(torch.ones(()), OPTIMIZERS["Adam"](model.parameters())).__enter__()
    with pytest.raises(IndexError, match="num_losses"):
        amp.scale_loss(torch.ones(()), optimizer, loss_id=1).__enter__()
    with pytest.raises(TypeError, match="pass the tensor"):
        amp.scale_loss(1.0, optimizer).__enter__()
    with amp.scale_loss(torch.ones(()), optimizer):
        with pytest.raises(RuntimeError, match="after the block"):
            optimizer.step()
        with pytest.raises(RuntimeError, match="one after the other"):
            amp.scale_loss(torch.ones(()), optimizer).__enter__()


def test_the_state_can_waive_errors(capsys):
    amp._amp_state.allow_incoming_model_not_fp32 = True
    initialize(network(CPU).half(), opt_level="O2")
    assert not capsys.readouterr().out
    amp._amp_state.hard_override = True
    initialize(network(CPU), master_weights=True)
    assert capsys.readouterr().out.startswith("Warning:")
    assert amp._amp_state.opt_properties.master_weights


Pair = collections.namedtuple("Pair", "values indices")


class Spy(nn.Module):
    def forward(self, first, *, second=None):
        self.seen = first, second
        return first


def test_casts_reach_into_containers():
    model, ones, names = initialize(Spy(), opt_level="O2"), torch.ones(1), ["a", None]
    custom = types.SimpleNamespace(to=lambda dtype: dtype)
    result = model(collections.OrderedDict(pair=Pair([ones], ones.long()), names=names), second=(custom, ones.double()))
    first, second = model.seen
    assert [first["pair"].values[0].dtype, first["pair"].indices.dtype] == [F16, torch.int64]
    assert [second[0], second[1].dtype] == [F16, F16]
    assert type(result) is collections.OrderedDict
    assert result["pair"].values[0].dtype == F32
    assert result["names"] is names
    assert list(inspect.signature(model.forward).parameters) == ["first", "second"]


class Batch(collections.abc.MutableMapping):
    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict, collections.ChainMap, Batch])
def test_casts_leave_the_callers_mapping_alone(kind):
    model, given = initialize(Spy(), opt_level="O2"), kind({"x": torch.ones(1)})
    model(given, second=None)
    assert (given["x"].dtype, model.seen[0]["x"].dtype) == (F32, F16)
    assert type(model.seen[0]) is (dict if kind is Batch else kind)


def test_state_dicts_are_fp32_under_the_same_keys():
    keys = list(network(CPU).state_dict())
    model = initialize(network(CPU), opt_level="O3")
    assert list(model.state_dict()) == keys
    assert {value.dtype for value in model.state_dict().values()} == {F32, torch.int64}
    assert_equal(model[0].state_dict()["weight"], model[0].weight.float())
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight


def replica_of(model):
    replica = model._replicate_for_data_parallel()
    replica._modules = copy.deepcopy(model._modules)
    return replica


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), replica_of])
def test_a_copy_uses_its_own_weights(duplicate):
    model, optimizer = prepared(CPU, "O2")
    train(model, optimizer, [0])
    twin, inputs = duplicate(model), batch(CPU, 0)[0]
    assert_equal(twin(inputs), model(inputs))
    nn.init.zeros_(twin[3].weight)
    assert_equal(twin(inputs), twin[3].bias.float().expand(32, 1))
    assert model(inputs).std() > 0


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("whole", [False, True])
def test_scripted_modules_train(device, whole):
    scripted = torch.jit.script(network(device))
    model = scripted if whole else nn.Sequential(scripted)
    model, optimizer = initialize(model, OPTIMIZERS["FusedAdam"](model.parameters()), opt_level="O2", loss_scale=128)
    losses = train(model, optimizer, range(20))
    assert losses[-1] < losses[0] / 2
    assert [param.dtype for param in model.parameters()] == [F16, F32, F32, F16, F16]
    assert F16 not in {value.dtype for value in model.state_dict().values()}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_each_new_model_trains_as_the_first_and_is_freed(level):
    runs, remains = [], []
    for _ in range(10):
        model, optimizer = prepared(CPU, level)
        runs.append(train(model, optimizer, range(3)))
        remains += map(weakref.ref, (model, optimizer, model[0].weight))
    del model, optimizer
    gc.collect()
    assert_equal(runs, runs[:1] * 10)
    assert not any(reference() is not None for reference in remains)


def test_scaler_checkpoints(capsys):
    initialize(network(CPU), num_losses=2)
    assert amp.state_dict() == {f"loss_scaler{index}": {"loss_scale": 65536.0, "unskipped": 0} for index in (0, 1)}
    amp.load_state_dict({"loss_scaler7": {"loss_scale": 8.0, "unskipped": 3}})
    assert "1 loss scalers" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="'model'"):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 0}, "model": {}})
    saved = amp.state_dict()
    assert type(saved) is collections.OrderedDict
    assert [tuple(each.values()) for each in saved.values()] == [(8.0, 3), (65536.0, 0)]
    assert {"state_dict", "load_state_dict"} <= set(vars(amp))
