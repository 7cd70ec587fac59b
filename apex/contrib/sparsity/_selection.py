"""Which parameters ASP prunes, and the buffers that it keeps for each."""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

_CANDIDATES: dict[type, Sequence[str]] = {
    nn.Linear: ["weight"],
    nn.Conv1d: ["weight"],
    nn.Conv2d: ["weight"],
    nn.Conv3d: ["weight"],
    nn.MultiheadAttention: ["in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"],
}


class Target(NamedTuple):
    """A parameter to prune. Moving a model replaces its tensors, so they are looked up at each use."""

    module: nn.Module
    module_name: str
    name: str

    def __str__(self) -> str:
        return f"{self.module_name}.{self.name}".lstrip(".")

    @property
    def param(self) -> Tensor:
        return operator.attrgetter(self.name)(self.module)

    @property
    def mask_name(self) -> str:
        return f"__{self.name.rpartition('.')[2]}_mma_mask"

    @property
    def removed_name(self) -> str:
        return f"__{self.name.rpartition('.')[2]}_mma_pruned_p"

    @property
    def mask(self) -> Tensor:
        return getattr(self.module, self.mask_name)

    @property
    def removed(self) -> Tensor:
        return getattr(self.module, self.removed_name)

    def suits_tensor_cores(self) -> bool:
        """As upstream, only fp32 and fp16 are tested: the answer decides a checkpoint's keys."""
        param = self.param
        if param.dtype not in (torch.float32, torch.float16):
            return param.dim() > 0
        return param.dim() > 1 and param.shape[0] % 8 == 0 and param.shape[1] % 16 == 0

    def add_buffers(self, keep_removed: bool) -> None:
        self.module.register_buffer(self.mask_name, torch.ones_like(self.param, dtype=torch.bool))
        if keep_removed:
            self.module.register_buffer(self.removed_name, torch.zeros_like(self.param, device="cpu"))


def candidates(
    model: nn.Module,
    whitelist: Collection[type],
    custom: Mapping[type, Sequence[str]],
    allowed: Collection[str] | None,
    disallowed: Collection[str],
) -> Iterator[Target]:
    """The trainable weights of the eligible modules, whatever their sizes."""
    known = {**_CANDIDATES, **custom}
    for names in (allowed, disallowed, *custom.values()):
        if isinstance(names, str):  # `in` would match parts of it
            raise TypeError(f"ASP: names come in a list; pass [{names!r}]")
    kinds = (*whitelist, *custom)
    for kind in kinds:
        if not issubclass(kind, tuple(known)):
            raise ValueError(f"ASP: the weights of {kind.__name__} are not known; name them in custom_layer_dict")
    for module_name, module in model.named_modules():
        if not issubclass(type(module), kinds) or module_name in disallowed:
            continue
        if allowed is not None and module_name not in allowed:
            continue
        wanted = next(known[base] for base in type(module).__mro__ if base in known)
        trainable = (name for name, param in module.named_parameters() if param.requires_grad)
        targets = [Target(module, module_name, name) for name in trainable if name in wanted]
        if len({target.mask_name for target in targets}) < len(targets):
            raise ValueError(
                f"ASP: {', '.join(map(str, targets))} would share a mask, which is named after a name's last part;"
                " list the submodules' own types in custom_layer_dict"
            )
        yield from targets
