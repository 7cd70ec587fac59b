"""DistributedFusedAdam's checkpoints: whole tensors on the CPU, which know nothing of ranks or buckets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._step import groups as _groups
from apex._step.groups import Group
from apex.contrib.optimizers._shard import KEYS, MOMENTS, Shard

FORMAT = 2

#: Whole tensors by name, for each parameter by its `id`.
Entries = dict[int, dict[str, Tensor]]


@torch.no_grad()
def gather(shards: Sequence[Shard]) -> Entries:
    """Collective. The device holds one bucket at a time."""
    entries: Entries = {}
    for shard in shards:
        for key in KEYS:
            whole = shard.bucket.ranks.gathered(shard.read(key))
            for slot in shard.bucket.slots:
                value = slot.within(whole).to("cpu", memory_format=torch.contiguous_format, copy=True)
                entries.setdefault(id(slot.param), {})[key] = value
    return entries


@torch.no_grad()
def scatter(shards: Sequence[Shard], entries: Entries) -> None:
    for shard in shards:
        bucket = shard.bucket
        moments = (entries[id(param)][key] for param in bucket.params for key in MOMENTS)
        if not (shard.tensors or bucket.select().slots or any(moment.any() for moment in moments)):
            continue  # frozen, and never trained
        for key in KEYS:
            flat = torch.zeros_like(shard.read(key))
            for piece in bucket.pieces:
                piece.within(flat).copy_(piece.cut_from(entries[id(piece.slot.param)][key]))
            shard.write(key, flat)


def checked_entries(owner: str, saved: dict[str, Any], groups: Sequence[Group], defaults: Group) -> Entries:
    """Finds every fault of a checkpoint before anything is loaded."""
    if "gathered_states" in saved or saved.get("format", FORMAT) != FORMAT:
        raise ValueError(
            f"{owner}: the checkpoint has format {saved.get('format', 1)!r}; only format {FORMAT} can be loaded, so"
            f" save it again with state_dict(state_dict_format={FORMAT})"
        )
    state = saved.get("state", {})
    if "step" not in state or "param_groups" not in saved or int(state["step"]) < 0:
        raise ValueError(f"{owner}: the checkpoint lacks param_groups or a step count; pass what state_dict() gave")
    sizes = [[len(group["params"]) for group in each] for each in (saved["param_groups"], groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"{owner}: the checkpoint's parameter groups have sizes {sizes[0]}, and this optimizer's {sizes[1]};"
            " build it with the same groups"
        )
    entries: Entries = {}
    for number, (group, live) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        _groups.check_settings(f"{owner}, group {number} of the checkpoint", defaults | group, defaults, at_step=True)
        for index, param in zip(group["params"], live["params"], strict=True):
            entries[id(param)] = entry = state.get(index, {})
            for key in KEYS:
                value = entry.get(key)
                if not isinstance(value, Tensor) or value.shape != param.shape:
                    found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else "is missing"
                    raise ValueError(
                        f"{owner}: the checkpoint's {key} of parameter {index} {found}, and the parameter has shape"
                        f" {tuple(param.shape)}; load it into the model that it was saved with"
                    )
    return entries
