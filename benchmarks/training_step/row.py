"""Measures one workload under one setup, in the process that the scheduler has made for it."""

import collections
import functools
import gc
import importlib
import itertools
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import apex
from benchmarks.training_step.scheduler import NeedsMoreMemory, Turns
from benchmarks.training_step.setups import Setup, prepare
from benchmarks.training_step.workloads import Workload, build_batch

CONTEXT_GB = 0.7  # what CUDA and its libraries take in each process, beside torch's allocator
WARM_UP_STEPS, LEAST_STEPS = 6, 5
SLOW_STEP = 1.5  # a step that takes this many times the final figure is not yet at full speed
COMPILER_PROCESSES = 4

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
    training = prepare(workload, setup, device)
    step = functools.partial(training.step, **build_batch(workload, device))
    if setup.compile:
        _rest_while_compiling(turns)
    turns.work()
    durations = [_timed(step, turns.clock)[0]]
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
    gc.freeze()  # one full collection takes longer than several steps
    with turns.alone():
        wall = _wall_seconds(step, seconds)
    slow = [index for index, duration in enumerate(durations) if duration > SLOW_STEP * wall]
    turns.report(wall_ms=wall * 1e3, warm_up_s=sum(durations[: max(slow, default=0) + 1]), loss=loss)
    if setup.layers == "apex":
        turns.report(fusion=str(apex.fusion_report(training.model)))
    if device == "cuda":
        counts = torch.cuda.memory_stats()
        if counts["num_alloc_retries"] or counts["num_ooms"]:  # the limit has shaped the figures
            raise NeedsMoreMemory
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        turns.report(allocated_gb=allocated / 1e9, reserved_gb=reserved / 1e9)
        turns.report(**_profile(step, turns))  # last, since the profiler slows every later launch


def _note_refused_graphs(turns: Turns) -> None:
    """apex goes on without a graph that it cannot capture, and the row must say so."""
    show = warnings.showwarning

    def note(message: Warning | str, *place: Any, **more: Any) -> None:
        if "without a CUDA graph" in str(message):
            turns.report(note=str(message).split(": ")[0])  # the rest names this machine's files
        show(message, *place, **more)

    warnings.showwarning = note  # type: ignore[assignment]


def _rest_while_compiling(turns: Turns) -> None:
    """Compiling takes minutes and little GPU memory, provided that backward is compiled before forward has run."""
    importlib.import_module("torch._functorch.config").force_non_lazy_backward_lowering = True  # type: ignore[attr-defined]
    importlib.import_module("torch._inductor.config").compile_threads = COMPILER_PROCESSES  # type: ignore[attr-defined]
    callbacks = importlib.import_module("torch._dynamo.callback")
    weights = torch.cuda.memory_allocated()

    @callbacks.on_compile_start
    def rest(event: Any) -> None:
        holds_activations = torch.cuda.memory_allocated() > weights + 2e8
        if event.callback_trigger == callbacks.CallbackTrigger.DYNAMO and not holds_activations:
            torch.cuda.empty_cache()
            turns.rest()

    callbacks.on_compile_end(lambda event: turns.work())


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _timed(step: Step, clock: Callable[[], float]) -> tuple[float, float]:
    """One step's seconds, and its loss."""
    began = clock()
    loss = step().item()
    _synchronize()
    return clock() - began, loss


def _wall_seconds(step: Step, seconds: float) -> float:
    steps = max(LEAST_STEPS, round(seconds / _timed(step, time.perf_counter)[0]))
    began = time.perf_counter()
    for _ in range(steps):
        step()
    _synchronize()
    return (time.perf_counter() - began) / steps


def _profile(step: Step, turns: Turns) -> dict[str, Any]:
    """The time for which one step keeps the GPU busy, and each kernel's name, calls and ms."""
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], schedule=schedule) as profile:
        _timed(step, time.perf_counter)
        with turns.alone():
            profile.step()
            _timed(step, time.perf_counter)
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
    kernels = [(name, len(each), sum(each)) for name, each in times.items()]
    return {"gpu_ms": busy / 1e3, "kernels": sorted(kernels, key=lambda kernel: -kernel[2])}
