"""Runs jobs side by side on one GPU, each in a forked process, and lets each have the machine to itself for timing.

A job *rests* in a little GPU memory while it builds or compiles, and asks before it *works* in much. While one is
*alone*, all others are stopped by a signal, their own children included.
"""

import contextlib
import dataclasses
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

LONGEST_TURN = 30.0
GROWTH = 1.5  # of an allowance that was too small
BACKLOG = 1.5  # started jobs may want this many times the memory, so that the next is ready when one ends


class NeedsMoreMemory(Exception):
    """Raised by a job, to be run once more with a larger allowance."""


def interrupt_once(number: int, frame: object) -> None:
    """A handler for SIGTERM. `timeout` sends it twice, and the second must not cut the ending of the jobs short."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


class Turns:
    """A job's line to the scheduler."""

    def __init__(self, connection: Connection, stopped: Any, allowance: float) -> None:
        self.allowance = allowance
        self._connection, self._stopped, self._waited = connection, stopped, 0.0
        self._is_alone = False

    def clock(self) -> float:
        """Seconds, without those spent stopped or waiting for memory."""
        return time.monotonic() - self._stopped.value - self._waited

    def work(self) -> None:
        if not self._is_alone:
            began = self.clock()
            self._ask("work")
            self._waited += self.clock() - began

    def rest(self) -> None:
        if not self._is_alone:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            self._connection.send(("rest", None))

    def rest_while_compiling(self, processes: int, may_rest: Callable[[], bool] = lambda: True) -> None:
        """Compiling takes long and little GPU memory, provided that backward is compiled before forward has run."""
        autograd: Any = importlib.import_module("torch._functorch.config")
        inductor: Any = importlib.import_module("torch._inductor.config")
        autograd.force_non_lazy_backward_lowering, inductor.compile_threads = True, processes
        callbacks = importlib.import_module("torch._dynamo.callback")

        def on_start(event: Any) -> None:
            if event.callback_trigger == callbacks.CallbackTrigger.DYNAMO and may_rest():
                self.rest()

        callbacks.on_compile_start(on_start)
        callbacks.on_compile_end(lambda event: self.work())
        callbacks.callback_handler.clear = lambda: None  # or torch.compiler.reset would forget them

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        if self._is_alone:
            yield
            return
        self._ask("alone")
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False
            self._connection.send(("resume", None))

    def report(self, **figures: Any) -> None:
        """What is reported is kept, even if the job fails later."""
        self._connection.send(("report", figures))

    def _ask(self, request: str) -> None:
        self._connection.send((request, None))
        self._connection.recv()


@dataclasses.dataclass(eq=False)
class Job:
    run: Callable[[Turns], None]
    resting: float  # GB
    working: float
    slow: bool = False  # it keeps a core busy for minutes, so it starts first and yields that core to others
    timeout: float = 60.0  # seconds, without those spent stopped or waiting for memory
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    error: str | None = None
    attempt: int = 1


@dataclasses.dataclass(eq=False)
class _Worker:
    job: Job
    process: Any
    connection: Connection
    held: float
    spent: float = 0.0
    request: str | None = None
    needs_more: bool = False

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def grant(self) -> None:
        self.request = None
        with contextlib.suppress(BrokenPipeError):  # its death is noticed by its sentinel
            self.connection.send(None)


