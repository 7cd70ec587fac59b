"""The way from a language model's head to its loss, as far as one linear cross-entropy can follow it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex._fuse import guards
from apex._ops import backend, head_rows, linear_cross_entropy

SUMS = {Tensor.add, torch.add}
_PRODUCTS = {Tensor.mul, torch.mul}
_QUOTIENTS = {Tensor.div, torch.div, Tensor.true_divide}
_CASTS = {Tensor.to, Tensor.float, Tensor.contiguous, Tensor.type_as, Tensor.clone}
_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}
_TRANSPOSES = {Tensor.transpose, Tensor.permute, torch.transpose, torch.permute}


class Term:
    """hidden·weightᵀ + bias, or a bias alone. Its operands are leaves of their own, which stand for the real ones."""

    def __init__(self, operands: Sequence[Tensor | None], dtype: torch.dtype, copies: bool) -> None:
        """With `copies`, the parameters may be freed or changed before the logits are needed."""
        self.operands: list[Any] = [
            x if x is None else (x.detach().clone() if copies and at else x.detach()).requires_grad_(x.requires_grad)
            for at, x in enumerate(operands)
        ]
        self.dtype, self.device = dtype, next(x.device for x in operands if x is not None)
        self._versions = guards.versions(self.operands)

    @staticmethod
    def of_bias(bias: Any, logits: Tensor) -> "Term | None":
        is_bias = isinstance(bias, Tensor) and backend.takes_function(bias) and bias.is_floating_point()
        if not is_bias or not 0 < bias.dim() <= logits.dim() or not bias.numel() == bias.shape[-1] == logits.shape[-1]:
            return None
        return Term((None, None, bias), bias.dtype, True) if bias.device == logits.device else None

    def checked(self) -> list[Any]:
        if guards.versions(self.operands) != self._versions:
            raise RuntimeError(
                "apex.fuse: the head's input or weight was changed in place before its logits were used; "
                "call apex.fuse(model, keep_logits=True)"
            )
        return self.operands

    def value(self, shape: Sequence[int]) -> Callable[[], Tensor]:
        def compute() -> Tensor:
            operands: list[Any] = [x if x is None else x.to(self.dtype) for x in self.checked()]
            hidden, weight, bias = operands
            with backend.without_autocast(bias if hidden is None else hidden):
                return bias.expand(shape) if hidden is None else functional.linear(hidden, weight, bias)

        return compute

    def gradients(self, grad: Tensor, real: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor | None]:
        """Given the whole gradient. A double backward needs the `real` operands, for their places in the graph."""
        hidden, weight, bias = real if torch.is_grad_enabled() else self.checked()
        rows = grad.reshape(-1, grad.shape[-1])
        with backend.without_autocast(grad):
            return [
                grad.matmul(weight.to(grad.dtype)) if wanted[0] else None,
                rows.t().mm(hidden.reshape(-1, hidden.shape[-1]).to(grad.dtype)) if wanted[1] else None,
                rows.sum(0).view(bias.shape) if wanted[2] else None,
            ]


class Recipe(NamedTuple):
    """The logits are `scale` times the weighted sum of `terms`; or, once capped, `cap` times the tanh of that."""

    terms: tuple[tuple[Term, float], ...]
    row_count: int  # of the rows that the head made
    scale: float = 1.0
    cap: float | None = None
    #: Which of the head's rows each position holds, with one entry along the classes. None if all, in their order.
    rows: Tensor | None = None
    class_dim: int = -1

    @staticmethod
    def of(term: Term, shape: Sequence[int]) -> "Recipe":
        return Recipe(((term, 1.0),), torch.Size(shape[:-1]).numel())

    def rows_of(self, logits: Tensor) -> Tensor:
        if self.rows is not None:
            return self.rows
        return torch.arange(self.row_count, device=logits.device).view(*logits.shape[:-1], 1)


Derived = tuple[Recipe, Sequence[int], torch.dtype]


def derive(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], known: list[tuple[Tensor, Recipe]]
) -> Derived | None:
    """The recipe, shape and dtype of a call's result, if it has a recipe. `known` are its arguments that have one."""
    x, recipe = known[0]
    if len(known) > 1:
        return _sum(*known) if function in SUMS and len(known) == len(args) == 2 and not kwargs else None
    if (function in _PRODUCTS or function in _QUOTIENTS) and len(args) == 2 and not kwargs:
        factor = args[1] if args[0] is x else args[0]
        if type(factor) not in (int, float) or factor <= 0 or (function in _QUOTIENTS and args[0] is not x):
            return None
        factor = 1 / factor if function in _QUOTIENTS else factor
        scaled = (
            recipe._replace(scale=recipe.scale * factor)
            if recipe.cap is None
            else recipe._replace(cap=recipe.cap * factor)
        )
        return scaled, x.shape, x.dtype
    if not args or args[0] is not x:
        return None
    if function in (Tensor.tanh, torch.tanh) and recipe.cap is None and not kwargs:
        return recipe._replace(cap=1.0), x.shape, x.dtype
    if function in _CASTS:
        empty = function(torch.empty([0] * x.dim(), dtype=x.dtype, device=x.device), *args[1:], **kwargs)
        return (recipe, x.shape, empty.dtype) if empty.device == x.device and empty.is_floating_point() else None
    if recipe.class_dim != -1:
        return None
    if function is Tensor.__getitem__:
        return _index(x, recipe, args[1] if isinstance(args[1], tuple) else (args[1],))
    if function in _RESHAPES or function in _TRANSPOSES:
        # With strides that tell the classes from the rows.
        shaped = function(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args[1:], **kwargs)
        if function in _TRANSPOSES and x.shape[-1] > 1:
            dim = next(dim for dim in range(x.dim()) if shaped.stride(dim) == 1 and shaped.shape[dim] > 1)
            rows = function(recipe.rows_of(x), *args[1:], **kwargs)
            return recipe._replace(rows=rows, class_dim=dim if dim < x.dim() - 1 else -1), shaped.shape, x.dtype
        if function in _RESHAPES and shaped.shape[-1:] == x.shape[-1:] and shaped.dtype == x.dtype:
            rows = None if recipe.rows is None else recipe.rows.reshape(*shaped.shape[:-1], 1)
            return recipe._replace(rows=rows), shaped.shape, x.dtype
    return None


