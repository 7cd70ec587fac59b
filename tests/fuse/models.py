"""Tiny language models, fused and not. Importing this skips the caller where transformers is missing."""

import pytest
import torch

import apex
from tests.op_contract import error_of

transformers = pytest.importorskip("transformers", minversion="4.57")

VOCABULARY = 67


def build(family, device="cpu", **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 32}
    if family == "gpt2":
        sizes |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    # With the usual small weights attention is uniform, and would hide a wrong rotation.
    config = transformers.AutoConfig.for_model(family, **sizes | tokens | {"initializer_range": 0.2} | options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # else every bias would be alike, and every norm
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(device).train()


def pair(family, device="cpu", **options):
    return apex.fuse(build(family, device, **options)), build(family, device, **options)


def batch(device="cpu"):
    tokens = torch.randint(1, VOCABULARY, (3, 9), generator=torch.Generator().manual_seed(1)).to(device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 5 == 0, -100)}


def step(model, *args, **inputs):
    model.zero_grad()
    torch.manual_seed(2)  # for dropout
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = model(*args, **inputs).loss
    loss.backward()
    return [loss.detach(), torch.cat([parameter.grad.flatten() for parameter in trained])]


def assert_same_step(fused, plain, *args, tolerance=1e-4, **inputs):
    for ours, theirs in zip(step(fused, *args, **inputs), step(plain, *args, **inputs), strict=True):
        assert ours.dtype == theirs.dtype
        assert error_of(ours, theirs) < tolerance


def double_by_hook(module):
    module.register_forward_hook(lambda module, args, output: 2 * output)
