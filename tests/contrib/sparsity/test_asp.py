import copy
import inspect
import json
import warnings

import pytest
import torch
from torch import nn

from apex import amp
from apex.contrib.sparsity import ASP, create_mask
from apex.fp16_utils import FP16_Optimizer
from apex.optimizers import FusedAdam


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8), nn.Tanh(), nn.Linear(8, 3))


def is_pruned(weight):
    return bool(((weight != 0).movedim(1, -1).unflatten(-1, (-1, 4)).sum(-1) == 2).all())


def train(model, optimizer, steps=2):
    x = torch.linspace(-1, 1, 64).view(4, 16).to(model[0].weight)
    for _ in range(steps):
        optimizer.zero_grad()
        getattr(optimizer, "backward", torch.Tensor.backward)(model(x).float().square().sum())
        optimizer.step()


def masks(model):
    return [name for name in model.state_dict() if "_mma_" in name]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, FusedAdam])
def test_masks_survive_steps_and_a_checkpoint(kind, device):
    model = network().to(device)
    optimizer = kind(model.parameters(), lr=0.01)
    train(model, optimizer)
    assert not ASP.already_init_asp_model()
    ASP.prune_trained_model(model, optimizer)
    assert ASP.already_init_asp_model()
    assert masks(model) == ["0.__weight_mma_mask", "2.__weight_mma_mask"]
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer)
    assert [is_pruned(each) for each in (model[0].weight, model[2].weight, model[2].weight.grad)] == [True] * 3
    assert not torch.equal(model[0].weight, saved[0]["0.weight"])

    ASP.reset()
    resumed = network()
    ASP.init_model_for_pruning(resumed)
    assert not ASP.is_sparsity_enabled()
    resumed.to(device).load_state_dict(saved[0])
    assert ASP.is_sparsity_enabled()
    optimizer = kind(resumed.parameters(), lr=0.01)
    ASP.init_optimizer_for_pruning(optimizer)
    optimizer.load_state_dict(saved[1])
    train(resumed, optimizer)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict())


def keep_all(param):
    return torch.ones_like(param, dtype=torch.bool)


OPTIMIZERS = {
    "momentum": (torch.float64, lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9)),
    "factored": (torch.float64, lambda params: torch.optim.Adafactor(params)),
    "own masters": (torch.float16, lambda params: FusedAdam(params, master_weights=True)),
    "stand-ins": (torch.float16, lambda params: FP16_Optimizer(torch.optim.Adam(params), verbose=False)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_permuting_in_mid_training_changes_no_later_step(name):
    dtype, build = OPTIMIZERS[name]
    model = network().to(dtype)
    twin = copy.deepcopy(model)
    optimizer = build(model.parameters())
    train(twin, build(twin.parameters()), 4)
    train(model, optimizer)
    ASP.init_model_for_pruning(model, keep_all)
    ASP.init_optimizer_for_pruning(optimizer)
    ASP.compute_sparse_masks()
    train(model, optimizer)
    assert not torch.allclose(model[0].weight, twin[0].weight, atol=0.01)
    x = torch.randn(5, 16, dtype=dtype)
    torch.testing.assert_close(model(x), twin(x), rtol=0, atol=2e-3 if dtype == torch.float16 else 1e-9)


@pytest.mark.parametrize("name", ["momentum", "own masters", "stand-ins"])
def test_restore_and_recompute(name, device):
    dtype, build = OPTIMIZERS[name]
    model = network().to(device, dtype)
    optimizer = build(model.parameters())
    ASP.init_model_for_pruning(model, allow_recompute_mask=True, allow_permutation=False)
    ASP.init_optimizer_for_pruning(optimizer)
    train(model, optimizer)
    dense = model[0].weight.detach().clone()
    for _ in range(2):
        ASP.compute_sparse_masks()
        assert torch.equal(model[0].weight, dense * create_mask(dense))
    removed = model.state_dict()["0.__weight_mma_pruned_p"]
    assert torch.equal(removed, (dense - model[0].weight).cpu())
    ASP.restore_pruned_weights()
    assert torch.equal(model[0].weight, dense)
    assert not removed.any()
    assert not ASP.is_sparsity_enabled()
    train(model, optimizer, 1)
    torch.testing.assert_close(model[0].weight, dense, rtol=0, atol=0.05)


@pytest.mark.parametrize("amp_first", [True, False])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, FusedAdam])
def test_masks_hold_under_amp_masters(kind, amp_first):
    model, x = network(), torch.randn(4, 16)
    optimizer = kind(model.parameters(), lr=0.01)
    calls = [
        lambda: ASP.prune_trained_model(model, optimizer),
        lambda: amp.initialize(model, optimizer, opt_level="O2", loss_scale=8.0, verbosity=0),
    ]
    try:
        for call in calls[::-1] if amp_first else calls:
            call()
        start = model[2].weight.detach().clone()
        for _ in range(2):
            with amp.scale_loss(model(x).sum(), optimizer) as loss:
                loss.backward()
            optimizer.step()
    finally:
        amp.initialize([], enabled=False)
        vars(amp._amp_state).clear()
        amp._amp_state.__init__()
    assert is_pruned(model[2].weight)
    assert 0 < (model[2].weight - start).abs().max() < 0.03


