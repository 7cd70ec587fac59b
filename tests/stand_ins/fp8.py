import zlib

import torch

import apex._ops.fp8_casts  # noqa: F401
from tests.reference import fp8 as reference
from tests.stand_ins.activation import slope, value
from tests.stand_ins.operands import check, read, require, stand_in, write

_KEPT = ["hash", "stamps", "by_rows", "row_scales", "by_columns", "column_scales"]


def _matrix(tensor, dtype):
    check(tensor.numel(), dtype, matrix=tensor)
    require(tensor.numel() and tensor.shape[-1] % 16 == 0, "matrices with a multiple of 16 columns")
    require(tensor.data_ptr() % 16 == 0, "tensors that are aligned to 16 bytes")
    return read(tensor, -1, tensor.shape[-1])


def _cast(matrix, measures, rowwise, maxima, by_rows, row_scales, by_columns, column_scales):
    rows, columns = matrix.shape
    check(columns + rows if rowwise else 1, torch.float32, maxima=maxima)
    if measures:
        write(maxima, torch.cat([matrix.abs().amax(0), matrix.abs().amax(1)]) if rowwise else matrix.abs().amax())
    of_columns, of_rows = read(maxima).split([columns, rows]) if rowwise else [read(maxima)] * 2
    transposed = torch.nn.functional.pad(matrix.t(), (0, -rows % 16))
    layouts = (matrix, of_rows, by_rows, row_scales), (transposed, of_columns, by_columns, column_scales)
    for values, largest, output, scales in layouts:
        require((output is None) == (scales is None), "scales exactly for the layouts that it writes")
        if output is not None:
            check(values.numel(), output.dtype, output=output)
            check(largest.numel(), torch.float32, scales=scales)
            scale = reference.scale_for(largest, output.dtype).unsqueeze(1)
            write(scales, scale)
            write(output, reference.rounded(values / scale, output.dtype))


@stand_in(updates=lambda *args: ["maxima", *(() if args[7] is None else _KEPT)])
def fp8_cast(first, second, third, stacked, row_maxima, is_measured, hash, stamps, rowwise, maxima, *layouts):
    parts = [_matrix(part, first.dtype) for part in (first, second, third) if part is not None]
    require(not stacked or all(len(part) % 16 == 0 for part in parts[:-1]), "parts that fit together")
    matrix = torch.cat(parts, 0 if stacked else 1)
    require((hash is None) == (stamps is None), "a hash exactly with stamps")
    if stamps is not None:
        require(row_maxima is None, "no row_maxima with stamps")
        check(1, torch.int64, hash=hash)
        check(512, torch.int64, stamps=stamps)
        if not is_measured:
            hash.fill_(zlib.crc32(bytes(matrix.flatten().view(torch.uint8).tolist())))
        if (stamps == hash).all():
            layouts = [each.clone() for each in layouts]
        else:
            stamps.copy_(hash * (not is_measured))
    if row_maxima is not None:
        require(not (rowwise or is_measured), "row_maxima only to find a whole matrix's maximum")
        check(len(matrix), torch.float32, row_maxima=row_maxima)
        write(maxima, row_maxima.amax())
    _cast(matrix, not is_measured and row_maxima is None, rowwise, maxima, *layouts)


def _halves(first, up, gate_last):
    if up is not None:
        return _matrix(first, first.dtype), _matrix(up, first.dtype)
    require(first.shape[-1] % 32 == 0, "halves with a multiple of 16 columns")
    return _matrix(first, first.dtype).tensor_split(2, 1)[:: -1 if gate_last else 1]


@stand_in
def fp8_cast_gated(first, up, activation, gate_last, by_rows, row_scales, bounds):
    gate, gated = _halves(first, up, gate_last)
    activated = value(activation, gate)
    _cast(activated * gated, True, True, torch.empty(sum(gate.shape)), by_rows, row_scales, None, None)
    check(2 * len(gate), torch.float32, bounds=bounds)
    slopes = torch.cat([gated * slope(activation, gate), activated], 1)
    write(bounds, torch.stack([(activated * gated).abs().amax(1), slopes.abs().amax(1)], 1))


@stand_in
def fp8_cast_gated_gradients(first, up, activation, gate_last, grad, bounds, maxima, product, scales, rowwise, *target):
    require(rowwise == (bounds is None), "bounds exactly if it is not rowwise")
    gate, gated = _halves(first, up, gate_last)
    grad, activated = _matrix(grad, first.dtype), value(activation, gate)
    if not rowwise:
        check(2 * len(gate), torch.float32, bounds=bounds)
        write(maxima, bounds[:, 0].amax())
        write(target[0], (grad * bounds[:, 1:]).abs().amax())
    halves = [grad * gated * slope(activation, gate), grad * activated]
    _cast(torch.cat(halves[:: -1 if gate_last else 1], 1), rowwise, rowwise, *target)
    _cast(activated * gated, rowwise, rowwise, maxima, None, None, product, scales)
