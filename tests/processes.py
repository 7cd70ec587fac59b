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

The back end is gloo, which takes CUDA tensors too: pass the `device` fixture as an argument. With `pytest --nccl` it
is NCCL, and in a test without that fixture the ranks' default device is the GPU; `rank_device()` names it. All ranks
share the first card. A call that names its `backend` is the same in both modes; mark it `gpu` if that is "nccl".
"""

import contextlib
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
from torch.utils._pytree import tree_map_only

MAX_RANKS = 4
LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK} if LOOPBACK else {}
# NCCL refuses two ranks on a card, unless each claims a host of its own. They then talk through sockets.
NCCL_ON_ONE_CARD = {"NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_RAS_ENABLE": "0", "NCCL_MAX_NCHANNELS": "2"}
START_SECONDS = 600  # importing torch, on a busy machine
GRACE_SECONDS = 3  # how long the other ranks may take to notice a failure
LEAVE = None, False, None  # a message without a call

needs_deaths_noticed = pytest.mark.skipif(
    sys.platform == "win32", reason="gloo's transport for Windows does not fail a pending receive when its peer dies"
)


class RankFailure(AssertionError):
    """A rank raised, died or did not answer in time."""


def rank_device():
    """The type of the device that tensors are made on, for calls that need it named."""
    return torch.get_default_device().type


class Pool:
    def __init__(self, folder, backend="gloo", timeout=120):
        self._folder, self._backend, self._timeout = Path(folder), backend, timeout
        #: Whether the running test says where its tensors are.
        self.test_names_device = False
        self._workers = []
        self._calls = 0

    def run(self, ranks, function, *args, backend="usual", timeout=None, may_die=False, **kwargs):
        """The results of `function(*args, **kwargs)` on each of `ranks` processes, in rank order.

        `backend=None` starts no process group. With `may_die`, a rank that exits gives None instead of a failure.
        """
        assert 1 <= ranks <= MAX_RANKS
        defaults_to_gpu = backend == "usual" and self._backend == "nccl" and not self.test_names_device
        backend, timeout = self._backend if backend == "usual" else backend, timeout or self._timeout
        if backend and not (dist.is_available() and dist.is_backend_available(backend)):
            pytest.skip(f"torch has no {backend}")
        call = pickle.dumps((function, args, kwargs))
        self._calls += 1
        store = str(self._folder / f"store-{self._calls}")
        answers = {}
        try:
            self._grow(ranks)
            for rank, (_, pipe) in enumerate(self._workers[:ranks]):
                pipe.send(((backend, store, rank, ranks, timeout), defaults_to_gpu, call))
            self._collect(answers, ranks, timeout, may_die)
        finally:
            # NCCL's ranks must leave a group together, which they cannot if one has failed halfway.
            fatal = ("died", "raised") if backend == "nccl" else ("died",)
            if len(answers) < ranks or any(outcome in fatal for outcome, _ in answers.values()):
                self.close()
            elif backend == "nccl":
                for _, pipe in self._workers[:ranks]:
                    pipe.send(LEAVE)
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
        # Under NCCL every failure costs new workers, so they are forked from one that has imported torch.
        context = multiprocessing.get_context("forkserver" if self._backend == "nccl" else "spawn")
        if self._backend == "nccl":
            context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])
        started = len(self._workers)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [*sys.path, str(Path(__file__).parent.parent)])  # for `tests`
            for rank in range(started, ranks):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, rank), daemon=True)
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


def _serve(pipe, rank):
    os.environ.update(ON_LOOPBACK | NCCL_ON_ONE_CARD, NCCL_HOSTID=f"rank-{rank}")
    torch.set_num_threads(1)
    pipe.send("ready")
    while True:
        try:
            group, defaults_to_gpu, call = pipe.recv()
        except EOFError:
            return
        try:
            # A group lasts until the next call: a rank that left early would cut off those still receiving.
            _leave_group()
            if call is None:
                continue
            function, args, kwargs = pickle.loads(call)
            _join_group(*group)
            torch.manual_seed(0)
            with torch.device("cuda", 0) if defaults_to_gpu else contextlib.nullcontext():
                result = function(*args, **kwargs)
            if defaults_to_gpu:
                result = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), result)
            pipe.send(("returned", pickle.dumps(result)))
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
            flag = torch.zeros(1, device="cuda" if backend == "nccl" else "cpu")
            dist.all_reduce(flag)
            flag.item()  # every rank is connected before any can fail


def _leave_group():
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
