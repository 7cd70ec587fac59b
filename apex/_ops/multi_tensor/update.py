"""The passes that apply a rule: the portable forms of csrc/optim/update.h.

Their columns are the gradient, the parameter, the companion and the rule's state, which has at least one column.
The companion is the parameter's int16 remainder, or a tensor that receives a copy of the result.
An absent parameter counts as zeros. The state of Adam and SGD may be in `codes`.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops.multi_tensor import codes, rounding, rules
from apex._ops.multi_tensor.arithmetic import l2_norm
from apex._ops.multi_tensor.layout import Row, has_codes
from apex._ops.multi_tensor.operands import Kernel, Operands, Outcome, widened
from apex._ops.multi_tensor.table import COMPANION, FIRST_STATE, Pass, Scalar

GRAD, PARAM = 0, 1


class Step(NamedTuple):
    """All that an update needs besides its rule."""

    lr: Scalar
    #: The step count, 1 at the first update.
    number: Scalar = 1.0
    grad_factor: Scalar = 1.0
    #: Nothing changes unless this is zero.
    skip: Scalar = 0.0
    #: Whether the gradient is replaced by its product with `grad_factor`.
    store_grad: bool = False
    #: Whether a bf16 parameter, and bf16 state, are rounded stochastically, and the seed for that and for codes.
    stochastic_param: bool = False
    stochastic_state: bool = False
    seed: int = 0


def update(operands: Operands, rule: rules.Rule, step: Step, norms: Sequence[Scalar] | Tensor = (1.0, 1.0)) -> None:
    """param -= lr * ratio * direction, where the ratio is that of the two `norms`, or 1 if either is zero."""
    storing = (step.store_grad, step.stochastic_param, step.stochastic_state, rounding.short_seed(step.seed))
    scalars = (step.grad_factor, step.number, *rule, step.lr, norms[0], norms[1], *storing)
    writes = range(GRAD if step.store_grad else PARAM, len(operands.columns))
    kernel = (_CODED_UPDATES if operands.has_codes else _UPDATES)[type(rule)]
    operands.run(kernel, lambda first_row: (*scalars, first_row), writes, step.skip)


def rehearse(operands: Operands, rule: rules.Adam, step: Step, nonfinite: Tensor | None = None) -> Tensor:
    """The norms of each parameter and of the direction that `update` would take, as [2, rows]. Writes nothing."""
    assert not operands.has_codes
    return operands.run(_REHEARSE, lambda _: (step.grad_factor, step.number, *rule), (), step.skip, nonfinite)


def store_direction(operands: Operands, rule: rules.Adam, step: Step) -> None:
    """Advances the state and leaves the direction in the companion column."""
    assert not operands.has_codes
    writes = range(COMPANION, len(operands.columns))
    operands.run(_STORE_DIRECTION, lambda _: (step.grad_factor, step.number, *rule), writes, step.skip)


def clip_factor(norm: Scalar, limit: Scalar | None) -> Scalar:
    """LAMB's: limit / norm where the norm exceeds a limit that is neither zero nor None, else 1."""
    if limit is None:
        return 1.0
    if isinstance(norm, Tensor) or isinstance(limit, Tensor):
        return torch.where(torch.as_tensor((norm > limit) & (limit > 0)), limit / norm, 1.0)
    return limit / norm if norm > limit > 0 else 1.0


class _Proposal(NamedTuple):
    grad: Tensor
    param: Tensor
    direction: Tensor
    state: dict[int, Tensor]
    step_number: Scalar


def _has_remainder(row: Row) -> bool:
    companion = row[COMPANION]
    return companion is not None and companion.dtype == torch.int16


def _propose(kind: Any, row: Row, scalars: Iterator[Scalar]) -> _Proposal:
    grad_factor, count = next(scalars), next(scalars)
    rule = kind(*itertools.islice(scalars, len(kind._fields)))
    companion = row[COMPANION]
    param = torch.zeros_like(widened(companion)) if row[PARAM] is None else widened(row[PARAM])
    if companion is not None and _has_remainder(row):
        param = rounding.join(param, companion)
    grad = widened(row[GRAD], param) * grad_factor
    state: Sequence[Tensor] = [tensor for tensor in row[FIRST_STATE:] if tensor is not None]
    state = [widened(tensor, param) for tensor in (codes.decode(state, param.shape) if has_codes(row) else state)]
    direction, *state = rule(param, grad, state, count.to(param.dtype) if isinstance(count, Tensor) else count)
    return _Proposal(grad, param, direction, dict(enumerate(state, FIRST_STATE)), count)


def _update(kind: Any, row: Row, index: int, scalars: Iterator[Scalar]) -> Outcome:
    grad, param, direction, stores, count = _propose(kind, row, scalars)
    rate, param_norm, direction_norm, store_grad, stochastic_param, stochastic_state, seed, _ = scalars
    usable = (param_norm != 0) & (direction_norm != 0)
    if isinstance(usable, Tensor):
        rate = rate * torch.where(usable, param_norm / direction_norm, 1.0)
    elif usable:
        rate = rate * param_norm / direction_norm
    param = param - rate * direction
    if store_grad:
        stores[GRAD] = grad
    if _has_remainder(row):
        param, stores[COMPANION] = rounding.split(param)
    elif row[COMPANION] is not row[PARAM]:
        stores[COMPANION] = param
    stores[PARAM] = param
    if has_codes(row):
        count = count if isinstance(count, Tensor) else param.new_full((), count)
        state = [stores[column] for column in range(FIRST_STATE, len(row))]
        stores.update(
            enumerate(codes.encode(state, rounding.key_of(int(seed), count, (index, FIRST_STATE))), FIRST_STATE)
        )
    for column, stored in enumerate(row):
        is_stochastic = stochastic_param if column == PARAM else stochastic_state and column >= FIRST_STATE
        if is_stochastic and stored is not None and stored.dtype == torch.bfloat16:
            count = count if isinstance(count, Tensor) else param.new_full((), count)
            stream = (index,) if column == PARAM else (index, column)
            stores[column] = rounding.round_stochastically(stores[column], stored, int(seed), count, stream)
    return Outcome(stores)


def _rehearse(row: Row, index: int, scalars: Iterator[Scalar]) -> Outcome:
    proposal = _propose(rules.Adam, row, scalars)
    return Outcome({}, [l2_norm(proposal.param), l2_norm(proposal.direction)])


def _store_direction(row: Row, index: int, scalars: Iterator[Scalar]) -> Outcome:
    proposal = _propose(rules.Adam, row, scalars)
    return Outcome({**proposal.state, COMPANION: proposal.direction})


_UPDATES = {
    kind: Kernel(number, functools.partial(_update, kind))
    for kind, number in [
        (rules.Adam, Pass.ADAM),
        (rules.Sgd, Pass.SGD),
        (rules.Adagrad, Pass.ADAGRAD),
        (rules.NovoGrad, Pass.NOVOGRAD),
    ]
}
_CODED_UPDATES = {
    kind: _UPDATES[kind]._replace(number=number)
    for kind, number in [(rules.Adam, Pass.CODED_ADAM), (rules.Sgd, Pass.CODED_SGD)]
}
_REHEARSE = Kernel(Pass.REHEARSE_ADAM, _rehearse, norms=2)
_STORE_DIRECTION = Kernel(Pass.STORE_ADAM_DIRECTION, _store_direction)
