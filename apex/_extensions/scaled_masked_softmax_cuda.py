"""Single passes of softmax(scale · x) over the keys where a mask is zero, on any device."""

from torch import Tensor

from apex._ops import softmax


def forward(input: Tensor, mask: Tensor | None, scale_factor: float | Tensor) -> Tensor:
    return softmax.forward(input, mask, scale_factor)


def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: float | Tensor) -> Tensor:
    return softmax.backward(output_grads, softmax_results, scale_factor)


def get_batch_per_block(query_seq_len: int, key_seq_len: int, batches: int, attn_heads: int) -> int:
    """Upstream's answer, which depends on `key_seq_len` alone."""
    return softmax.batch_per_block(key_seq_len)
