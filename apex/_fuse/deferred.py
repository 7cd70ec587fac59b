"""Logits that are not computed until something other than cross-entropy needs them.

A model's own code takes its logits to its loss: it casts, scales, caps, shifts and flattens them. `Logits` follows
that in a `Recipe`, and at cross-entropy runs the fused loss. Any other operation computes the logits after all.

Each `Logits` has a real place in autograd's graph, so the hooks of FSDP and DeepSpeed fire as usual. What travels back
through those places is a `_Gradient`, which holds the gradients of the head's operands and is computed only if touched.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex import _torch
from apex._fuse.match import is_property, name_of
from apex._fuse.patterns import head
from apex._fuse.patterns.head import Recipe, Term
from apex._ops import backend

_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_OF_GRADIENTS = {"register_hook", "retain_grad", "retains_grad", "grad"}
_METADATA = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, Tensor.is_complex),
    *(Tensor.__hash__, torch.is_floating_point, torch.is_complex),
}


class Outcome:
    """What became of the logits of one call of a model."""

    def __init__(self) -> None:
        self.was_deferred = self.is_fused = self.has_returned = False
        self.read_by: str | None = None
        self.members: list[weakref.ref[Logits]] = []

    def hand_out(self) -> None:
        """From now on the caller may ask for the gradient of any logits that are left."""
        self.has_returned = True
        for reference in self.members:
            if (logits := reference()) is not None:
                logits.is_anchored = True

    def compute_all(self, reader: str | None) -> None:
        """Oldest first and all at once, so that a later change in place reaches the views and not the copies."""
        self.read_by = self.read_by or reader
        members, self.members = self.members, []
        for reference in members:
            if (logits := reference()) is not None:
                logits.compute()


class _Lazy(Tensor):
    """A tensor without memory. An operator that meets it gets its `value`."""

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        return _torch.wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def value(self) -> Tensor:
        raise NotImplementedError

    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _torch.map_only(_Lazy, lambda lazy: lazy.value(), (args, kwargs or {}))
        return op(*args, **kwargs)


class _Gradient(_Lazy):
    of_terms: dict[Term, Sequence[Tensor | None]]
    compute: Callable[[], Any]

    def value(self) -> Tensor:
        # Leaving inference mode turns autograd back on, which an operator's dispatch has turned off.
        with torch.inference_mode(False), torch.no_grad():
            return self.compute()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is not torch.ops.aten.add.Tensor or kwargs or set(map(type, args)) != {_Gradient}:
            return super().__torch_dispatch__(op, types, args, kwargs)
        first, second = args  # of two losses
        of_terms = first.of_terms | second.of_terms
        for term in first.of_terms.keys() & second.of_terms.keys():
            pairs = zip(first.of_terms[term], second.of_terms[term], strict=True)
            of_terms[term] = [a if b is None else a + b for a, b in pairs]
        return _gradient(first, of_terms, lambda: first.value() + second.value())


def _gradient(like: Tensor, of_terms: dict[Term, Any], compute: Callable[[], Any]) -> _Gradient:
    gradient = _Gradient(like.shape, like.dtype, like.device)
    gradient.of_terms, gradient.compute = of_terms, compute
    return gradient


class Logits(_Lazy):
    outcome: Outcome
    recipe: Recipe
    #: What makes it of its parents; for the head's own result, which has none, of nothing.
    function: Callable[..., Tensor]
    parents: tuple["Logits", ...]
    #: Whether something has hooked onto its place in the graph, which the gradient must then pass.
    is_anchored = False
    computed: Tensor | None = None

    def compute(self) -> Tensor:
        if self.computed is None:
            with torch.enable_grad(), _torch.without_subclass_functions():
                if self.is_anchored or not self.parents:
                    self.computed = _Compute.apply(self)
                else:
                    self.computed = self.function(*(parent.compute() for parent in self.parents))
        return self.computed

    def value(self) -> Tensor:
        """For an operator that was called from C++, below autograd."""
        self.outcome.read_by = self.outcome.read_by or "code outside Python"
        if self.computed is not None:
            return self.computed.detach()
        with torch.no_grad():
            return self.function(*(parent.value() for parent in self.parents))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        found = [leaf for leaf in _torch.leaves((args, kwargs)) if isinstance(leaf, Logits)]
        if found[0].outcome.is_fused and name_of(function) in _OF_GRADIENTS:
            return _at_their_places(function, args, kwargs, found)
        if all(logits.computed is None for logits in found):
            with _torch.without_subclass_functions():
                result = _follow(function, args, kwargs, found)
            if result is not NotImplemented:
                return result
        for logits in found:
            logits.outcome.compute_all(name_of(function))
        args, kwargs = _torch.map_only(Logits, Logits.compute, (args, kwargs))
        return function(*args, **kwargs)


def defer(outcome: Outcome, term: Term, operands: Sequence[Tensor | None], shape: Sequence[int]) -> Logits:
    """The result of a linear layer, or a bias alone. `term` has snapshots of `operands`."""
    outcome.was_deferred = True
    return _adopt(_Head.apply(term, shape, *operands), outcome, Recipe.of(term, shape), term.value(shape), ())


def _adopt(logits: Logits, outcome: Outcome, recipe: Recipe, function: Any, parents: tuple[Logits, ...]) -> Logits:
    logits.outcome, logits.recipe, logits.function, logits.parents = outcome, recipe, function, parents
    outcome.members.append(weakref.ref(logits))
    return logits


def _at_their_places(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], found: list[Logits]) -> Any:
    """The fused loss's gradient passes the deferred logits, and not what is computed of them."""
    for logits in found:
        logits.is_anchored = True
    if function is Tensor.register_hook and not _is_for_sharding(hook := (*args, *kwargs.values())[1]):
        args, kwargs = (args[0], lambda grad: hook(grad.value() if isinstance(grad, _Lazy) else grad)), {}
    with _torch.without_subclass_functions():
        return _torch.map_only(_Gradient, _Gradient.value, function(*args, **kwargs))


