"""transformers' GPT-2 small and a Llama, and the ways to train them that are compared."""

import contextlib
import gc
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import apex
from apex.optimizers import FusedAdam

DEVICE = "cuda"
LEARNING_RATE, WEIGHT_DECAY, MAX_GRAD_NORM = 1e-4, 0.01, 1.0


class Workload(NamedTuple):
    name: str
    family: str
    config: tuple[tuple[str, Any], ...]
    batch: tuple[int, int]
    dtype: torch.dtype  # of the weights; fp32 ones run under bf16 autocast


class Setup(NamedTuple):
    layers: Literal["torch", "apex.fuse", "Liger"]
    optimizer: Literal["AdamW", "FusedAdam", "FusedAdam (bf16 moments)"]
    compiled: bool = False

    def __str__(self) -> str:
        return f"{self.layers}{' compiled' if self.compiled else ''}, {self.optimizer}"


class Training(NamedTuple):
    step: Callable[[Tensor], Tensor]  # from a batch of tokens to its loss
    optimizer: torch.optim.Optimizer
    vocabulary: int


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
GPT2 = Workload("GPT-2 small, 8×1024, bf16 autocast", "gpt2", (), (8, 1024), torch.float32)
LLAMA = Workload("Llama 1.2e9, 4×2048, bf16 weights", "llama", _LLAMA, (4, 2048), torch.bfloat16)
LLAMA_AUTOCAST = LLAMA._replace(name="Llama 1.2e9, 4×2048, bf16 autocast", dtype=torch.float32)

TORCH = Setup("torch", "AdamW")
APEX = Setup("apex.fuse", "FusedAdam")
APEX_NARROW = Setup("apex.fuse", "FusedAdam (bf16 moments)")
LIGER = Setup("Liger", "AdamW")


@contextlib.contextmanager
def training(workload: Workload, setup: Setup) -> Iterator[Training]:
    """A new model, from the same seed every time, and its step with clipping."""
    gc.collect()  # the last model must not count towards this one's memory
    with _patched_by_liger() if setup.layers == "Liger" else contextlib.nullcontext():
        model = _build(workload)
        if setup.layers == "apex.fuse" and (report := apex.fusion_report(apex.fuse(model))).left:
            raise RuntimeError(f"apex.fuse left part of the model:\n{report}")
        parameters = list(model.parameters())
        optimizer = _optimizer(parameters, setup)
        forward = torch.compile(model) if setup.compiled else model

        def step(tokens: Tensor) -> Tensor:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=workload.dtype == torch.float32):
                loss = forward(input_ids=tokens, labels=tokens).loss
            loss.backward()
            if setup.optimizer == "AdamW":
                torch.nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        yield Training(step, optimizer, model.config.vocab_size)
    if setup.compiled:
        torch.compiler.reset()


def transformers_version() -> str:
    return importlib.import_module("transformers").__version__


def _build(workload: Workload) -> Any:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(workload.family, **dict(workload.config))
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=workload.dtype).train()


def _optimizer(parameters: list[Tensor], setup: Setup) -> torch.optim.Optimizer:
    if setup.optimizer == "AdamW":
        return torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    dtype = torch.float32 if setup.optimizer == "FusedAdam" else torch.bfloat16
    return FusedAdam(
        parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, max_grad_norm=MAX_GRAD_NORM, moment_dtype=dtype
    )


@contextlib.contextmanager
def _patched_by_liger() -> Iterator[None]:
    llama = importlib.import_module("transformers.models.llama.modeling_llama")
    names, forward = dict(vars(llama)), llama.LlamaForCausalLM.forward
    try:
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
        yield
    finally:
        vars(llama).update(names)
        llama.LlamaForCausalLM.forward = forward
