"""Trains a small GPT in several ways on one GPU, and resumes each from its middle."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

STEPS, SAVED_AT, VOCABULARY, LENGTH = 8, 4, 128, 32
HAS_APEX = sys.modules.get("apex", True) is not None

RUNS = {
    "fp32": {"dtype": torch.float32},
    "bf16 sharded": {"dtype": torch.bfloat16, "sharded": True},
    # Megatron takes FastLayerNormFN from this width on.
    "fp16 wide sgd": {"dtype": torch.float16, "width": 1024, "rule": "sgd", "lr": 0.1},
}


def build(dtype, sharded=False, width=64, rule="adam", lr=3e-3):
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    precision = {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    config = TransformerConfig(
        num_layers=2,
        hidden_size=width,
        ffn_hidden_size=128,
        num_attention_heads=4,
        kv_channels=16,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        masked_softmax_fusion=HAS_APEX,
        gradient_accumulation_fusion=HAS_APEX,
        persist_layer_norm=HAS_APEX,
        **precision,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH).cuda()
    if dtype != torch.float32:
        model = Float16Module(config, model)
    buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=config.bf16, use_distributed_optimizer=sharded)
    model = DistributedDataParallel(config, buffers, model)
    settings = OptimizerConfig(
        optimizer=rule, lr=lr, clip_grad=0.5, initial_loss_scale=1024, use_distributed_optimizer=sharded, **precision
    )
    return model, get_megatron_optimizer(settings, [model])


def train(model, optimizer, steps):
    """The loss and the gradient's norm at each step, over two microbatches."""
    microbatches = torch.randint(VOCABULARY, (2, 2, LENGTH + 1), generator=torch.Generator().manual_seed(0)).cuda()
    positions = torch.arange(LENGTH).expand(2, -1).cuda()
    history = []
    for _ in range(steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        for tokens in microbatches:
            loss = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:]).mean()
            optimizer.scale_loss(loss / 2).backward()
        finalize_model_grads([model])
        succeeded, norm, _ = optimizer.step()
        assert succeeded
        history.append([loss.item(), float(norm)])
    return history


def run(folder, options):
    model, optimizer = build(**options)
    history = train(model, optimizer, SAVED_AT)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "checkpoint.pt")
    if options.get("sharded"):
        optimizer.save_parameter_state(folder / "shards.pt")
    history += train(model, optimizer, STEPS - SAVED_AT)
    report = {"history": history, "optimizer": type(optimizer.optimizer).__module__}
    if not HAS_APEX:
        return report

    model, optimizer = build(**options)
    saved = torch.load(folder / "checkpoint.pt", weights_only=False)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    if options.get("sharded"):
        optimizer.load_parameter_state(folder / "shards.pt")
    return report | {"resumed": train(model, optimizer, STEPS - SAVED_AT)}


def main(folder):
    torch.cuda.set_device(0)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    report = {name: run(folder, options) for name, options in RUNS.items()}
    torch.distributed.destroy_process_group()
    print(json.dumps(report))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
