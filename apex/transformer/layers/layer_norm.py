"""apex's layer norms, with `sequence_parallel_enabled` on the module and its parameters.

They communicate nothing. The flag tells the trainer to sum those gradients over the tensor-parallel group.
"""

from collections.abc import Sequence
from typing import Any

from apex import normalization
from apex.contrib import layer_norm
from apex.transformer._tagged import TaggedModule


class _SequenceParallelNorm(TaggedModule):
    def _set_sequence_parallel(self, enabled: bool) -> None:
        self.sequence_parallel_enabled = enabled
        self._tag_parameters()

    def _parameter_tags(self) -> dict[str, dict[str, Any]]:
        tags = {"sequence_parallel_enabled": self.sequence_parallel_enabled}
        return {"weight": tags, "bias": tags}


class FusedLayerNorm(normalization.FusedLayerNorm, _SequenceParallelNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        *,
        sequence_parallel_enabled: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        self._set_sequence_parallel(sequence_parallel_enabled)


class MixedFusedLayerNorm(normalization.MixedFusedLayerNorm, _SequenceParallelNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        *,
        sequence_parallel_enabled: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, **kwargs)
        self._set_sequence_parallel(sequence_parallel_enabled)


class FastLayerNorm(layer_norm.FastLayerNorm, _SequenceParallelNorm):
    def __init__(self, hidden_size: int, eps: float = 1e-5, *, sequence_parallel_enabled: bool = False) -> None:
        super().__init__(hidden_size, eps)
        self._set_sequence_parallel(sequence_parallel_enabled)
