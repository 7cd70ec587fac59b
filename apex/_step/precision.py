"""How an optimizer holds weights and state: the one place that knows the formats.

A rule sees plain columns. A format says here what it creates, what a checkpoint of it must hold, and which columns
the engine gets.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, is_, itemgetter
from typing import Any, ClassVar, Literal, NoReturn, get_args

import torch
from torch import Tensor

from apex._ops.multi_tensor import codes, shards
from apex._step import checkpoints
from apex._step.groups import Group
from apex._step.masters import Watch
from apex._step.state import HALF_DTYPES, MASTER, REMAINDER, State, check_not_capturing, placed, wide_dtype

Bf16Mode = Literal["nearest", "remainder", "stochastic"]

#: In a saved group: the shapes of its parameters, which flat codes do not show.
CODED_SHAPES = "coded_shapes"
# In live state: an empty tensor of shape [0, *that shape], since programs take all state for tensors.
_CODED_SHAPE = "coded_shape"


def check_options(owner: str, master_weights: bool, bf16_mode: str) -> None:
    if bf16_mode not in get_args(Bf16Mode):
        raise ValueError(f"{owner}: bf16_mode is {bf16_mode!r}; choose one of {get_args(Bf16Mode)}")
    if master_weights and bf16_mode != "nearest":
        raise ValueError(f"{owner}: bf16_mode={bf16_mode!r} replaces master weights; leave out master_weights=True")


def check_moment_dtype(owner: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.bfloat16, torch.int8):  # squared gradients would underflow in fp16
        raise ValueError(f"{owner}: moment_dtype is {dtype!r}; choose torch.float32 or torch.bfloat16, or torch.int8")


def _is_coded(moment: object) -> bool:
    return isinstance(moment, Tensor) and moment.dtype == torch.int8


def _note_coded_shape(param: Tensor, state: State) -> None:
    state[_CODED_SHAPE] = torch.empty((0, *param.shape), dtype=torch.int8, device=param.device)


def take_coded_shape(param: Tensor, state: State) -> list[int]:
    """The shape that the codes were made for. It leaves `state`, which is a copy to be saved."""
    return list(state.pop(_CODED_SHAPE).shape[1:] if _CODED_SHAPE in state else param.shape)


def check_not_reshaped(params: list[Tensor], states: list[State], name_of: Callable[[int], str]) -> None:
    """Codes would fit any weight with as many blocks."""
    for row, (param, state) in enumerate(zip(params, states, strict=True)):
        if (noted := state.get(_CODED_SHAPE)) is not None and noted.shape != (0, *param.shape):
            raise RuntimeError(
                f"{name_of(row)} has shape {tuple(param.shape)}, and its 8-bit moments are for"
                f" {tuple(noted.shape[1:])}; delete the state of a parameter that is reshaped"
            )


class Precision:
    """A mixin, because its options are attributes of the optimizer that programs read and pickles hold."""

    #: Per-element state, and whether each is kept in fp32 even beside a plain 16-bit parameter.
    _moment_widths: ClassVar[Mapping[str, bool]]

    param_groups: list[Group]
    state: Any
    master_weights: bool
    bf16_mode: str
    #: bf16 or int8 in a class that offers narrow moments and was asked for them. int8 serves a parameter whose state
    #: is a signed moment, or that and then a mean square.
    moment_dtype = torch.float32

    @functools.cached_property
    def _watch(self) -> Watch:
        return Watch()

    def refresh_masters(self) -> None:
        """Brings the model's weights into their masters, after a change that torch does not record.

        An in-place operation on `param.data` is one, and so is a collective such as `broadcast`.
        """
        self._watch.forget()
        self._watch.follow([param for group in self.param_groups for param in group["params"]], self._existing_master)

    def _existing_master(self, param: Tensor) -> Tensor | None:
        return self.state.get(param, {}).get(MASTER)

    def _moment_keys(self, group: Group) -> Sequence[str]:
        return list(self._moment_widths)

    @property
    def _has_codes(self) -> bool:
        return self.moment_dtype == torch.int8

    def _rounds_stochastically(self) -> bool:
        return self.bf16_mode == "stochastic" or self.moment_dtype != torch.float32

    def _has_master(self, param: Tensor) -> bool:
        return self.master_weights and param.dtype in HALF_DTYPES

    def _has_remainder(self, param: Tensor) -> bool:
        return self.bf16_mode == "remainder" and param.dtype == torch.bfloat16

    def _has_narrow_moments(self, param: Tensor) -> bool:
        return self.moment_dtype == torch.bfloat16 and param.dtype != torch.float64

    def _dtype_of_moment(self, key: str, param: Tensor) -> torch.dtype:
        if self._has_narrow_moments(param):
            return self.moment_dtype
        precise = self._has_master(param) or (self.bf16_mode != "nearest" and param.dtype == torch.bfloat16)
        return wide_dtype(param) if self._moment_widths[key] or precise else param.dtype

    def _create_state(self, group: Group, param: Tensor, state: State) -> None:
        for key in self._moment_keys(group):
            if state.get(key) is None:
                check_not_capturing(type(self).__name__, param)
                if self._has_codes:
                    local = shards.local_part(param)
                    state[key] = codes.zeros(local.numel(), local.device)
                    _note_coded_shape(param, state)
                else:
                    state[key] = torch.zeros_like(param, dtype=self._dtype_of_moment(key, param))

    def _moment_columns(self, group: Group, params: list[Tensor], states: list[State]) -> list[list[Tensor]]:
        keys = self._moment_keys(group)
        try:
            columns = [list(map(itemgetter(key), states)) for key in keys]
            if not any(map(is_, itertools.chain(*columns), itertools.repeat(None))):
                return columns
        except KeyError:
            pass
        for param, state in zip(params, states, strict=True):
            self._create_state(group, param, state)
        return [list(map(itemgetter(key), states)) for key in keys]

    def _weight_columns(self, params: list[Tensor], states: list[State]) -> tuple[list[Tensor], list[Tensor] | None]:
        """The tensors that the rule updates, and their companions. A tensor that needs none is its own."""
        if self.master_weights:
            kinds = dict(zip(map(attrgetter("dtype"), params), params, strict=True))
            if all(map(self._has_master, kinds.values())):  # the usual case, without a call for each
                with contextlib.suppress(KeyError):
                    return list(map(itemgetter(MASTER), states)), params
            return list(map(self._master_of, params, states)), params
        if self.bf16_mode == "remainder":
            return params, list(map(self._remainder_of, params, states))
        return params, None

    def _master_of(self, param: Tensor, state: State) -> Tensor:
        if not self._has_master(param):
            return param
        if MASTER not in state:
            check_not_capturing(type(self).__name__, param)
            state[MASTER] = param.detach().float()
        return state[MASTER]

    def _remainder_of(self, param: Tensor, state: State) -> Tensor:
        if not self._has_remainder(param):
            return param
        if REMAINDER not in state:
            check_not_capturing(type(self).__name__, param)
            state[REMAINDER] = torch.zeros_like(param, dtype=torch.int16)
        return state[REMAINDER]

    def _refuse_wrappers(self, owner: str) -> NoReturn:
        """For a format that rounds, and tensors that only the portable form can take."""
        refusal = f"{owner} has tensor subclasses, or DTensors placed unlike their gradients, which"
        if self.bf16_mode != "nearest":
            raise RuntimeError(f"{refusal} bf16_mode={self.bf16_mode!r} cannot round; use master_weights=True")
        raise RuntimeError(f"{refusal} moment_dtype={self.moment_dtype} cannot round; leave that option out")

    def _check_state(self, check: Callable[..., None], group: Group, param: Tensor, state: State) -> None:
        """`check(key, value, shape, **limits)` is `checkpoints.check_tensor` for this parameter."""
        keys = self._moment_keys(group)
        if any(_is_coded(state.get(key)) for key in keys):
            for key in keys:
                check(key, state.get(key), [codes.size_for(param.numel())], dtype=torch.int8)
                scales = codes.scales_of(state[key])
                check(key, scales, scales.shape, at_least=0.0)
        elif any(state.get(key) is not None for key in (*keys, *checkpoints.MOMENTS)):
            for key in keys:
                check(key, state.get(key), param.shape, at_least=checkpoints.MOMENTS.get(key))
        if MASTER in state:
            check(MASTER, state[MASTER], param.shape, weight=param)
        if REMAINDER in state:
            check(REMAINDER, state[REMAINDER], param.shape, dtype=torch.int16)

    def _moments_in(self, state: State) -> dict[str, Tensor]:
        return {key: state[key] for key in self._moment_widths if state.get(key) is not None}

    def _saves_codes(self, params: list[Tensor]) -> bool:
        return self._has_codes and any(type(param) is not shards.dtensor_type() for param in params)

    def _decode_if_sharded(self, param: Any, state: State) -> bool:
        """Blocks belong to one sharding, so a DTensor's codes are saved as the bf16 moments that they equal."""
        if not (self._has_codes and type(param) is shards.dtensor_type() and (moments := self._moments_in(state))):
            return False
        decoded = codes.decode(list(moments.values()), shards.local_part(param).shape, torch.bfloat16)
        state.update(zip(moments, (shards.as_shard_of(moment, param) for moment in decoded), strict=True))
        return True

    def _placed_codes(self, param: Tensor, moments: list[Tensor]) -> list[Tensor]:
        device = shards.local_part(param).device
        if _is_coded(moments[0]):
            return [codes.aligned(moment.to(device)) for moment in moments]
        if type(param) is shards.dtensor_type():
            moments = [shards.local_part(shards.placed_like(moment.detach(), param)) for moment in moments]
        return codes.encode([moment.detach().to(device) for moment in moments])

    def _placed_state(self, param: Tensor, state: State) -> State:
        """A checkpoint's state in this optimizer's format, on the parameter's device."""
        moments = self._moments_in(state)
        keeps_codes = self._has_codes and type(param) is not shards.dtensor_type()
        if moments and all(map(_is_coded, moments.values())) and not keeps_codes:
            decoded = codes.decode(list(moments.values()), param.shape, torch.bfloat16)
            moments = dict(zip(moments, decoded, strict=True))
        if moments and self._has_codes:
            moments = dict(zip(moments, self._placed_codes(param, list(moments.values())), strict=True))
        # Precision that this optimizer would not maintain is dropped, lest it go stale and be saved again.
        unused = {MASTER: not self._has_master(param), REMAINDER: not self._has_remainder(param)}
        result = {}
        for key, value in (state | moments).items():
            if unused.get(key) or (value is None and key in self._moment_widths):
                continue
            if isinstance(value, Tensor) and not (self._has_codes and key in moments):
                dtype = self._dtype_of_moment(key, param) if key in self._moment_widths else None
                if dtype is not None and self._has_narrow_moments(param):
                    value = value.to(dtype)
                value = placed(value, param, torch.float32 if key == MASTER else dtype)
            result[key] = value
        if moments and self._has_codes:
            _note_coded_shape(param, result)
        return result
