"""Runs every benchmark, or those named, and writes their pages. It needs Linux.

Each has a forked process, and one at a time has the GPU. The others import and compile meanwhile.
"""

import argparse
import contextlib
import functools
import gc
import importlib
import os
import runpy
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import measure
from benchmarks.scheduler import Job, Scheduler, Turns, interrupt_once

CORES = 8  # the scheduler then keeps ten processes, each with a CUDA context


def find(folder: Path = Path(__file__).parent) -> dict[str, Path]:
    """The modules that are programs, and then the packages that are."""
    modules = {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}
    programs = {name: path for name, path in modules.items() if _mentions(path, '__name__ == "__main__"')}
    return programs | {path.parent.name: path for path in sorted(folder.glob("*/__main__.py"))}


def _mentions(path: Path, *words: str) -> bool:
    return any(word in path.read_text(encoding="utf-8") for word in words)


def _run_program(module: str, output: Path) -> None:
    sys.argv[1:] = ["--output", str(output)]
    sys.modules.pop(module, None)
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as end:
        if end.code:
            raise RuntimeError(end.code if isinstance(end.code, str) else f"status {int(end.code)}") from None


def _take_turns(module: str, path: Path, output: Path, log: Path, turns: Turns) -> None:
    with log.open("wb") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    importlib.import_module(module)
    if _mentions(path, "matplotlib"):
        importlib.import_module("matplotlib.figure")
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # makes the context
    measure.turns = turns
    turns.rest_while_compiling(processes=1)  # a pool takes longer to start than a few kernels to compile
    turns.work()
    began = turns.clock()
    try:
        _run_program(module, output)
    finally:
        turns.report(seconds=turns.clock() - began)


def run(package: str, programs: dict[str, Path], output: Path, timeout: float) -> list[str]:
    """Goes on past failures, and returns the benchmarks that failed or were cut short."""
    began, outcomes, passed = time.monotonic(), {}, set()

    def record(name: str, seconds: float | None, error: str | None) -> None:
        outcomes[name] = ("" if seconds is None else f"{seconds:.0f} s ") + (f"FAILED: {error}" if error else "")
        passed.update([] if error else [name])
        print(f"==== {time.monotonic() - began:.0f} s  {name}: {outcomes[name]}\n", flush=True)

    def print_log(name: str) -> None:
        log = Path(logs, name)
        print(log.read_text(encoding="utf-8", errors="replace") if log.exists() else "", end="")

    def on_end(job: Job) -> None:
        print_log(jobs[job])
        record(jobs[job], job.figures.get("seconds"), job.error)

    modules = [name for name, path in programs.items() if path.stem == name]
    # Those that compile go first, so that there are others left to use the GPU meanwhile.
    modules.sort(key=lambda name: not _mentions(programs[name], "torch.compile", "benchmarks.compare"))
    with contextlib.suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as logs:
        jobs = {}
        for name in modules:
            program = functools.partial(_take_turns, f"{package}.{name}", programs[name], output, Path(logs, name))
            jobs[Job(program, resting=0, working=1, slow=True, timeout=timeout)] = name
        try:
            Scheduler(memory=1, cores=CORES).run(list(jobs), on_end)
        finally:
            for name in [name for name in modules if name not in outcomes]:  # what they said before an interruption
                print_log(name)
        for name in [name for name in programs if name not in modules]:  # a package schedules processes of its own
            started, error = time.monotonic(), None
            try:
                _run_program(f"{package}.{name}", output)
            except Exception as failure:
                traceback.print_exc()
                error = str(failure)
            record(name, time.monotonic() - started, error)
    for name in programs:
        print(f"{name:20} {outcomes.get(name, 'cut short')}")
    print(f"{time.monotonic() - began:.0f} s in all; written to {output}")
    return [name for name in programs if name not in passed]


def main(argv: Sequence[str] | None = None) -> int:
    programs = find()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(programs)}")
    add("--skip", nargs="+", default=[], metavar="NAME")
    add("--output", type=Path, default=measure.PUBLISHED, metavar="DIR", help="default: %(default)s")
    add("--commit", help=f"the commit that pages name, for a copy without .git; or set {measure.COMMIT_VARIABLE}")
    add("--timeout", type=float, default=240, help="seconds for each but training_step; default: %(default)s")
    arguments = parser.parse_args(argv)
    if unknown := [name for name in (*arguments.names, *arguments.skip) if name not in programs]:
        parser.error(f"no benchmark is called {', '.join(unknown)}; choose from {', '.join(programs)}")
    if sys.platform != "linux":
        parser.error("this needs Linux; elsewhere run each by itself, as python -m benchmarks.NAME")
    if arguments.commit:
        os.environ[measure.COMMIT_VARIABLE] = arguments.commit
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that asking for a GPU does not start CUDA before the forks
    importlib.import_module("torch._dynamo")  # once for all
    gc.freeze()
    signal.signal(signal.SIGTERM, interrupt_once)
    chosen = {name: programs[name] for name in arguments.names or programs if name not in arguments.skip}
    return bool(run("benchmarks", chosen, arguments.output, arguments.timeout))


if __name__ == "__main__":
    sys.exit(main())
