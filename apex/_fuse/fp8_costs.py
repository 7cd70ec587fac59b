"""From how many tokens FP8 gains. Times are in microseconds, on Hopper; `benchmarks.fp8_casts` checks the GPU's."""

import math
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
# A step's time in FP8 on a slow host, for each group of layers, and in bf16 on the GPU, for each weight and token.
# Frozen layers are taken to have adapters.
_HOST = {True: 1600, False: 1900}
_WIDE = {True: 11e-9, False: 7.5e-9}


def tokens_to_gain(width: int, features: int, recipe: str, is_trained: bool) -> float:
    """For the layers that share one input, with `features` outputs in all. Infinite if the casts always cost more."""
    balance, weights = _BALANCES[recipe, is_trained], width * features
    per_token = balance.saved_per_product * weights - balance.per_value * (width + features)
    return _rounded((balance.per_weight * weights + balance.per_call) / per_token) if per_token > 0 else math.inf


def tokens_to_hide_host(groups: int, weights: int, is_trained: bool) -> float:
    """For a whole model's linear layers. The casts slow any step in which the GPU waits for the host."""
    return _rounded(_HOST[is_trained] * groups / (_WIDE[is_trained] * weights)) if weights else 0


def _rounded(tokens: float) -> float:
    return 256 * math.ceil(tokens / 256) if tokens <= 1 << 16 else math.inf
