"""T5 takes FusedRMSNorm by itself wherever apex imports."""

import os

import pytest
import torch

from tests.clients.support import reports_of, require

require("transformers", "5.7.0")
require("accelerate")


def compared_runs(device, model):
    ours, plain = reports_of("t5.py", device, model)
    assert ours["norm"] == "apex.normalization.fused_layer_norm.FusedRMSNorm"
    assert ours["optimizer"] == "apex.optimizers.fused_adam.FusedAdam"
    assert (plain["norm"].split(".")[0], plain["optimizer"].split(".")[0]) == ("transformers", "torch")
    assert ours["float32"]["tokens"] == plain["float32"]["tokens"]
    assert_logits_close(ours["float32"], plain["float32"], 1e-3)
    assert ours["losses"] == pytest.approx(plain["losses"], rel=0.01)
    assert ours["losses"][-1] < 0.95 * ours["losses"][0]
    return ours, plain


def assert_logits_close(ours, plain, tolerance):
    torch.testing.assert_close(torch.tensor(ours["logits"]), torch.tensor(plain["logits"]), rtol=0, atol=tolerance)


def test_a_random_t5_agrees_with_a_process_without_apex(device):
    ours, plain = compared_runs(device, "random")
    assert_logits_close(ours["float16"], plain["float16"], 0.03)


@pytest.mark.skipif(not os.environ.get("APEX_TEST_DOWNLOADS"), reason="set APEX_TEST_DOWNLOADS=1 to fetch t5-small")
def test_pretrained_t5_writes_the_same_text_and_fine_tunes():
    ours, plain = compared_runs("cpu", "google-t5/t5-small")
    assert ours["text"] == plain["text"]
    assert ours["text"][0] == "Das Haus ist wunderbar."
