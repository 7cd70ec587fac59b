"""fp32 copies that stand in for an optimizer's 16-bit parameters."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch
from apex._step import checkpoints, masters, scaler
from apex._step.state import HALF_DTYPES
from apex.amp import _gradients

#: In a checkpoint of an optimizer in which some 16-bit parameters have no master: the places of those that have.
PLACES_KEY = "master_places"


class MasterWeights:
    """The masters of one optimizer. The lists, under upstream's names, always follow its `param_groups`."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._model_of: dict[Tensor, Tensor] = {}
        self._master_of: dict[Tensor, Tensor] = {}
        self._watch = masters.Watch()
        self._was_wrapped = hasattr(type(optimizer), "step") and scaler.is_wrapped(optimizer)

    def refresh_masters(self) -> None:
        """Brings the model's weights into their masters, after a change that torch does not record."""
        self._watch.forget()
        self._follow_weights()

    def _follow_weights(self, for_replays: bool = False) -> None:
        self._watch.follow(list(self._master_of), self._master_of.get, for_replays)

    def _note_weights(self) -> None:
        self._watch.note(list(self._master_of))

    def _make_masters(self, frozen_too: Collection[Tensor] = ()) -> None:
        """Gives a master to each trainable 16-bit parameter that lacks one."""
        for group in self.optimizer.param_groups:
            params = group["params"]  # changed in place: some optimizers keep a second reference to it
            for index, param in enumerate(params):
                if param.dtype in HALF_DTYPES and (param.requires_grad or param in frozen_too):
                    # A program that rebuilds its groups puts back parameters that have one already.
                    params[index] = self._master_of[param] if param in self._master_of else self._master_for(param)

    def _master_for(self, param: Tensor) -> Tensor:
        with torch.inference_mode(False):
            master = nn.Parameter(param.detach().float())
        self._model_of[master], self._master_of[param] = param, master
        self._watch.note([param])
        if (state := self.optimizer.state.pop(param, None)) is not None:
            for key, value in state.items():
                if isinstance(value, Tensor) and value.dtype in HALF_DTYPES:
                    state[key] = value.float()
            self.optimizer.state[master] = state
        return master

    def _copy_to_model(self) -> None:
        _gradients.scale(list(self._model_of.items()), 1.0)
        self._note_weights()

    def _step_and_copy(self, step: Callable[[], Any]) -> Any:
        """For a step that knows nothing of the model. What hooks and wrappers write to the model counts."""
        optimizer = self.optimizer
        is_watched = _torch.can_have_step_hooks(optimizer) and (self._was_wrapped or _torch.has_step_hooks(optimizer))
        if self._master_of and is_watched:
            before = optimizer.register_step_pre_hook(lambda *_: self._follow_weights())
            with before, _torch.register_first_step_post_hook(optimizer, lambda *_: self._copy_to_model()):
                result = step()
            self._follow_weights()
        else:
            result = step()
        self._copy_to_model()
        return result

    def _saved_places(self) -> dict[str, list[int]]:
        params = self._model_params()
        places = [place for place, param in enumerate(params) if param in self._master_of]
        return {PLACES_KEY: places} if len(places) < sum(param.dtype in HALF_DTYPES for param in params) else {}

    def _model_params(self) -> list[Tensor]:
        return [self._model_of.get(param, param) for group in self.optimizer.param_groups for param in group["params"]]

    def _load(self, owner: str, load: Callable[[], Any], inner: Any, saved: Any, places: Any) -> Any:
        """`load` has the optimizer load `inner`. `saved` is a list of masters, or None; `places` is `PLACES_KEY`'s."""
        params, trained = self._model_params(), _places_with_state(inner)
        pairs = [] if saved is None else self._checked_masters(owner, saved, places, trained)
        # torch casts state to its parameter's dtype, so the masters must exist now, frozen or not.
        self._make_masters({*(param for param, _ in pairs), *(params[at] for at in trained if at < len(params))})
        with checkpoints.checking(owner, self.optimizer):
            result = load()
        with torch.no_grad():
            for param, value in pairs:
                self._master_of[param].copy_(value)
        self._watch.forget()  # the model may be loaded later; where the two disagree, it prevails
        return result

    def _checked_masters(self, owner: str, saved: Any, places: Any, trained: set[int]) -> list[tuple[Tensor, Tensor]]:
        params = self._model_params()
        narrow = [at for at, param in enumerate(params) if param.dtype in HALF_DTYPES or param in self._master_of]
        if not isinstance(saved, Sequence):
            raise ValueError(f"{owner}: the checkpoint's masters are a {type(saved).__name__}; pass them as saved")
        if places is None:  # all had one, unless upstream or release 1.0.0 saved it
            trainable = {at for at in narrow if params[at].requires_grad or params[at] in self._master_of}
            guesses = [
                [at for at in narrow if at in chosen] for chosen in (narrow, trained, trainable | trained, trainable)
            ]
            places = next((guess for guess in guesses if len(guess) == len(saved)), guesses[2])
        if not isinstance(places, list) or len(places) != len(saved) or places != [at for at in narrow if at in places]:
            raise ValueError(
                f"{owner}: the checkpoint has {len(saved)} master weights, which do not suit this optimizer's"
                f" {len(narrow)} 16-bit parameters; build the model and the optimizer as when it was saved"
            )
        groups = enumerate(self.optimizer.param_groups)
        names = [
            checkpoints.name_of(group, number, at) for number, group in groups for at in range(len(group["params"]))
        ]
        for at, value in zip(places, saved, strict=True):
            checkpoints.check_tensor(owner, f"master of {names[at]}", value, params[at].shape, weight=params[at])
        return [(params[at], value) for at, value in zip(places, saved, strict=True)]

    def _clear_model_grads(self, set_to_none: bool) -> None:
        clear_grads(list(self._model_of.values()), set_to_none)

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        return [[p for p in group["params"] if p in self._model_of] for group in self.optimizer.param_groups]

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        return [[self._model_of[master] for master in group] for group in self.fp32_from_fp16_groups]

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        return [
            [p for p in group["params"] if p.requires_grad and p.dtype not in HALF_DTYPES and p not in self._model_of]
            for group in self.optimizer.param_groups
        ]

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return [master for group in self.fp32_from_fp16_groups for master in group]

    @property
    def all_fp16_params(self) -> list[Tensor]:
        return [param for group in self.fp16_groups for param in group]

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return [param for group in self.fp32_from_fp32_groups for param in group]


def clear_grads(params: list[Tensor], set_to_none: bool) -> None:
    for param in params:
        if set_to_none:
            param.grad = None
        elif (grad := param.grad) is not None:
            (grad if grad.grad_fn is None else grad.detach_()).requires_grad_(False).zero_()


def _places_with_state(saved: Any) -> set[int]:
    """Empty for a checkpoint of an unknown form, which is its optimizer's to judge."""
    try:
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        return {place for place, index in enumerate(indices) if saved["state"].get(index)}
    except (TypeError, KeyError, AttributeError):
        return set()
