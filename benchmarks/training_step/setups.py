"""The ways to train a model that are compared. Each step clips its gradients and takes AdamW's rule."""

import dataclasses
import importlib
import re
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
    layers: Literal["torch", "liger", "torchao", "apex"] = "torch"
    compile: Literal["default", "reduce-overhead", "by layer"] | None = None
    graphs: Literal["model", "step"] | None = None
    moment_dtype: torch.dtype | None = None  # FusedAdam's; None is the weights', as in torch's AdamW
    fp8: Literal["tensorwise", "rowwise"] | None = None

    def serves(self, workload: Workload) -> bool:
        return self.layers != "liger" or workload.liger is not None


SETUPS = {
    "eager": Setup("eager torch"),
    "liger": Setup("Liger", "liger"),
    "compile": Setup("torch.compile", compile="default"),
    "reduce-overhead": Setup("torch.compile, reduce-overhead", compile="reduce-overhead"),
    "compile-layers": Setup("torch.compile, by layer", compile="by layer"),
    "fuse": Setup("apex.fuse", "apex"),
    "graphs": Setup("apex.fuse(graphs=True)", "apex", graphs="model"),
    "capture": Setup("apex.fuse + apex.capture", "apex", graphs="step"),
    "torchao-tensorwise": Setup("torchao, tensorwise", "torchao", compile="by layer", fp8="tensorwise"),
    "torchao-rowwise": Setup("torchao, rowwise", "torchao", compile="by layer", fp8="rowwise"),
    "tensorwise": Setup("apex.fuse, tensorwise", "apex", fp8="tensorwise"),
    "rowwise": Setup("apex.fuse, rowwise", "apex", fp8="rowwise"),
    "tensorwise-graphs": Setup("apex.fuse(graphs=True), tensorwise", "apex", graphs="model", fp8="tensorwise"),
    "tensorwise-capture": Setup("apex.fuse + apex.capture, tensorwise", "apex", graphs="step", fp8="tensorwise"),
    "rowwise-capture": Setup("apex.fuse + apex.capture, rowwise", "apex", graphs="step", fp8="rowwise"),
}
#: The package that each peer's layers need.
PACKAGES = {"liger": "liger_kernel", "torchao": "torchao"}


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
        options: dict[str, Any] = {"fp8": setup.fp8} if setup.fp8 else {}
        apex.fuse(model, graphs=setup.graphs == "model", **options)
    elif setup.layers == "torchao":
        _convert_by_torchao(model, setup, device)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, loss_of = _optimizer(parameters, setup), _loss_function(model, setup)

    def step(**batch: Tensor) -> Tensor:
        if setup.compile == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device, torch.bfloat16, enabled=workload.dtype == torch.float32):
            loss = loss_of(**batch)
        loss.backward()
        if setup.layers != "apex":
            torch.nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Training(apex.capture(step) if setup.graphs == "step" else step, model, optimizer)


def fp8_layers(model: Any, tokens: int) -> int:
    """How many linear layers apex's report shows in FP8, for a batch of that size."""
    found = (re.match(r"FP8.*?(?:from ([\d,]+) tokens|$)", form) for form in apex.fusion_report(model).swapped.values())
    return sum(int((match[1] or "0").replace(",", "")) <= tokens for match in found if match)


def _convert_by_torchao(model: Any, setup: Setup, device: str) -> None:
    float8, head = importlib.import_module("torchao.float8"), model.get_output_embeddings()
    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(setup.fp8), emulate=device == "cpu")
    float8.convert_to_float8_training(model, config=config, module_filter_fn=lambda module, name: module is not head)


def _loss_function(model: Any, setup: Setup) -> Callable[..., Tensor]:
    def loss_of(**batch: Tensor) -> Tensor:  # a compiled model would hand out its logits, and get zeros back for them
        return model(**batch).loss

    if setup.compile == "by layer":
        _compile_layers(model)
    elif setup.compile:
        return torch.compile(loss_of, mode=setup.compile, dynamic=False)
    return loss_of


def _compile_layers(model: Any) -> None:
    """And the loss, or the head of a model that takes its loss inline."""
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    model.config.use_cache = False  # with a cache each layer compiles anew, and after the eighth dynamo gives up
    kind = importlib.import_module("transformers.modeling_layers").GradientCheckpointingLayer
    for name, module in model.named_modules():
        if isinstance(module, kind) or name == "cls":
            module.compile(dynamic=False)
    if model.loss_type == "ForCausalLM":
        model.loss_function = torch.compile(model.loss_function, dynamic=False)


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
