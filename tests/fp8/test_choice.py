"""Which layers run in FP8, what the report says, and what stays as it was."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import apex
from tests.fp8.support import RECIPES, Block, assert_alike, fuse, in_fp8, native_calls, step
from tests.fuse import models
from tests.op_contract import error_of

pytestmark = pytest.mark.kernels


def reasons(model):
    return {name: text.removeprefix("not in FP8, since ") for name, text in apex.fusion_report(model).left.items()}


def least_tokens(model, name):
    return int(apex.fusion_report(model).swapped[name].split()[-2])


def llama(width, inner, **options):
    sizes = {"hidden_size": width, "intermediate_size": inner, "head_dim": 64, "num_attention_heads": width // 64}
    with torch.device("meta"):
        return models.build("llama", "meta", **sizes, num_key_value_heads=width // 256, **options)


@pytest.mark.parametrize("recipe", RECIPES)
def test_narrow_layers_gain_beside_those_that_share_their_input(recipe):
    model = apex.fuse(llama(4096, 14336), fp8=recipe)
    assert len(in_fp8(model)) == 14
    assert len({least_tokens(model, f"model.layers.0.self_attn.{name}_proj") for name in "qkv"}) == 1


def test_a_small_model_stays_wide_with_a_warning():
    with pytest.warns(UserWarning, match="no layer runs in FP8"):
        model = apex.fuse(llama(512, 1024), fp8="tensorwise")
    assert set(reasons(model).values()) == {"it is too small to gain", "it is the head"}


def test_graphs_lower_the_tokens_that_are_needed():
    eager, graphed = (apex.fuse(llama(2048, 8192), fp8="tensorwise", graphs=graphs) for graphs in (False, True))
    assert least_tokens(graphed, "model.layers.0.mlp.up_proj") < least_tokens(eager, "model.layers.0.mlp.up_proj")


def test_calls_with_too_few_tokens_stay_wide(kernel_device):
    wide = apex.fuse(Block().to(kernel_device))
    with mock.patch.multiple(apex._fuse.fp8_costs, tokens_to_gain=lambda *_: 40, tokens_to_hide_host=lambda *_: 1):
        model = apex.fuse(copy.deepcopy(wide), fp8="tensorwise")
    few, enough = (torch.randn(2, length, 32, device=kernel_device) for length in (19, 20))
    assert_alike(step(model, few), step(wide, few), 0)
    assert torch.equal(model.q(few), wide.q(few))
    assert error_of(model(enough), wide(enough)) > 1e-3


def test_layers_that_stay_wide_for_their_role_or_their_kind():
    class Own(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    mixture = nn.ModuleDict({"gate": nn.Linear(32, 16), "experts": nn.ModuleList([nn.Linear(32, 32)])})
    parts = {name: nn.Linear(32, 32) for name in ("patch_embed", "router", "classifier", "replaced")}
    parts |= {"moe": mixture, "odd": nn.Linear(32, 40), "own": Own(32, 32), "wider": nn.Linear(32, 32).double()}
    model = nn.ModuleDict(parts | {"attention": nn.MultiheadAttention(32, 2)})
    model.replaced.forward = lambda x: x
    fuse(model, "rowwise")["late"] = nn.Linear(32, 32)
    assert in_fp8(model) == {"moe.experts.0"}
    words = {"patch_embed": "embedding", "router": "router", "moe.gate": "router", "classifier": "head", "odd": "16"}
    words |= {"own": "plain", "wider": "fp32", "attention.out_proj": "never", "replaced": "replaced", "late": "after"}
    assert reasons(model).keys() == words.keys()
    assert all(word in reasons(model)[name] for name, word in words.items())


def test_a_head_that_fits_stays_wide():
    assert reasons(fuse(models.build("llama", vocab_size=64), "tensorwise")) == {"lm_head": "it is the head"}


@pytest.mark.parametrize(
    ("exclude", "count"),
    [("down_proj", 2), (["layers.0"], 7), (("layers.1.mlp", "[qk]_proj"), 7), (iter(["model.layers.*.self_attn"]), 8)],
)
def test_exclusion(exclude, count):
    model = fuse(models.build("llama"), "tensorwise", fp8_exclude=exclude)
    assert list(reasons(model).values()).count("fp8_exclude names it") == count == 14 - len(in_fp8(model))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fp8": True}, ValueError, "fp8=True is no recipe"),
        ({"fp8": "rowwise", "fp8_exclude": ["dow"]}, ValueError, "'dow' in fp8_exclude matches no"),
        ({"fp8": "rowwise", "fp8_exclude": [3]}, TypeError, "list of names"),
        ({"fp8_exclude": ["down"]}, ValueError, "give fp8 too"),
    ],
)
def test_bad_options_change_nothing(options, error, message):
    model = Block()
    with pytest.raises(error, match=message):
        apex.fuse(model, **options)
    assert type(model) is Block


def test_a_card_without_fp8():
    model = Block()
    card = {
        "is_available": lambda: True,
        "get_device_capability": lambda _: (8, 0),
        "get_device_name": lambda _: "A100",
    }
    with mock.patch.multiple(torch.cuda, **card), pytest.raises(RuntimeError, match=r"8\.9 or later.*A100 has 8\.0"):
        apex.fuse(model, fp8="tensorwise")
    assert type(model) is Block


def test_switching_on_and_off(device):
    wide, x = apex.fuse(Block().to(device)), torch.randn(40, 32, device=device)
    model = copy.deepcopy(wide)
    parameters = list(model.parameters())
    results = [step(fuse(model, recipe), x)[0] for recipe in RECIPES]
    assert all(error_of(y, wide(x)) > 1e-3 for y in results)
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), wide.state_dict(), rtol=0, atol=0)
    assert apex.fusion_report(apex.fuse(model)) == apex.fusion_report(wide)
    assert type(model.q) is nn.Linear
    assert_alike(step(model, x), step(wide, x), 0)


def test_copies_and_pickles_stay_in_fp8(device):
    model, x = fuse(Block().to(device), "rowwise", fp8_exclude="k"), torch.randn(40, 32, device=device)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert apex.fusion_report(other) == apex.fusion_report(model)
        assert_alike(step(other, x), step(model, x), 0)


def test_without_gradients_nothing_is_transposed(kernel_device):
    model, x = fuse(Block().to(kernel_device), "tensorwise"), torch.randn(40, 32, device=kernel_device)
    expected = model(x)
    with torch.inference_mode():
        assert torch.equal(model(x), expected)
        casts = [args for name, args in native_calls(lambda: model(x)) if name == "fp8_cast"]
    assert casts
    assert all(args[-2] is None for args in casts)
