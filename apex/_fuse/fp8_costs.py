"""From how many tokens FP8 gains. Times are in microseconds, on an H100; `benchmarks.fp8_casts` checks them."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class _Balance(NamedTuple):
    """Of a layer's forward and backward on the GPU, against bf16. The costs are the fitted ones and a tenth."""

    saved_per_product: float  # of a weight and a token
    per_value: float  # of the input and the result
    per_weight: float
    per_call: float


#: By the recipe, and whether the weight is trained.
_BALANCES = {
    ("tensorwise", True): _Balance(2.96e-9, 1.87e-6, 2.0e-6, 17),
    ("rowwise", True): _Balance(3.24e-9, 2.41e-6, 2.8e-6, 16),
    ("tensorwise", False): _Balance(1.95e-9, 1.55e-6, 1.9e-6, 16),
    ("rowwise", False): _Balance(2.14e-9, 1.83e-6, 2.4e-6, 15),
}
# A block's time on a slow host in FP8, for each linear layer, and on the GPU in bf16, for each weight and token.
# Frozen layers are taken to have adapters.
_HOST = {True: 600, False: 700}
_WIDE = {True: 11e-9, False: 9e-9}


def tokens_to_gain(width: int, features: int, recipe: str, is_trained: bool) -> float:
    """For the layers that share one input, with `features` outputs in all. Infinite if the casts always cost more."""
    balance, weights = _BALANCES[recipe, is_trained], width * features
    per_token = balance.saved_per_product * weights - balance.per_value * (width + features)
    return _rounded((balance.per_weight * weights + balance.per_call) / per_token) if per_token > 0 else math.inf


def tokens_to_hide_host(sizes: Sequence[int], is_trained: bool) -> float:
    """For a model whose layers have so many weights. The casts slow any step in which the GPU waits for the host."""
    return _rounded(_HOST[is_trained] * len(sizes) / (_WIDE[is_trained] * sum(sizes))) if sizes else 0


def _rounded(tokens: float) -> float:
    return 256 * math.ceil(tokens / 256) if tokens <= 1 << 16 else math.inf
