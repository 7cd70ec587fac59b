"""Chooses the modules that are worth swapping, and names what each will fuse."""

import dis
import functools
import inspect
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from apex import _torch
from apex._fuse import calls, guards, leaves, match, peft, program, transformers
from apex._fuse.patterns import activation, elementwise, gated, linear, norm, patches, rotary
from apex._fuse.rewrite import rewritten
from apex._fuse.tape import Pending, Tape
from apex._graphs.model import class_without_graphs
from apex._ops import activation as kinds

_GATED = {kinds.SILU: "SwiGLU", kinds.GELU_TANH: "GeGLU", kinds.GELU_ERF: "GeGLU"}


class Verdict(NamedTuple):
    """A module of no known kind has neither."""

    form: str | None = None
    obstacle: str | None = None
    is_of_loss: bool = False


class _Input(NamedTuple):
    ndim: int
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")


class Plan:
    """Answers for the modules of one model, as they stand now."""

    def __init__(self) -> None:
        self._verdicts: dict[nn.Module, Verdict] = {}
        self._rotaries: dict[Any, bool] = {}

    def verdict(self, module: nn.Module) -> Verdict:
        if module not in self._verdicts:
            judge = self._of_parent if _torch.children_of(module) else _of_leaf
            self._verdicts[module] = judge(module)
        return self._verdicts[module]

    def _of_parent(self, module: nn.Module) -> Verdict:
        if peft.is_layer(module):
            obstacle = peft.obstacle(module)
            return Verdict(None if obstacle else peft.NAME, obstacle)
        if peft.owns(module):  # a wrapper of a model or a module, which has its own verdict
            return Verdict()
        parts = list(module.modules())[1:]
        if not any(map(is_linear, parts)) or forward_of(module) is nn.Module.forward or self._has_many_blocks(module):
            return Verdict()
        has_norm = any(map(self._is_norm, parts)) or bool(_names_in(module) & {"layer_norm", "rms_norm"})
        if self._calls_rotary(module):
            verdict = Verdict("rotary embedding")
        else:
            verdict = _of_mlp(module)
            if has_norm and verdict.form is None and _has_sum(module):
                verdict = Verdict("block")
        # A decorator, such as autocast's, may be the obstacle.
        copies = map(rewritten, (inspect.unwrap(forward_of(module)), forward_of(module)))
        reason = next((copy for copy in copies if isinstance(copy, str)), None)
        if reason and (verdict.form or _names_an_activation(module)):
            return Verdict(obstacle=f"its forward {reason}")
        if verdict.form and _torch.has_global_hooks():
            return Verdict(obstacle="every module has global hooks")
        return verdict

    def _is_norm(self, module: nn.Module) -> bool:
        return not _torch.children_of(module) and self.verdict(module).form in ("LayerNorm", "RMSNorm")

    def _has_many_blocks(self, module: nn.Module) -> bool:
        """Blocks are what checkpointing and sharding wrap, so no autograd node spans two."""
        lists = (part for part in module.modules() if isinstance(part, (nn.ModuleList, nn.Sequential)))
        return any(self.verdict(item).form == "block" for part in lists for item in part if item is not None)

    def _calls_rotary(self, module: nn.Module) -> bool:
        forward = inspect.unwrap(forward_of(module))
        if forward not in self._rotaries:
            self._rotaries[forward] = any(map(rotary.is_rotary, _helpers_of(forward)))
        return self._rotaries[forward]


def forward_of(module: nn.Module) -> Any:
    return guards.original_of(class_without_graphs(type(module))).forward


def _helpers_of(function: Any) -> list[FunctionType]:
    """The functions that it calls by name."""
    found = map(function.__globals__.get, function.__code__.co_names) if type(function) is FunctionType else ()
    return [helper for value in found for helper in _contents_of(value) if type(helper) is FunctionType]


def _contents_of(value: Any) -> list[Any]:
    """A decorator may have made a module of a function, so that a kernel can be put in its place."""
    return (
        [*inspect.getclosurevars(type(value).forward).nonlocals.values()] if isinstance(value, nn.Module) else [value]
    )


def _names_in(module: nn.Module) -> set[str]:
    """Of the globals and attributes that its forward and that one's helpers use."""
    forward = inspect.unwrap(forward_of(module))
    codes = (getattr(function, "__code__", None) for function in (forward, *_helpers_of(forward)))
    return {name for code in codes if code for name in code.co_names}


def _has_sum(module: nn.Module) -> bool:
    """Whether the code of the module or of a part could make a residual sum."""
    return any(_adds(inspect.unwrap(forward_of(part))) for part in module.modules() if _torch.children_of(part))


