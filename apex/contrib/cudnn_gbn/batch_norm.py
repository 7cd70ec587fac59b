"""`SyncBatchNorm` for the shape [N, C, H, W], over blocks of ranks."""

from torch import Tensor

from apex._ops import backend
from apex.parallel.optimized_sync_batchnorm import _BlockBatchNorm


class GroupBatchNorm2d(_BlockBatchNorm):
    """Batch norm over each `group_size` consecutive ranks. Under autocast, the input is cast to autocast's dtype."""

    def __init__(
        self,
        num_features: int,
        group_size: int,
        eps: float = 1e-05,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(
            group_size, num_features, eps=eps, momentum=momentum, affine=affine, track_running_stats=track_running_stats
        )
        self.group_size = group_size

    def get_peer_buffers(self, num_features: int) -> list[Tensor]:
        """There are none: statistics travel through torch.distributed."""
        return []

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if input.dim() != 4:
            raise ValueError(f"GroupBatchNorm2d: the input has shape {tuple(input.shape)}; pass [N, C, H, W]")
        if dtype := backend.autocast_dtype(input):
            input = input.to(dtype)
        return super().forward(input)
