"""Models from their published configurations, with random weights, and a batch for each."""

import importlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

MASKED_SHARE, LORA_RANK, IGNORED = 0.15, 16, -100


class Memory(NamedTuple):
    """GPU memory in GB, for the scheduler. A row that outgrows its figure is run again with more."""

    resting: float  # the weights, and what a compiler takes to time its choices
    eager: float
    compiled: float
    fused: float  # by apex or Liger


class Workload(NamedTuple):
    title: str
    family: str
    config: Mapping[str, Any]
    batch: tuple[int, ...]
    memory: Memory
    #: The rows of a whole run. Of torch.compile's modes, which take minutes, they are those that can be its quickest.
    setups: tuple[str, ...]
    dtype: torch.dtype = torch.bfloat16  # of the weights; fp32 ones run under bf16 autocast
    task: str = "CausalLM"
    liger: str | None = None  # Liger's name for the family
    lora: bool = False

    def __str__(self) -> str:
        unit = " images" if self.task == "ImageClassification" else ""
        return f"{self.title}, {'×'.join(map(str, self.batch))}{unit}"


def decoder(vocabulary: int, width: int, inner: int, layers: int, heads: tuple[int, int, int], **more: Any) -> dict:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "tie_word_embeddings": True,
        **more,
    }


_LLAMA_ROTARY = {
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "norm_topk_prob": True}
_LLAMA = decoder(128256, 2048, 8192, 16, (32, 8, 64), rms_norm_eps=1e-5, **_LLAMA_ROTARY)
_SMOLLM = decoder(49152, 576, 1536, 30, (9, 3, 64), rms_norm_eps=1e-5)
_QWEN = decoder(151936, 1024, 3072, 28, (16, 8, 128), rope_theta=1e6, max_position_embeddings=40960)
_GEMMA = decoder(262144, 1152, 6912, 26, (4, 1, 256), sliding_window=512, max_position_embeddings=32768)
_MOE = decoder(151936, 1024, 3072, 8, (16, 4, 128), **_EXPERTS)
_VIT = {"num_labels": 1000, "problem_type": "single_label_classification"}  # or the first call sets it, and recompiles
_LLAMA_8B = decoder(128256, 4096, 14336, 4, (32, 8, 128), tie_word_embeddings=False, rms_norm_eps=1e-5, **_LLAMA_ROTARY)
_LLAMA_8B_EIGHTH = {**_LLAMA_8B, "vocab_size": 128256 // 8}  # so the head has the share of a step that it has in all 32

_USUAL = ("eager", "liger", "fuse", "graphs", "capture")
_WHOLE, _LAYERS = (*_USUAL, "reduce-overhead"), (*_USUAL, "compile-layers")
_BOTH = (*_WHOLE, "compile-layers")
_FP8 = ("fuse", "tensorwise", "rowwise")
_FP8_AND_PEERS = (*_FP8, "capture", "tensorwise-capture", "rowwise-capture", "torchao-tensorwise", "torchao-rowwise")

WORKLOADS = {
    "gpt2": Workload("GPT-2 small", "gpt2", {}, (8, 1024), Memory(2.5, 17, 12, 7.5), _WHOLE, torch.float32),
    "llama": Workload(
        "Llama 3.2 1B", "llama", _LLAMA, (4, 2048), Memory(2.6, 39, 29, 22.5), _LAYERS + _FP8_AND_PEERS, liger="llama"
    ),
    "lora": Workload(
        "Llama 3.2 1B, LoRA",
        "llama",
        _LLAMA,
        (2, 1024),
        Memory(2.6, 13, 14, 8.5),
        (*_WHOLE, "tensorwise-graphs"),
        liger="llama",
        lora=True,
    ),
    "smollm": Workload("SmolLM 135M", "llama", _SMOLLM, (8, 512), Memory(0.4, 8.5, 8, 4.5), _WHOLE, liger="llama"),
    "qwen3": Workload("Qwen3 0.6B", "qwen3", _QWEN, (2, 2048), Memory(1.3, 23, 20, 12.5), _BOTH, liger="qwen3"),
    "gemma3": Workload(
        "Gemma 3 1B",
        "gemma3_text",
        _GEMMA,
        (2, 2048),
        Memory(2.1, 37, 28, 18.5),
        (*_BOTH, "tensorwise-graphs"),
        liger="gemma3_text",
    ),
    "moe": Workload("Qwen3-MoE", "qwen3_moe", _MOE, (2, 2048), Memory(2.1, 21, 19, 12.5), _LAYERS, liger="qwen3_moe"),
    "bert": Workload("BERT-base", "bert", {}, (32, 512), Memory(1, 17, 21, 11.5), _LAYERS, torch.float32, "MaskedLM"),
    "vit": Workload(
        "ViT-base", "vit", _VIT, (128,), Memory(0.6, 13.5, 15, 12.5), _LAYERS, torch.float32, "ImageClassification"
    ),
    "llama8b": Workload(
        "An eighth of Llama 3.1 8B", "llama", _LLAMA_8B_EIGHTH, (4, 2048), Memory(2.1, 26, 21, 18), _FP8_AND_PEERS
    ),
    "llama8b-head": Workload(
        "Four layers of Llama 3.1 8B and its whole head", "llama", _LLAMA_8B, (4, 2048), Memory(3.9, 46, 34, 28), _FP8
    ),
}


def tiny(workload: Workload) -> Workload:
    """The same family at a size that tries the benchmark out in seconds, on a CPU too."""
    sizes = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    smaller = {"num_key_value_heads": 1, "head_dim": 32, "num_experts": 8, "moe_intermediate_size": 32}
    config = {**workload.config, **sizes, "intermediate_size": 128, "image_size": 32}
    config.update({name: size for name, size in smaller.items() if name in config})
    return workload._replace(config=config, batch=(2, 32)[: len(workload.batch)], memory=Memory(0.1, 0.8, 0.8, 0.8))


def import_code(workloads: Iterable[Workload]) -> None:
    """Each family's takes seconds."""
    transformers = importlib.import_module("transformers")
    name = {"CausalLM": "CAUSAL_LM", "MaskedLM": "MASKED_LM", "ImageClassification": "IMAGE_CLASSIFICATION"}
    for workload in workloads:
        getattr(transformers, f"MODEL_FOR_{name[workload.task]}_MAPPING")[type(_config(workload))]
        if workload.lora:
            importlib.import_module("peft")


def build_model(workload: Workload, device: str) -> Any:
    """From the same seed every time."""
    auto = getattr(importlib.import_module("transformers"), f"AutoModelFor{workload.task}")
    torch.manual_seed(0)
    with torch.device(device):
        model = auto.from_config(_config(workload), dtype=workload.dtype)
    if workload.task == "CausalLM":
        model.loss_type = "ForCausalLM"  # GPT-2 would warn that it assumes so, which breaks a compiler's graph
    if workload.lora:
        peft = importlib.import_module("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    return model.train()


def build_batch(workload: Workload, device: str) -> dict[str, Tensor]:
    config, generator = _config(workload), torch.Generator().manual_seed(0)
    if workload.task == "ImageClassification":
        shape = (*workload.batch, config.num_channels, config.image_size, config.image_size)
        labels = torch.randint(config.num_labels, workload.batch, generator=generator)
        return {"pixel_values": torch.randn(shape, generator=generator).to(device), "labels": labels.to(device)}
    tokens = labels = torch.randint(config.vocab_size, workload.batch, generator=generator)
    if workload.task == "MaskedLM":
        labels = tokens.where(torch.rand(workload.batch, generator=generator) < MASKED_SHARE, IGNORED)
    return {"input_ids": tokens.to(device), "labels": labels.to(device)}


def _config(workload: Workload) -> Any:
    return importlib.import_module("transformers").AutoConfig.for_model(workload.family, **workload.config)
