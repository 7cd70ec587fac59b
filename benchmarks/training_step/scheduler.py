"""Runs jobs side by side on one GPU, each in a forked process, and lets each have the machine to itself for timing.

A job *rests* in a little GPU memory while it builds or compiles, and asks before it *works* in much. While one is
*alone*, all others are stopped by a signal, their own children included.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

DRAIN_SECONDS = 0.2  # for the work that a stopped job has already sent to the GPU
LONGEST_TURN = 30.0
GROWTH = 1.5  # of an allowance that was too small
BACKLOG = 1.5  # started jobs may want this many times the memory, so that the next is ready when one ends


class NeedsMoreMemory(Exception):
    """Raised by a job, to be run once more with a larger allowance."""


class Turns:
    """A job's line to the scheduler."""

    def __init__(self, connection: Connection, stopped: Any, allowance: float) -> None:
        self.allowance = allowance
        self._connection, self._stopped, self._waited = connection, stopped, 0.0

    def clock(self) -> float:
        """Seconds, without those spent stopped or waiting for memory."""
        return time.monotonic() - self._stopped.value - self._waited

    def work(self) -> None:
        began = self.clock()
        self._ask("work")
        self._waited += self.clock() - began

    def rest(self) -> None:
        self._connection.send(("rest", None))

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        self._ask("alone")
        try:
            yield
        finally:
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
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    error: str | None = None
    attempt: int = 1


@dataclasses.dataclass(eq=False)
class _Worker:
    job: Job
    process: Any
    connection: Connection
    began: float
    held: float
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
    os._exit(0)  # tearing down CUDA and a compiler's pool takes seconds


class Scheduler:
    def __init__(self, memory: float, cores: int, timeout: float) -> None:
        """`memory` is the GB to share out. `timeout` is each job's, without the time that it is stopped."""
        self._memory, self._cores, self._timeout = memory, cores, timeout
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
                wait([line for each in self._workers for line in (each.connection, each.process.sentinel)], 0.5)
                for worker in [worker for worker in self._workers if self._has_ended(worker)]:
                    self._remove(worker)
                    if not self._queue_again(worker):
                        on_end(worker.job)
        finally:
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
        for worker in sorted(self._workers, key=lambda worker: -worker.job.working):
            if worker.request == "work" and worker.job.working - worker.held <= self._free() + 1e-9:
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
        self._workers.append(_Worker(job, process, ours, self._clock(), job.resting))
        self._workers[-1].grant()

    def _stop_all_but(self, chosen: _Worker) -> None:
        self._alone, self._alone_since = chosen, time.monotonic()
        others = [worker for worker in self._workers if worker is not chosen]
        for worker in others:
            worker.send_signal(signal.SIGSTOP)
        if any(worker.held > worker.job.resting and not worker.request for worker in others):
            time.sleep(DRAIN_SECONDS)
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
        overstayed = worker is self._alone and time.monotonic() - self._alone_since > min(LONGEST_TURN, self._timeout)
        if not alive:
            job.error = f"its process ended with status {worker.process.exitcode}"
        elif overstayed or self._clock() - worker.began > self._timeout:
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
