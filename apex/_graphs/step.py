"""`apex.capture`: a whole training step."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from apex._graphs import chooser, gradients, trees
from apex._graphs.chooser import Call
from apex._graphs.recorder import Action, Delivery, Recorder, Recording
from apex._graphs.refusal import Refusal
from apex._graphs.watch import Watch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def capture(train_step: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Returns a function that does what `train_step` does, by replaying CUDA graphs.

    `train_step` takes tensors on the GPU, runs forward, backward and the optimizer, and returns tensors. Its first
    calls run as they are, and count as steps. Later ones do not run its Python, so side effects such as printing do
    not happen; optimizers, schedulers and loss scalers are still called. What cannot be captured gives one warning
    and goes on running as it is, and so does everything, silently, without a GPU.
    """
    if isinstance(train_step, nn.Module):
        raise TypeError(
            f"apex.capture takes a function that runs a whole step, not a {type(train_step).__name__};"
            " for a model, use apex.fuse(model, graphs=True)"
        )
    if not callable(train_step):
        raise TypeError(f"apex.capture takes a function, not a {type(train_step).__name__}; pass it without calling it")
    graphs = _StepGraphs(f"apex.capture: {getattr(train_step, '__name__', 'the step')}")

    @functools.wraps(train_step, updated=())
    def step(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return graphs.run(train_step, args, kwargs) if chooser.may_capture() else train_step(*args, **kwargs)

    return step


class _StepGraphs(chooser.Chooser):
    def watch(self, watch: Watch, call: Call) -> Any:
        result = watch.run(call.function, call.args, call.kwargs)
        found: list[Any] = []
        trees.convert(result, found.append, (Tensor, float))
        if any(type(each).__module__ == "apex.parallel.distributed" for each in self.members.of_kind(nn.Module)):
            cure = "use torch.nn.parallel.DistributedDataParallel, or apex.fuse(model, graphs=True)"
            watch.refuse(Refusal(f"apex.parallel.DistributedDataParallel steers each backward from Python; {cure}"))
        elif any(isinstance(value, float) for value in found):
            watch.refuse(Refusal("it returns a Python float, which a replay would repeat; return tensors"))
        elif not watch.findings.has_backward and any(tensor.requires_grad for tensor in found):
            cure = "call `backward` in the step and outside compiled code, or detach it, or use apex.fuse(graphs=True)"
            watch.refuse(Refusal(f"it returns a tensor that is yet to be differentiated; {cure}"))
        return result

    def record(self, recorder: Recorder, call: Call) -> None:
        inputs: list[Tensor] = []
        recorder.recording.extra = inputs
        recorder.deliver = functools.partial(_delivering, self.loans, inputs)
        with recorder.capturing():
            recorder.keep_result(call.function(*call.args, **call.kwargs))

    def replay(self, recording: Recording, call: Call) -> Any:
        recording.extra[:] = call.inputs
        try:
            for action in recording.actions:
                action()
        finally:
            recording.extra.clear()
        with gradients.borrowed(recording.read_grads):
            copies = [output.clone() for output in recording.outputs]
        return trees.substitute(recording.result, recording.outputs, copies)


def _delivering(loans: gradients.Loans, inputs: list[Tensor], delivery: Delivery) -> Action:
    def deliver() -> None:
        leaves = [inputs[leaf] if isinstance(leaf, int) else leaf for leaf in delivery.leaves]
        with torch.enable_grad():
            root = gradients.Emit.apply(lambda: list(map(loans.lend, leaves, delivery.gradients)), *leaves)
        root.backward(root)

    return deliver
