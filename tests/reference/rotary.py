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


def rotate_heads(x, cos, sin, weight, spec):
    """Any variant that a `qk_rotary.Spec` describes, reduced to `rotate` by reordering the channels."""
    if spec.eps is not None:
        x = x / ((x * x).mean(-1, keepdim=True) + spec.eps).sqrt() * (1 if weight is None else spec.offset + weight)
    width = spec.width
    order = [*range(0, width, 2), *range(1, width, 2)] if spec.adjacent else list(range(width))
    entries = 2 * list(range(width // 2)) if spec.per_pair else order
    order = torch.tensor(order + list(range(width, x.shape[-1])), device=x.device)
    turned = rotate(x[..., order], cos[..., entries], (-1 if spec.negated else 1) * sin[..., entries])
    return turned[..., order.argsort()]
