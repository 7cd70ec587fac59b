"""Times whole training steps of nine models, with apex and its peers. It needs Linux, transformers and peft."""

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

import apex
from benchmarks.training_step import report, row
from benchmarks.training_step.scheduler import Job, Scheduler, Turns
from benchmarks.training_step.setups import SETUPS, Setup
from benchmarks.training_step.workloads import WORKLOADS, Workload, model_class, tiny

PUBLISHED = Path("docs/results")
PROFILED_KERNELS = 40


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training_step", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    add("--profile", action="store_true", help="print each row's GPU time by kernel, and what apex.fuse did")
    add("--tiny", action="store_true", help="try the benchmark out on tiny models; this needs no GPU")
    add("--seconds", type=float, default=0.8, help="how long each row is timed; default: %(default)s")
    add("--timeout", type=float, default=600, help="seconds for each row; default: %(default)s")
    add("--memory", type=float, metavar="GB", help="GPU memory to use; default: all that is free")
    add("--output", type=Path, metavar="DIR", help=f"default: {PUBLISHED} for a whole run, else a temporary folder")
    add("--from", dest="runs", nargs="+", type=Path, metavar="JSON", help="only write the page, from these runs")
    arguments = parser.parse_args()
    if not (arguments.runs or arguments.tiny or torch.cuda.is_available()):
        parser.error("torch finds no GPU; pass --tiny to try the benchmark out without one")
    if arguments.output is None:
        whole = set(arguments.workloads) == set(WORKLOADS) and set(arguments.setups) == set(SETUPS)
        arguments.output = PUBLISHED if whole and not arguments.tiny else Path(tempfile.mkdtemp(prefix="apex-step-"))
    return arguments


def import_for_all(workloads: list[Workload], setups: list[Setup]) -> None:
    """Imports once what every forked process would. Nothing here may start CUDA, which does not survive a fork."""
    for workload in workloads:
        model_class(workload)
        if workload.lora:
            importlib.import_module("peft")
    if any(setup.compile for setup in setups):
        importlib.import_module("torch._inductor.compile_fx")
    gc.freeze()


def describe_card(turns: Turns) -> None:
    turns.report(name=torch.cuda.get_device_name(), free=torch.cuda.mem_get_info()[0] / 1e9 + row.CONTEXT_GB / 2)


def find_card() -> dict[str, Any]:
    if not torch.cuda.is_available():
        return {"name": "No GPU", "free": float("inf")}
    probe = Job(describe_card, 0, 0)
    Scheduler(1, 1, timeout=60).run([probe], lambda job: None)
    if probe.error:
        sys.exit(f"a forked process cannot use the GPU: {probe.error}")
    return probe.figures


def conditions(card: str, cores: int, is_tiny: bool) -> str:
    parts = [card, f"{cores} cores", f"torch {torch.__version__}", f"apex {apex.__version__}"]
    for name in ("transformers", "peft", "liger-kernel"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            parts.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join([*parts, str(datetime.date.today()), *(["tiny models"] if is_tiny else [])])


def job_for(workload: Workload, setup: Setup, seconds: float) -> Job:
    run = functools.partial(row.measure, workload, setup, "cuda" if torch.cuda.is_available() else "cpu", seconds)
    working = workload.memory.eager if setup == SETUPS["eager"] else workload.memory.others
    return Job(run, workload.memory.resting + row.CONTEXT_GB, working + row.CONTEXT_GB, slow=bool(setup.compile))


def print_profile(fusion: str, kernels: list[tuple[str, int, float]]) -> None:
    print(fusion)
    shown, rest = kernels[:PROFILED_KERNELS], kernels[PROFILED_KERNELS:]
    if rest:
        shown.append((f"{len(rest)} others", sum(calls for _, calls, _ in rest), sum(ms for _, _, ms in rest)))
    for name, calls, milliseconds in shown:
        print(f"{milliseconds:9.3f} ms {calls:5}×  {name.replace('at::native::', '').removeprefix('void ')[:170]}")


def measure(arguments: argparse.Namespace) -> report.Run:
    """Rewrites the JSON after every row, so it holds this run alone, and survives the run's being cut short."""
    began = time.monotonic()
    workloads = {name: tiny(WORKLOADS[name]) if arguments.tiny else WORKLOADS[name] for name in arguments.workloads}
    setups = {name: SETUPS[name] for name in arguments.setups}
    if "liger" in setups and not (importlib.util.find_spec("liger_kernel") and torch.cuda.is_available()):
        print("Liger is left out: it needs liger-kernel and a GPU")
        del setups["liger"]
    import_for_all(list(workloads.values()), list(setups.values()))
    card, cores = find_card(), len(os.sched_getaffinity(0))
    rows = {
        job_for(workload, setup, arguments.seconds): {"workload": name, "setup": way, "title": str(workload)}
        for name, workload in workloads.items()
        for way, setup in setups.items()
        if setup.serves(workload)
    }
    if not rows:
        sys.exit(f"none of {arguments.setups} applies to {arguments.workloads}")
    for line in rows.values():
        line["error"] = report.CUT_SHORT
    run = {"conditions": conditions(card["name"], cores, arguments.tiny), "rows": list(rows.values())}

    def record(job: Job) -> None:
        fusion, kernels = job.figures.pop("fusion", ""), job.figures.pop("kernels", [])
        line: dict[str, Any] = rows[job]
        if "note" in job.figures:
            line["note"] = job.figures.pop("note")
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
        if arguments.profile:
            print_profile(fusion, kernels)
        sys.stdout.flush()

    print(f"{time.monotonic() - began:4.0f} s  {len(rows)} rows on {run['conditions']}", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        Scheduler(min(arguments.memory or card["free"], card["free"]), cores, arguments.timeout).run(list(rows), record)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `timeout` sends it twice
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
    report.write(runs, arguments.output)
    print(f"written to {arguments.output}")
    return any(line["error"] for rows in report.table_of(runs).values() for line in rows.values())


if __name__ == "__main__":
    sys.exit(main())