def test_tied_weights_are_restored_once():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model[1].weight = model[0].weight
    dense = model[0].weight.detach().clone()
    ASP.init_model_for_pruning(model, allow_recompute_mask=True)
    ASP.compute_sparse_masks()
    ASP.restore_pruned_weights()
    assert torch.equal(model[0].weight, dense)


def test_which_weights_are_chosen(capsys):
    class Wide(nn.Linear):
        pass

    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.ParameterDict({"table": torch.ones(8, 16), "other": torch.ones(8, 16)})

    layers = {
        "sub": Wide(16, 8),
        "odd": nn.Linear(8, 8),
        "odd_bf16": nn.Linear(6, 3).bfloat16(),
        "frozen": nn.Linear(16, 8).requires_grad_(False),
        "barred": nn.Linear(16, 8),
        "conv": nn.Conv3d(16, 8, 1),
        "attention": nn.MultiheadAttention(16, 2, kdim=32, vdim=4),
        "own": Own(),
    }
    model, whitelist = nn.ModuleDict(layers), [nn.Linear, nn.MultiheadAttention]
    ASP.init_model_for_pruning(model, "m4n2_1d", 0, whitelist, None, ["barred"], False, {Own: ["inner.table"]}, False)
    ASP.compute_sparse_masks()
    assert [name.removesuffix("_mma_mask") for name in masks(model)] == [
        "sub.__weight",
        "odd_bf16.__weight",
        "attention.__q_proj_weight",
        "attention.__k_proj_weight",
        "attention.out_proj.__weight",
        "own.__table",
    ]
    assert is_pruned(model.own.inner["table"])
    assert (len(whitelist), capsys.readouterr().out) == (2, "")
    ASP.reset()
    ASP.init_model_for_pruning(model := network(), allowed_layer_names=["2"])
    assert masks(model) == ["2.__weight_mma_mask"]


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_the_hook_suits_schedulers_and_comes_off(scheduler_first):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if scheduler_first else None
    ASP.prune_trained_model(model, optimizer)
    assert "closure" in inspect.signature(optimizer.step).parameters
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1)
        assert optimizer.step(lambda: 7) == 7
        scheduler.step()
    ASP.reset()
    train(model, optimizer)
    assert not is_pruned(model[0].weight)


def test_flat_optimizer_state_stops_the_permutation():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model[0].weight]["flat"] = torch.zeros(512)
    dense = model[2].weight.detach().clone()
    with pytest.warns(UserWarning, match="flat or sharded"):
        ASP.prune_trained_model(model, optimizer)
    assert torch.equal(model[2].weight, dense * create_mask(dense))


@pytest.mark.parametrize("allow", [True, False])
def test_saving_the_permutations(allow, tmp_path):
    ASP.init_model_for_pruning(network(), allow_permutation=not allow)
    ASP.set_permutation_saving_params(allow, True, str(tmp_path / "new"))
    ASP.compute_sparse_masks()
    path = tmp_path / "new" / "model_offline_permutation_graph.json"
    assert path.exists() == allow
    if allow:
        assert sorted(json.loads(path.read_text())[1]["order"]) == list(range(32))


def test_permutation_can_be_switched_off_in_advance():
    model = network()
    dense = model[2].weight.detach().clone()
    ASP.set_permutation_saving_params(allow_permutation=False)
    ASP.prune_trained_model(model, torch.optim.SGD(model.parameters()))
    assert torch.equal(model[2].weight, dense * create_mask(dense))


def test_misuse_is_refused_before_anything_changes():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(AssertionError, match="no model"):
        ASP.init_optimizer_for_pruning(optimizer)
    for options, error, text in [
        ({"mask_calculator": "m9"}, ValueError, "m9"),
        ({"whitelist": [nn.Linear, nn.LSTM]}, ValueError, "LSTM"),
        ({"disallowed_layer_names": "0"}, TypeError, "list"),
        ({"custom_layer_dict": {nn.Sequential: ["0.weight", "2.weight"]}}, ValueError, "share a mask"),
    ]:
        with pytest.raises(error, match=text):
            ASP.init_model_for_pruning(model, **options)
    assert not masks(model)
    ASP.prune_trained_model(model, optimizer)
    for call, text in [
        (lambda: ASP.init_model_for_pruning(model), "already"),
        (lambda: ASP.init_optimizer_for_pruning(optimizer), "already"),
        (ASP.compute_sparse_masks, "allow_recompute_mask"),
        (ASP.restore_pruned_weights, "allow_recompute_mask"),
    ]:
        with pytest.raises(AssertionError, match=text):
            call()
    model.state_dict()["0.__weight_mma_mask"].fill_(True)
    with pytest.raises(AssertionError, match="is not"):
        ASP.is_sparsity_enabled()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*prototype")
def test_a_pruned_weight_runs_on_sparse_tensor_cores():
    if not torch.backends.cusparselt.is_available() or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs cuSPARSELt and sparse tensor cores")
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)).to("cuda", torch.float16)
    ASP.prune_trained_model(model, torch.optim.SGD(model.parameters()))
    weight, x = model[2].weight.detach(), torch.randn(128, 128, device="cuda", dtype=torch.float16)
    sparse = torch.sparse.to_sparse_semi_structured(weight)
    torch.testing.assert_close(nn.functional.linear(x, sparse), x @ weight.T, rtol=1e-2, atol=1e-2)