def _follow(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], found: list[Logits]) -> Any:
    first = found[0]
    if function in _METADATA or (is_property(function) and name_of(function) not in _PROPERTIES_WITH_VALUES):
        return function(*args, **kwargs)
    if function is Tensor.register_hook and _is_for_sharding(*args[1:], *kwargs.values()):
        first.is_anchored = True
        return function(*args, **kwargs)
    if function is functional.cross_entropy and args[0] is first and len(found) == 1:
        options = head.loss_options(first.recipe, first, *args[1:], **kwargs)
        if options is None:
            return NotImplemented
        first.outcome.is_fused = True
        return _Loss.apply(first, options, lambda logits: function(logits.to(options.dtype), *args[1:], **kwargs))
    if function is Tensor.__getitem__ and first.outcome.has_returned:
        return NotImplemented  # a few rows that the caller keeps must not hold the head's operands
    if function is Tensor.detach:
        # DeepSpeed does this inside an autograd.Function, whose result it then becomes.
        result = _adopt(_like(first), first.outcome, first.recipe, function, (first,))
        result.is_anchored = True
        return result
    if function in head.SUMS and len(args) == 2 and len(found) == 1 and not kwargs:
        other = args[args[0] is first]
        if (term := Term.of_bias(other, first)) is not None:
            found = [first, defer(first.outcome, term, (None, None, other), first.shape)]
            args = tuple(found)
    derived = head.derive(function, args, kwargs, [(logits, logits.recipe) for logits in found])
    if derived is None or not (first.requires_grad <= torch.is_grad_enabled()):
        return NotImplemented
    recipe, shape, dtype = derived
    others = args[len(found) :] if args[0] is first else args[:1]

    def again(*parents: Tensor) -> Tensor:
        return function(*((*parents, *others) if is_first else (*others, *parents)), **kwargs)

    is_first = args[0] is first
    return _adopt(_Derived.apply(again, shape, dtype, *found), first.outcome, recipe, again, tuple(found))


def _like(logits: Tensor) -> Logits:
    return Logits(logits.shape, logits.dtype, logits.device)


def _is_for_sharding(hook: Any) -> bool:
    """FSDP's hooks gather weights, and leave the gradient alone."""
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch.distributed.")


def _state_of(ctx: Any) -> Any:
    """It holds the head's operands, which must not outlive backward only because the loss does."""
    if not hasattr(ctx, "state"):
        raise RuntimeError("apex.fuse: the loss's graph has been freed; pass retain_graph=True to the first backward")
    return ctx.state if _torch.keeps_graph() else vars(ctx).pop("state")


def _through(function: Callable[..., Tensor], parents: Sequence[Logits], grad: Tensor) -> Sequence[Tensor | None]:
    """The whole gradients of `function`'s inputs."""
    inputs = [x.compute() if torch.is_grad_enabled() else x.value().detach().requires_grad_() for x in parents]
    return backend.portable_gradients(function, inputs, grad.value() if isinstance(grad, _Lazy) else grad)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Term, shape: Sequence[int], *operands: Tensor | None) -> Logits:
        ctx.state = (term, operands)
        return Logits(shape, term.dtype, term.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        term, operands = _state_of(ctx)
        if isinstance(grad, _Gradient):
            return None, None, *grad.of_terms[term]
        return None, None, *term.gradients(grad, operands, ctx.needs_input_grad[2:])


class _Derived(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, shape: Sequence[int], dtype: torch.dtype, *parents: Logits) -> Logits:
        ctx.state = (function, parents)
        return Logits(shape, dtype, parents[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        function, parents = _state_of(ctx)
        if not isinstance(grad, _Gradient):
            return None, None, None, *_through(function, parents, grad)
        grads = (
            _gradient(parent, grad.of_terms, lambda at=at: _through(function, parents, grad)[at])  # type: ignore[misc]
            for at, parent in enumerate(parents)
        )
        return None, None, None, *grads


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Logits) -> Tensor:
        return logits.value().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


class _Loss(torch.autograd.Function):
    """Keeps the fused loss's own graph, which starts at snapshots of the head's operands."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, options: head.LossOptions, unfused: Callable[[Tensor], Tensor]) -> Tensor:
        terms = [term for term, _ in logits.recipe.terms]
        with torch.set_grad_enabled(ctx.needs_input_grad[0]):
            loss = head.loss(logits.recipe, options)
        ctx.state = (logits, terms, loss, unfused)
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        logits, terms, loss, unfused = _state_of(ctx)

        def whole() -> Any:
            return _through(unfused, [logits], grad)[0]

        if not backend.backward_on_kernel(grad):
            return whole(), None, None
        leaves = [leaf for term in terms for leaf in term.operands if leaf is not None and leaf.requires_grad]
        grads = dict(
            zip(leaves, torch.autograd.grad(loss, leaves, grad, retain_graph=_torch.keeps_graph()), strict=True)
        )
        return (
            _gradient(logits, {term: [grads.get(leaf) for leaf in term.operands] for term in terms}, whole),
            None,
            None,
        )
