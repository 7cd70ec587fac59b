import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex.reparameterization import (
    Reparameterization,
    WeightNorm,
    apply_reparameterization,
    apply_weight_norm,
    remove_reparameterization,
    remove_weight_norm,
)
from tests.reference.closeness import DTYPES, assert_near, assert_near_both_ways, exact


class Halved(Reparameterization):
    def reparameterize(self, name, weight, dim):
        return [f"{name}_half"], [nn.Parameter(weight.detach() / 2)]

    def compute_weight(self, module=None, name=None):
        return 2 * getattr(module, f"{name}_half")


def network():
    return nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 4), nn.Linear(4, 2, bias=False))


def names(module):
    return sorted(name for name, _ in module.named_parameters())


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [0, 1, None])
def test_equals_torch(dim, dtype, device):
    ours = apply_weight_norm(nn.Linear(4, 3).to(device, dtype), dim=dim)
    theirs = nn.utils.weight_norm(nn.Linear(4, 3).double(), dim=dim)
    nn.init.uniform_(ours.weight_g, 1, 2)
    assert ours.weight_g.shape == theirs.weight_g.shape
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(5, 4).to(device, dtype)
    assert_near_both_ways(ours(x), list(ours.parameters()), theirs(exact(x)), list(theirs.parameters()))


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.sampled_from([0, 1, -1, -2, None]), st.booleans())
def test_applying_and_removing_keeps_the_weight(shape, dim, trainable):
    module, start = nn.Module(), torch.rand(shape) + 0.1
    module.w = nn.Parameter(start.clone(), trainable)
    torch.testing.assert_close(apply_weight_norm(module, "w", dim).w, start)
    torch.testing.assert_close(remove_weight_norm(module, "w").w, start)
    assert (names(module), module.w.requires_grad, len(module._forward_pre_hooks)) == (["w"], trainable, 0)


def test_gradcheck():
    module, x = apply_weight_norm(nn.Linear(3, 2, bias=False).double()), torch.randn(2, 3).double()

    def run(g, v):
        return torch.func.functional_call(module, {"weight_g": g, "weight_v": v}, x)

    assert torch.autograd.gradcheck(run, (module.weight_g, module.weight_v))


def test_the_norm_does_not_overflow_in_fp16():
    module = nn.Linear(4, 1).half()
    nn.init.constant_(module.weight, 300)
    assert_near(apply_weight_norm(module).weight, torch.full((1, 4), 300))


@pytest.mark.parametrize("hook_child", [True, False])
def test_every_forward_sees_the_present_parameters(hook_child):
    model, tokens = network(), torch.tensor([0, 3])
    plain = names(model)
    want = model(tokens)
    assert apply_weight_norm(model, hook_child=hook_child) is model
    assert names(model) == ["0.weight", "1.bias", "1.weight_g", "1.weight_v", "2.weight_g", "2.weight_v"]
    assert len(model._forward_pre_hooks) == (0 if hook_child else 2)
    torch.testing.assert_close(model(tokens), want)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        twin[2].weight_g.data *= 2
        torch.testing.assert_close(twin(tokens), 2 * want)
    model[2].weight_g.data *= 2
    assert names(remove_weight_norm(model)) == plain
    torch.testing.assert_close(model(tokens), 4 * want)


def test_recurrent_layers_train(device):
    lstm = apply_weight_norm(nn.LSTM(3, 4).to(device))
    for _ in range(2):
        lstm(torch.randn(2, 1, 3, device=device))[0].sum().backward()
    assert all(param.grad.any() for param in lstm.parameters())


def test_removal_respects_names_and_classes():
    model, tokens = network(), torch.tensor([0, 3])
    want = model(tokens)
    hook = Reparameterization.apply(model, "1.weight", 0, Halved, hook_child=False)
    assert (hook.name, hook.module, hook.get_params(model)) == ("1.weight", model, [model[1].weight_half])
    assert Reparameterization.apply(model, "1.bias", 0, Halved) is None
    apply_weight_norm(model, "2.weight")
    apply_reparameterization(model, Halved, "2.weight_v")
    torch.testing.assert_close(model(tokens), want)
    with pytest.raises(ValueError, match="no WeightNorm hook"):
        remove_weight_norm(model, "1.weight")
    remove_reparameterization(model, remove_all=True)
    assert names(model) == ["0.weight", "1.bias", "1.weight", "2.weight_g", "2.weight_v_half"]
    assert names(remove_reparameterization(model)) == names(network())
    torch.testing.assert_close(model(tokens), want)
    assert WeightNorm.get_module_and_name(model, "") == (None, None)


def test_a_refusal_changes_nothing():
    model = nn.Sequential(nn.Conv1d(2, 2, 2), nn.Linear(2, 2))
    before = names(model)
    with pytest.raises(ValueError, match="no dim 2"):
        apply_weight_norm(model, dim=2)
    with pytest.raises(ValueError, match="not a parameter"):
        apply_weight_norm(model, "1.wait")
    assert names(model) == before
