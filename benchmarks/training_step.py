"""A whole training step of transformers' GPT-2 small and of a Llama, with clipping. It needs transformers.

The rows under torch.compile take minutes. `main(EAGER_ROWS)` leaves them out.
"""

import gc
import importlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import apex
from apex.optimizers import FusedAdam
from benchmarks.measure import markdown_table, output_folder, publish, verdict, wall_time

DEVICE = "cuda"
LEARNING_RATE, WEIGHT_DECAY, MAX_GRAD_NORM = 1e-4, 0.01, 1.0


class Workload(NamedTuple):
    name: str
    family: str
    config: tuple[tuple[str, Any], ...]
    batch: tuple[int, int]
    dtype: torch.dtype  # of the weights; fp32 ones run under bf16 autocast
    timed_steps: int


class Result(NamedTuple):
    milliseconds: float
    gigabytes: float
    loss: float
    graph_breaks: int = 0


# The shape of Llama 3.2 1B.
_LLAMA = (
    ("vocab_size", 128256),
    ("hidden_size", 2048),
    ("intermediate_size", 8192),
    ("num_hidden_layers", 16),
    ("num_attention_heads", 32),
    ("num_key_value_heads", 8),
    ("tie_word_embeddings", True),
)
GPT2 = Workload("GPT-2 small, 8×1024, bf16 autocast", "gpt2", (), (8, 1024), torch.float32, 10)
LLAMA = Workload("Llama 1.2e9, 4×2048, bf16 weights", "llama", _LLAMA, (4, 2048), torch.bfloat16, 3)
LLAMA_AUTOCAST = LLAMA._replace(name="Llama 1.2e9, 4×2048, bf16 autocast", dtype=torch.float32)


def eager(workload: Workload) -> Result:
    """torch, fused AdamW"""
    return _measure(workload, _build(workload), fused_adam=False)


def fused(workload: Workload) -> Result:
    """apex.fuse, FusedAdam"""
    return _measure(workload, _fused_whole(_build(workload)), fused_adam=True)


def liger(workload: Workload) -> Result:
    """Liger, fused AdamW"""
    return _with_liger(workload, fused_adam=False)


def liger_with_fused_adam(workload: Workload) -> Result:
    """Liger, FusedAdam"""
    return _with_liger(workload, fused_adam=True)


def compiled(workload: Workload) -> Result:
    """torch.compile, fused AdamW"""
    return _compiled(workload, _build(workload), fused_adam=False)


def fused_and_compiled(workload: Workload) -> Result:
    """apex.fuse, torch.compile, FusedAdam"""
    return _compiled(workload, _fused_whole(_build(workload)), fused_adam=True)


Row = tuple[Workload, Callable[[Workload], Result]]

EAGER_ROWS: list[Row] = [
    *((GPT2, setup) for setup in (eager, fused)),
    *((LLAMA, setup) for setup in (eager, fused, liger, liger_with_fused_adam)),
    *((LLAMA_AUTOCAST, setup) for setup in (eager, fused, liger)),
]
COMPILED_ROWS: list[Row] = [(each, setup) for each in (GPT2, LLAMA) for setup in (compiled, fused_and_compiled)]


def _build(workload: Workload) -> torch.nn.Module:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(workload.family, **dict(workload.config))
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=workload.dtype).train()


def _fused_whole(model: torch.nn.Module) -> torch.nn.Module:
    report = apex.fusion_report(apex.fuse(model))
    if report.left:
        raise RuntimeError(f"apex.fuse left part of the model:\n{report}")
    return model


def _with_liger(workload: Workload, fused_adam: bool) -> Result:
    llama = importlib.import_module("transformers.models.llama.modeling_llama")
    names, forward = dict(vars(llama)), llama.LlamaForCausalLM.forward
    try:
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
        return _measure(workload, _build(workload), fused_adam)
    finally:  # Liger patches transformers itself
        vars(llama).update(names)
        llama.LlamaForCausalLM.forward = forward