def _serve(job: Job, connection: Connection, stopped: Any, inherited: list[Connection]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for end in inherited:  # or it would wait for ever for a scheduler that was killed
        end.close()
    try:
        connection.recv()  # until it leads a process group, which its children will inherit
        os.nice(10 if job.slow else 0)
        job.run(Turns(connection, stopped, job.working))
        connection.send(("done", None))
    except NeedsMoreMemory:
        connection.send(("grow", None))
    except Exception as error:
        traceback.print_exc()
        summary = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        connection.send(("failed", summary[:200]))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # tearing down CUDA and a compiler's pool takes seconds


class Scheduler:
    def __init__(self, memory: float, cores: int, drain: float = 0.0) -> None:
        """`memory` is the GB to share out, and `drain` the seconds left for GPU work that stopped jobs have sent."""
        self._memory, self._cores, self._drain = memory, cores, drain
        self._context = multiprocessing.get_context("fork")
        self._stopped = self._context.RawValue("d", 0.0)
        self._pending: list[Job] = []
        self._workers: list[_Worker] = []
        self._alone: _Worker | None = None
        self._alone_since = 0.0

    def run(self, jobs: Sequence[Job], on_end: Callable[[Job], None]) -> None:
        """Calls `on_end` once for each job, as it succeeds, fails or runs out of time."""
        self._pending = sorted(jobs, key=lambda job: (not job.slow, -job.working))
        for job in [job for job in self._pending if job.working > self._memory]:
            job.error = f"needs {job.working:.0f} GB, and {self._memory:.0f} are free"
            self._pending.remove(job)
            on_end(job)
        try:
            while self._pending or self._workers:
                if not self._alone:
                    self._share_out()
                began = self._clock()
                wait([line for each in self._workers for line in (each.connection, each.process.sentinel)], 0.5)
                for worker in self._workers:
                    worker.spent += 0 if worker.request else self._clock() - began
                for worker in [worker for worker in self._workers if self._has_ended(worker)]:
                    self._remove(worker)
                    if not self._queue_again(worker):
                        on_end(worker.job)
        finally:
            for worker in self._workers:  # each takes a while to give up its GPU, so they do that together
                worker.send_signal(signal.SIGKILL)
            for worker in list(self._workers):
                self._remove(worker)

    def _clock(self) -> float:
        return (self._alone_since if self._alone else time.monotonic()) - self._stopped.value

    def _free(self) -> float:
        return self._memory - sum(worker.held for worker in self._workers)

    def _share_out(self) -> None:
        if worker := next((worker for worker in self._workers if worker.request == "alone"), None):
            self._stop_all_but(worker)
            return
        waiting = [worker for worker in self._workers if worker.request == "work"]
        is_reserved = False  # a stream of small quick jobs must not keep a slow one waiting
        for worker in sorted(waiting, key=lambda worker: (not worker.job.slow, -worker.job.working)):
            if worker.job.working - worker.held > self._free() + 1e-9:
                is_reserved |= worker.job.slow and any(each.held > each.job.resting for each in self._workers)
            elif worker.job.slow or not is_reserved:
                worker.held = worker.job.working
                worker.grant()
        for job in list(self._pending):
            if self._may_start(job):
                self._pending.remove(job)
                self._start(job)

    def _may_start(self, job: Job) -> bool:
        alike = sum(worker.job.slow == job.slow for worker in self._workers)
        if alike >= (self._cores * 5 // 4 if job.slow else max(1, self._cores // 3)) or job.resting > self._free():
            return False
        if not job.slow:  # one that would wait long for memory leaves its place to a smaller one
            left = self._memory - sum(worker.held for worker in self._workers if worker.job.slow)
            quick = [worker.job for worker in self._workers if not worker.job.slow]
            if job.working > left - sum(each.resting for each in quick):
                return False
            if job.working + sum(each.working for each in quick) > BACKLOG * left:
                return False
        # The banker's algorithm: if all were resting, there must be an order in which all can finish.
        everyone = [job, *(worker.job for worker in self._workers)]
        free = self._memory - sum(each.resting for each in everyone)
        for each in sorted(everyone, key=lambda each: each.working - each.resting):
            if each.working - each.resting > free + 1e-9:
                return False
            free += each.resting
        return True

    def _start(self, job: Job) -> None:
        ours, theirs = self._context.Pipe()
        inherited = [ours, *(worker.connection for worker in self._workers)]
        process: Any = self._context.Process(target=_serve, args=(job, theirs, self._stopped, inherited))
        process.start()
        theirs.close()
        os.setpgid(process.pid, process.pid)
        self._workers.append(_Worker(job, process, ours, job.resting))
        self._workers[-1].grant()

    def _stop_all_but(self, chosen: _Worker) -> None:
        self._alone, self._alone_since = chosen, time.monotonic()
        others = [worker for worker in self._workers if worker is not chosen]
        for worker in others:
            worker.send_signal(signal.SIGSTOP)
        if any(not worker.request for worker in others):
            time.sleep(self._drain)
        chosen.grant()

    def _resume_all(self) -> None:
        self._stopped.value += time.monotonic() - self._alone_since
        self._alone = None
        for worker in self._workers:
            worker.send_signal(signal.SIGCONT)

    def _has_ended(self, worker: _Worker) -> bool:
        """Acts on the worker's messages."""
        job, alive = worker.job, worker.process.is_alive()
        with contextlib.suppress(EOFError, ConnectionResetError):
            while worker.connection.poll():
                kind, content = worker.connection.recv()
                if kind in ("done", "failed", "grow"):
                    job.error, worker.needs_more = content, kind == "grow"
                    return True
                if kind == "report":
                    job.figures.update(content)
                elif kind == "rest":
                    worker.held = job.resting
                elif kind == "resume":
                    self._resume_all()
                else:
                    worker.request = kind
        overstayed = worker is self._alone and time.monotonic() - self._alone_since > min(LONGEST_TURN, job.timeout)
        if not alive:
            job.error = f"its process ended with status {worker.process.exitcode}"
        elif overstayed or worker.spent > job.timeout:
            job.error = "timed out"
        return job.error is not None

    def _remove(self, worker: _Worker) -> None:
        worker.send_signal(signal.SIGKILL)
        worker.process.join()  # only now is its memory free
        worker.connection.close()
        self._workers.remove(worker)
        if worker is self._alone:
            self._resume_all()

    def _queue_again(self, worker: _Worker) -> bool:
        job = worker.job
        if not worker.needs_more:
            return False
        if job.attempt > 1 or job.working >= self._memory:
            job.error = f"needs more than {job.working:.0f} GB"
            return False
        job.attempt, job.working, job.figures = 2, min(GROWTH * job.working, self._memory), {}
        self._pending.insert(0, job)
        return True
