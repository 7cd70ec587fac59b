"""`apex.fuse(model, graphs=True)`: a model's forward and backward, as one autograd node in someone else's loop."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from apex import _torch
from apex._graphs import chooser, gradients, pool, trees
from apex._graphs.chooser import Call
from apex._graphs.recorder import Action, Recorder, Recording
from apex._graphs.refusal import Refusal
from apex._graphs.watch import Findings, Watch

_GRAPHS, _BASE = "_apex_graphs", "_apex_without_graphs"
#: Their hooks only compute. Another's may log or count, which would stop under a graph.
_KNOWN_HOOKS = ("torch", "transformers", "peft", "apex")


def enable(model: nn.Module) -> None:
    """Gives the model a subclass of its class, of the same name, whose training calls replay graphs.

    So too the models of transformers inside it, which TRL and Lightning call directly. The outermost call counts.
    """
    disable(model)
    for module in model.modules():
        if module is model or isinstance(getattr(type(module), "base_model_prefix", None), str):
            _swap_class(module)


def disable(model: nn.Module) -> None:
    for module in model.modules():
        if _BASE in vars(type(module)):
            module.__class__ = class_without_graphs(type(module))
        if graphs := vars(module).pop(_GRAPHS, None):
            graphs.forget()


def class_without_graphs(kind: type) -> Any:
    return vars(kind).get(_BASE, kind)


def blank(make: Callable[..., nn.Module], args: tuple[Any, ...]) -> nn.Module:
    """Pickles of models with graphs name this function, so it must keep its name and place."""
    model = make(*args)
    _swap_class(model)
    return model


def _swap_class(module: Any) -> None:
    module.__class__ = _with_graphs(module.__class__)


@functools.cache
def _with_graphs(base: Any) -> type:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not chooser.may_capture():
            return base.forward(self, *args, **kwargs)
        return _graphs_of(self).call(functools.partial(base.forward, self), args, kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        kind, graphs = type(self), vars(self).pop(_GRAPHS, None)
        self.__class__ = base
        try:
            make, args, *state = self.__reduce_ex__(protocol)
        finally:
            self.__class__ = kind
            if graphs:
                vars(self)[_GRAPHS] = graphs
        return blank, (_create, args) if getattr(make, "__name__", "") == "__newobj__" else (make, args), *state

    # Trainer and generate read it. accelerate would follow a `__wrapped__` back to the function without graphs.
    forward.__signature__ = inspect.signature(base.forward)  # type: ignore[attr-defined]
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {"forward": forward, "__reduce_ex__": reduce}
    return type(base.__name__, (base,), {**names, **methods, _BASE: base})


def _create(kind: type, *args: Any) -> Any:
    """pickle lets `copyreg.__newobj__` make only the class of the object that is saved."""
    return kind.__new__(kind, *args)


def _graphs_of(model: nn.Module) -> "_ModelGraphs":
    graphs = vars(model).get(_GRAPHS)
    if graphs is None or graphs.model is not model:  # DataParallel's replicas start with the original's attributes
        graphs = vars(model)[_GRAPHS] = _ModelGraphs(model)
    return graphs


class _Backward(NamedTuple):
    #: Where the graph reads the gradients of the results, by their numbers.
    seeds: dict[int, Tensor]
    actions: list[Action]
    #: By a leaf's place among the inputs and the parameters.
    grads: dict[int, gradients.Gradient]
    #: By result.
    is_differentiable: list[bool]
    parameters: list[Tensor]


class _ModelGraphs(chooser.Chooser):
    needs_logs = True  # as for the auxiliary losses of a mixture of experts

    def __init__(self, model: nn.Module) -> None:
        super().__init__(f"apex.fuse(graphs=True): {type(model).__name__}")
        self.model = model
        #: The replay whose backward is still to come. Until then the pool holds its activations.
        self._pending: Callable[[], _Pass | None] = lambda: None

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_busy = getattr(self._pending(), "recording", None) is not None
        if self.model.training and torch.is_grad_enabled() and not is_busy and _saves_plainly():
            return self.run(function, args, kwargs)
        self.make_room()
        with chooser.without_inner_graphs():
            return function(*args, **kwargs)

    def watch(self, watch: Watch, call: Call) -> Any:
        self.members.add(self.model)
        result = watch.run(call.function, call.args, call.kwargs)
        for module in self.members.of_kind(nn.Module):
            if module is not self.model and not all(map(_is_known, _torch.all_hooks(module))):
                cure = "remove it, or use apex.capture if it only computes"
                watch.refuse(Refusal(f"a {type(module).__name__} has a hook, which a replay would not call; {cure}"))
        if watch.findings.refusal:
            return result
        _, outputs = trees.describe(result)
        note = watch.findings.differentiated.add
        taps = [_tapped(each, functools.partial(note, number)) for number, each in enumerate(outputs)]
        return trees.substitute(result, outputs, taps)

    def is_complete(self, findings: Findings) -> bool:
        return bool(findings.differentiated)

    def record(self, recorder: Recorder, call: Call) -> None:
        recording, numbers = recorder.recording, sorted(recorder.findings.differentiated)
        parameters = [each for each in recorder.parameters if each.requires_grad]
        with recorder.capturing():
            outputs = recorder.keep_result(call.function(*call.args, **call.kwargs))
            forward, recording.actions = recording.actions, []
            is_differentiable = [each.requires_grad for each in outputs]
            roots = [outputs[number] for number in numbers]
            del outputs  # the backward may use their memory
            seeds = list(map(torch.empty_like, roots))
            with recorder.between_graphs():
                places = dict(zip(numbers, map(recorder.pool.alias, seeds), strict=True))
            with torch.autocast(recorder.device_type, enabled=False):
                delivery = recorder.take_backward(lambda: torch.autograd.backward(roots, seeds))
        order = {id(each): place for place, each in enumerate(parameters, len(call.inputs))}
        leaves = (leaf if isinstance(leaf, int) else order[id(leaf)] for leaf in delivery.leaves)
        grads = dict(zip(leaves, delivery.gradients, strict=True))
        recording.extra = _Backward(places, recording.actions, grads, is_differentiable, parameters)
        recording.actions = forward

    def replay(self, recording: Recording, call: Call) -> Any:
        assert self._pool is not None
        this = _Pass(self, recording, call, self._pool.device)
        for action in recording.actions:
            action()
        self._pending = weakref.ref(this)
        outputs = _Replayed.apply(this, *call.inputs, *recording.extra.parameters)
        return trees.substitute(recording.result, recording.outputs, list(outputs))


class _Pass:
    """One replayed forward, and how to get its gradients."""

    def __init__(self, graphs: _ModelGraphs, recording: Recording, call: Call, device: torch.device) -> None:
        self.graphs, self.call, self.parameters = graphs, call, recording.extra.parameters
        #: None after the backward, so that a loss which is kept does not keep the pool.
        self.recording: Recording | None = recording
        self.generator = pool.Pool.generator(device)
        self.start = self.generator.get_state()
        kind = device.type
        self.autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

    def gradients(self, seeds: dict[int, Tensor]) -> Sequence[Tensor | None]:
        """For the inputs, then the parameters."""
        leaves = [*self.call.inputs, *self.parameters]
        recording, self.recording = self.recording, None
        if not seeds:
            return [None] * len(leaves)
        if recording is None or torch.is_grad_enabled():
            return self._recompute(seeds)
        backward: _Backward = recording.extra
        if seeds.keys() != backward.seeds.keys():
            self.graphs.forget()
            return self._recompute(seeds)
        for number, seed in backward.seeds.items():
            seed.copy_(seeds[number])
        for action in backward.actions:
            action()
        grads: list[Tensor | None] = [None] * len(leaves)
        for place, gradient in backward.grads.items():
            grads[place] = self.graphs.loans.lend(leaves[place], gradient)
        return grads

    def _recompute(self, seeds: dict[int, Tensor]) -> Sequence[Tensor | None]:
        """For a second backward, a differentiable one, or one through other results: the forward runs again."""
        call, parameters, create_graph = self.call, self.parameters, torch.is_grad_enabled()
        with contextlib.ExitStack() as stack:
            stack.enter_context(chooser.without_inner_graphs())
            stack.enter_context(torch.enable_grad())
            stack.callback(self.generator.set_state, self.generator.get_state())
            self.generator.set_state(self.start)
            for buffer in self.graphs.model.buffers():  # running statistics have had their update
                stack.callback(buffer.data.copy_, buffer.detach().clone())
            if create_graph:
                inputs = [each.view_as(each) for each in call.inputs]
            else:
                inputs = [each.detach().requires_grad_(each.requires_grad) for each in call.inputs]
                stack.enter_context(gradients.stand_ins(parameters))
            args, kwargs = trees.substitute((call.args, call.kwargs), call.inputs, inputs)
            with self.autocast:
                _, outputs = trees.describe(trees.computed(call.function(*args, **kwargs)))
            roots, leaves = [outputs[number] for number in seeds], [*inputs, *parameters]
            if not create_graph:
                torch.autograd.backward(roots, list(seeds.values()))
                return [leaf.grad for leaf in leaves]
            wanted = [leaf for leaf in leaves if leaf.requires_grad]
            grads = iter(torch.autograd.grad(roots, wanted, list(seeds.values()), create_graph=True, allow_unused=True))
            return [next(grads) if leaf.requires_grad else None for leaf in leaves]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, this: _Pass, *leaves: Tensor) -> tuple[Tensor, ...]:
        assert this.recording is not None
        ctx.this = this
        ctx.set_materialize_grads(False)
        outputs = tuple(output.clone() for output in this.recording.outputs)
        flags = this.recording.extra.is_differentiable
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, flags, strict=True) if not flag))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.this.gradients({number: grad for number, grad in enumerate(grads) if grad is not None})


def _tapped(tensor: Tensor, note: Callable[[], None]) -> Tensor:
    """A copy that tells when a gradient comes through it, rather than through another result."""
    if not tensor.requires_grad:
        return tensor
    copy = tensor.clone()  # a view would lose the hook if it were changed in place
    copy.register_hook(lambda grad: None if grad is None else note())
    return copy


def _is_known(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").partition(".")[0] in _KNOWN_HOOKS


def _saves_plainly() -> bool:
    """False where the whole model is checkpointed or offloaded: such hooks would miss a graph's activations."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("apex"):
            return True
    except RuntimeError:
        return False