@functools.lru_cache(maxsize=1024)
def _adds(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    instructions = dis.get_instructions(code) if code else ()
    return any("ADD" in each.opname or each.argrepr in ("+", "+=") or "add" in each.argrepr for each in instructions)


def _dtype_of(module: nn.Module) -> torch.dtype:
    return next((tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()), torch.float32)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _is_conv1d(module)


def _is_conv1d(module: nn.Module) -> bool:
    return transformers.is_conv1d(guards.original_of(type(module)).forward)


def _of_leaf(module: nn.Module) -> Verdict:
    if patches.is_embedding(module):
        return Verdict(patches.NAME)
    is_lazy = any(map(nn.parameter.is_lazy, module.parameters()))
    if is_lazy or not leaves.is_candidate(module) or _is_conv1d(module):
        return Verdict()
    reasons = []
    for rank in (3, 4, 2):
        found = leaves.identify(module, _Input(rank, _dtype_of(module)), None)
        if not isinstance(found, str):
            return Verdict(found.name if isinstance(found, norm.Match) or found.is_spelled_out else None)
        reasons.append(found)
    # The name only decides whether a miss is worth a line of the report.
    names = " ".join(kind.__name__.lower() for kind in type(module).__mro__)
    is_expected = "norm" in names and not any(other in names for other in ("batchnorm", "instancenorm"))
    return Verdict(obstacle=match.most_telling(reasons) if is_expected else None)


class _DryRun(calls.Calls):
    """Records a module's forward on no data, and gives up at the first thing that it would have to compute."""

    def __init__(self) -> None:
        super().__init__(_Input(0).device)

    def serves(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor)

    def settle(self, value: Any) -> Any:
        raise match.Mismatch("it keeps or changes a value between its layers")

    def run(self) -> None:
        raise match.Mismatch("it does something else between its layers")

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_pop = getattr(function, "__name__", None) == "pop"  # harmless in a real call only
        return self.call_as_usual(function, args, kwargs) if is_pop else super().call(function, *args, **kwargs)

    def call_as_usual(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(function, nn.Module):
            raise match.Mismatch(
                f"its {type(function).__name__} {'has hooks' if _torch.has_hooks(function) else 'is not known'}"
            )
        raise match.Mismatch(f"it also uses {getattr(function, '__name__', 'something else')}")

    def call_module(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Whatever a linear layer turns out to be, with hooks or adapters, what is around it can be fused."""
        if sizes := sizes_of(module):
            return linear.record(self, args[0], torch.empty(sizes, dtype=args[0].dtype, device="meta"), None)
        if "_hf_hook" in vars(module):
            return self.run_forward(module, args, kwargs)
        return super().call_module(module, args, kwargs)


def sizes_of(module: Any) -> tuple[int, int] | None:
    """A linear layer's, as [out, in]."""
    if _is_conv1d(module):
        return match.full_shape(module.weight)[::-1]  # type: ignore[return-value]
    sizes = getattr(module, "out_features", None), getattr(module, "in_features", None)
    is_layer = isinstance(module, nn.Linear) or hasattr(module, "base_layer")
    return sizes if is_layer and all(isinstance(size, int) for size in sizes) else None  # type: ignore[return-value]


def _of_mlp(module: nn.Module) -> Verdict:
    widths = dict.fromkeys(sizes[1] for child in module.children() if (sizes := sizes_of(child)))
    verdicts = []
    for width in widths:
        training, evaluation = (_dry_run(module, width, is_training) for is_training in (True, False))
        is_alike = training == evaluation
        verdicts.append(training if is_alike else Verdict(obstacle="it branches on the training mode"))
    return min(verdicts, key=lambda verdict: (verdict.form is None, verdict.obstacle is None), default=Verdict())


def _dry_run(module: nn.Module, width: int, is_training: bool) -> Verdict:
    tape, stand_in, forward = (
        _DryRun(),
        object.__new__(guards.original_of(type(module))),
        rewritten(inspect.unwrap(forward_of(module))),
    )
    vars(stand_in).update(vars(module), training=is_training)
    x = tape.pending(tape.constant(...), (*match.FREE_SIZES[:2], width), _dtype_of(module))
    try:
        with match.in_fp32(tape.device):
            result = None if isinstance(forward, str) else forward(tape, stand_in, x)
        if type(result) is not Pending:
            return Verdict()
    except match.Mismatch as reason:
        return Verdict(obstacle=str(reason) if _looks_like_mlp(tape, module) else None)
    except Exception:  # it takes other arguments, or another shape
        return Verdict()
    return _name_of_mlp([node.step for node in program.Program(tape.nodes, [result.slot]).nodes])


def _looks_like_mlp(tape: Tape, module: nn.Module) -> bool:
    has_activation = any(isinstance(step, activation.Activation) for step, _, _ in tape.nodes)
    has_layer = any(isinstance(step, linear.Linear) for step, _, _ in tape.nodes)
    return has_activation or (has_layer and _names_an_activation(module))


def _names_an_activation(module: nn.Module) -> bool:
    """Beside a linear layer of its own."""
    children = (child for child in module.children() if leaves.is_candidate(child) and not _torch.own_tensors(child))
    found = (leaves.identify(child, _Input(3), None) for child in children)
    is_named = _names_in(module) & {"relu", "silu", "gelu"} or any(isinstance(x, activation.Match) for x in found)
    return bool(is_named) and any(map(is_linear, module.children()))


def _name_of_mlp(steps: list[Any]) -> Verdict:
    layers = [step for step in steps if isinstance(step, linear.Linear)]
    gates = [step for step in (*steps, *(layer.before for layer in layers)) if isinstance(step, gated.Gated)]
    if not gates and not any(isinstance(layer.after, activation.Activation) for layer in layers):
        return Verdict()
    if any(isinstance(step, (elementwise.Add, elementwise.Multiply, elementwise.Scale)) for step in steps):
        return Verdict(obstacle="it has an extra term or factor")
    return Verdict(_GATED.get(gates[0].spec.kind, "gated MLP") if gates else "MLP")
