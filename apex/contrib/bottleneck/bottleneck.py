"""ResNet's bottleneck block. Its norms are frozen, so each is folded into the convolution before it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex.contrib.bottleneck.halo_exchangers import HaloPadder


class FrozenBatchNorm2d(nn.Module):
    """Batch norm of [N, C, H, W] with fixed statistics, weight and bias, and no eps."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, n: int) -> None:
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.empty(n))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.weight.fill_(1)
        self.bias.zero_()
        self.running_mean.zero_()
        self.running_var.fill_(1)

    def get_scale_bias(self, nhwc: bool = False) -> tuple[Tensor, Tensor]:
        """s and b of y = x · s + b, as [1, n, 1, 1], or for `nhwc` [1, 1, 1, n]."""
        scale = self.weight * self.running_var.rsqrt()
        shape = (1, 1, 1, -1) if nhwc else (1, -1, 1, 1)
        return scale.view(shape), (self.bias - self.running_mean * scale).view(shape)

    def forward(self, x: Tensor) -> Tensor:
        scale, bias = self.get_scale_bias()
        return x * scale + bias


class Bottleneck(nn.Module):
    """1×1 (with the stride), 3×3 and 1×1 convolutions beside a shortcut, each with a `FrozenBatchNorm2d`.

    With `explicit_nhwc`, activations have the shape [N, H, W, C] and weights [out, kh, kw, in]. `use_cudnn` is a hint.
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: Any = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
    ) -> None:
        super().__init__()
        if (groups, dilation) != (1, 1) or norm_func not in (None, FrozenBatchNorm2d):
            raise RuntimeError(
                f"{type(self).__name__}: groups is {groups}, dilation {dilation} and norm_func {norm_func}; only the"
                " defaults 1, 1 and None are supported"
            )
        self.stride, self.use_cudnn, self.explicit_nhwc = stride, use_cudnn, explicit_nhwc
        self.downsample: nn.Sequential | None = None
        if stride != 1 or in_channels != out_channels:
            shortcut = self._conv(in_channels, out_channels, 1, stride)
            self.downsample = nn.Sequential(shortcut, FrozenBatchNorm2d(out_channels))
        self.conv1 = self._conv(in_channels, bottleneck_channels, 1, stride)
        self.conv2 = self._conv(bottleneck_channels, bottleneck_channels, 3)
        self.conv3 = self._conv(bottleneck_channels, out_channels, 1)
        self.bn1 = FrozenBatchNorm2d(bottleneck_channels)
        self.bn2 = FrozenBatchNorm2d(bottleneck_channels)
        self.bn3 = FrozenBatchNorm2d(out_channels)
        self._folds: Tensor | None  # once cached, every norm's scales in one row and biases in another
        self.register_buffer("_folds", None, persistent=False)

    def _conv(self, inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
        conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
        nn.init.kaiming_uniform_(conv.weight, a=1)
        if self.explicit_nhwc:
            conv.weight = nn.Parameter(conv.weight.detach().permute(0, 2, 3, 1).contiguous())
        return conv

    def get_scale_bias_callable(self) -> Callable[[], None]:
        """Caches the norms' scales and biases for forward, and returns the function that refreshes them in place."""
        self._folds = self._fold_norms()
        return self._refresh_folds

    def _refresh_folds(self) -> None:
        assert self._folds is not None
        self._folds.copy_(self._fold_norms())

    def _norms(self) -> list[Any]:
        return [self.bn1, self.bn2, self.bn3, *([] if self.downsample is None else [self.downsample[1]])]

    def _fold_norms(self) -> Tensor:
        return torch.cat([torch.cat(norm.get_scale_bias(False)).flatten(1) for norm in self._norms()], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 4:
            raise ValueError(f"{type(self).__name__}: the input has shape {tuple(x.shape)}; pass a batch of images")
        if self.explicit_nhwc:
            x = x.permute(0, 3, 1, 2)
        folds = self._fold_norms() if self._folds is None else self._folds
        first, second, third, *shortcut = folds.split([len(norm.weight) for norm in self._norms()], dim=1)
        y = self._convolve(x, self.conv1, first).relu_()
        y, padding = self._pad(y, x.shape[2])
        y = self._convolve(y, self.conv2, second, padding).relu_()
        y = self._convolve(y, self.conv3, third)
        y = (y + (x if self.downsample is None else self._convolve(x, self.downsample[0], shortcut[0]))).relu_()
        return y.permute(0, 2, 3, 1) if self.explicit_nhwc else y

    def _pad(self, y: Tensor, input_height: int) -> tuple[Tensor, tuple[int, int]]:
        """The 3×3 convolution's input, and the zero padding that it still needs."""
        return y, (1, 1)

    def _convolve(self, x: Tensor, conv: Any, fold: Tensor, padding: tuple[int, int] = (0, 0)) -> Tensor:
        weight = conv.weight.permute(0, 3, 1, 2) if self.explicit_nhwc else conv.weight
        scaled = (weight * fold[0].view(-1, 1, 1, 1)).to(weight.dtype)
        return functional.conv2d(x, scaled, fold[1].to(weight.dtype), conv.stride, padding)


class SpatialBottleneck(Bottleneck):
    """A `Bottleneck` on this rank's rows of each image. The caller sums the weights' gradients over the ranks.

    `spatial_parallel_args` is (group size, rank in group, communicator, halo exchanger, method, delay flag), or None
    for whole images. The exchanger does all the communication, and the last two are hints.
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: Any = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
        spatial_parallel_args: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            bottleneck_channels,
            out_channels,
            stride,
            groups,
            dilation,
            norm_func,
            use_cudnn,
            explicit_nhwc,
        )
        self.spatial_parallel_args = (
            (1, 0, None, None, 0, False) if spatial_parallel_args is None else spatial_parallel_args
        )
        self._split()

    def _split(self) -> tuple[int, int, Any]:
        """The group's size, this rank's place, and the exchanger. Callers may replace the arguments between steps."""
        if len(self.spatial_parallel_args) == 6:
            size, place, _, exchanger, _, _ = self.spatial_parallel_args
            if size == 1 or (exchanger and (exchanger.group_size, exchanger.rank_in_group) == (size, place)):
                return size, place, exchanger
        raise ValueError(
            f"SpatialBottleneck: spatial_parallel_args is {self.spatial_parallel_args}; pass (group size, rank in"
            " group, communicator, a halo exchanger of that size and rank, method, delay flag)"
        )

    def _pad(self, y: Tensor, input_height: int) -> tuple[Tensor, tuple[int, int]]:
        size, place, exchanger = self._split()
        if size == 1:
            return super()._pad(y, input_height)
        if input_height % self.stride and place < size - 1:
            raise ValueError(
                f"SpatialBottleneck: slice {place} has {input_height} rows; all but the last need a multiple of the"
                f" stride, {self.stride}"
            )
        return HaloPadder(exchanger)(y, 1, explicit_nhwc=False, H_split=True), (0, 1)
