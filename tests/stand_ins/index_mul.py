import torch

import apex._ops.index_mul  # noqa: F401
from tests.stand_ins.operands import check, read, require, stand_in, write


def _check_problem(table, index, **rows):
    require(table.dim() == 2, "a 2-D table")
    check(table.numel(), table=table)
    check(index.numel(), torch.int64, index=index)
    check(index.numel() * table.shape[1], table.dtype, **rows)
    require(((index >= 0) & (index < len(table))).all(), "indices that are rows of the table")


@stand_in
def gather_multiply(table, values, index, output):
    _check_problem(table, index, values=values, output=output)
    write(output, read(table)[index].flatten() * read(values).flatten())


@stand_in
def scatter_multiply(first, second, index, order, starts, chunk_sums, table):
    _check_problem(table, index, first=first, second=second)
    rows, (table_rows, width) = index.numel(), table.shape
    check(rows, torch.int64, order=order)
    check(table_rows + 1, torch.int64, starts=starts)
    check(rows // 128 * width, torch.float32, chunk_sums=chunk_sums)
    # Like the kernel, it goes by the sorted groups.
    targets = torch.arange(table_rows).repeat_interleave(starts.diff())
    products = (read(first, rows, width) * read(second, rows, width))[order]
    write(table, products.new_zeros(table.shape).index_add(0, targets, products))
