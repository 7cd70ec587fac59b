"""`apex.fuse` and `apex.fusion_report`."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from apex._fuse import catalog, classes, guards

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, *, keep_logits: bool = False) -> Model:
    """Swaps the modules that it recognises for fused forms, in place, and returns the model.

    Parameters, `state_dict` keys, hooks and `isinstance` answers stay as they were. `fusion_report` says what was
    swapped, and why anything was left.

    Args:
        keep_logits: leaves a language model's loss alone. The fused one returns no logits from a training step.
    """
    _check(model)
    for module in model.modules():
        original = guards.original_of(type(module))
        form = catalog.form_of(original)
        if form is catalog.LOSS and keep_logits:
            module.__class__ = original
        elif form is not None and original is type(module) and _obstacle(module, form) is None:
            module.__class__ = classes.fused(original)  # type: ignore[arg-type]
    for module in _feeding_only_gemms(model):
        vars(module)[guards.FEEDS_GEMMS] = True
    return model


@dataclass(frozen=True)
class Report:
    """By module name: what each swapped module now fuses, and why each of a known kind was left."""

    swapped: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for verb, entries in (("swapped", self.swapped), ("left", self.left)):
            names = defaultdict(list)
            for name, text in entries.items():
                names[text].append(name or "the model")
            for text, (first, *others) in names.items():
                lines.append(f"{verb} {first}{f' and {len(others)} more' if others else ''}: {text}")
        return "\n".join(lines) or "no module is of a kind that apex.fuse knows"


def fusion_report(model: nn.Module) -> Report:
    """What is fused in the model as it stands, with any hooks and adapters that were added since `fuse`."""
    _check(model)
    report = Report({}, {})
    for name, module in model.named_modules():
        ancestors = type(module).__mro__
        known = next((ancestor for ancestor in ancestors if catalog.form_of(ancestor)), None)
        if known is None or (form := catalog.form_of(known)) is None:
            continue
        if guards.original_of(known) is not known:
            reason = form.obstacle(module)
        elif known is not type(module):
            reason = f"{type(module).__name__} is an unknown subclass of {known.__name__}"
        else:
            reason = _obstacle(module, form) or "apex.fuse has not been asked to swap it"
        if reason is None:
            report.swapped[name] = form.name
        else:
            report.left[name] = reason
    return report


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"apex.fuse works on a torch.nn.Module, not a {type(model).__name__}; pass the model itself")


def _obstacle(module: nn.Module, form: catalog.Form) -> str | None:
    return catalog.unfamiliar(module) or form.obstacle(module)


def _feeding_only_gemms(model: nn.Module) -> set[nn.Module]:
    """The swapped modules whose every use is as the input of a known block's projections."""
    feeding: set[nn.Module] = set()
    others: set[nn.Module] = set()
    for parent in model.modules():
        names = catalog.feeders_of(parent)
        for name, child in parent._modules.items():
            if child is not None and guards.original_of(type(child)) is not type(child):
                (feeding if name in names else others).add(child)
    return feeding - others
