"""Writes the checkpoints that are missing: `python -m tests.checkpoints.write`.

It replaces none. Each stands for files that users have, so one that stops loading is a fault in apex.
"""

import contextlib
import copy
import math
import tempfile
from unittest import mock

import torch
from torch import nn

import apex
from apex import amp
from apex._fuse import fp8_costs
from tests.checkpoints import runs
from tests.processes import Pool


def record(name):
    """A checkpoint, and under "next" the outcome of one more step of the unbroken run."""
    amp.initialize([], enabled=False)
    run = runs.start(name)
    for index in range(runs.SAVED_AT):
        run.step(index)
    saved = copy.deepcopy(run.save())
    run.step(runs.SAVED_AT)
    return saved | {"next": run.outcome()}


def record_fp8():
    """A whole model with a layer of each recipe, one that is too small while it is frozen, and one that is left."""
    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))), runs.pattern(8 * 16, 0).view(8, 16)
    model[2].requires_grad_(False)
    costs = {"tokens_to_gain": lambda *args: 8 if args[-1] else math.inf, "tokens_to_hide_host": lambda *_: 0}
    with mock.patch.multiple(fp8_costs, **costs):
        apex.fuse(model, fp8="tensorwise", fp8_exclude="3")
        apex.fuse(model[1], fp8="rowwise")
    return {"model": model, "input": x, "output": [layer(x).detach() for layer in model]}


def main(pool):
    if not (path := runs.FOLDER / "fused-fp8.pt").exists():
        torch.save(record_fp8(), path)
        print(path)
    for name in runs.RUNS | runs.SHARDED_RUNS:
        if not (path := runs.FOLDER / f"{name}.pt").exists():
            torch.save(record(name) if name in runs.RUNS else pool.run(runs.RANKS, record, name), path)
            print(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Pool(folder)) as workers:
        main(workers)
