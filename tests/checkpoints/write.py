"""Writes the checkpoints that are missing: `python -m tests.checkpoints.write`.

It replaces none. Each stands for files that users have, so one that stops loading is a fault in apex.
"""

import contextlib
import copy
import tempfile

import torch

from apex import amp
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


def main(pool):
    for name in runs.RUNS | runs.SHARDED_RUNS:
        if not (path := runs.FOLDER / f"{name}.pt").exists():
            torch.save(record(name) if name in runs.RUNS else pool.run(runs.RANKS, record, name), path)
            print(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Pool(folder)) as workers:
        main(workers)
