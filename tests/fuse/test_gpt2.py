"""GPT-2's Conv1D layers, and transformers' caches and extra outputs, within fused blocks."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import apex
from apex._fuse.patterns import residual
from tests.fuse.models import assert_same_step, batch, build, double_by_hook, pair, step, transformers
from tests.op_contract import NativeCalls, error_of

PARTS = [name for name, _ in build("gpt2").transformer.h[0].named_modules() if name not in ("", "attn.attn_dropout")]


@pytest.fixture
def fused_calls(monkeypatch):
    """An entry for each residual sum that runs in the next norm's kernel."""
    calls, op = [], residual.norm.ADD_NORM
    monkeypatch.setattr(op, "forward", lambda *args, forward=op.forward: calls.append(None) or forward(*args))
    return calls


@pytest.mark.parametrize(
    "options",
    [
        {"resid_pdrop": 0.3, "attn_pdrop": 0.2, "embd_pdrop": 0.1},
        {"n_inner": 37, "hidden_size": 30, "layer_norm_epsilon": 0.1},
        {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True, "attn_implementation": "eager"},
        {"use_cache": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_follows_the_configuration_and_draws_the_same_dropout(device, options, fused_calls):
    assert_same_step(*pair("gpt2", device, **options), **batch(device))
    assert len(fused_calls) == 2


def test_each_norm_and_dropout_keeps_its_own_settings(device):
    models = pair("gpt2", device, resid_pdrop=0.2)
    for first, second in (model.transformer.h for model in models):
        first.ln_1.eps, first.mlp.dropout.p = 0.5, 0.6
        second.attn.resid_dropout.eval()
    assert_same_step(*models, **batch(device))


@pytest.mark.gpu
def test_it_runs_on_the_kernels_and_writes_fp32_gradients():
    block = apex.fuse(build("gpt2", "cuda")).transformer.h[0]
    with NativeCalls() as native:
        with torch.autocast("cuda", torch.bfloat16):
            y = block(torch.randn(3, 9, 32, device="cuda"))
        (y[0] if isinstance(y, tuple) else y).square().sum().backward()
    expected = {"norm_forward", "norm_backward", "bias_activation_forward", "bias_activation_backward"}
    expected.add("scaled_sum")
    assert {op.overloadpacket.__name__ for op, _ in native.calls} == expected
    assert not any(torch.equal(parameter.grad, parameter.grad.bfloat16().float()) for parameter in block.parameters())


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
def test_each_gradient_is_as_exact_as_before(device, weights, autocast, fused_calls):
    if device.type == "cpu" and autocast and (autocast, weights) != (torch.bfloat16, torch.float32):
        pytest.skip("a CPU's autocast has other rules")
    models = [*(model.to(weights) for model in pair("gpt2", device)), build("gpt2", device).to(weights).double()]
    for model in models:
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            hidden = model.transformer(batch(device)["input_ids"]).last_hidden_state
        (hidden * torch.linspace(-1, 1, 32, device=device)).sum().backward()
    assert len(fused_calls) == (2 if autocast is None or weights in (autocast, torch.float32) else 1)
    for ours, theirs, exact in zip(*(model.parameters() for model in models), strict=True):
        assert error_of(ours.grad, exact.grad) < 3 * error_of(theirs.grad, exact.grad) + 1e-5


def test_double_backward(device, fused_calls):
    results = []
    for model in pair("gpt2", device, resid_pdrop=0.2, attn_implementation="eager"):
        torch.manual_seed(0)
        parameters = list(model.parameters())
        first = torch.autograd.grad(model(**batch(device)).loss, parameters, create_graph=True)
        results.append([*first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), parameters)])
    assert fused_calls
    assert_close(*results, rtol=1e-3, atol=1e-3)


def test_the_cache_is_filled_and_read(device, fused_calls):
    tokens, results = batch(device)["input_ids"], []
    for model in pair("gpt2", device):
        results.append(model(tokens[:, 4:], model(tokens[:, :4]).past_key_values).logits)
    assert len(fused_calls) == 4
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_an_empty_cache_takes_keys_and_values_without_a_copy(device):
    ours, theirs = (model(batch(device)["input_ids"]).past_key_values for model in pair("gpt2", device))
    assert type(ours) is type(theirs)
    for layer, expected in zip(ours.layers, theirs.layers, strict=True):
        assert layer.keys.untyped_storage().data_ptr() == layer.values.untyped_storage().data_ptr()
        assert vars(layer).keys() >= vars(expected).keys()
        assert_close((layer.keys, layer.values), (expected.keys, expected.values), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["without layers", "static"])
def test_other_caches_fill_themselves(device, kind, fused_calls):
    tokens, results = batch(device)["input_ids"], []
    for model in pair("gpt2", device):
        cache = transformers.StaticCache(model.config, 16) if kind == "static" else transformers.DynamicCache()
        with torch.no_grad():
            results.append([model(part, cache).logits for part in tokens.split(4, 1)])
    assert len(fused_calls) == 6
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_cache_may_be_reset_or_detached(device):
    model, tokens = apex.fuse(build("gpt2", device)), batch(device)["input_ids"]
    model(tokens).past_key_values.reset()
    assert not model(tokens).past_key_values.layers[0].keys.detach_().requires_grad


@pytest.mark.parametrize("where", ["cache", "layer", "cache class", "layer class"])
def test_a_patched_cache_update_still_counts(device, where, monkeypatch):
    models, tokens = pair("gpt2", device), batch(device)["input_ids"]
    before = models[0](tokens).logits
    caches = [transformers.DynamicCache(config=model.config) for model in models]
    owners = [cache if "cache" in where else cache.layers[0] for cache in caches]
    for owner in [type(owners[0])] if "class" in where else owners:
        monkeypatch.setattr(owner, "update", lambda *a, f=owner.update, **k: [x.round() for x in f(*a, **k)])
    ours, theirs = (model(tokens, cache).logits for model, cache in zip(models, caches, strict=True))
    assert error_of(ours, theirs) < 1e-3 < error_of(before, theirs)


def test_cross_attention(device, fused_calls):
    models = pair("gpt2", device, add_cross_attention=True)
    assert_same_step(*models, **batch(device), encoder_hidden_states=torch.randn(3, 4, 32, device=device))
    assert len(fused_calls) == 4


def test_extra_outputs_come_back_and_leave_the_blocks_fused(device, fused_calls):
    models, outputs = pair("gpt2", device, attn_implementation="eager"), []
    for model in models:
        output = model(**batch(device), output_attentions=True, output_hidden_states=True)
        outputs.append((*output.attentions, *output.hidden_states))
    assert len(outputs[0]) == 5
    assert_close(*outputs, rtol=1e-4, atol=1e-4)
    fused_calls.clear()
    assert_same_step(*models, **batch(device))
    assert (len(fused_calls), apex.fusion_report(models[0]).left) == (2, {})


def test_a_checkpoint_is_recomputed_alike_after_eval(device):
    models = pair("gpt2", device, use_cache=False)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        loss = model(**batch(device)).loss
        model.eval()
        loss.backward()
    assert error_of(*(model.transformer.wpe.weight.grad for model in models)) < 1e-4


def test_a_users_attention_function_is_given_the_module_itself(device, monkeypatch):
    seen, functions = [], transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    model, stock = apex.fuse(build("gpt2", device)), functions["sdpa"]
    monkeypatch.setitem(functions._global_mapping, "sdpa", lambda m, *a, **k: seen.append(m) or stock(m, *a, **k))
    step(model, **batch(device))
    assert seen == [block.attn for block in model.transformer.h]


@pytest.mark.parametrize("name", PARTS)
def test_a_hook_on_any_part_is_called(device, name):
    fused, calls = apex.fuse(build("gpt2", device)), []
    fused.transformer.h[1].get_submodule(name).register_forward_hook(lambda *_: calls.append(name))
    step(fused, **batch(device))
    assert calls == [name]


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.mlp, "act", nn.ReLU()),
        lambda block: setattr(block, "mlp", nn.Tanh()),
        lambda block: setattr(block.mlp.dropout, "forward", torch.sin),
        lambda block: setattr(block.ln_2, "bias", None),
        lambda block: double_by_hook(block.mlp.c_fc),
    ],
)
def test_a_changed_part_still_counts(device, change):
    fused, plain = pair("gpt2", device)
    for model in (fused, plain):
        change(model.transformer.h[0])
    assert_same_step(fused, plain, **batch(device))


def test_a_patched_layer_class_still_counts(device, monkeypatch):
    fused, plain = pair("gpt2", device)
    kind = transformers.pytorch_utils.Conv1D
    monkeypatch.setattr(kind, "forward", lambda self, x, stock=kind.forward: 2 * stock(self, x))
    assert_same_step(fused, plain, **batch(device))
