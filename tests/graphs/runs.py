"""Runs one program with graphs and without, and compares."""

import contextlib
from unittest import mock

import torch
from torch import nn

import apex
from apex._graphs import chooser, model


def network(device, dropout=0.0):
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 4)
    return nn.Sequential(*layers).to(device)


def batches(device, count, rows=6):
    generator = torch.Generator().manual_seed(count)
    sizes = [rows] * count if isinstance(rows, int) else [rows[step % len(rows)] for step in range(count)]
    return [torch.randn(size, 8, generator=generator).to(device) for size in sizes]


@contextlib.contextmanager
def counting(method):
    calls, plain = [], getattr(chooser.Chooser, method)

    def counted(self, *args):
        calls.append(self.name)
        return plain(self, *args)

    with mock.patch.object(chooser.Chooser, method, counted):
        yield calls


def with_graphs(module):
    model.enable(module)
    return module


def compare(program, entry=apex.capture, *, replays, captures=None, tolerance=0.0):
    """`program` takes the entry, or a function that does nothing, and returns tensors. `replays` is a lower bound."""
    torch.manual_seed(0)
    expected = program(lambda same: same)
    torch.manual_seed(0)
    with counting("_replay") as replayed, counting("_capture") as captured:
        actual = program(entry)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert len(replayed) >= replays if replays else not replayed
    assert captures is None or len(captured) == captures
    return actual
