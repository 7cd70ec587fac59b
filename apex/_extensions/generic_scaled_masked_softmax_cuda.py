"""Another name for `scaled_masked_softmax_cuda`, which takes any sequence length."""

from scaled_masked_softmax_cuda import backward, forward

__all__ = ["backward", "forward"]
