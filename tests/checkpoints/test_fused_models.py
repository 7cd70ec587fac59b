"""Whole models that release 1.0.0 fused and pickled must load, still fused, and compute what they did then."""

import pytest
import torch
from torch.testing import assert_close

import apex
from tests.checkpoints import runs


def load(name, device):
    return torch.load(runs.FOLDER / f"fused-{name}.pt", device, weights_only=False)


def test_torch_modules(device):
    saved = load("torch_norms", device)
    assert_close(saved["model"](saved["input"]), saved["output"], rtol=1e-4, atol=1e-5)
    assert set(apex.fusion_report(saved["model"]).swapped) == {"1", "2", "3"}


@pytest.mark.parametrize(("name", "block"), [("gpt2", "transformer.h.0"), ("llama", "model.layers.0.mlp")])
def test_language_models(device, name, block):
    if not pytest.importorskip("transformers").__version__.startswith("5.17."):
        pytest.skip("transformers' own classes unpickle only under the version that wrote them, 5.17")
    saved = load(name, device)
    outputs = saved["model"](saved["input"], labels=saved["input"])
    assert outputs.logits is None
    assert_close(outputs.loss, saved["output"])
    outputs.loss.backward()
    assert {"", block} <= set(apex.fusion_report(saved["model"]).swapped)
