"""Data parallelism: each rank holds the whole model, and gradients are averaged over the default process group."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex._ops import collectives
from apex._step import bucketer
from apex.parallel import _groups
from apex.parallel._backward import BackwardReducer, Options
from apex.parallel._buckets import into_buckets, receive

__all__ = ["DistributedDataParallel", "Reducer", "flat_dist_call"]


class DistributedDataParallel(nn.Module):
    """Gives every rank the parameters of rank 0, and averages their gradients during each backward.

    Buffers stay local, and inputs are not moved.

    Args:
        message_size: the least number of elements in a message.
        delay_allreduce: sends nothing until backward ends.
        retain_allreduce_buffers: makes the gradients views of the flat tensors in `allreduce_buffers`.
        allreduce_always_fp32: sums 16-bit gradients in fp32.
        gradient_average: if false, the sum is not multiplied by `gradient_predivide_factor` / world size.
        gradient_predivide_factor: divides each gradient before the sum.
        allreduce_trigger_params, num_allreduce_streams, allreduce_communicators, gradient_average_split_factor, prof:
            upstream's tuning hints, which have no effect here.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: None = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
    ) -> None:
        super().__init__()
        name = "DistributedDataParallel"
        if not isinstance(module, nn.Module):
            raise TypeError(f"{name}: the module is a {type(module).__name__}; pass a torch.nn.Module")
        if shared_param is not None:
            raise ValueError(f"{name}: shared_param is {shared_param!r}; leave it out, as shared weights just work")
        if not isinstance(message_size, int | float):
            raise TypeError(f"{name}: message_size is {message_size!r}; give a number (there is no device_ids)")
        if not 0 < gradient_predivide_factor < math.inf:
            raise ValueError(f"{name}: gradient_predivide_factor is {gradient_predivide_factor}; give a number above 0")
        _copy_from_first_rank(name, module)
        self.module = module
        self._reducer = BackwardReducer(
            Options(
                message_size,
                overlap=not delay_allreduce,
                as_views=retain_allreduce_buffers,
                in_fp32=allreduce_always_fp32,
                average=gradient_average,
                predivide=gradient_predivide_factor,
            )
        )
        self._reducer.watch(list(module.parameters()))
        for layer in module.modules():
            if isinstance(layer, nn.SyncBatchNorm):  # apex's own says so itself
                bucketer.mark_busy(layer.process_group)

    @property
    def allreduce_buffers(self) -> list[Tensor]:
        """With `retain_allreduce_buffers`, the flat tensors that hold the last backward's gradients."""
        return self._reducer.flat_grads

    @property
    def require_backward_grad_sync(self) -> bool:
        """As on torch's class: whether the next backward averages."""
        return self._reducer.options.enabled

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, averages: bool) -> None:
        self._reducer.options.enabled = bool(averages)

    def enable_allreduce(self) -> None:
        """The next backward averages all that has accumulated."""
        self._reducer.options.enabled = True

    def disable_allreduce(self) -> None:
        """Gradients accumulate locally until `enable_allreduce`."""
        self._reducer.options.enabled = False

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        output = self.module(*inputs, **kwargs)
        if torch.is_grad_enabled():
            (torch.compiler.disable(self._expect) if torch.compiler.is_compiling() else self._expect)(output)
        return output

    def _expect(self, output: Any) -> None:
        params = list(self.module.parameters())
        self._reducer.watch(params)
        if any(param.requires_grad for param in params):
            self._reducer.watch_output(output)


class Reducer:
    """Averages over ranks when `reduce` is called, and at no other time.

    Given a module, it copies the parameters of rank 0 now, and later averages their gradients. Given tensors, nested
    in any way, it averages those in place.
    """

    def __init__(self, module_or_grads_list: Any) -> None:
        self.module: nn.Module | None = None
        self.grads: list[Tensor] = []
        if isinstance(module_or_grads_list, nn.Module):
            self.module = module_or_grads_list
            _copy_from_first_rank("Reducer", self.module)
        else:
            self.grads = list(_tensors_in(module_or_grads_list))

    def reduce(self) -> None:
        world = _groups.world_size("Reducer")
        if self.module is None:
            flat_dist_call(self.grads, dist.all_reduce)
            return
        buckets = into_buckets((param for param in self.module.parameters() if param.requires_grad), math.inf)
        for bucket in buckets:
            bucket.send(1.0)
        receive(buckets, 1 / world)


def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Runs `call(flat, *extra_args)` on the tensors of each dtype and device joined, and copies the result back.

    If `call` is `torch.distributed.all_reduce`, the result is also divided by the world size.
    """
    world = _groups.world_size("flat_dist_call")
    averages, tensors = call is dist.all_reduce, list(tensors)
    for tensor in tensors:
        if averages and not (tensor.is_floating_point() or tensor.is_complex()):
            raise TypeError(f"flat_dist_call: a tensor of {tensor.dtype} cannot hold an average; make it a float")

    def change(flat: Tensor) -> None:
        call(flat, *(extra_args or ()))
        if averages:
            flat /= world

    collectives.on_flattened(tensors, change)


def _copy_from_first_rank(owner: str, module: nn.Module) -> None:
    _groups.world_size(owner)
    for name, param in module.named_parameters():
        if param.requires_grad and not param.is_floating_point():
            raise TypeError(f"{owner}: {name} is {param.dtype}; use torch.nn.parallel.DistributedDataParallel for it")
    collectives.copy_from_first_rank(owner, list(module.parameters()), dist.group.WORLD)


def _tensors_in(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, Iterable) and not isinstance(nested, str):
        for item in nested.values() if isinstance(nested, Mapping) else nested:
            yield from _tensors_in(item)
    elif nested is not None:
        raise TypeError(f"Reducer: found a {type(nested).__name__}; pass a module, or tensors in lists")
