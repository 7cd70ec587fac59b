"""Real worker processes on loopback, shared by every test through the `processes` fixture.

    def total(scale):                        # at module level: the workers import it by name
        value = torch.tensor(scale * dist.get_rank())
        dist.all_reduce(value)
        return value.item()

    def test_total(processes):
        assert processes.run(4, total, 2) == [12] * 4

Each call gets a fresh default process group of the asked size, one thread per rank and `torch.manual_seed(0)`.
Arguments and results are pickled. The first exception on any rank is raised here as a `RankFailure` with its
traceback. Other global state lasts from call to call, so a function undoes what it patches.

gloo takes CUDA tensors too, so ranks can share one card: pass the `device` fixture as an argument.
`processes.run(1, function, backend="nccl")` is NCCL on one rank; mark that test `gpu`.
"""

import datetime
import gc
import multiprocessing
import os
import pickle
import sys
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

MAX_RANKS = 4
LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK} if LOOPBACK else {}
START_SECONDS = 600  # importing torch, on a busy machine
GRACE_SECONDS = 3  # how long the other ranks may take to notice a failure


class RankFailure(AssertionError):
    """A rank raised, died or did not answer in time."""


class Pool:
    def __init__(self, folder):
        self._folder = Path(folder)
        self._workers = []
        self._calls = 0

    def run(self, ranks, function, *args, backend="gloo", timeout=120, may_die=False, **kwargs):
        """The results of `function(*args, **kwargs)` on each of `ranks` processes, in rank order.

        `backend=None` starts no process group. With `may_die`, a rank that exits gives None instead of a failure.
        """
        assert 1 <= ranks <= MAX_RANKS
        if backend and not (dist.is_available() and dist.is_backend_available(backend)):
            pytest.skip(f"torch has no {backend}")
        call = pickle.dumps((function, args, kwargs))
        self._calls += 1
        store = str(self._folder / f"store-{self._calls}")
        answers = {}
        try:
            self._grow(ranks)
            for rank, (_, pipe) in enumerate(self._workers[:ranks]):
                pipe.send(((backend, store, rank, ranks, timeout), call))
            self._collect(answers, ranks, timeout, may_die)
        finally:
            if len(answers) < ranks or any(outcome == "died" for outcome, _ in answers.values()):
                self.close()
        # A death comes first, since it makes the other ranks raise.
        for bad in ("raised",) if may_die else ("died", "raised"):
            for rank, (outcome, detail) in answers.items():
                if outcome == bad:
                    raise RankFailure(f"rank {rank} of {ranks} {outcome}\n{detail or ''}")
        if silent := sorted(set(range(ranks)) - set(answers)):
            raise RankFailure(f"ranks {silent} of {ranks} did not finish in {timeout} s")
        return [None if answers[rank][0] == "died" else pickle.loads(answers[rank][1]) for rank in range(ranks)]

    def close(self):
        """Ends the workers. The next call starts new ones."""
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []

    def _grow(self, ranks):
        context, started = multiprocessing.get_context("spawn"), len(self._workers)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [*sys.path, str(Path(__file__).parent.parent)])  # for `tests`
            for _ in range(started, ranks):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs,), daemon=True)
                process.start()
                theirs.close()
                self._workers.append((process, ours))
        for _, pipe in self._workers[started:]:
            assert pipe.poll(START_SECONDS), "a worker did not start"
            pipe.recv()

    def _collect(self, answers, ranks, timeout, may_die):
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers[:ranks])}
        deadline = time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                try:
                    outcome, detail = pipe.recv()
                except (EOFError, OSError):
                    outcome, detail = "died", None
                answers[waiting.pop(pipe)] = outcome, detail
                if outcome == "raised" or (outcome == "died" and not may_die):
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)


def _serve(pipe):
    os.environ.update(ON_LOOPBACK)
    torch.set_num_threads(1)
    pipe.send("ready")
    while True:
        try:
            group, call = pipe.recv()
        except EOFError:
            return
        try:
            # A group lasts until the next call: a rank that left early would cut off those still receiving.
            _leave_group()
            function, args, kwargs = pickle.loads(call)
            _join_group(*group)
            torch.manual_seed(0)
            pipe.send(("returned", pickle.dumps(function(*args, **kwargs))))
            continue
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(("raised", traceback.format_exc()))
        # Closing the connections wakes the ranks that wait for this one.
        _leave_group()
        gc.collect()


def _join_group(backend, store, rank, ranks, timeout):
    if backend:
        limit = datetime.timedelta(seconds=timeout + GRACE_SECONDS)
        dist.init_process_group(backend, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks, timeout=limit)
        if ranks > 1:
            dist.all_reduce(torch.zeros(1))  # every rank is connected before any can fail


def _leave_group():
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
