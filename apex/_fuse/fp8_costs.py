"""When FP8 gains."""

import math
from collections.abc import Sequence


def tokens_to_gain(width: int, features: int, recipe: str, is_trained: bool) -> float:
    products = 3 if is_trained else 2
    saved = (
        products * 2 * width * features * (1 / 700e6 - 1 / 1250e6)
        - (6 if is_trained else 5) * (width + features) / 2.6e6
    )
    fixed = 8 * width * features / 2.6e6 + 20
    return _rounded(fixed / saved) if saved > 0 else math.inf


def tokens_to_hide_host(weights: Sequence[int]) -> float:
    return _rounded(250 * len(weights) / (6 * sum(weights) / 1000e6)) if weights else 0


def _rounded(tokens: float) -> int:
    return 256 * math.ceil(tokens / 256)
