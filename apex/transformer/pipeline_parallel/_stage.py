"""What one stage does at each step of a plan, and the one loop that runs every schedule."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from apex.transformer import parallel_state
from apex.transformer._device import current_device
from apex.transformer.pipeline_parallel._plan import Exchange, Pass, Schedule, plan
from apex.transformer.pipeline_parallel._transfer import Receive, Send, Transfer
from apex.transformer.pipeline_parallel.utils import get_kth_microbatch, unwrap_model

ForwardStep = Callable[..., tuple[Any, Any]]
ContextMaker = Callable[[], contextlib.AbstractContextManager[Any]]
Shapes = Sequence[tuple[int, ...]]


@dataclasses.dataclass
class Stage:
    """One run of a schedule on this process."""

    schedule: Schedule
    index: int
    forward_step_func: ForwardStep
    batch: Any
    chunks: list[nn.Module]
    dtype: torch.dtype | None
    grad_scaler: Any
    disable_autocast: bool
    input_shapes: Shapes = ()
    #: A second one is the encoder's output, which a decoder stage hands on as it came.
    output_shapes: Shapes = ()
    partial_checkpoints: int | None = None
    frees_outputs: bool = False

    def __post_init__(self) -> None:
        if self.schedule.microbatches < 1:
            raise RuntimeError(f"there are {self.schedule.microbatches} microbatches; raise the global batch size")
        get_kth_microbatch(self.batch, self.schedule.microbatches - 1)  # a short batch fails before any stage waits
        for module in unwrap_model(self.chunks):
            if self.schedule.stages > 1 and not hasattr(module, "set_input_tensor"):
                raise RuntimeError(f"{type(module).__name__} needs a set_input_tensor method, to take a stage's inputs")
        self._inbox: dict[Pass, list[Tensor]] = {}
        self._outbox: dict[Pass, list[Tensor]] = {}
        #: The inputs and outputs of each forward whose backward is still to come, by that backward.
        self._live: dict[Pass, tuple[list[Tensor], list[Any]]] = {}
        # A caller who has entered `no_sync` is accumulating over several runs.
        self._averages = [
            isinstance(chunk, DistributedDataParallel) and chunk.require_backward_grad_sync for chunk in self.chunks
        ]
        self._forwards_run = 0
        self._reports: list[Any] = []

    def run(
        self,
        sync_context: ContextMaker | None,
        outside: Collection[Pass],
        before: Mapping[Pass, Callable[[], object]] | None = None,
        after: Mapping[Pass, Callable[[], object]] | None = None,
    ) -> list[Any]:
        """Runs the steps within `sync_context`, but for the passes `outside` it and the calls `after` a pass."""
        is_inside = False
        with contextlib.ExitStack() as context:
            for step in plan(self.schedule)[self.index]:
                if isinstance(step, Exchange):
                    self._exchange(step)
                    continue
                if step in outside:
                    context.close()
                elif sync_context and not is_inside:
                    context.enter_context(sync_context())
                is_inside = step not in outside
                if self.schedule.interleaved:
                    parallel_state.set_virtual_pipeline_model_parallel_rank(step.chunk)
                if before and step in before:
                    before[step]()
                if step.backward:
                    self._backward(step)
                else:
                    self._forward(step)
                if after and step in after:
                    context.close()
                    is_inside = False
                    after[step]()
        return self._reports

    def _exchange(self, step: Exchange) -> None:
        dtype = self.dtype or torch.float32
        shapes = {own: self.output_shapes if own.backward else self.input_shapes for own in step.receives}
        transfer = Transfer(
            [Send(own.backward, tensor.detach().to(dtype)) for own in step.sends for tensor in self._outbox.pop(own)],
            [Receive(own.backward, shape, dtype) for own in step.receives for shape in shapes[own]],
        )
        transfer.wait()
        received = iter(transfer.received)
        for own in step.receives:
            self._inbox[own] = [next(received) for _ in shapes[own]]

    def _forward(self, step: Pass) -> None:
        chunk = self.chunks[step.chunk]
        inputs = [tensor.requires_grad_() for tensor in self._inbox.pop(step, [])]
        if set_input_tensor := getattr(unwrap_model(chunk), "set_input_tensor", None):
            set_input_tensor(list(inputs) if inputs else [None])
        arguments = [get_kth_microbatch(self.batch, step.microbatch), chunk]
        if self.partial_checkpoints is not None:
            arguments.append(self._forwards_run % (self.schedule.warmup(self.index) + 1) >= self.partial_checkpoints)
        self._forwards_run += 1

        with self._autocast(), _without_averaging(chunk):
            output, loss_func = self.forward_step_func(*arguments)
            if self.schedule.neighbour(self.index, step, downstream=True):
                outputs = self._outbox[step] = self._to_send(output, inputs)
            else:
                loss, report = loss_func(output)
                self._reports.append(report)
                outputs = [loss]
        if not self.schedule.forward_only:
            self._live[step._replace(backward=True)] = inputs, [self._to_keep(each, step) for each in outputs]

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.disable_autocast or self.dtype not in (torch.float16, torch.bfloat16):
            return contextlib.nullcontext()
        return torch.autocast(current_device().type, self.dtype)

    def _to_send(self, output: Any, inputs: list[Tensor]) -> list[Tensor]:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if found != self.output_shapes[0]:
            raise RuntimeError(
                f"stage {self.index} returned {found}, but the next stage expects a tensor of shape"
                f" {self.output_shapes[0]}; correct tensor_shape or the model"
            )
        return [output, inputs[-1]] if len(self.output_shapes) == 2 else [output]

    def _to_keep(self, output: Tensor, step: Pass) -> Tensor | GradientEdge | None:
        """What backward starts from. An edge of the graph does not hold the output's memory."""
        if step not in self._outbox:
            return output
        if not output.requires_grad:  # as on a frozen first stage
            return None
        ddp_needs_it = getattr(self.chunks[step.chunk], "find_unused_parameters", False)
        return get_gradient_edge(output) if self.frees_outputs and not ddp_needs_it else output

    def _backward(self, step: Pass) -> None:
        inputs, outputs = self._live.pop(step)
        if self._averages[step.chunk] and step.microbatch == self.schedule.microbatches - 1:
            _average_in_next_backward(self.chunks[step.chunk], outputs)
        grads = self._inbox.pop(step, None)
        if grads is None:
            loss = outputs[0] / self.schedule.microbatches
            (loss if self.grad_scaler is None else self.grad_scaler.scale(loss)).backward()
        elif roots := [(output, grad) for output, grad in zip(outputs, grads, strict=True) if output is not None]:
            torch.autograd.backward([output for output, _ in roots], [grad for _, grad in roots])
        if inputs:
            self._outbox[step] = [torch.zeros_like(each) if each.grad is None else each.grad for each in inputs]


# torch's DDP decides in forward whether to average, and then does so in whichever backward comes next: in a pipeline,
# that of an earlier microbatch. So no forward decides, and the last backward is armed by hand, as torch's own
# pipelining does it.


def _without_averaging(chunk: nn.Module) -> contextlib.AbstractContextManager[Any]:
    return chunk.no_sync() if isinstance(chunk, DistributedDataParallel) else contextlib.nullcontext()


def _average_in_next_backward(chunk: Any, outputs: list[Any]) -> None:
    chunk.reducer.prepare_for_backward([output for output in outputs if isinstance(output, Tensor)])
    chunk.require_forward_param_sync = True  # the next forward broadcasts the buffers
