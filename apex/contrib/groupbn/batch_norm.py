"""`SyncBatchNorm` for the shape [N, H, W, C], over blocks of ranks."""

from torch import Tensor

from apex.parallel.optimized_sync_batchnorm import _BlockBatchNorm


class BatchNorm2d_NHWC(_BlockBatchNorm):
    """y = batch_norm(x) + z, then ReLU if `fuse_relu`, over each `bn_group` consecutive ranks.

    The last three arguments are upstream's tuning hints, which have no effect here.
    """

    def __init__(
        self,
        num_features: int,
        fuse_relu: bool = False,
        bn_group: int = 1,
        max_cta_per_sm: int = 2,
        cta_launch_margin: int = 12,
        multi_stream: bool = False,
    ) -> None:
        super().__init__(bn_group, num_features, channel_last=True, fuse_relu=fuse_relu)
        self.bn_group = bn_group

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return super().forward(x, z)
