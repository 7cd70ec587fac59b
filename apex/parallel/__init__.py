"""Data-parallel training. As upstream, the LARC class is `apex.parallel.LARC.LARC`."""

import torch

from apex.parallel import LARC
from apex.parallel.distributed import DistributedDataParallel, Reducer
from apex.parallel.optimized_sync_batchnorm import SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group

#: None where torch is built without torch.distributed.
ReduceOp = getattr(torch.distributed, "ReduceOp", None)

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "ReduceOp",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]
