"""`apex.fuse` and `apex.fusion_report`. The architecture page says how the parts fit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

from torch import nn

from apex._fuse import classes, guards, heads, loss, peft, transformers
from apex._fuse import fp8 as narrow
from apex._fuse.patterns import experts
from apex._fuse.plan import Plan, Verdict
from apex._graphs import model as graphed

Model = TypeVar("Model", bound=nn.Module)


def fuse(
    model: Model,
    *,
    keep_logits: bool = False,
    eval_logits: bool = True,
    graphs: bool = False,
    fp8: Literal["tensorwise", "rowwise"] | None = None,
    fp8_exclude: str | Iterable[str] = (),
) -> Model:
    """Swaps the modules that it recognises for fused forms, in place, and returns the model.

    Parameters, `state_dict` keys, hooks and `isinstance` answers stay as they were. `fusion_report` says what was
    swapped, and why anything was left.

    Args:
        keep_logits: leaves a language model's loss alone. The fused one returns no logits from a training step.
        eval_logits: False fuses the loss in evaluation too, in every call that has labels.
        graphs: on a GPU, replays the forward and backward of training calls as CUDA graphs.
        fp8: runs the products of the linear layers that are large enough in FP8, with a scale for each tensor or
            for each row. A later call without it turns FP8 off.
        fp8_exclude: layers that stay wide. Each entry is one or more parts of a module's name, such as "down_proj" or
            "layers.0", and may have `fnmatch`'s wildcards.
    """
    _check(model)
    if keep_logits and not eval_logits:
        raise ValueError("apex.fuse: keep_logits=True and eval_logits=False contradict each other; give one of them")
    if graphs and not classes.may_subclass(graphed.class_without_graphs(type(model))):
        name = type(model).__name__
        raise ValueError(f"apex.fuse: graphs=True cannot serve {name}, since {guards.READS_CLASS}; use apex.capture")
    decisions = narrow.decide(model, fp8, fp8_exclude, graphs)
    graphed.disable(model)
    narrow.mark(model, decisions)
    for _, module, verdict, head in list(_survey(model)):
        if verdict.form and not _is_swapped(module):
            (experts.swap if verdict.form == experts.NAME else classes.swap)(module)
        if verdict.form == loss.NAME:
            vars(module)[loss.SKIPS] = "never" if keep_logits else "in training" if eval_logits else "always"
            vars(module).update({loss.HEAD: head} if head else {})
        elif verdict.obstacle and verdict.is_of_loss and not keep_logits:
            loss.warn_once(module, verdict.obstacle)
    if graphs:
        graphed.enable(model)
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
    """What is fused in the model as it stands, with any hooks and adapters that were added since `fuse`.

    Of the loss it tells what the last training step did, and before the first what can be foreseen.
    """
    _check(model)
    report = Report({}, {})
    for name, module, (form, obstacle, _), _ in _survey(model):
        if form and not _is_swapped(module) and not (form == peft.NAME and _is_inside(name, report)):
            obstacle = "apex.fuse has not been asked to swap it"
        elif form == loss.NAME:
            obstacle = loss.why_not_fused(module)
        if obstacle:
            report.left[name] = obstacle
        elif form:
            report.swapped[name] = form
    return report


def _is_inside(name: str, report: Report) -> bool:
    """Of a module whose calls go through a tape, which serves the adapters that came later."""
    parts = name.split(".")
    forms = (report.swapped.get(".".join(parts[:depth])) for depth in range(len(parts)))
    return any(form and form != loss.NAME for form in forms)


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"apex.fuse works on a torch.nn.Module, not a {type(model).__name__}; pass the model itself")


def _is_swapped(module: nn.Module) -> bool:
    return classes.is_swapped(module) or experts.is_swapped(module)


def _survey(model: nn.Module) -> Iterator[tuple[str, nn.Module, Verdict, str | None]]:
    """Each module's name, itself, its verdict, and for a hand-written language model the path of its head."""
    plan, modules = Plan(), dict(model.named_modules())
    head, layers = heads.find(model), narrow.verdicts(model)
    owners = heads.owners(model, head) if head else {}
    for name, module in modules.items():
        if name in owners or loss.HEAD in vars(module) or (transformers.is_model(module) and loss.head_of(module)):
            verdict = Verdict(loss.NAME, is_of_loss=True)
        elif transformers.is_model(module):
            verdict = Verdict(None, loss.NO_HEAD if transformers.predicts_tokens(module) else None, True)
        elif head and not owners and module is model:
            verdict = Verdict(None, loss.NO_LOSS, True)
        elif module in layers:
            verdict = layers[module]
        elif transformers.is_experts(module):
            reason = experts.why_not_fused(module)
            verdict = Verdict(None if reason else experts.NAME, reason)
        else:
            verdict = plan.verdict(module)
        if verdict.form and not _is_swapped(module) and (reason := classes.why_not_swappable(module)):
            verdict = verdict._replace(form=None, obstacle=reason)
        yield name, module, verdict, owners.get(name)
