import torch

import apex._ops.loss_scale  # noqa: F401
from tests.stand_ins.operands import check, stand_in


@stand_in(updates=["scale", "clean_updates"])
def update_loss_scale(overflow, scale, clean_updates, skip, factor, least, greatest, window):
    check(1, torch.int32, overflow=overflow)
    check(1, torch.float32, scale=scale, skip=skip)
    check(1, torch.int64, clean_updates=clean_updates)
    value, clean = scale.item(), clean_updates.item() + 1
    if overflow:
        value, clean = max(value / factor, least), 0
    elif clean >= window:
        value, clean = min(value * factor, greatest), 0
    scale.fill_(value)
    clean_updates.fill_(clean)
    skip.fill_(value if overflow else 0)
