"""Times whole training steps with apex and its peers, in bf16 and FP8. It needs Linux, transformers and peft."""

import argparse
import contextlib
import datetime
import functools
import gc
import importlib
import importlib.metadata
import importlib.util
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import PUBLISHED, release
from benchmarks.scheduler import Job, Scheduler, Turns, interrupt_once
from benchmarks.training_step import fp8_report, report, row
from benchmarks.training_step.setups import PACKAGES, SETUPS, Setup
from benchmarks.training_step.workloads import WORKLOADS, Workload, import_code, tiny

QUICK_TIMEOUT = 90  # seconds, for a row that compiles nothing
DRAIN_SECONDS = 0.15  # about the longest step


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training_step", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--setups", nargs="+", choices=SETUPS, help="default: those that each workload lists")
    add(
        "--profile",
        action="store_true",
        help="print each row's GPU time by kernel, and what apex.fuse did",
    )
    add("--tiny", action="store_true", help="try the benchmark out on tiny models; this needs no GPU")
    add("--seconds", type=float, default=0.6, help="how long each row is timed; default: %(default)s")
    add("--timeout", type=float, default=400, help="seconds for a row that compiles; default: %(default)s")
    add("--memory", type=float, metavar="GB", help="GPU memory to use; default: all that is free")
    add("--output", type=Path, metavar="DIR", help=f"default: {PUBLISHED} for a whole run, else a temporary folder")
    add("--from", dest="runs", nargs="+", type=Path, metavar="JSON", help="only write the page, from these runs")
    arguments = parser.parse_args()
    if not (arguments.runs or arguments.tiny or torch.cuda.is_available()):
        parser.error("torch finds no GPU; pass --tiny to try the benchmark out without one")
    if arguments.output is None:
        whole = set(arguments.workloads) == set(WORKLOADS) and not arguments.setups
        arguments.output = PUBLISHED if whole and not arguments.tiny else Path(tempfile.mkdtemp(prefix="apex-step-"))
    return arguments


def import_for_all(workloads: list[Workload], has_compiler: bool) -> None:
    """Imports once what every forked process would. Nothing here may start CUDA, which does not survive a fork."""
    hidden = ("torchao", "bitsandbytes")  # transformers or peft would import them, and they start CUDA
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    import_code(workloads)
    for name in hidden:
        del sys.modules[name]
    if has_compiler:
        importlib.import_module("torch._inductor.compile_fx")
    gc.freeze()


def describe_card(turns: Turns) -> None:
    turns.report(name=torch.cuda.get_device_name(), free=torch.cuda.mem_get_info()[0] / 1e9 + row.CONTEXT_GB / 2)


def find_card() -> dict[str, Any]:
    if not torch.cuda.is_available():
        return {"name": "No GPU", "free": float("inf")}
    probe = Job(describe_card, 0, 0)
    Scheduler(1, 1).run([probe], lambda job: None)
    if probe.error:
        sys.exit(f"a forked process cannot use the GPU: {probe.error}")
    return probe.figures


def conditions(card: str, cores: int, is_tiny: bool) -> str:
    parts = [card, f"{cores} cores", f"torch {torch.__version__}", release()]
    for name in ("transformers", "peft", "liger-kernel", "torchao"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            parts.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join([*parts, str(datetime.date.today()), *(["tiny models"] if is_tiny else [])])


def job_for(workload: Workload, setup: Setup, arguments: argparse.Namespace) -> Job:
    device, memory = "cuda" if torch.cuda.is_available() else "cpu", workload.memory
    run = functools.partial(row.measure, workload, setup, device, arguments.seconds)
    working = memory.compiled if setup.compile else memory.eager if setup.layers == "torch" else memory.fused
    if setup.layers == "apex" and setup.fp8:
        working += memory.resting  # for the weights' casts
    is_slow = bool(setup.compile) or row.tunes_for_minutes(workload, setup)
    timeout = arguments.timeout if is_slow else min(arguments.timeout, QUICK_TIMEOUT)
    return Job(run, memory.resting + row.CONTEXT_GB, working + row.CONTEXT_GB, is_slow, timeout)


def installed_setups() -> dict[str, Setup]:
    missing = {layers for layers, package in PACKAGES.items() if not importlib.util.find_spec(package)}
    if not torch.cuda.is_available():
        missing.add("liger")
    for layers in sorted(missing):
        print(f"{layers} is left out: it needs the package {PACKAGES[layers]}, and a GPU")
    return {name: setup for name, setup in SETUPS.items() if setup.layers not in missing}


def measure(arguments: argparse.Namespace) -> report.Run:
    """Rewrites the JSON after every row, so it holds this run alone, and survives the run's being cut short."""
    began = time.monotonic()
    workloads = {name: tiny(WORKLOADS[name]) if arguments.tiny else WORKLOADS[name] for name in arguments.workloads}
    rows = {
        job_for(workload, setup, arguments): {"workload": name, "setup": way, "title": str(workload)}
        for way, setup in installed_setups().items()
        for name, workload in workloads.items()
        if way in (arguments.setups or workload.setups) and setup.serves(workload)
    }
    if not rows:
        sys.exit(f"none of {arguments.setups} applies to {arguments.workloads}")
    import_for_all(list(workloads.values()), has_compiler=any(job.slow for job in rows))
    card, cores = find_card(), len(os.sched_getaffinity(0))
    for line in rows.values():
        line["error"] = report.CUT_SHORT
    run = {"conditions": conditions(card["name"], cores, arguments.tiny), "rows": list(rows.values())}

    def record(job: Job) -> None:
        line: dict[str, Any] = rows[job]
        line.update({name: job.figures.pop(name) for name in ("note", "fusion", "kernels") if name in job.figures})
        line.update({name: round(figure, 3) for name, figure in job.figures.items()}, error=job.error)
        if job.attempt > 1 and job.slow:
            line.pop("warm_up_s", None)  # the first attempt has filled the compiler's cache
        draft = arguments.output / "training-step.json.new"
        draft.write_text(json.dumps(run, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        draft.replace(draft.with_suffix(""))
        figures = [f"{name} {figure:.2f}" for name, figure in job.figures.items()]
        notes = [job.error] if job.error else ["second attempt"] * (job.attempt > 1)
        notes += [line["note"]] if "note" in line else []
        print(f"{time.monotonic() - began:4.0f} s  {line['workload']} {line['setup']}: {', '.join(figures + notes)}")
        sys.stdout.flush()

    print(f"{time.monotonic() - began:4.0f} s  {len(rows)} rows on {run['conditions']}", flush=True)
    signal.signal(signal.SIGTERM, interrupt_once)
    with contextlib.suppress(KeyboardInterrupt):
        Scheduler(min(arguments.memory or card["free"], card["free"]), cores, DRAIN_SECONDS).run(list(rows), record)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the pages are still to be written
    return run


def main() -> int:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that asking for a GPU does not start CUDA
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    if arguments.runs:
        runs = [json.loads(path.read_text(encoding="utf-8")) for path in arguments.runs]
        titles = {(line["workload"], line["title"]) for run in runs for line in run["rows"]}
        if len(titles) > len(dict(titles)):
            sys.exit("these runs trained on batches of different sizes; make a page of each by itself")
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:  # compilers start cold
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=str(Path(cache, "triton")))
            runs = [measure(arguments)]
    table = report.table_of(runs)
    if arguments.profile:
        report.print_profiles(table)
    report.write(runs, arguments.output)
    fp8_report.write(runs, arguments.output)
    print(f"written to {arguments.output}")
    return any(line["error"] for rows in table.values() for line in rows.values())


if __name__ == "__main__":
    sys.exit(main())
