"""Automatic sparsity: prunes a model to 2:4, and keeps it so through fine-tuning."""

import inspect
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from apex.contrib.sparsity import _selection, sparse_masklib
from apex.contrib.sparsity._permute import permute
from apex.contrib.sparsity._selection import Target
from apex.contrib.sparsity._shadows import Shadows


@dataclass
class _Pruning:
    """What ASP knows of the process's one model."""

    model: nn.Module
    targets: list[Target]
    calculate: Callable[[Tensor], Tensor]
    verbosity: int
    keeps_removed: bool
    permutes: bool
    optimizer: Any = None
    unhook: Callable[[], None] | None = None

    def say(self, level: int, message: str) -> None:
        if self.verbosity >= level:
            print(f"[ASP] {message}")

    def pruned(self) -> list[Target]:
        return [target for target in self.targets if not target.mask.all()]

    def buffers(self) -> dict[Tensor, list[Tensor]]:
        found: dict[Tensor, list[Tensor]] = {}
        for target in self.targets:
            own = [target.mask, target.removed] if self.keeps_removed else [target.mask]
            found.setdefault(target.param, []).extend(own)
        return found

    def check_restorable(self) -> None:
        if not self.keeps_removed and (pruned := self.pruned()):
            raise AssertionError(
                f"ASP: {pruned[0]} is pruned already, and its removed values are gone;"
                " give allow_recompute_mask=True to init_model_for_pruning to keep them"
            )

    @torch.no_grad()
    def restore(self) -> None:
        shadows = Shadows(self.optimizer)
        for target in self.pruned():
            for value in shadows.values(target.param):
                value.copy_(torch.where(target.mask.to(value.device), value, target.removed.to(value)))
            target.mask.fill_(True)
            target.removed.zero_()

    @torch.no_grad()
    def apply_masks(self, select: Callable[[Shadows, Tensor], list[Tensor]]) -> None:
        shadows = Shadows(self.optimizer)
        for target in self.targets:
            for tensor in select(shadows, target.param):
                tensor.mul_(target.mask.to(tensor.device))

    def hook(self, optimizer: Any) -> None:
        """Wraps `step` on the instance, in a bound method as torch's schedulers need."""
        inner, shadowed = optimizer.step, "step" in vars(optimizer)

        def step(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.apply_masks(Shadows.gradients)
            result = inner(*args, **kwargs)
            self.apply_masks(Shadows.values)
            return result

        def unhook() -> None:
            if vars(optimizer).get("step") is bound:
                if shadowed:
                    optimizer.step = inner
                else:
                    del optimizer.step

        # Schedulers leave marks on `step`, and GradScaler reads its signature.
        vars(step).update({name: mark for name, mark in getattr(inner, "__dict__", {}).items() if name[:2] != "__"})
        receiver = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
        vars(step)["__signature__"] = inspect.Signature([receiver, *inspect.signature(inner).parameters.values()])
        optimizer.step = bound = MethodType(step, optimizer)
        self.optimizer, self.unhook = optimizer, unhook


class ASP:
    """Class methods on one model and one optimizer per process.

    Call `init_model_for_pruning`, `init_optimizer_for_pruning` and `compute_sparse_masks`, then fine-tune. To resume,
    load the checkpoint after the first call, and leave out the third.
    """

    _pruning: ClassVar[_Pruning | None] = None
    _may_permute: ClassVar[bool] = True
    _graph_folder: ClassVar[Path | None] = None

    @classmethod
    def init_model_for_pruning(
        cls,
        model: nn.Module,
        mask_calculator: str | Callable[[Tensor], Tensor] = "m4n2_1d",
        verbosity: int = 3,
        whitelist: Collection[type] = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention),
        allowed_layer_names: Collection[str] | None = None,
        disallowed_layer_names: Collection[str] | None = None,
        allow_recompute_mask: bool = False,
        custom_layer_dict: Mapping[type, Sequence[str]] | None = None,
        allow_permutation: bool = True,
    ) -> None:
        """Gives each eligible weight a mask, all True at first, as a buffer of its module."""
        if ASP._pruning is not None:
            raise AssertionError("ASP has a model already; call ASP.reset() before starting on another")
        calculate = _calculator(mask_calculator)
        custom, disallowed = custom_layer_dict or {}, disallowed_layer_names or ()
        candidates = list(_selection.candidates(model, whitelist, custom, allowed_layer_names, disallowed))
        permutes = allow_permutation and ASP._may_permute
        pruning = _Pruning(model, [], calculate, verbosity, allow_recompute_mask, permutes)
        for target in candidates:
            if target.suits_tensor_cores():
                target.add_buffers(allow_recompute_mask)
                pruning.targets.append(target)
                pruning.say(3, f"{target} {tuple(target.param.shape)} will be pruned")
            else:
                pruning.say(
                    1, f"{target} {tuple(target.param.shape)} stays dense: its sizes must be multiples of (8, 16)"
                )
        ASP._pruning = pruning

    @classmethod
    def already_init_asp_model(cls) -> bool:
        return ASP._pruning is not None

    @classmethod
    def init_optimizer_for_pruning(cls, optimizer: Any) -> None:
        """Has `optimizer.step` mask the gradients before it runs, and the weights after."""
        pruning = cls._started()
        if pruning.optimizer is not None:
            raise AssertionError("ASP has an optimizer already; call ASP.reset() to start again")
        pruning.hook(optimizer)

    @classmethod
    def compute_sparse_masks(cls) -> None:
        """Permutes channels if that is allowed, then computes the masks from the dense weights and applies them."""
        pruning = cls._started()
        pruning.check_restorable()
        if pruning.permutes:
            cls._permute(pruning)
        pruning.restore()
        with torch.no_grad():
            masks = [_checked_mask(target, pruning.calculate(target.param)) for target in pruning.targets]
            for target, mask in zip(pruning.targets, masks, strict=True):
                target.mask.copy_(mask)
                if pruning.keeps_removed:
                    target.removed.copy_(target.param.masked_fill(target.mask, 0))
                if pruning.verbosity >= 2:
                    pruning.say(2, f"{target} keeps {float(target.mask.float().mean()):.0%} of its weights")
        pruning.apply_masks(Shadows.values)

    @classmethod
    def restore_pruned_weights(cls) -> None:
        """Puts the removed values back, and sets every mask to True. It needs `allow_recompute_mask`."""
        pruning = cls._started()
        pruning.check_restorable()
        pruning.restore()

    @classmethod
    def is_sparsity_enabled(cls) -> bool:
        """True if every mask removes something, and False if none does."""
        if ASP._pruning is None or not (pruned := ASP._pruning.pruned()):
            return False
        if dense := [target for target in ASP._pruning.targets if target not in pruned]:
            raise AssertionError(f"ASP: {pruned[0]} is pruned and {dense[0]} is not; load a checkpoint with every mask")
        return True

    @classmethod
    def prune_trained_model(cls, model: nn.Module, optimizer: Any) -> None:
        """The three steps, for Linear, Conv2d and MultiheadAttention."""
        cls.init_model_for_pruning(model, verbosity=2, whitelist=(nn.Linear, nn.Conv2d, nn.MultiheadAttention))
        cls.init_optimizer_for_pruning(optimizer)
        cls.compute_sparse_masks()

    @classmethod
    def set_permutation_saving_params(
        cls, allow_permutation: bool = True, save_permutation_graph: bool = False, permutation_output_dir: str = "."
    ) -> None:
        """Overrides the model's `allow_permutation`, and says where to describe the permutations, if anywhere."""
        if ASP._pruning is not None:
            ASP._pruning.permutes = allow_permutation
        ASP._may_permute = allow_permutation
        ASP._graph_folder = Path(permutation_output_dir) if save_permutation_graph else None

    @classmethod
    def reset(cls) -> None:
        """Forgets the model and unhooks the optimizer. The weights and buffers stay as they are."""
        if ASP._pruning is not None and ASP._pruning.unhook is not None:
            ASP._pruning.unhook()
            # A hook that a scheduler has wrapped since cannot be taken out, but has nothing left to do.
            ASP._pruning.targets = []
        ASP._pruning, ASP._may_permute, ASP._graph_folder = None, True, None

    @classmethod
    def _started(cls) -> _Pruning:
        if ASP._pruning is None:
            raise AssertionError("ASP has no model; call ASP.init_model_for_pruning first")
        return ASP._pruning

    @classmethod
    def _permute(cls, pruning: _Pruning) -> None:
        if ASP._graph_folder is not None:
            ASP._graph_folder.mkdir(parents=True, exist_ok=True)
        report = permute(pruning.model, pruning.buffers(), Shadows(pruning.optimizer))
        pruning.say(1, f"permuted {sum(entry['order'] is not None for entry in report)} of {len(report)} channel sets")
        if ASP._graph_folder is not None:
            path = ASP._graph_folder / "model_offline_permutation_graph.json"
            path.write_text(json.dumps(report), encoding="utf-8")


def _calculator(choice: str | Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    if callable(choice):
        return choice
    sparse_masklib._chooser(choice)  # refuses an unknown name now, before the model changes
    return lambda param: sparse_masklib.create_mask(param, choice)


def _checked_mask(target: Target, mask: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.shape != target.param.shape:
        given = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"ASP: mask_calculator gave {given} for {target}; return a mask of {tuple(target.param.shape)}"
        )
    return mask.bool()
