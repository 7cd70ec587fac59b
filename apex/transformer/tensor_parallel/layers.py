"""The embedding and the linear layers whose weights are cut among the tensor-parallel ranks."""

import pickle
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex.transformer import parallel_state
from apex.transformer._device import current_device
from apex.transformer._tagged import TaggedModule
from apex.transformer.tensor_parallel import mappings
from apex.transformer.tensor_parallel._attributes import (
    copy_tensor_model_parallel_attributes,
    param_is_not_tensor_parallel_duplicate,
    partition_tags,
    set_defaults_if_not_set_tensor_model_parallel_attributes,
    set_tensor_model_parallel_attributes,
)
from apex.transformer.tensor_parallel._linear import linear_with_grad_accumulation_and_async_allreduce
from apex.transformer.tensor_parallel.random import get_cuda_rng_tracker
from apex.transformer.utils import _share, divide

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "copy_tensor_model_parallel_attributes",
    "linear_with_grad_accumulation_and_async_allreduce",
    "param_is_not_tensor_parallel_duplicate",
    "set_defaults_if_not_set_tensor_model_parallel_attributes",
    "set_tensor_model_parallel_attributes",
]

_InitMethod = Callable[[Tensor], object]


def _lost_init_method(weight: Tensor) -> None:
    raise RuntimeError(
        "this layer is a copy of one whose init_method cannot be pickled; reset the original's parameters, or pass a"
        " module-level function or a functools.partial"
    )


class _ShardedLayer(TaggedModule):
    """Holds this rank's shard of a matrix that is cut along `_partition_dim`."""

    _partition_dim: int

    def __init__(
        self, shape: tuple[int, int], init_method: _InitMethod, stride: int, dtype: torch.dtype, on_cpu: bool
    ) -> None:
        super().__init__()
        self._init_method, self._stride, self.use_cpu_initialization = init_method, stride, on_cpu
        device = torch.get_default_device()
        if device.type != "meta":
            device = torch.device("cpu") if on_cpu else current_device()
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device=device))

    def __getstate__(self) -> dict[str, Any]:
        """Megatron's initialisers are closures, which cannot be pickled."""
        state = super().__getstate__()
        try:
            pickle.dumps(self._init_method)
        except (pickle.PicklingError, AttributeError, TypeError):
            state["_init_method"] = _lost_init_method
        return state

    def _parameter_tags(self) -> dict[str, dict[str, Any]]:
        return {"weight": partition_tags(True, self._partition_dim, self._stride)}

    @torch.no_grad()
    def _initialize_weight(self) -> Tensor | None:
        """Returns the whole matrix, if that was made."""
        if self.weight.is_meta:
            return None
        if not self.use_cpu_initialization:
            with get_cuda_rng_tracker().fork():
                self._init_method(self.weight)
            return None
        dim, shape = self._partition_dim, list(self.weight.shape)
        ranks = parallel_state.get_tensor_model_parallel_world_size()
        block_length = divide(shape[dim], self._stride)
        shape[dim] *= ranks
        whole = torch.empty(shape, dtype=torch.float32, device="cpu")
        self._init_method(whole)
        whole = whole.to(self.weight.dtype)
        blocks = whole.split(block_length, dim)
        self.weight.copy_(torch.cat(blocks[parallel_state.get_tensor_model_parallel_rank() :: ranks], dim))
        return whole


class VocabParallelEmbedding(_ShardedLayer):
    """An embedding of which each rank holds the ids [`vocab_start_index`, `vocab_end_index`)."""

    _partition_dim = 0

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        init_method: _InitMethod = nn.init.xavier_normal_,
        *,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
    ) -> None:
        share = _share("num_embeddings", num_embeddings)
        super().__init__((share, embedding_dim), init_method, 1, params_dtype, use_cpu_initialization)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.num_embeddings_per_partition = share
        self.tensor_model_parallel_size = parallel_state.get_tensor_model_parallel_world_size()
        self.vocab_start_index = parallel_state.get_tensor_model_parallel_rank() * share
        self.vocab_end_index = self.vocab_start_index + share
        self._tag_parameters()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._initialize_weight()

    def forward(self, input_: Tensor) -> Tensor:
        """The ids' vectors, the same on all ranks. An id outside the vocabulary gives zeros."""
        is_foreign = (input_ < self.vocab_start_index) | (input_ >= self.vocab_end_index)
        vectors = F.embedding((input_ - self.vocab_start_index).masked_fill_(is_foreign, 0), self.weight)
        return mappings.reduce_from_tensor_model_parallel_region(vectors.masked_fill(is_foreign[..., None], 0))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, ids={self.vocab_start_index}:{self.vocab_end_index}"


