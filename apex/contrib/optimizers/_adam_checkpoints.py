"""DistributedFusedAdam's checkpoints: whole tensors on the CPU, which know nothing of ranks or buckets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._step import checkpoints
from apex._step import groups as _groups
from apex._step.groups import Group
from apex.contrib.optimizers._shard import KEYS, MASTER, MOMENTS, Shard

FORMAT = 2

#: Whole tensors by name, for each parameter by its `id`.
Entries = dict[int, dict[str, Tensor]]


@torch.no_grad()
def gather(shards: Sequence[Shard]) -> Entries:
    """Collective. The device holds one bucket at a time."""
    entries: Entries = {}
    for shard in shards:
        shard.follow_weights()
        for key in KEYS:
            whole = shard.bucket.ranks.gathered(shard.read(key))
            for slot in shard.bucket.slots:
                value = slot.within(whole).to("cpu", memory_format=torch.contiguous_format, copy=True)
                entries.setdefault(id(slot.param), {})[key] = value
    return entries


@torch.no_grad()
def scatter(shards: Sequence[Shard], entries: Entries) -> None:
    for shard in shards:
        shard.follow_weights()  # for a cast
        bucket = shard.bucket
        moments = (entries[id(param)][key] for param in bucket.params for key in MOMENTS)
        if not (shard.tensors or bucket.select().slots or any(moment.any() for moment in moments)):
            continue  # frozen, and never trained
        for key in KEYS:
            flat = torch.zeros_like(shard.read(key))
            for piece in bucket.pieces:
                piece.within(flat).copy_(piece.cut_from(entries[id(piece.slot.param)][key]))
            shard.write(key, flat)


def checked(owner: str, saved: Any, groups: Sequence[Group], defaults: Group, adam_w_mode: bool) -> tuple[Entries, int]:
    """Finds every fault of a checkpoint before anything is loaded. Returns its tensors and its step count."""
    if "gathered_states" in saved or saved.get("format", FORMAT) != FORMAT:
        raise ValueError(
            f"{owner}: the checkpoint has format {saved.get('format', 1)!r}; only format {FORMAT} can be loaded, so"
            f" save it again with state_dict(state_dict_format={FORMAT})"
        )
    saved_groups, state = checkpoints.checked_groups(owner, saved, groups), saved["state"]
    is_torchs = "step" not in state and all("amsgrad" in group for group in saved_groups)
    if not (is_torchs or "step" in state):
        raise ValueError(
            f"{owner}: the checkpoint lacks a step count; pass the state_dict() of a {owner}, or of torch's Adam or"
            " AdamW"
        )
    counts = set() if is_torchs else {checkpoints.checked_count(owner, state["step"])}
    entries: Entries = {}
    for number, (group, live) in enumerate(zip(saved_groups, groups, strict=True)):
        where = f"{owner}, group {number} of the checkpoint"
        checkpoints.check_keys(owner, group, ("lr",), f"group {number} of the checkpoint")
        checkpoints.check_rule(where, group, live, defaults)
        _groups.check_settings(where, defaults | dict(group), defaults, at_step=True)
        if option := next(filter(group.get, ("amsgrad", "maximize")), None):
            raise ValueError(f"{where}: it has {option}=True, which {owner} lacks; resume with torch's optimizer")
        if group.get("weight_decay") and group.get("decoupled_weight_decay", adam_w_mode) != adam_w_mode:
            raise ValueError(f"{where}: its weight decay is of the other kind; pass adam_w_mode={not adam_w_mode}")
        rows = zip(group["params"], live["params"], checkpoints.checks_of(owner, live, number), strict=True)
        for index, param, check in rows:
            entry = state.get(index, {})
            if is_torchs and entry:
                counts.add(checkpoints.checked_count(owner, entry.get("step")))
            if is_torchs:
                entry = {
                    MASTER: param.detach(),
                    **(entry or dict.fromkeys(MOMENTS, torch.zeros_like(param, device="cpu"))),
                }
            check(MASTER, entry.get(MASTER), param.shape, weight=param)
            for key in MOMENTS:
                check(key, entry.get(key), param.shape, at_least=checkpoints.MOMENTS[key])
            entries[id(param)] = entry
    if len(counts) > 1:
        raise ValueError(
            f"{owner}: the checkpoint's parameters have taken {sorted(counts)} steps, and here all share one count;"
            " resume with torch's optimizer, or load only the model's weights"
        )
    return entries, max(counts, default=0)
