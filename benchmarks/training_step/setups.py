"""The ways to train a model that are compared. Each step clips its gradients and takes AdamW's rule."""

import importlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import apex
from apex.optimizers import FusedAdam
from benchmarks.training_step.workloads import Workload, build_model

LEARNING_RATE, WEIGHT_DECAY, MAX_GRAD_NORM = 1e-4, 0.01, 1.0


class Setup(NamedTuple):
    title: str
    layers: Literal["torch", "liger", "apex"] = "torch"
    compile: Literal["default", "reduce-overhead", "by layer"] | None = None
    graphs: Literal["model", "step"] | None = None
    moment_dtype: torch.dtype | None = None  # FusedAdam's; None is the weights', as in torch's AdamW

    def serves(self, workload: Workload) -> bool:
        if self.layers == "liger":
            return workload.liger is not None
        return self.compile != "by layer" or workload.by_layer


SETUPS = {
    "eager": Setup("eager torch"),
    "liger": Setup("Liger", "liger"),
    "compile": Setup("torch.compile", compile="default"),
    "reduce-overhead": Setup("torch.compile, reduce-overhead", compile="reduce-overhead"),
    "compile-layers": Setup("torch.compile, by layer", compile="by layer"),
    "fuse": Setup("apex.fuse", "apex"),
    "graphs": Setup("apex.fuse(graphs=True)", "apex", graphs="model"),
    "capture": Setup("apex.fuse + apex.capture", "apex", graphs="step"),
}


class Training(NamedTuple):
    step: Callable[..., Tensor]  # from a batch, by keyword, to its loss
    model: Any
    optimizer: torch.optim.Optimizer


def prepare(workload: Workload, setup: Setup, device: str) -> Training:
    """A new model and its step. Liger's patches last for the rest of the process."""
    if setup.layers == "liger":
        getattr(importlib.import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{workload.liger}")()
    model = build_model(workload, device)
    if setup.layers == "apex":
        options: dict[str, Any] = {"graphs": True} if setup.graphs == "model" else {}
        apex.fuse(model, **options)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, forward = _optimizer(parameters, setup), _compiled(model, setup)

    def step(**batch: Tensor) -> Tensor:
        if setup.compile == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device, torch.bfloat16, enabled=workload.dtype == torch.float32):
            loss = forward(**batch).loss
        loss.backward()
        if setup.layers != "apex":
            torch.nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Training(apex.capture(step) if setup.graphs == "step" else step, model, optimizer)


def _compiled(model: Any, setup: Setup) -> Any:
    if setup.compile == "by layer":
        for layer in model.base_model.layers:
            layer.compile()
    elif setup.compile:
        return torch.compile(model, mode=setup.compile)
    return model


def _optimizer(parameters: list[Tensor], setup: Setup) -> torch.optim.Optimizer:
    if setup.layers != "apex":
        return torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    return FusedAdam(
        parameters,
        LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        max_grad_norm=MAX_GRAD_NORM,
        moment_dtype=setup.moment_dtype or parameters[0].dtype,
    )
