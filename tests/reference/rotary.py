"""The rotary embedding written out, for tables that already broadcast against x."""

import torch


def rotate(x, cos, sin):
    pairs = cos.shape[-1] // 2
    lower, upper, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat(
        [
            lower * cos[..., :pairs] - upper * sin[..., :pairs],
            upper * cos[..., pairs:] + lower * sin[..., pairs:],
            rest,
        ],
        -1,
    )
