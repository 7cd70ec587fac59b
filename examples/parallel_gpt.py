"""A GPT on bytes whose layers are cut among tensor-parallel ranks and dealt out to pipeline stages.

Activations are [sequence, batch, width]. The head shares the embedding's weight.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from apex.transformer import parallel_state, tensor_parallel
from apex.transformer.layers import FusedLayerNorm
from apex.transformer.tensor_parallel.layers import linear_with_grad_accumulation_and_async_allreduce
from apex.transformer.utils import divide


class Config(NamedTuple):
    vocabulary: int = 256
    context: int = 64
    width: int = 128
    heads: int = 4
    layers: int = 4
    dropout: float = 0.0
    sequence_parallel: bool = False
    checkpoint: bool = False


def seeded(seed: int) -> dict[str, Any]:
    """Options that give a matrix the same values however it is cut, and on whichever stage."""

    def initialize(weight: Tensor) -> None:
        weight.normal_(std=0.05, generator=torch.Generator().manual_seed(seed))

    return {"init_method": initialize, "use_cpu_initialization": True}


class Block(nn.Module):
    """Each half widens with a column-parallel layer and narrows with a row-parallel one, so it communicates once."""

    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.config = config
        self.own_heads = divide(config.heads, parallel_state.get_tensor_model_parallel_world_size())
        width, sharded = config.width, config.sequence_parallel
        column = functools.partial(
            tensor_parallel.ColumnParallelLinear,
            gather_output=False,
            sequence_parallel_enabled=sharded,
            no_async_tensor_model_parallel_allreduce=sharded,
        )
        row = functools.partial(
            tensor_parallel.RowParallelLinear, input_is_parallel=True, sequence_parallel_enabled=sharded
        )
        self.attention_norm = FusedLayerNorm(width, sequence_parallel_enabled=sharded)
        self.query_key_value = column(width, 3 * width, **seeded(4 * index + 1))
        self.projection = row(width, width, **seeded(4 * index + 2))
        self.feed_forward_norm = FusedLayerNorm(width, sequence_parallel_enabled=sharded)
        self.widen = column(width, 4 * width, **seeded(4 * index + 3))
        self.narrow = row(4 * width, width, **seeded(4 * index + 4))

    def drop(self, hidden: Tensor, is_shard: bool) -> Tensor:
        """Ranks that hold different shards need different masks, and ranks that hold copies the same one."""
        with tensor_parallel.get_cuda_rng_tracker().fork() if is_shard else contextlib.nullcontext():
            return F.dropout(hidden, self.config.dropout, self.training)

    def forward(self, hidden: Tensor) -> Tensor:
        packed, _ = self.query_key_value(self.attention_norm(hidden))
        query, key, value = packed.unflatten(-1, (self.own_heads, 3, -1)).permute(3, 1, 2, 0, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True).permute(2, 0, 1, 3).flatten(2)
        update, _ = self.projection(self.drop(attended, is_shard=True))
        hidden = hidden + self.drop(update, self.config.sequence_parallel)
        wide, _ = self.widen(self.feed_forward_norm(hidden))
        update, _ = self.narrow(F.gelu(wide))
        return hidden + self.drop(update, self.config.sequence_parallel)


class ParallelGPT(nn.Module):
    """The blocks of the current chunk, with the embedding if `pre_process` and the head if `post_process`."""

    def __init__(self, config: Config, pre_process: bool, post_process: bool) -> None:
        super().__init__()
        self.config, self.pre_process, self.post_process = config, pre_process, post_process
        stages = parallel_state.get_pipeline_model_parallel_world_size()
        chunk = parallel_state.get_virtual_pipeline_model_parallel_rank() or 0
        count = divide(config.layers, stages * (parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1))
        first = (chunk * stages + parallel_state.get_pipeline_model_parallel_rank()) * count
        self.blocks = nn.ModuleDict({str(index): Block(config, index) for index in range(first, first + count)})
        if pre_process or post_process:
            self.embedding = tensor_parallel.VocabParallelEmbedding(config.vocabulary, config.width, **seeded(0))
            self.embedding.weight.shared = not pre_process  # type: ignore[attr-defined]
        if pre_process:
            self.positions = nn.Parameter(torch.zeros(config.context, 1, config.width))
        if post_process:
            self.final_norm = FusedLayerNorm(config.width, sequence_parallel_enabled=config.sequence_parallel)

    def set_input_tensor(self, tensors: list[Tensor]) -> None:
        (self.received,) = tensors

    def forward(self, tokens: Tensor) -> Tensor:
        """Activations for the next stage, or at the end this rank's slice of the logits."""
        hidden, sharded = self.received, self.config.sequence_parallel
        if self.pre_process:
            hidden = self.embedding(tokens) + self.positions
            hidden = tensor_parallel.scatter_to_sequence_parallel_region(hidden) if sharded else hidden
        for block in self.blocks.values():
            hidden = tensor_parallel.checkpoint(block, False, hidden) if self.config.checkpoint else block(hidden)
        if not self.post_process:
            return hidden
        return linear_with_grad_accumulation_and_async_allreduce(
            self.final_norm(hidden),
            self.embedding.weight,
            bias=None,
            gradient_accumulation_fusion=False,
            async_grad_allreduce=not sharded,
            sequence_parallel_enabled=sharded,
        )


def forward_step(
    microbatch: list[Tensor], model: nn.Module
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    """For a batch that is one tensor of windows [batch, context + 1]."""
    windows = microbatch[0].t()

    def loss_and_report(logits: Tensor) -> tuple[Tensor, Tensor]:
        loss = tensor_parallel.vocab_parallel_cross_entropy(logits, windows[1:]).mean()
        return loss, loss.detach()

    return model(windows[:-1]), loss_and_report


def finish_gradients(chunks: list[ParallelGPT]) -> None:
    """Adds up what a schedule leaves in parts: the sums over sequence shards, and over the embedding's two copies."""
    for chunk in chunks:
        for parameter in chunk.parameters():
            if getattr(parameter, "sequence_parallel_enabled", False):
                dist.all_reduce(parameter.grad, group=parallel_state.get_tensor_model_parallel_group())
        if chunk.pre_process != chunk.post_process:
            dist.all_reduce(chunk.embedding.weight.grad, group=parallel_state.get_embedding_group())
