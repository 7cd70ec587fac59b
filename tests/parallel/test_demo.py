"""examples/train_distributed.py."""

import importlib
import re
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.subprocesses import output_under_torchrun

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = b"The quick brown fox jumps over the lazy dog.\n" * 30


def losses_of(scheme, device):
    """Without a scheme, those of the one-process demo."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        alone, together = map(importlib.import_module, ("train_gpt", "train_distributed"))
    model = alone.ByteGPT(context=8, width=16, layers=1).to(device)
    if scheme is None:
        return alone.train(TEXT, steps=8, lr=0.02, device=device, model=model)
    return together.train(model, TEXT, scheme, steps=8, lr=0.02)


@pytest.mark.parametrize("scheme", ["ddp", "sharded"])
def test_two_ranks_follow_the_one_process_demo(processes, device, scheme):
    (expected,) = processes.run(1, losses_of, None, device)
    assert processes.run(2, losses_of, scheme, device) == [pytest.approx(expected, rel=1e-3)] * 2


@pytest.mark.skipif(not dist.is_available(), reason="torch has no torchrun")
def test_it_trains_under_torchrun(tmp_path):
    (path := tmp_path / "my text.txt").write_bytes(TEXT)
    report = output_under_torchrun(2, EXAMPLES / "train_distributed.py", path, "--steps=10")
    assert "Training on 2 ranks" in report
    losses = [float(loss) for loss in re.findall(r"\] step .* loss +(\S+)", report)]
    assert len(losses) == 10
    assert losses[-1] < losses[0] - 1
