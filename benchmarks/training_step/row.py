"""Measures one workload under one setup, in the process that the scheduler has made for it."""

import collections
import functools
import gc
import importlib
import itertools
import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

import apex
from benchmarks.measure import now, wall_time
from benchmarks.scheduler import NeedsMoreMemory, Turns
from benchmarks.training_step.setups import Setup, fp8_layers, prepare
from benchmarks.training_step.workloads import Workload, build_batch

CONTEXT_GB = 0.7  # what CUDA and its libraries take in each process, beside torch's allocator
WARM_UP_STEPS, LEAST_STEPS = 6, 5
SLOW_STEP = 1.5  # a step that takes this many times the final figure is not yet at full speed
COMPILER_PROCESSES, TUNER_THREADS, PROFILED_KERNELS = 4, 6, 40

Step = Callable[[], Tensor]


def measure(workload: Workload, setup: Setup, device: str, seconds: float, turns: Turns) -> None:
    if device == "cuda":
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (turns.allowance - CONTEXT_GB) * 1e9 / total))
    _note_refused_graphs(turns)
    try:
        _measure(workload, setup, device, seconds, turns)
    except Exception as error:
        if "out of memory" in str(error):  # a compiler wraps torch.OutOfMemoryError in errors of its own
            raise NeedsMoreMemory from error
        raise


def _measure(workload: Workload, setup: Setup, device: str, seconds: float, turns: Turns) -> None:
    began = turns.clock()
    if tunes_for_minutes(workload, setup):
        _tune_on_one_layer(workload, setup, device)
    tuning = turns.clock() - began
    training = prepare(workload, setup, device)
    step = functools.partial(training.step, **build_batch(workload, device))
    if setup.compile:
        weights = torch.cuda.memory_allocated()
        turns.rest_while_compiling(COMPILER_PROCESSES, lambda: torch.cuda.memory_allocated() < weights + 3e8)
    else:  # a compiler asks when it has finished
        turns.work()
    durations = [tuning + _timed(step, turns.clock)[0]]
    if setup.compile:
        torch.cuda.empty_cache()  # of what tuning its kernels took
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
    for _ in range(WARM_UP_STEPS - 1):
        duration, loss = _timed(step, turns.clock)
        durations.append(duration)
    if not math.isfinite(loss):
        raise FloatingPointError(f"the loss is {loss} after {WARM_UP_STEPS} steps")
    if setup.compile:
        _check_compiled()
        if device == "cuda":  # that the allocator met its limit while warming up is not worth compiling again
            torch.cuda.reset_accumulated_memory_stats()
    gc.freeze()  # one full collection takes longer than several steps
    with turns.alone():
        wall = _wall_seconds(step, seconds)
    slow = [index for index, duration in enumerate(durations) if duration > SLOW_STEP * wall]
    turns.report(wall_ms=wall * 1e3, warm_up_s=sum(durations[: max(slow, default=0) + 1]), loss=loss)
    if setup.layers == "apex":
        turns.report(fusion=str(apex.fusion_report(training.model)))
        if setup.fp8:
            turns.report(fp8_layers=fp8_layers(training.model, math.prod(workload.batch)))
    if device == "cuda":
        counts = torch.cuda.memory_stats()
        if counts["num_alloc_retries"] or counts["num_ooms"]:  # the limit has shaped the figures
            raise NeedsMoreMemory
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        turns.report(allocated_gb=allocated / 1e9, reserved_gb=reserved / 1e9)
        turns.report(**_profile(step, turns))  # last, since the profiler slows every later launch


def _note_refused_graphs(turns: Turns) -> None:
    """A step goes on without a graph that cannot be captured, and the row must say so."""
    show = warnings.showwarning

    def note(message: Warning | str, *place: Any, **more: Any) -> None:
        if "without a CUDA graph" in str(message):
            turns.report(note=str(message).split(": ")[0])  # the rest names this machine's files
        show(message, *place, **more)

    warnings.showwarning = note  # type: ignore[assignment]


def tunes_for_minutes(workload: Workload, setup: Setup) -> bool:
    """Liger's kernels for experts compile and time some 200 variants."""
    return setup.layers == "liger" and "num_experts" in workload.config


def _tune_on_one_layer(workload: Workload, setup: Setup, device: str) -> None:
    """Triton keeps its choices for the process, and one layer with a small head fits in the memory of a rest."""
    small = workload._replace(config={**workload.config, "num_hidden_layers": 1, "vocab_size": 256})
    _compile_variants_in_threads()
    prepare(small, setup, device).step(**build_batch(small, device))
    gc.collect()
    torch.cuda.empty_cache()


def _compile_variants_in_threads() -> None:
    """Triton's tuner compiles them one by one, at a second or more each. It still times each and chooses."""
    triton = importlib.import_module("triton")
    prune = triton.runtime.Autotuner.prune_configs

    def prune_and_compile(tuner: Any, options: dict[str, Any]) -> list[Any]:
        variants = prune(tuner, options)
        with ThreadPoolExecutor(TUNER_THREADS) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for variant in variants:
                tuner.fn.run(*tuner.nargs.values(), **{**options, **variant.all_kwargs(), "warmup": True})
        return variants

    triton.runtime.Autotuner.prune_configs = prune_and_compile


def _check_compiled() -> None:
    """A compiler that gives up goes on eagerly, and the row would pass for its work."""
    counters = importlib.import_module("torch._dynamo.utils").counters
    if any("recompile" in reason.lower() for reason in counters["unimplemented"]):
        raise RuntimeError("torch.compile reached its limit of recompilations")
    if counters["inductor"]["cudagraph_skips"]:
        warnings.warn("torch.compile runs without a CUDA graph", stacklevel=1)


def _timed(step: Step, clock: Callable[[], float]) -> tuple[float, float]:
    """One step's seconds, and its loss."""
    began = clock()
    loss = step().item()
    now()
    return clock() - began, loss


def _wall_seconds(step: Step, seconds: float) -> float:
    steps = max(LEAST_STEPS, round(seconds * 1e6 / wall_time(step, 1, repeats=1, warm_up=0)))
    return wall_time(step, steps, repeats=1, warm_up=0) / 1e6


def _profile(step: Step, turns: Turns) -> dict[str, Any]:
    """The time for which one step keeps the GPU busy, and each kernel's name, calls and ms."""
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], schedule=schedule) as profile:
        _timed(step, turns.clock)
        with turns.alone():
            profile.step()
            _timed(step, turns.clock)
    on_gpu = torch.autograd.DeviceType.CUDA
    events = [event for event in profile.events() or () if event.device_type == on_gpu and not event.is_user_annotation]
    if not events:
        raise RuntimeError("the profiler saw no kernel")
    spans = sorted((event.time_range.start, event.time_range.end) for event in events)
    reached = itertools.accumulate((end for _, end in spans), max, initial=spans[0][0])
    busy = sum(max(0, end - max(start, before)) for (start, end), before in zip(spans, reached, strict=False))
    times = collections.defaultdict(list)
    for event in events:
        times[event.name].append(event.time_range.elapsed_us() / 1e3)
    ranked = sorted(times.items(), key=lambda kernel: -sum(kernel[1]))
    if rest := ranked[PROFILED_KERNELS:]:
        ranked[PROFILED_KERNELS:] = [(f"{len(rest)} others", [ms for _, each in rest for ms in each])]
    kernels = [(_short(name), len(each), round(sum(each), 3)) for name, each in ranked]
    return {"gpu_ms": busy / 1e3, "kernels": kernels}


def _short(kernel: str) -> str:
    return kernel.replace("at::native::", "").removeprefix("void ")[:170]
