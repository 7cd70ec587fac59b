"""The pool's memory, on a real GPU."""

import gc

import pytest
import torch
from torch import nn

import apex
from apex.optimizers import FusedAdam
from tests.graphs.runs import counting, with_graphs

pytestmark = pytest.mark.gpu


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def make_step(entry):
    model = nn.Sequential(
        *(layer for _ in range(8) for layer in (nn.Linear(1024, 1024), nn.GELU())), nn.Linear(1024, 1)
    )
    optimizer = FusedAdam(model.cuda().parameters())
    if entry == "model":
        with_graphs(model)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return apex.capture(step) if entry == "step" else step


def held_after(entry, lengths):
    before, step = reserved(), make_step(entry)
    with counting("_replay") as replays:
        for length in lengths:
            step(torch.ones(length, 1024, device="cuda"))
    assert len(replays) > len(lengths) / 4
    return reserved() - before


@pytest.mark.parametrize("entry", ["step", "model"])
def test_graphs_share_their_memory_and_give_it_back(entry):
    held_after(entry, [8] * 6)  # the libraries' workspaces stay
    before, lengths = reserved(), list(range(3072, 8193, 1024))
    largest = held_after(entry, [lengths[-1]] * 6)
    inputs = sum(lengths) * 1024 * 4  # each graph has a copy of its own
    assert held_after(entry, lengths * 7) < 1.25 * largest + inputs
    assert reserved() - before < 0.1 * largest


@pytest.mark.parametrize("entry", ["step", "model"])
def test_the_pool_makes_way_for_an_eager_call(entry, monkeypatch):
    step = make_step(entry)
    for _ in range(6):
        step(torch.ones(8192, 1024, device="cuda"))
    with_pool = reserved()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, with_pool))
    step(torch.ones(8, 1024, device="cuda"))
    assert reserved() < 0.6 * with_pool


def test_a_capture_that_runs_out_of_memory_loses_no_step():
    total = torch.zeros((), device="cuda")

    @apex.capture
    def step():
        total.add_(1)
        return torch.empty(1 << 40 if torch.cuda.is_current_stream_capturing() else 1, device="cuda")

    with pytest.warns(UserWarning, match="does not fit"):
        [step() for _ in range(6)]
    assert total.item() == 6
