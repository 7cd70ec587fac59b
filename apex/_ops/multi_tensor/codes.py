"""A rule's state in 8 bits: the portable form of csrc/optim/codes.h, which explains the codes.

A coded moment is one flat int8 tensor. It has a byte for each element, in row-major order and padded to whole blocks,
and then a 32-bit scale for each block. Zeros stand for zeros. A state is a signed moment, or that and a mean square.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from apex._ops.multi_tensor import rounding

BLOCK = 32
SCALE_BYTES = 4

_LARGEST_SQUARE, _MOST_CUT = 0x7F000000, 5
_HALF_WAY = 0x80004000  # as noise, it rounds both moments to nearest
_CHUNK = 1 << 22  # elements, which bounds the temporaries


def size_for(elements: int) -> int:
    return -(-elements // BLOCK) * (BLOCK + SCALE_BYTES)


def zeros(elements: int, device: torch.device) -> Tensor:
    return torch.zeros(size_for(elements), dtype=torch.int8, device=device)


def aligned(coded: Tensor) -> Tensor:
    """Itself, or a copy if its scales cannot be read where they lie."""
    is_aligned = coded.is_contiguous() and not (coded.storage_offset() % SCALE_BYTES or coded.data_ptr() % SCALE_BYTES)
    return coded if is_aligned else coded.clone(memory_format=torch.contiguous_format)


def scales_of(coded: Tensor) -> Tensor:
    """They are finite and not negative, unless the moment is not finite."""
    return _parts(aligned(coded))[1].view(torch.float32)


def decode(coded: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """bf16 holds the values exactly."""
    state = [torch.empty(shape, dtype=dtype, device=each.device) for each in coded]
    parts = [_parts(aligned(each)) for each in coded]
    for elements, blocks in _chunks(state[0].numel()):
        codes, scales = parts[0]
        values = [(codes[blocks].float() - 128) * scales[blocks].view(torch.float32)]
        if len(coded) == 2:
            codes, scales = parts[1]
            squares = (scales[blocks] & -0x10000) + codes[blocks] * (scales[blocks] << 16)
            values = [values[0] * _power_of_two(64 + (squares >> 24)), squares.view(torch.float32)]
        for target, value in zip(state, values, strict=True):
            target.view(-1)[elements] = value.view(-1)[: elements.stop - elements.start]
    return state


def encode(state: Sequence[Tensor], key: Tensor | None = None) -> list[Tensor]:
    """Rounds stochastically by a `rounding.key_of`, or without one to nearest."""
    flat = [moment.reshape(-1) for moment in state]
    coded = [zeros(len(moment), moment.device) for moment in flat]
    for elements, blocks in _chunks(len(flat[0])):
        mean, *square = (_in_blocks(moment[elements].float()) for moment in flat)
        index = torch.arange(elements.start, elements.start + mean.numel(), device=mean.device).view_as(mean)
        noise = torch.full_like(index, _HALF_WAY) if key is None else _noise(key, index)
        results = []
        if square:
            codes, scales, rounded = _encode_squares(square[0], noise)
            mean = mean * _power_of_two(190 - (rounded >> 24))
            results.append((codes, scales))
        results.insert(0, _encode_signed(mean, noise, index < elements.stop))
        for (codes, scales), (all_codes, all_scales) in zip(results, map(_parts, coded), strict=True):
            all_codes[blocks], all_scales[blocks] = codes.where(index < elements.stop, 0), scales
    return coded


def _parts(coded: Tensor) -> tuple[Tensor, Tensor]:
    blocks = len(coded) // (BLOCK + SCALE_BYTES)
    codes, scales = coded.split([blocks * BLOCK, blocks * SCALE_BYTES])
    return codes.view(torch.uint8).view(blocks, BLOCK), scales.view(torch.int32).view(blocks, 1)


def _chunks(count: int) -> Iterator[tuple[slice, slice]]:
    for start in range(0, count, _CHUNK):
        yield slice(start, min(start + _CHUNK, count)), slice(start // BLOCK, (start + _CHUNK) // BLOCK)


def _in_blocks(values: Tensor) -> Tensor:
    """Copies of the last element leave the last block's span as it is."""
    return torch.cat([values, values[-1:].expand(-len(values) % BLOCK)]).view(-1, BLOCK)


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent.int() << 23).view(torch.float32)


def _noise(key: Tensor, index: Tensor) -> Tensor:
    return (rounding.random_bits(key, (index & 0xFFFFFFFF) >> 2) + (index & 3) * 0x9E379E37) & 0xFFFFFFFF


def _encode_squares(squares: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the scales, and the bits of the decoded values."""
    bits = (squares.view(torch.int32).long() & 0xFFFFFFFF).clamp(max=_LARGEST_SQUARE)
    low, high = bits.amin(1, keepdim=True) >> 16, (bits.amax(1, keepdim=True) + 0xFFFF) >> 16

    def top(cut: Tensor) -> Tensor:
        return -(-high >> cut)

    cut = (((high - low) | 0x80).float().view(torch.int32) >> 23).long() - (127 + 7)
    cut = (cut + (top(cut) - (low >> cut) > 255)).clamp(max=_MOST_CUT)
    shift = 16 + cut
    least = (top(cut) - 255).clamp(min=0) << shift
    codes = (bits + (noise >> (32 - shift)) - least).clamp(min=0) >> shift
    return codes, least + (1 << cut), least + (codes << shift)


def _encode_signed(values: Tensor, noise: Tensor, is_held: Tensor) -> tuple[Tensor, Tensor]:
    largest = (values.view(torch.int32) & 0x7FFFFFFF).where(is_held, 0).amax(1, keepdim=True)
    exponent = (largest.long() + 0x1FFFF) >> 23
    exponent = (exponent.clamp(min=7) - 6).where(exponent < 255, 255)
    fixed_point = (values * _power_of_two(254 - exponent) + 384).view(torch.int32)
    return (fixed_point + (noise & 0x7FFF)) >> 15 & 0xFF, exponent << 23
