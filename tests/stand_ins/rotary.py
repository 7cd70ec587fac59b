import torch

from apex._ops import rotary
from tests.stand_ins.operands import check, read, require, stand_in, write


@stand_in
def rotate(x, cosines, sines, column_cosines, column_sines, starts, image_width, token_dim, backward, output):
    require((x.shape, x.dtype) == (output.shape, output.dtype), "an output like its input")
    require((token_dim, x.dim()) in ((0, 3), (0, 4), (1, 4)), "tokens, an optional batch, heads and channels")
    require((column_cosines is not None) == (image_width > 0), "column tables exactly if there is an image width")
    width = cosines.shape[-1]
    require(width % 2 == 0 and width * (2 if image_width else 1) <= x.shape[-1], "an even width that fits a head")
    check(x.numel(), output=output)
    for first, second in ((cosines, sines), (column_cosines, column_sines)):
        if first is not None:
            require(first.dim() == 2 and first.shape[1] == width, "2-D tables of one width")
            check(first.numel(), cosines=first, sines=second)
    if starts is not None:
        require(starts.numel() > 0, "at least one sequence bound")
        check(starts.numel(), torch.int64 if starts.dtype == torch.int64 else torch.int32, starts=starts)
    tables = map(read, (cosines, sines, column_cosines, column_sines))
    write(output, rotary.portable(rotary.Spec(token_dim, backward, image_width), read(x), *tables, starts))