class _ParallelLinear(_ShardedLayer):
    input_size: int
    output_size: int
    bias: nn.Parameter | None
    gradient_accumulation_fusion: bool

    def _finish(self, bias: bool, keep_master_weight: bool, accumulation_in_fp16: bool | None) -> None:
        if accumulation_in_fp16 is not None:
            warnings.warn("accumulation_in_fp16 has no effect: the dtype of `weight.main_grad` decides", stacklevel=3)
        self._keeps_master_weight = keep_master_weight
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(len(self.weight))) if bias else None)
        self._tag_parameters()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        whole = self._initialize_weight()
        self.master_weight = whole if self._keeps_master_weight else None
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.output_size}, bias={self.bias is not None}, shard={list(self.weight.shape)}"

    def _product(self, input_: Tensor, bias: Tensor | None) -> Tensor:
        """Without communication."""
        fusion = self.gradient_accumulation_fusion
        return linear_with_grad_accumulation_and_async_allreduce(input_, self.weight, bias, fusion, False, False)


class ColumnParallelLinear(_ParallelLinear):
    """A linear layer of which each rank computes a slice of the outputs. See docs/guide/model-parallelism.md."""

    _partition_dim = 0

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: _InitMethod = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        no_async_tensor_model_parallel_allreduce: bool = False,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
        gradient_accumulation_fusion: bool = False,
        sequence_parallel_enabled: bool = False,
        accumulation_in_fp16: bool | None = None,
    ) -> None:
        share, ranks = _share("output_size", output_size), parallel_state.get_tensor_model_parallel_world_size()
        overlaps = ranks > 1 and not no_async_tensor_model_parallel_allreduce
        if sequence_parallel_enabled and overlaps:
            raise RuntimeError("sequence_parallel_enabled=True needs no_async_tensor_model_parallel_allreduce=True")
        if sequence_parallel_enabled and ranks == 1:
            warnings.warn("sequence_parallel_enabled has no effect with a tensor-parallel size of 1", stacklevel=2)
        super().__init__((share, input_size), init_method, stride, params_dtype, use_cpu_initialization)
        self.input_size, self.output_size, self.output_size_per_partition = input_size, output_size, share
        self.gather_output = gather_output
        self.skip_bias_add = skip_bias_add
        self.async_tensor_model_parallel_allreduce = overlaps
        self.gradient_accumulation_fusion = gradient_accumulation_fusion
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self._finish(bias, keep_master_weight_for_test, accumulation_in_fp16)

    def _parameter_tags(self) -> dict[str, dict[str, Any]]:
        return {**super()._parameter_tags(), "bias": partition_tags(True, 0, self._stride)}

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the bias if `skip_bias_add` has left it out."""
        if self.sequence_parallel_enabled and self.gather_output:
            raise AssertionError("sequence_parallel_enabled=True needs gather_output=False")
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        if parallel_state.get_tensor_model_parallel_world_size() == 1:
            return self._product(input_, added), returned
        if not (self.async_tensor_model_parallel_allreduce or self.sequence_parallel_enabled):
            input_ = mappings.copy_to_tensor_model_parallel_region(input_)
        output = linear_with_grad_accumulation_and_async_allreduce(
            input_,
            self.weight,
            added,
            self.gradient_accumulation_fusion,
            self.async_tensor_model_parallel_allreduce,
            self.sequence_parallel_enabled,
        )
        return mappings.gather_from_tensor_model_parallel_region(output) if self.gather_output else output, returned


class RowParallelLinear(_ParallelLinear):
    """A linear layer of which each rank reads a slice of the inputs. See docs/guide/model-parallelism.md."""

    _partition_dim = 1

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: _InitMethod = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
        gradient_accumulation_fusion: bool = False,
        sequence_parallel_enabled: bool = False,
        accumulation_in_fp16: bool | None = None,
    ) -> None:
        share = _share("input_size", input_size)
        if sequence_parallel_enabled and not input_is_parallel:
            raise RuntimeError("sequence_parallel_enabled=True needs input_is_parallel=True")
        super().__init__((output_size, share), init_method, stride, params_dtype, use_cpu_initialization)
        self.input_size, self.output_size, self.input_size_per_partition = input_size, output_size, share
        self.input_is_parallel = input_is_parallel
        self.skip_bias_add = skip_bias_add
        self.gradient_accumulation_fusion = gradient_accumulation_fusion
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self._finish(bias, keep_master_weight_for_test, accumulation_in_fp16)

    def _parameter_tags(self) -> dict[str, dict[str, Any]]:
        return {**super()._parameter_tags(), "bias": {"sequence_parallel_enabled": self.sequence_parallel_enabled}}

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the bias if `skip_bias_add` has left it out."""
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        if parallel_state.get_tensor_model_parallel_world_size() == 1:
            return self._product(input_, added), returned  # with nothing to sum, the GEMM can add the bias
        if not self.input_is_parallel:
            input_ = mappings.scatter_to_tensor_model_parallel_region(input_)
        if self.sequence_parallel_enabled:
            output = mappings.reduce_scatter_to_sequence_parallel_region(self._product(input_, None))
        else:
            output = mappings.reduce_from_tensor_model_parallel_region(self._product(input_, None))
        return output if added is None else output + added.to(output.dtype), returned
