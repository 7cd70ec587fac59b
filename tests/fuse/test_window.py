"""Attention over a sliding window goes to torch's flash kernel, if the mask is that window and nothing else."""

import warnings

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import apex
from apex import _torch
from apex._fuse.patterns import window
from tests.fuse.models import VOCABULARY, assert_same_step, build, pair, transformers
from tests.graphs.cpu_pool import graphs_on
from tests.graphs.runs import compare, with_graphs
from tests.op_contract import error_of

pytest.importorskip("transformers", minversion="5")  # earlier ones cut a new mask for each layer

LENGTH, WIDTH = 21, 5


def band(length, before, after, device):
    return torch.ones(length, length, dtype=torch.bool, device=device).tril(after).triu(-before)


def by_mask(query, key, value, before, after, scale):
    mask = band(query.shape[2], before, after, query.device)
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)


@pytest.fixture
def windows(device, monkeypatch):
    """The reach of each call of the flash kernel. On a CPU a mask stands in for it."""
    calls, attention = [], _torch.window_attention if device.type == "cuda" else by_mask
    monkeypatch.setattr(_torch, "window_attention", lambda *args: calls.append(args[3:5]) or attention(*args))
    if device.type == "cpu":
        monkeypatch.setattr(window, "_has_flash_kernel", lambda *operands: torch.backends.cuda.flash_sdp_enabled())
    elif not torch.backends.cuda.is_flash_attention_available():
        pytest.skip("this torch has no flash attention")
    return calls


def tokens_on(device, seed=0):
    tokens = torch.randint(1, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(seed)).to(device)
    return {"input_ids": tokens, "labels": tokens}


def precision(device):
    """The flash kernel takes 16 bits alone."""
    return torch.autocast(device.type, torch.float16, enabled=device.type == "cuda")


def assert_same(fused, plain, device, **inputs):
    with precision(device):
        assert_same_step(fused, plain, **tokens_on(device), **inputs, tolerance=2e-2 if device.type == "cuda" else 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("before", "after"), [(0, 0), (4, 0), (130, 0), (3, 3), (64, 64)])
@pytest.mark.parametrize("width", [16, 256])
def test_the_flash_kernel_sees_just_the_window(before, after, width):
    if not torch.backends.cuda.is_flash_attention_available():
        pytest.skip("this torch has no flash attention")
    leaves = [torch.randn(2, heads, 301, width, device="cuda").half().requires_grad_() for heads in (3, 1, 1)]
    grad, results = torch.randn_like(leaves[0]), []
    for attention, dtype in ((_torch.window_attention, torch.float16), (by_mask, torch.float64)):
        output = attention(*(x.to(dtype).expand(-1, 3, -1, -1) for x in leaves), before, after, 0.1)
        grads = torch.autograd.grad(output, leaves, grad.to(dtype))
        results.append([output, torch.cat([each.flatten() for each in grads])])
    for ours, exact in zip(*results, strict=True):
        assert error_of(ours, exact) < 3e-3


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("family", "layers"), [("mistral", 2), ("gemma2", 1), ("gemma3_text", 2)])
def test_a_step_is_the_same(device, windows, family, layers, checkpointing):
    fused, plain = pair(family, device, sliding_window=WIDTH)
    if family == "gemma2" and plain.config._attn_implementation == "eager":  # as in later releases
        layers = 0
    if checkpointing:
        fused.gradient_checkpointing_enable()
    assert_same(fused, plain, device)
    assert windows == [(WIDTH - 1, 0)] * layers * (1 + checkpointing)


def test_an_encoder_sees_both_ways(device, windows):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    special = dict.fromkeys([f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep")], 0)
    config = transformers.ModernBertConfig(
        **sizes, **special, vocab_size=VOCABULARY, local_attention=6, initializer_range=0.2
    )
    fused, plain = (transformers.ModernBertForMaskedLM(config).to(device).train() for _ in range(2))
    fused.load_state_dict(plain.state_dict())
    assert_same(apex.fuse(fused), plain, device)
    assert windows == [(3, 3)]


def test_any_other_mask_is_obeyed(device, windows):
    fused, plain = pair("mistral", device, sliding_window=WIDTH)
    positions = torch.arange(LENGTH, device=device).expand(2, -1)
    assert_same(fused, plain, device, attention_mask=(positions < LENGTH - 1).long())
    assert_same(fused, plain, device, position_ids=positions % 9, use_cache=False)
    assert_same(fused, plain, device, attention_mask=band(LENGTH, WIDTH, 0, device)[None, None])
    assert not windows


@pytest.mark.parametrize("target", [lambda mask: mask, lambda mask: mask.data], ids=["in place", "through data"])
def test_a_mask_that_is_used_again_is_looked_at_again(device, windows, target):
    fused, plain = pair("mistral", device, sliding_window=WIDTH)
    mask = band(LENGTH, WIDTH - 1, 0, device)[None, None]
    assert_same(fused, plain, device, attention_mask=mask)
    target(mask)[..., 0] = True
    assert_same(fused, plain, device, attention_mask=mask)
    assert len(windows) == 2


def test_dropout_and_the_programs_choice_of_kernel_stand(device, windows):
    assert_same(*pair("mistral", device, sliding_window=WIDTH, attention_dropout=0.2), device)
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(*pair("mistral", device, sliding_window=WIDTH), device)
    assert not windows


def test_generation_is_the_same(device, windows):
    options = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    with precision(device):
        ours, theirs = (
            model.eval().generate(tokens_on(device)["input_ids"], **options).logits[0]
            for model in pair("mistral", device, sliding_window=WIDTH)
        )
    assert error_of(ours, theirs) < 2e-2
    assert len(windows) == 2


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("has_padding", [False, True])
def test_a_graph_takes_the_window_only_for_batches_that_have_it(device, windows, has_padding, checkpointing):
    def program(enable):
        model, results = apex.fuse(build("mistral", device, sliding_window=WIDTH)), []
        if checkpointing:
            model.gradient_checkpointing_enable()
        enable(model)
        for number in range(10):
            inputs = tokens_on(device, number)
            if has_padding:
                kept = LENGTH - (number >= 5 and number % 3 != 1) * (number - 3)
                inputs["attention_mask"] = (torch.arange(LENGTH, device=device) < kept).long().expand(2, -1)
            windows.clear()
            with precision(device):
                loss = model(**inputs).loss
            loss.backward()
            results += [loss.detach(), model.model.embed_tokens.weight.grad.clone()]
            captured.append(len(windows))
            model.zero_grad()
        return results

    captured = []
    with graphs_on(device), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*runs without a CUDA graph")
        compare(program, with_graphs, replays=6, captures=1 + has_padding, tolerance=1e-3)
    assert [count > 0 for count in captured[10:15]] == [True, True, True, True, False]
