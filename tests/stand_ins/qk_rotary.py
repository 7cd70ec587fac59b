import torch
from torch.nn.functional import pad

from apex import _native
from apex._ops.qk_rotary import Spec
from tests.stand_ins.operands import check, read, require, stand_in, write


def _check_heads(like, **tensors):
    for name, tensor in tensors.items():
        require(tensor is not None and (tensor.shape, tensor.dtype) == (like.shape, like.dtype), f"{name} like another")
        require(tensor.dim() == 4 and tensor.dtype in _native.KERNEL_DTYPES, f"{name} 4-D, of a kernel's dtype")
        require(tensor.shape[3] <= 1 or tensor.stride(3) == 1 or tensor.numel() == 0, "adjacent channels")


def _factors(q, cosines, sines, spec):
    """Each channel's partner, and what it keeps of itself and takes from that."""
    _check_heads(cosines, cosines=cosines, sines=sines)
    channels = q.shape[3]
    require(channels <= (2048 if spec.eps is None else 256), "smaller heads")
    require(spec.width % 2 == 0 and 0 <= spec.width <= channels, "an even width that fits a head")
    fits = all(cosines.shape[dim] in (1, q.shape[dim]) for dim in (0, 3 - spec.heads_at))
    is_wide = cosines.shape[3] >= spec.width // (1 + spec.per_pair)
    require(fits and is_wide and cosines.shape[spec.heads_at] == 1, "tables that broadcast over the heads")
    turning, pairs = torch.arange(spec.width), spec.width // 2
    leads = turning % 2 == 0 if spec.adjacent else turning < pairs
    partners = turning + torch.where(leads, 1, -1) * (1 if spec.adjacent else pairs)
    entries = (turning // 2 if spec.adjacent else turning.minimum(partners)) if spec.per_pair else turning
    kept, taken = read(cosines)[..., entries], read(sines)[..., entries] * torch.where(leads != spec.negated, -1, 1)
    rest = (0, channels - spec.width)
    return torch.cat([partners, torch.arange(spec.width, channels)]), pad(kept, rest, value=1), pad(taken, rest)


def _gain(q, source, target, weight, spec):
    _check_heads(source, input=source, output=target)
    is_alike = all(source.shape[dim] == q.shape[dim] for dim in (0, 3 - spec.heads_at, 3))
    require(is_alike and source.dtype == q.dtype, "keys like the queries")
    require(weight is None or spec.eps is not None, "a norm for a weight")
    check(q.shape[3], weight=weight)
    return 1 if weight is None else read(weight, -1) + spec.offset


def _rstd(x, spec):
    return (x.square().mean(3, keepdim=True) + spec.eps).rsqrt()


@stand_in
def qk_rotary_forward(q, k, cosines, sines, q_weight, k_weight, q_output, k_output, *options):
    spec = Spec(*options)
    partners, kept, taken = _factors(q, cosines, sines, spec)
    require((k is None) == (k_output is None) and (k is not None or k_weight is None), "keys for their operands")
    for source, weight, output in [(q, q_weight, q_output), (k, k_weight, k_output)][: 1 + (k is not None)]:
        gain, x = _gain(q, source, output, weight, spec), read(source)
        x = x if spec.eps is None else x * _rstd(x, spec) * gain
        write(output, x * kept + x[..., partners] * taken)


@stand_in
def qk_rotary_backward(dq, dk, q, k, cosines, sines, q_weight, k_weight, *rest):
    (grad_q, grad_k, grad_q_weight, grad_k_weight, partials), spec = rest[:5], Spec(*rest[5:])
    partners, kept, taken = _factors(dq, cosines, sines, spec)
    require((dk is None) == (grad_k is None) and (dk is not None or k_weight is None), "keys for their operands")
    sides = [(dq, q, q_weight, grad_q, grad_q_weight), (dk, k, k_weight, grad_k, grad_k_weight)]
    for dy, x, weight, dx, grad_weight in sides[: 1 + (dk is not None)]:
        gain = _gain(dq, dy, dx, weight, spec)
        grad = read(dy) * kept + (read(dy) * taken)[..., partners]
        if spec.eps is not None:
            _check_heads(dy, saved=x)
            rstd = _rstd(read(x), spec)
            unit, weighted = read(x) * rstd, grad * gain
            if grad_weight is not None:
                require(partials is not None and partials.dim() == 3 and len(partials) > 0, "partials")
                check(len(partials) * 2 * dy.shape[3], torch.float32, partials=partials)
                check(dy.shape[3], grad_weight=grad_weight)
                write(grad_weight, (grad * unit).sum((0, 1, 2)))
            grad = rstd * (weighted - unit * (weighted * unit).mean(3, keepdim=True))
        write(dx, grad)