def _compiled(workload: Workload, model: Any, fused_adam: bool) -> Result:
    torch.compiler.reset()
    breaks = torch._dynamo.utils.counters["graph_break"]
    breaks.clear()
    return _measure(workload, torch.compile(model), fused_adam)._replace(graph_breaks=breaks.total())


def _measure(workload: Workload, model: Any, fused_adam: bool) -> Result:
    parameters = list(model.parameters())
    optimizer: torch.optim.Optimizer
    if fused_adam:
        optimizer = FusedAdam(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, max_grad_norm=MAX_GRAD_NORM)
    else:
        optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    tokens = torch.randint(model.config.vocab_size, workload.batch, device=DEVICE)
    losses = []

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=workload.dtype == torch.float32):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        if not fused_adam:
            torch.nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    step()  # compiles, and allocates the optimizer's state
    torch.cuda.reset_peak_memory_stats()
    microseconds = wall_time(step, calls=workload.timed_steps, repeats=1)
    return Result(microseconds / 1e3, torch.cuda.max_memory_allocated() / 1e9, float(losses[-1]))


def run(rows: Sequence[Row]) -> dict[Row, Result]:
    """A row that fails, as Liger's do where it is not installed, prints its error and is left out."""
    results = {}
    for workload, setup in rows:
        try:
            results[workload, setup] = setup(workload)
            print(f"{workload.name}; {setup.__doc__}: {results[workload, setup]}", flush=True)
        except Exception:
            traceback.print_exc()
        gc.collect()
    return results


def _figures(rows: Sequence[Row], results: dict[Row, Result]) -> str:
    lines = []
    for workload in dict.fromkeys(workload for workload, _ in rows):
        baseline = results.get((workload, eager))
        for setup in (setup for each, setup in rows if each == workload):
            cells = ["not run"] * 4
            if result := results.get((workload, setup)):
                speedup = f"{baseline.milliseconds / result.milliseconds:.2f}×" if baseline else "not run"
                cells = [f"{result.milliseconds:.1f}", speedup, f"{result.gigabytes:.2f}", f"{result.loss:.3f}"]
            lines.append([workload.name, setup.__doc__, *cells])
    return markdown_table(["Model", "Setup", "Step, ms", "Speed-up", "Peak memory, GB", "Last loss"], lines)


def _targets(results: dict[Row, Result]) -> str:
    # Each bounds one of our figures by a multiple of a peer's.
    targets = [(GPT2, fused, eager, "milliseconds", 1 / 1.8), (GPT2, fused, eager, "gigabytes", 0.7)]
    for workload, peer in ((LLAMA, liger), (LLAMA, liger_with_fused_adam), (LLAMA_AUTOCAST, liger)):
        targets += [(workload, fused, peer, figure, 1.0) for figure in ("milliseconds", "gigabytes")]
    for workload in (GPT2, LLAMA):
        targets += [
            (workload, fused_and_compiled, compiled, figure, 1.0) for figure in ("milliseconds", "graph_breaks")
        ]
    lines = []
    for workload, setup, peer, figure, multiple in targets:
        cells = ["", "", "not run"]
        if (workload, setup) in results and (workload, peer) in results:
            ours, bound = getattr(results[workload, setup], figure), multiple * getattr(results[workload, peer], figure)
            cells = [f"{ours:.4g}", f"{bound:.4g}", verdict(ours <= bound)]
        lines.append([workload.name, f"{figure.replace('_', ' ')}: {multiple:.0%} of {peer.__doc__}", *cells])
    return markdown_table(["Model", "Target, at most", "apex", "Bound", "Result"], lines)


def main(rows: Sequence[Row] = (*EAGER_ROWS, *COMPILED_ROWS)) -> None:
    folder = output_folder(__doc__)
    version = importlib.import_module("transformers").__version__
    results = run(rows)
    note = (
        f"transformers {version}, random weights and one random batch, by the host's clock. With bf16 weights torch's "
        "AdamW keeps bf16 moments, and FusedAdam fp32 ones: 4 more bytes for each parameter."
    )
    publish(folder, "training_step", "A whole training step", note, _figures(rows, results), _targets(results))


if __name__ == "__main__":
    main()