def _sum(first: tuple[Tensor, Recipe], second: tuple[Tensor, Recipe]) -> Derived | None:
    (a, of_a), (b, of_b) = first, second
    if a.shape != b.shape or any(recipe.cap is not None or recipe.rows is not None for recipe in (of_a, of_b)):
        return None
    terms = (*of_a.terms, *((term, factor * of_b.scale / of_a.scale) for term, factor in of_b.terms))
    if len({id(term) for term, _ in terms}) < len(terms):
        return None
    return of_a._replace(terms=terms), a.shape, torch.promote_types(a.dtype, b.dtype)


def _index(x: Tensor, recipe: Recipe, index: tuple[Any, ...]) -> Derived | None:
    """Slices and masks take no row twice."""
    covered = 0
    for part in index or [None]:
        if isinstance(part, Tensor) and part.dtype == torch.bool:
            covered += part.dim()
        elif isinstance(part, (slice, int)):
            covered += 1
        elif part is not ...:
            return None
    last = next(part for part in reversed(index) if part is not ... or covered < x.dim())
    reaches_classes = covered == x.dim() or any(part is ... for part in index)
    if reaches_classes and not (last is ... or (isinstance(last, slice) and last == slice(None))):
        return None
    rows = recipe.rows_of(x)[index]
    return recipe._replace(rows=rows), (*rows.shape[:-1], x.shape[-1]), x.dtype


class LossOptions(NamedTuple):
    target: Tensor
    ignore_index: int
    reduction: Any
    label_smoothing: float
    dtype: torch.dtype


def loss_options(
    recipe: Recipe, x: Tensor, target: Tensor, weight: Any = None, size_average: Any = None, ignore_index: int = -100,
    reduce: Any = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> LossOptions | None:  # fmt: skip
    """Takes ``F.cross_entropy``'s arguments. None unless the fused loss serves them."""
    has_classes_second = x.dim() > 1 and recipe.class_dim % x.dim() == 1
    if not has_classes_second or target.shape != (x.shape[0], *x.shape[2:]) or target.dtype != torch.int64:
        return None
    if weight is not None or size_average is not None or reduce is not None or target.device != x.device:
        return None
    if reduction not in ("mean", "sum", "none") or not 0 <= label_smoothing <= 1:
        return None
    if not 0 < recipe.scale * (1.0 if recipe.cap is None else recipe.cap) < math.inf:
        return None
    dtype = torch.float32 if backend.autocast_dtype(x) else x.dtype
    return LossOptions(target, ignore_index, reduction, label_smoothing, dtype)


def loss(recipe: Recipe, options: LossOptions) -> Tensor:
    layers = [(term.checked(), factor) for term, factor in recipe.terms]
    dtype = next(term.dtype for term, _ in recipe.terms if term.operands[0] is not None)
    # An adapter beside the head is more columns of one product.
    inputs = [_times(hidden, factor).to(dtype) for (hidden, _, _), factor in layers if hidden is not None]
    weights = [weight for (_, weight, _), _ in layers if weight is not None]
    biases = [_times(bias.flatten(), factor) for (_, _, bias), factor in layers if bias is not None]
    hidden = (inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)).reshape(recipe.row_count, -1)
    weight = weights[0] if len(weights) == 1 else torch.cat([weight.to(dtype) for weight in weights], 1)
    bias = sum(biases[1:], biases[0]) if biases else None
    if backend.autocast_dtype(hidden) != dtype:
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)

    target, rows = options.target.flatten(), None if recipe.rows is None else recipe.rows.flatten()
    if rows is not None:
        target = target.new_full((recipe.row_count,), options.ignore_index).scatter(0, rows, target)
    scale, cap = recipe.scale * (recipe.cap or 1.0), None if recipe.cap is None else float(recipe.cap)
    of_rows = head_rows.Spec(float(options.label_smoothing), options.ignore_index, float(scale), cap, 0.0)
    wanted = linear_cross_entropy.wanted_gradients(hidden, weight, bias)
    frozen = weights[0].shape[1] if wanted[1] and not weights[0].requires_grad else 0
    spec = linear_cross_entropy.Spec(of_rows, dtype, None, options.reduction != "none", wanted, frozen)
    result = linear_cross_entropy.reduced(spec, hidden, weight, bias, target, options.reduction)
    if options.reduction == "none":
        result = (result if rows is None else result[rows]).view(options.target.shape)
    return result.to(options.dtype)


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
