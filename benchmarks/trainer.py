"""Times the steps of transformers' Trainer: as it comes, with apex.fuse, and with CUDA graphs."""

import contextlib
import gc
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import apex
from apex.optimizers import FusedAdam
from benchmarks import measure
from benchmarks.training_step.workloads import WORKLOADS, Workload, build_batch, build_model, import_code

WARM_UP_STEPS, TIMED_STEPS = 6, 14
#: The options of apex.fuse, or None for a run without apex.
SETUPS: dict[str, dict[str, Any] | None] = {"eager": None, "apex.fuse": {}, "graphs=True": {"graphs": True}}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(measure.now())  # Trainer waits for each step's loss in any case


def milliseconds(workload: Workload, options: dict[str, Any] | None, device: str = "cuda") -> float:
    gc.collect()
    torch.cuda.empty_cache()
    model, batch, clock = build_model(workload, device), build_batch(workload, "cpu"), Clock()
    if options is not None:
        apex.fuse(model, **options)
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in batch["input_ids"]]
    steps = WARM_UP_STEPS + TIMED_STEPS
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=len(rows),
            max_steps=steps,
            bf16=workload.dtype == torch.float32,
            optim="adamw_torch_fused",
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        optimizer = (
            None
            if options is None
            else FusedAdam(model.parameters(), arguments.learning_rate, moment_dtype=workload.dtype)
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows * steps, callbacks=[clock], optimizers=(optimizer, None)
        )
        with measure.alone():
            trainer.train()
    return statistics.median(end - start for start, end in itertools.pairwise(clock.times[WARM_UP_STEPS - 1 :])) / 1e3


def main(folder: Path) -> None:
    rows, workloads = [], [WORKLOADS[name] for name in ("gpt2", "smollm", "qwen3")]
    with measure.without_gpu():
        import_code(workloads)
        transformers.Trainer  # noqa: B018 (imported at its first use, which takes seconds)
    for workload in workloads:
        times = [milliseconds(workload, options) for options in SETUPS.values()]
        rows.append([workload, *(f"{each:.1f}" for each in times), f"{times[0] / times[-1]:.2f}×"])
    measure.publish(
        folder,
        "trainer",
        "Steps under Trainer",
        f"The median step in ms, with transformers {transformers.__version__}: its loader, clipping and schedule, and"
        " batches with an attention mask. The optimizer is torch's fused AdamW for eager, and otherwise FusedAdam.",
        measure.markdown_table(["Workload", *SETUPS, "Graphs over eager"], rows),
    )


if __name__ == "__main__":
    main(measure.output_folder(__doc__))
