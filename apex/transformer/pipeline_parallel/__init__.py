"""Pipeline parallelism: each stage holds some of the layers, and microbatches flow through them."""

from apex.transformer.pipeline_parallel import p2p_communication, utils
from apex.transformer.pipeline_parallel.schedules import get_forward_backward_func
from apex.transformer.pipeline_parallel.schedules.common import build_model

__all__ = ["build_model", "get_forward_backward_func", "p2p_communication", "utils"]
