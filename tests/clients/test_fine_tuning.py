"""examples/fine_tune.py, briefly, on the real model."""

import os
import re
import runpy
from pathlib import Path

import pytest

from tests.clients.support import require

require("transformers", "5")
require("peft")

EXAMPLE = Path(__file__).parents[2] / "examples" / "fine_tune.py"


@pytest.mark.skipif(not os.environ.get("APEX_TEST_DOWNLOADS"), reason="set APEX_TEST_DOWNLOADS=1 to fetch SmolLM2")
def test_the_adapter_changes_the_answer_and_reloads_into_an_unfused_model(stand_ins, tmp_path, capsys):
    runpy.run_path(str(EXAMPLE))["main"]([str(tmp_path), "--steps", "3"])
    output = capsys.readouterr().out
    answers = dict(re.findall(r"^(Before|Trained|Reloaded): (.*)", output, re.MULTILINE))
    assert "and 209 more: LoRA" in output
    assert answers["Before"] != answers["Trained"] == answers["Reloaded"]
