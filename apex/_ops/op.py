"""How an op is declared: `kernel` for each native operator, and one `Op` for the differentiable whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from apex import _torch
from apex._ops import backend

#: What a forward pass keeps for the backward pass: tensors, or None.
Saved = Sequence[Any]
#: One for each tensor of an op.
Gradients = Sequence[Tensor | None]

_library = torch.library.Library("apex", "FRAGMENT")

#: The operators that `kernel` has declared, by name.
KERNELS: dict[str, Any] = {}


def define(schema: str) -> Any:
    """An operator of the native library that neither autograd nor the compiler ever sees."""
    return getattr(torch.ops.apex, _library.define(schema)).default


def kernel(schema: str) -> Any:
    """A native operator that fills tensors which Python has allocated. So its fake form has nothing to do."""
    name = schema.partition("(")[0]
    KERNELS[name] = define(schema)
    _library.impl(name, lambda *args: None, "Meta")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return KERNELS[name]


def opaque(schema: str, body: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator in Python that torch.compile calls as a whole. `fake` allocates what `body` returns."""
    operator, name = define(schema), schema.partition("(")[0]
    _library.impl(name, body, "CompositeExplicitAutograd")
    _library.impl(name, fake, "Meta")
    return operator


class Op:
    """A differentiable op, called as ``op(spec, *tensors)``. The spec is a NamedTuple of options, or None.

    Args:
        name: of its autograd node.
        portable: ``(spec, *tensors) -> output`` in torch's operators, for whatever the passes do not serve.
            An op that communicates has None, since every rank must send the same messages.
        forward: ``(spec, *tensors) -> output, saved``. It knows nothing of autograd, so passes can be chained.
        backward: ``(spec, saved, wanted, grad) -> gradients``, where `wanted` says which tensors need one.
        portable_backward: `backward` for ``create_graph`` and batched gradients. By default autograd differentiates
            `portable`, for which `saved` must begin with the op's tensors.
        why_not: ``(spec, *tensors) -> str | None``, why the passes do not serve a call. By default it is
            `backend.why_not_kernels` of the tensors.
        autocast: ``(*tensors) -> tensors``, such as `backend.cast_like_linear`. By default autocast changes nothing.
        has_many_outputs: the output is a tuple. Backward takes a gradient for each, which is None for an unused one.
    """

    def __init__(
        self,
        name: str,
        *,
        portable: Callable[..., Any] | None,
        forward: Callable[..., tuple[Any, Saved]],
        backward: Callable[..., Gradients],
        portable_backward: Callable[..., Gradients] | None = None,
        why_not: Callable[..., str | None] | None = None,
        autocast: Callable[..., Sequence[Any]] | None = None,
        has_many_outputs: bool = False,
    ) -> None:
        self.forward, self.backward = forward, backward
        self.portable_backward = portable_backward or self._differentiate_portable
        self.why_not = why_not or _why_not_kernels
        self.autocast = autocast

        def record(ctx: Any, *arguments: Any) -> Any:
            output, saved = forward(*arguments)
            ctx.spec = arguments[0]
            ctx.save_for_backward(*saved)
            if has_many_outputs and not torch.compiler.is_compiling():
                ctx.set_materialize_grads(False)
            return output

        def backward_of_one(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            form = backward if backend.backward_on_kernel(grad) else self.portable_backward
            return None, *form(ctx.spec, ctx.saved_tensors, ctx.needs_input_grad[1:], grad)

        def backward_of_many(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            form = backward
            for grad in grads:
                if grad is not None and not backend.backward_on_kernel(grad):
                    form = self.portable_backward
            return None, *form(ctx.spec, ctx.saved_tensors, ctx.needs_input_grad[1:], *grads)

        #: The body of `forward` for a public ``autograd.Function`` with arguments of its own. See `gradients`.
        self.record = record
        methods = {"forward": record, "backward": backward_of_many if has_many_outputs else backward_of_one}
        function: Any = type(name, (torch.autograd.Function,), {k: staticmethod(f) for k, f in methods.items()})
        self._function = function
        self.portable = portable or function.apply
        self._quick_apply = _torch.quick_apply(self._function)

    # These two run at every call, so they pass their arguments on unopened, and neither calls the other.
    def __call__(self, *arguments: Any) -> Any:
        if self.autocast is not None:
            arguments = (arguments[0], *self.autocast(*arguments[1:]))
        if self.why_not(*arguments) is not None:
            return self.portable(*arguments)
        if not torch.is_grad_enabled():
            return self.forward(*arguments)[0]
        return self._function.apply(*arguments) if is_dynamo_compiling() else self._quick_apply(*arguments)

    def apply(self, *arguments: Any) -> Any:
        """For a caller that has seen to autocast, and knows that the passes serve these tensors."""
        if not torch.is_grad_enabled():
            return self.forward(*arguments)[0]
        return self._function.apply(*arguments) if is_dynamo_compiling() else self._quick_apply(*arguments)

    def gradients(self, ctx: Any, wanted: Sequence[bool], grad: Tensor) -> Gradients:
        """The body of `backward` for a Function whose `forward` called `record`."""
        form = self.backward if backend.backward_on_kernel(grad) else self.portable_backward
        return form(ctx.spec, ctx.saved_tensors, wanted, grad)

    def _differentiate_portable(self, spec: Any, saved: Saved, wanted: Sequence[bool], grad: Tensor) -> Gradients:
        with backend.without_autocast(saved[0]):  # forward's casts came before the node
            return backend.portable_gradients(
                lambda *tensors: self.portable(spec, *tensors), saved[: len(wanted)], grad
            )


def why_not_function(spec: Any, *tensors: Any) -> str | None:
    """`why_not` for passes that are worth running on any device, and see to the kernels themselves."""
    return backend.why_not_function(*tensors)


def _why_not_kernels(spec: Any, *tensors: Any) -> str | None:
    return backend.why_not_kernels(*tensors)
