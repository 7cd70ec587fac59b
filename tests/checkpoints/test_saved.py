"""Checkpoints written by release 1.0.0 must load in every later one, and train on as they did then."""

import pytest
import torch
import torch.distributed as dist

from tests.checkpoints import runs
from tests.processes import rank_device


def read(name):
    return torch.load(runs.FOLDER / f"{name}.pt", weights_only=True)


def assert_same_outcome(actual, recorded):
    assert actual.keys() == recorded.keys()
    for key, expected in recorded.items():
        if expected.element_size() == 2:
            # Another machine may round a rare element the other way. Without its master, a quarter would be off.
            torch.testing.assert_close(actual[key], expected, rtol=torch.finfo(expected.dtype).eps, atol=1e-6)
            assert (actual[key] != expected).sum() <= 1
        else:
            torch.testing.assert_close(actual[key], expected, rtol=1e-5, atol=1e-6)


def test_every_file_has_its_run():
    files = {path.stem for path in runs.FOLDER.iterdir() if not path.stem.startswith("fused-")}
    assert files == set(runs.RUNS | runs.SHARDED_RUNS)


@pytest.mark.parametrize("name", runs.RUNS)
def test_it_loads_and_gives_the_recorded_step(name, device, backend):
    saved = read(name)
    assert_same_outcome(runs.resume(name, saved, device), saved["next"])


@pytest.mark.parametrize("name", runs.RUNS)
def test_the_recorded_step_needs_the_optimizers_state(name):
    saved, run = read(name), runs.start(name)
    run.model.load_state_dict(saved["model"])
    run.step(runs.SAVED_AT)
    with pytest.raises(AssertionError):
        assert_same_outcome(run.outcome(), saved["next"])


def resume_this_rank(name):
    return runs.resume(name, read(name)[dist.get_rank()], rank_device())


@pytest.mark.parametrize("name", runs.SHARDED_RUNS)
def test_a_sharded_one_loads_and_gives_the_recorded_step(name, processes):
    for outcome, saved in zip(processes.run(runs.RANKS, resume_this_rank, name), read(name), strict=True):
        assert_same_outcome(outcome, saved["next"])
