"""Whole models that a release fused and pickled must load, still fused, and compute what they did then."""

import pytest
import torch
from torch.testing import assert_close

import apex
from tests.checkpoints import runs
from tests.op_contract import error_of


def load(name, device):
    return torch.load(runs.FOLDER / f"fused-{name}.pt", device, weights_only=False)


def test_torch_modules(device):
    saved = load("torch_norms", device)
    assert_close(saved["model"](saved["input"]), saved["output"], rtol=1e-4, atol=1e-5)
    assert set(apex.fusion_report(saved["model"]).swapped) == {"1", "2", "3"}


def test_fp8(device):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    saved = load("fp8", device)
    for layer, expected in zip(saved["model"], saved["output"], strict=True):
        # FP8 moves a result by 2% or more. A GPU writes a rowwise product in bf16.
        assert error_of(layer(saved["input"]), expected) < (1e-6 if device.type == "cpu" else 6e-3)
    report = apex.fusion_report(saved["model"])
    assert report.swapped == {"0": "FP8, tensorwise, from 8 tokens", "1": "FP8, rowwise, from 8 tokens"}
    assert "frozen" in report.left["2"]
    assert "fp8_exclude" in report.left["3"]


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
