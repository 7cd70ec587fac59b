"""Sorts a model's parameters into FusedMuon's groups."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from apex._step.groups import Group


def muon_groups(
    model: nn.Module,
    *,
    parts: Mapping[str, int | Sequence[int]] | None = None,
    head: str | Iterable[str] | None = None,
    adamw: Mapping[str, Any] | None = None,
) -> list[Group]:
    """FusedMuon's groups for the trainable parameters: the hidden matrices, and last one for AdamW with all others.

    A name is that of a module or a parameter, or any run of its dotted pieces, as "qkv_proj" is of
    "layers.0.attention.qkv_proj.weight".

    Args:
        parts: for the name of a merged weight, the number of its equal parts, or each one's number of outputs.
        head: the names of the output layers. By default the one that the model declares, or its last linear layer.
        adamw: settings of the AdamW group, such as its `lr` and `betas`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups: model is a {type(model).__name__}; pass the torch.nn.Module itself")
    named = list(model.named_parameters(remove_duplicate=False))
    excluded: set[Tensor]
    if head is None:
        excluded = set(_head_of(model).parameters())
    else:
        excluded = {param for name in ([head] if isinstance(head, str) else head) for param in _called(name, named)}
    merged = {param: sizes for name, sizes in (parts or {}).items() for param in _called(name, named)}
    layouts: dict[Tensor, Group] = {}
    for path, param in named:
        module = model.get_submodule(path.rpartition(".")[0])
        if _is_hidden_matrix(path, module, param):
            layouts[param] = _layout(module, param, merged.get(param, 1))
        else:  # which also decides for a weight that is tied to it
            excluded.add(param)
    for name in parts or ():
        if excluded.issuperset(_called(name, named)):
            raise ValueError(f"muon_groups: parts names {name!r}, which has no hidden matrix; leave it out")

    groups: dict[Any, Group] = {}
    others = []
    for param in model.parameters():
        if param.requires_grad and param in excluded:
            others.append(param)
        elif param.requires_grad:
            layout = layouts[param]
            groups.setdefault(tuple(layout.values()), {"params": [], "use_muon": True, **layout})["params"].append(
                param
            )
    return [*groups.values(), *([{**(adamw or {}), "params": others, "use_muon": False}] if others else [])]


def _called(name: str, named: list[tuple[str, nn.Parameter]]) -> list[Tensor]:
    if found := [param for path, param in named if f".{name}." in f".{path}."]:
        return list(found)
    raise ValueError(f"muon_groups: the model has no parameter under {name!r}; take a name from named_parameters()")


def _head_of(model: nn.Module) -> nn.Module:
    """transformers' and timm's models say which it is, even from inside a wrapper."""
    for module in model.modules():
        for question in ("get_output_embeddings", "get_classifier"):
            if hasattr(type(module), question) and (answer := getattr(module, question)()) is not None:
                return nn.ModuleList(answer if isinstance(answer, tuple) else [answer])
    linear = (module for module in model.modules() if hasattr(module, "out_features"))
    inside: set[nn.Module] = set()
    last: nn.Module = nn.Identity()
    for module in linear:
        if module not in inside:  # a layer with adapters holds linear layers itself
            last, inside = module, set(module.modules())
    return last


def _is_hidden_matrix(path: str, module: nn.Module, param: Tensor) -> bool:
    """What is not known for one goes to AdamW, which trains anything."""
    nearest = path.lower().split(".")[-3:]  # as in patch_embed.proj.weight
    name, is_table_or_norm = nearest[-1], hasattr(module, "num_embeddings") or hasattr(module, "normalized_shape")
    if is_table_or_norm or any("embed" in piece for piece in nearest) or param.dim() < 2 or "bias" in name:
        return False
    if _is_stack(module, param):
        return min(param.shape[1:]) > 1
    # With one input channel to a filter, a convolution is a set of separate vectors.
    return "weight" in name and min(param.shape[:2]) > 1


def _is_stack(module: nn.Module, param: Tensor) -> bool:
    return param.dim() == 3 and "expert" in type(module).__name__.lower()


def _layout(module: nn.Module, param: Tensor, parts: int | Sequence[int]) -> Group:
    is_stack = _is_stack(module, param)
    is_gpt2_linear = any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)
    return {
        "parts": tuple(parts) if isinstance(parts, Sequence) else parts,
        "transposed": is_gpt2_linear or (is_stack and bool(getattr(module, "is_transposed", False))),
        "flatten": param.dim() == 3 and not is_stack,
    }
