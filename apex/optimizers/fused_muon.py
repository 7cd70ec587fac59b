"""Muon, with AdamW for the parameters that are no hidden matrices."""

import itertools
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops import newton_schulz
from apex._ops.multi_tensor import arithmetic, rules, shards
from apex._ops.multi_tensor.operands import Operands
from apex._ops.multi_tensor.table import FIRST_STATE
from apex._ops.multi_tensor.update import GRAD, PARAM, Step, update
from apex._step import checkpoints
from apex._step.groups import Group, Params
from apex._step.precision import Bf16Mode, check_moment_dtype
from apex._step.request import Request
from apex._step.state import State
from apex.optimizers._base import FusedOptimizer, Job
from apex.optimizers._matrices import LAYOUT, Recipe
from apex.optimizers._whole_matrices import Spread

# An AdamW group's own defaults. In `defaults`, schedulers and the checks of checkpoints would take them for Muon's.
_ADAMW = MappingProxyType({"betas": (0.9, 0.999), "eps": 1e-8, "bias_correction": True})


class _Batch(NamedTuple):
    """Rows of a job that are updated together, in stacks of one shape each. DTensors come one stack at a time."""

    stacks: list[list[int]]
    spread: Spread | None = None


class FusedMuon(FusedOptimizer):
    """`torch.optim.Muon`, for a whole model. The keyword-only arguments are FusedAdam's; see docs/guide/muon.md.

    A group with `use_muon=False` takes AdamW, with that group's `betas` and `eps`. `muon_groups` makes the groups.

    Args:
        ns_coefficients: three numbers, three for each step, or "polar_express".
        adjust_lr_fn: None or "original", "match_rms_adamw" or "spectral_unclamped".
    """

    _moment_widths = MappingProxyType({"momentum_buffer": False, "exp_avg": True, "exp_avg_sq": True})
    _pickled_attributes = (*FusedOptimizer._pickled_attributes, "moment_dtype")
    _set_grad_none_default = None

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] | str = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        capturable: bool = False,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        bf16_mode: Bf16Mode = "nearest",
        seed: int = 0,
        moment_dtype: torch.dtype = torch.float32,
    ) -> None:
        check_moment_dtype("FusedMuon", moment_dtype)
        self.moment_dtype = moment_dtype
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults, None, max_grad_norm, capturable, master_weights, bf16_mode, seed)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # else torch's error is the right one
            use_muon = param_group.get("use_muon", True)
            own, others = (LAYOUT, _ADAMW) if use_muon else (_ADAMW, LAYOUT)
            if strays := [key for key in others if key in param_group and key not in self.defaults]:
                raise ValueError(
                    f"FusedMuon: a group with use_muon={use_muon} has no use for {strays[0]}; leave it out"
                )
            for key, value in {"use_muon": use_muon, **own}.items():
                param_group.setdefault(key, value)
        super().add_param_group(param_group)
        try:
            self._check_shapes(len(self.param_groups) - 1, self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    def _check_settings(self, owner: str, group: Group, at_step: bool = False) -> None:
        super()._check_settings(owner, group, at_step)
        if _uses_muon(owner, group):
            Recipe.of(owner, group)
            momentum = group["momentum"]  # a gradient's share of the average is 1 - momentum
            if getattr(momentum, "is_cpu", True) and momentum >= 1:
                raise ValueError(f"{owner}: momentum is {momentum!r}; give a number from 0 and below 1")
        else:
            rules.checked_betas(owner, group["betas"])

    def _check_shapes(self, number: int, group: Group) -> None:
        if not _uses_muon(owner := f"FusedMuon, group {number}", group):
            return
        recipe, shapes = Recipe.of(owner, group), [param.shape for param in group["params"]]
        for shape in dict.fromkeys(shapes):
            if fault := recipe.fault_of(shape):
                name = checkpoints.name_of(group, number, shapes.index(shape))
                raise ValueError(f"FusedMuon: {name} has shape {tuple(shape)}, {fault}")

    def _moment_keys(self, group: Group) -> Sequence[str]:
        return ["momentum_buffer"] if group["use_muon"] else ["exp_avg", "exp_avg_sq"]

    def _import_settings(self, owner: str, group: Group, live: Group, states: list[State]) -> None:
        if group.setdefault("use_muon", True) != live["use_muon"]:
            raise ValueError(
                f"{owner}: it has use_muon={group['use_muon']}, unlike this optimizer's; build it with the same groups"
            )
        for key in LAYOUT if live["use_muon"] else _ADAMW:  # torch's checkpoints say nothing of them
            group.setdefault(key, live[key])
        super()._import_settings(owner, group, live, states)

    def _checked_group(self, number: int, saved: Group, live: Group, state: Any) -> tuple[Group, list[State]]:
        group, states = super()._checked_group(number, saved, live, state)
        self._check_shapes(number, group | {"params": live["params"]})
        return group, states

    def _prepare(self, number: int, group: Group, request: Request, store_grad: bool) -> Job | None:
        self._check_shapes(number, group)
        job = super()._prepare(number, group, request, store_grad)
        if job and group["use_muon"] and job.operands.has_wrappers:
            raise RuntimeError(
                f"FusedMuon: group {number} has tensor subclasses, or DTensors placed unlike their gradients, which"
                " Muon cannot take; redistribute each gradient as its parameter, or set use_muon=False"
            )
        return job

    def _apply_rule(self, job: Job, step: Step) -> None:
        group = job.group
        if not group["use_muon"]:
            decays = rules.decay(group["weight_decay"], True)
            update(job.operands, rules.Adam.of(decays, group["betas"], group["eps"], group["bias_correction"]), step)
            return
        recipe = Recipe.of("FusedMuon", group)
        for number, batch in enumerate(_batches(job.params, recipe)):
            seed = step.seed + (number << 48)  # rounding numbers the rows within a batch
            self._update_batch(job, batch, recipe, step._replace(store_grad=False, seed=seed))
        torch.autograd.graph.increment_version(job.params)  # the passes saw only the shards of DTensors
        if step.store_grad:
            gradients = Operands(job.operands.columns[:PARAM], [GRAD], job.operands.describe)
            arithmetic.scale(gradients, step.grad_factor, skip=step.skip)

    def _update_batch(self, job: Job, batch: _Batch, recipe: Recipe, step: Step) -> None:
        """Two passes of SGD's rule, with the iterations between them. A skipped step iterates on stale memory."""
        group, spread, rows = job.group, batch.spread, list(itertools.chain(*batch.stacks))
        grads, weights, companions, buffers = (
            column and [column[row] for row in rows] for column in job.operands.columns
        )
        assert weights

        def describe(row: int, column: int) -> str:
            return job.operands.describe(rows[row], column)

        device = weights[0].device
        device_type = spread.mesh.device_type if spread else device.type
        dtype = newton_schulz.input_dtype(device_type, weights[0].dtype)
        shapes = [(len(stack), *weights[rows.index(stack[0])].shape) for stack in batch.stacks]
        stacked = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
        # Fed (1 - momentum) * gradient, the rule's buffer is Muon's. At a rate of -1, and from no
        # parameter, its result is its direction.
        update(
            Operands([grads, None, _rows_of(stacked), buffers], [FIRST_STATE], describe, has_codes=self._has_codes),
            rules.Sgd(momentum=group["momentum"], nesterov=bool(group["nesterov"]), is_new=False),
            step._replace(lr=-1.0, grad_factor=step.grad_factor * (1 - group["momentum"]), stochastic_param=False),
        )
        with torch.autocast(device_type, enabled=False):
            directions = [spread.apply(recipe, *stacked)] if spread else recipe.apply(*stacked)
        update(
            Operands(
                [_rows_of(directions), weights, companions, None], [PARAM], describe, self.bf16_mode == "remainder"
            ),
            rules.Sgd(decoupled_decay=group["weight_decay"]),
            step._replace(grad_factor=1.0),
        )


def _uses_muon(owner: str, group: Group) -> bool:
    """Also refuses a group that was appended by hand, or switched to the other rule, and so lacks that rule's keys."""
    if not isinstance(use_muon := group.get("use_muon", True), bool):
        raise ValueError(f"{owner}: use_muon is {use_muon!r}; give True, or False for AdamW")
    if missing := [key for key in ("use_muon", *(LAYOUT if use_muon else _ADAMW)) if key not in group]:
        raise ValueError(f"{owner}: it lacks {', '.join(missing)}; make the group with add_param_group")
    return use_muon


def _rows_of(stacked: list[Tensor]) -> list[Tensor]:
    return [row for tensor in stacked for row in tensor.unbind()]


def _batches(params: Sequence[Any], recipe: Recipe) -> Iterator[_Batch]:
    places: dict[tuple[torch.device, bool, Spread | None], dict[torch.Size, list[int]]] = {}
    dtensor = shards.dtensor_type()
    for row, param in enumerate(params):
        if 0 not in (shape := param.shape):
            spread = Spread(param.device_mesh, param.placements, shape) if type(param) is dtensor else None
            places.setdefault((param.device, param.dtype == torch.float64, spread), {}).setdefault(shape, []).append(
                row
            )
    for (_, _, spread), by_shape in places.items():
        stacks, sizes = [], []
        for shape, rows in by_shape.items():
            at_once = max(1, newton_schulz.BATCH_ELEMENTS // shape.numel()) * (spread.owners(recipe) if spread else 1)
            for start in range(0, len(rows), at_once):
                stacks.append(rows[start : start + at_once])
                sizes.append(len(stacks[-1]) * shape.numel())
        if spread:
            yield from (_Batch([stack], spread) for stack in stacks)
        else:
            yield from map(_Batch, newton_schulz.batches(stacks, sizes))
