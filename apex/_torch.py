"""Every private name of torch that apex leans on. No other file may use one.

Each is declared with `_private`, beside a check of what apex expects of it. The tests and `python -m apex` run the
checks. Where a torch lacks a name, a public path stands in, or else its use raises an error that names the torch to
install. The names here are torch's own objects, not wrappers, so a call costs no more and torch.compile knows them.
"""

import functools
import importlib
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.optim.optimizer import register_optimizer_step_post_hook

from apex._library import OLDEST_TORCH, dotted, parse_version

NEWEST_CHECKED = (2, 14)

_F = TypeVar("_F", bound=Callable[..., Any])


class Name(NamedTuple):
    path: str
    check: Callable[[Any], object]  # takes `used`, and returns whether it does what apex expects
    used: Any  # torch's object, or what stands in for it
    public: Any


NAMES: list[Name] = []


def _relies_on(description: str, check: Callable[[], object]) -> None:
    """Declares what has no path from `torch`, such as an attribute of instances."""
    NAMES.append(Name(description, lambda _: check(), None, None))


def _private(path: str, check: Callable[[Any], object], public: Any = None) -> Any:
    """The object at `path`; on a torch without it, `public`, or else a function that raises.

    A property, such as ``torch.Tensor._version``, gives a function that reads it.
    """
    try:
        used = _find(path)
    except (AttributeError, ImportError):
        used = functools.partial(_refuse, path) if public is None else public
    NAMES.append(Name(path, check, used, public))
    return used


def _find(path: str) -> Any:
    found: Any = torch
    for part in path.split(".")[1:]:
        is_unloaded = hasattr(found, "__path__") and not hasattr(found, part)
        found = importlib.import_module(f"{found.__name__}.{part}") if is_unloaded else getattr(found, part)
    return operator.attrgetter(part) if hasattr(type(found), "__set__") else found


def _complaint(path: str) -> str:
    return (
        f"apex needs {path}, which torch {torch.__version__} has changed; upgrade apex, or install a torch from "
        f"{dotted(OLDEST_TORCH)} to {dotted(NEWEST_CHECKED)}"
    )


def _refuse(path: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(_complaint(path))


def failures() -> list[str]:
    """Runs every check on the CPU. Returns a message, with the cure, for each name that fails."""
    messages = []
    for name in NAMES:
        try:
            with torch.enable_grad():
                holds = name.check(name.used)
        except Exception:  # a changed name can fail in any way
            holds = False
        if not holds:
            messages.append(_complaint(name.path))
    return messages


def _inside(transform: Callable[..., Any], look: Callable[[Tensor], Any]) -> Any:
    """What `look` makes of its argument under a transform such as vmap."""
    seen = []
    transform(lambda x: seen.append(look(x)) or x + 1)(torch.ones(2))  # type: ignore[func-returns-value]
    return seen[0]


def _in_backward(look: Callable[[Tensor], Any], **options: Any) -> Any:
    """What `look` makes of a gradient during a backward pass."""
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.grad_fn.register_prehook(lambda grads: seen.append(look(grads[0])))  # type: ignore[union-attr]
    torch.autograd.grad(y, x, torch.ones((3, 2) if options else 2), **options)
    return seen[0]


# The compiler


def _marks_as_constant(assume_constant_result: Any) -> bool:
    return vars(assume_constant_result(lambda: None)).items() <= vars(constant_result(lambda: None)).items()


def constant_result(function: _F) -> _F:
    """``torch.compiler.assume_constant_result``, without the second that importing the compiler takes."""
    if parse_version(torch.__version__) > NEWEST_CHECKED:
        return torch.compiler.assume_constant_result(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_private("torch.compiler.assume_constant_result", _marks_as_constant)

#: ``torch.compiler.disable``, which imports the compiler only at the first call.
disable_compiler = _private(
    "torch._disable_dynamo", lambda disable: disable(lambda x: -x)(1) == -1, torch.compiler.disable
)


@constant_result  # traced by torch.compile, is_exporting() says True
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


# Transforms


def _tells_dual_level(level: Any) -> bool:
    with forward_ad.dual_level():
        inside = is_transforming()
    return inside and not is_transforming()


#: True under ``torch.jit.trace``, and quicker than ``torch.jit.is_tracing``.
is_tracing = _private("torch._C._get_tracing_state", lambda is_tracing: not is_tracing(), torch.jit.is_tracing)
is_in_torch_func = _private(
    "torch._C._are_functorch_transforms_active", lambda active: _inside(torch.vmap, lambda _: active()) and not active()
)
#: Whether a gradient is one of ``is_grads_batched``.
is_batched_gradient = _private(
    "torch._C._functorch.is_legacy_batchedtensor",
    lambda is_batched: _in_backward(is_batched, is_grads_batched=True) and not _in_backward(is_batched),
)
_private("torch.autograd.forward_ad._current_level", _tells_dual_level)


def is_transforming() -> bool:
    """Whether tracing, ``torch.func``, forward-mode AD or export is under way."""
    try:
        return is_tracing() or is_in_torch_func() or forward_ad._current_level >= 0 or _is_exporting()
    except AttributeError:
        _refuse("torch.autograd.forward_ad._current_level")


# Autograd


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` outside torch.compile and `is_transforming`.

    It leaves out the Python wrapper, which only looks for ``torch.func`` and costs a tenth of a small call.
    """
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def _applies_quickly(_: Any) -> bool:
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 3)
        backward = staticmethod(lambda ctx, grad: grad * 5)

    x = torch.ones((), requires_grad=True)
    y = quick_apply(Triple)(x)
    return y.item() == 3 and torch.autograd.grad(y, x)[0].item() == 5


def _calls_back_at_the_end(queue: Any) -> bool:
    calls: list[None] = []
    return _in_backward(lambda _: queue(lambda: calls.append(None)) or len(calls)) == 0 and len(calls) == 1


_private("torch._C._FunctionBase", _applies_quickly)
#: The number of the backward pass that is running, or -1.
current_backward_id = _private(
    "torch._C._current_graph_task_id", lambda number: number() == -1 and _in_backward(lambda _: number()) >= 0
)
current_autograd_node = _private(
    "torch._C._current_autograd_node", lambda node: node() is None and "Mul" in _in_backward(lambda _: node().name())
)
#: Has a function called when the running backward pass ends.
queue_callback = _private("torch.autograd.Variable._execution_engine.queue_callback", _calls_back_at_the_end)
#: False inside ``autograd.grad`` and ``backward(inputs=...)``.
is_whole_backward = _private(
    "torch.autograd._is_checkpoint_valid", lambda is_whole: is_whole() and not _in_backward(lambda _: is_whole())
)


# Tensors

#: How often a tensor has been changed in place.
version = _private("torch.Tensor._version", lambda version: version(torch.ones(1).add_(1)) > version(torch.ones(1)))
is_view = _private("torch.Tensor._is_view", lambda is_view: is_view(torch.ones(2)[1:]) and not is_view(torch.ones(2)))
base_of = _private("torch.Tensor._base", lambda base_of: base_of(torch.ones(2)[1:]).shape == (2,))
#: The address of a tensor's C++ object. apex/_ops/multi_tensor/table.py verifies it, and does without if it must.
handle = _private("torch.Tensor._cdata", lambda handle: isinstance(handle(torch.ones(1)), int), id)


# Modules


def _hooked(register: str) -> torch.nn.Module:
    module = torch.nn.Identity()
    getattr(module, register)(lambda *_: None)
    return module


def _tells_hooks(_: Any) -> bool:
    kinds = ("forward", "forward_pre", "full_backward", "full_backward_pre")
    is_seen = all(has_hooks(_hooked(f"register_{kind}_hook")) for kind in kinds)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        return is_seen and has_global_hooks() and len(forward_hooks(_hooked("register_forward_hook"))) == 1


def _lists_parts(_: Any) -> bool:
    norm = torch.nn.BatchNorm1d(1)
    has_tensors = {"weight", "running_mean"} <= own_tensors(norm).keys()
    return has_tensors and children_of(torch.nn.Sequential(norm)) == {"0": norm} and may_skip_call(norm)


global_hooks = [
    _private(f"torch.nn.modules.module._global_{kind}_hooks", _tells_hooks)
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_private("torch.nn.Module._call_impl", _lists_parts)


def has_global_hooks() -> bool:
    return any(global_hooks)


def has_hooks(module: Any) -> bool:
    """Of its own or global, forward or backward."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own) or any(global_hooks)


def all_hooks(module: Any) -> list[Any]:
    own = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return [hook for table in (*own, *global_hooks) for hook in table.values()]


def forward_hooks(module: Any) -> list[Any]:
    return list(module._forward_hooks.values())


children_of = operator.attrgetter("_modules")


def tensor_of(module: Any, name: str) -> Any:
    """``getattr``, but quicker for a parameter."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def may_skip_call(module: Any) -> bool:
    """Whether a call would only run the class's `forward`."""
    own = module.__dict__
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or own.get("_compiled_call_impl")
        or type(module).__call__ is not torch.nn.Module.__call__
        or any(global_hooks)
    )


def own_tensors(module: Any) -> dict[str, Any]:
    """Its parameters and buffers by name, of which some may be None."""
    return {**module._parameters, **module._buffers} if module._buffers else module._parameters


def _keeps_its_books() -> bool:
    module = _hooked("register_forward_pre_hook")
    module.register_parameter("absent", None)
    module.register_buffer("unsaved", None, persistent=False)
    books = (own_parameters(module), unsaved_buffers(module), len(forward_pre_hooks(module)))
    return books == ({"absent": None}, {"unsaved"}, 1)


def _overridden(path: str, use: Callable[[Any], Any], base: type = torch.nn.Identity, **options: Any) -> str:
    """Declares a method that a class of ours overrides, which `use` of a `base` must call. Returns its name."""
    method = path.rpartition(".")[2]

    def is_called(original: Any) -> bool:
        calls = []

        def override(*args: Any, **kwargs: Any) -> Any:
            calls.append(method)
            return original(*args, **kwargs)

        use(type("Subclass", (base,), {method: override})(**options))
        return bool(calls)

    _private(path, is_called)
    return method


def _convolves(conv: Any) -> None:
    conv(torch.ones(1, 1, 1, device="meta"))


own_parameters, unsaved_buffers = operator.attrgetter("_parameters"), operator.attrgetter("_non_persistent_buffers_set")
forward_pre_hooks = operator.attrgetter("_forward_pre_hooks")
_relies_on("torch.nn.Module's dicts of parameters, buffers and hooks", _keeps_its_books)
_overridden("torch.nn.Module._apply", lambda module: module.to_empty(device="cpu"))
_overridden("torch.nn.Module._load_from_state_dict", lambda module: module.load_state_dict({}))
CONV_FORWARD = _overridden(
    "torch.nn.Conv1d._conv_forward",
    _convolves,
    torch.nn.Conv1d,
    in_channels=1,
    out_channels=1,
    kernel_size=1,
    device="meta",
)
_private("torch.nn.modules.batchnorm._BatchNorm", lambda _: issubclass(torch.nn.BatchNorm2d, BatchNorm))
#: The method with which DataParallel copies a module.
REPLICATE = "_replicate_for_data_parallel"
_private(f"torch.nn.Module.{REPLICATE}", lambda replicate: is_replica(replicate(torch.nn.Identity())))
_private("torch._C.ScriptModule._get_method", callable)


def is_replica(module: Any) -> bool:
    return getattr(module, "_is_replica", False)


def scripted_forward(module: Any) -> Callable[..., Any]:
    """The compiled `forward`, whatever the attribute of that name now holds."""
    return module._c._get_method("forward")


#: The attribute under which ``torch.compile`` keeps a module.
COMPILED_MODULE = "_orig_mod"
_relies_on(
    "OptimizedModule._orig_mod", lambda: hasattr(torch.compile(torch.nn.Identity(), backend="eager"), COMPILED_MODULE)
)


# Tracing, tensor subclasses and checkpoints


def _sees_operators(mode: Any) -> bool:
    seen = []

    class Counting(mode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(op.overloadpacket.__name__)
            return op(*args)

    x = torch.ones(1)
    with Counting():
        x.neg()
        with without_dispatch_modes():
            x.abs()
    return seen == ["neg"]


def _wraps(_: Any) -> bool:
    class Hollow(Tensor):
        __torch_function__ = classmethod(lambda *_: "function")  # type: ignore[assignment]
        __torch_dispatch__ = classmethod(lambda *_: torch.ones(()))  # type: ignore[assignment]

    hollow = wrapper_subclass(Hollow, (2,), dtype=torch.float32, device="cpu")
    with without_subclass_functions():
        is_dispatched = hollow.shape == (2,) and hollow.sum() == 1
    return bool(is_dispatched) and hollow.sum() == "function"


def _takes_a_window(attention: Any) -> bool:
    names = [argument.name for argument in attention._schema.arguments]
    is_in_order = names[3:10] == "cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask".split()  # noqa: SIM905
    return is_in_order and {"scale", "window_size_left", "window_size_right"} <= set(names)


def _finds_checkpoint(_: Any) -> bool:
    x, seen = torch.ones(1, requires_grad=True), []
    run = _find("torch.utils.checkpoint.checkpoint")
    y = run(lambda x: seen.append(current_checkpoint()) or x.sin(), x, use_reentrant=False)  # type: ignore[func-returns-value]
    y.backward()
    return len(seen) == 2 and seen[0] is seen[1] is not None and current_checkpoint() is None


DispatchMode = _private("torch.utils._python_dispatch.TorchDispatchMode", _sees_operators)
without_dispatch_modes = _private(
    "torch.utils._python_dispatch._disable_current_modes", lambda _: _sees_operators(DispatchMode)
)
#: A tensor of a subclass that has a shape but no memory.
wrapper_subclass = _private("torch.Tensor._make_wrapper_subclass", _wraps)
without_subclass_functions = _private("torch._C.DisableTorchFunctionSubclass", _wraps)
leaves = _private("torch.utils._pytree.tree_leaves", lambda leaves: leaves((1, {"a": [2]})) == [1, 2])
map_only = _private("torch.utils._pytree.tree_map_only", lambda map_only: map_only(int, str, [1, 0.5]) == ["1", 0.5])
#: Whether the running backward pass has ``retain_graph``.
keeps_graph = _private(
    "torch._C._autograd._get_current_graph_task_keep_graph", lambda keeps: not _in_backward(lambda _: keeps())
)
_saving_hooks = _private("torch._C._autograd._top_saved_tensors_default_hooks", _finds_checkpoint)
#: A view that autograd takes for a tensor of its own.
untracked_view = _private("torch.ops.aten._unsafe_view.default", lambda view: not is_view(view(torch.ones(2), [2])))
_flash_attention = _private("torch.ops.aten._flash_attention_forward.default", _takes_a_window)
_has_kernel = _private(
    "torch._C._dispatch_has_kernel_for_dispatch_key", lambda has: has("aten::layer_norm", "AutocastCUDA")
)


def window_attention(query: Tensor, key: Tensor, value: Tensor, before: int, after: int, scale: float | None) -> Tensor:
    """Flash attention on [batch, heads, length, width], in which a query sees that many keys around its own."""
    operands, length = (x.transpose(1, 2) for x in (query, key, value)), query.shape[2]
    options = {"scale": scale, "window_size_left": before, "window_size_right": after}
    return _flash_attention(*operands, None, None, length, length, 0.0, after == 0, False, **options)[0].transpose(1, 2)


def current_checkpoint() -> Any:
    """An object that stands for a non-reentrant checkpoint, in its forward pass and its recomputation alike."""
    hooks = _saving_hooks(True)
    pack = hooks and inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents()
    return cells["frame"].cell_contents if "frame" in cells else None


@functools.cache
def autocast_widens(norm: str) -> bool:
    """Whether CUDA's autocast has a rule for this norm, which runs it in fp32."""
    return _has_kernel(norm, "AutocastCUDA")


# CUDA graphs


def _swaps(swap: Any) -> bool:
    leaf, other = torch.ones(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    doubled = leaf * 2
    swap(leaf, other)
    (leaf * 3).backward()
    swap(leaf, other)
    doubled.backward()
    return bool(leaf.item() == 1 and leaf.grad == 2 and other.grad == 3)


def _counts_uses(_: Any) -> bool:
    tensor = torch.ones(2)
    storage = tensor.untyped_storage()
    before, view = storage_uses(storage), tensor[1:]
    return storage_uses(view.untyped_storage()) == before + 1


def _lists_tensor_hooks(hooks: Any) -> bool:
    leaf = torch.ones(1, requires_grad=True)
    return not hooks(leaf) and bool(leaf.register_hook(abs)) and bool(hooks(leaf))


#: Exchanges all that two tensors are, their autograd state included, under the same Python objects.
swap_contents = _private("torch._C._swap_tensor_impl", _swaps)
_storage_uses = _private("torch._C._storage_Use_Count", _counts_uses)
tensor_hooks = _private("torch.Tensor._backward_hooks", _lists_tensor_hooks)
# Only builds with CUDA have these. They do what `capture_end` leaves undone when it fails.
end_allocating_to_pool: Any = getattr(torch._C, "_cuda_endAllocateToPool", None)
release_pool: Any = getattr(torch._C, "_cuda_releasePool", None)


def storage_uses(storage: torch.UntypedStorage) -> int:
    return _storage_uses(storage._cdata)


def _names_its_shard() -> bool:
    return not torch.distributed.is_available() or {"_local_tensor", "_spec"} <= set(
        dir(_find("torch.distributed.tensor.DTensor"))
    )


#: A DTensor's own memory. ``to_local`` would pass through autograd.
local_shard = operator.attrgetter("_local_tensor")
#: Its mesh, placements and whole shape, in one object.
sharding = operator.attrgetter("_spec")
_relies_on("DTensor._local_tensor and _spec", _names_its_shard)


# Operators


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _zero_each(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        tensor.zero_()


def _leaves(value: float, change: Callable[[list[Tensor]], Any]) -> bool:
    tensor = torch.ones(1, dtype=torch.bfloat16)
    change([tensor])
    return tensor.item() == value


def _assert_now(holds: Tensor, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def _asserts(assert_async: Any) -> bool:
    assert_async(torch.tensor(True), "holds")
    try:
        assert_async(torch.tensor(False), "fails")
    except RuntimeError as error:
        return "fails" in str(error)
    return False


foreach_copy = _private(
    "torch._foreach_copy_", lambda copy: _leaves(2, lambda x: copy(x, [2.0 * x[0].float()])), _copy_each
)
foreach_zero = _private("torch._foreach_zero_", lambda zero: _leaves(0, zero), _zero_each)
#: Asserts on the tensor's device, so that the host does not wait.
assert_async = _private("torch._assert_async", _asserts, _assert_now)
#: relu(bias + ab), in the GEMM's epilogue.
addmm_relu = _private(
    "torch._addmm_activation",
    lambda addmm_relu: addmm_relu(torch.tensor([-2.0, 2.0]), torch.ones(1, 1), torch.ones(1, 2)).tolist() == [[0, 3]],
    lambda bias, a, b: torch.addmm(bias, a, b).relu_(),
)


def _scales_its_product(scaled_mm: Any) -> bool:
    a, scale = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.full((1, 1), 2.0)
    return scaled_mm(a, a.t(), scale, scale, None, None, torch.bfloat16, False)[0, 0].item() == 64


scaled_mm = _private("torch._scaled_mm", _scales_its_product)


def _takes(leading: str, returns: int) -> Callable[[Any], bool]:
    """The check of an operator that only a GPU runs: the names of its leading arguments, and how much it returns."""

    def check(operator: Any) -> bool:
        schema, names = operator.default._schema, leading.split()
        arguments = [argument.name for argument in schema.arguments]
        return arguments[: len(names)] == names and len(schema.returns) == returns

    return check


_SEQUENCES = "cum_seq_q cum_seq_k max_q max_k dropout_p is_causal"
flash_attention_forward = _private(
    "torch.ops.aten._flash_attention_forward", _takes(f"query key value {_SEQUENCES} return_debug_mask scale", 5)
)
flash_attention_backward = _private(
    "torch.ops.aten._flash_attention_backward",
    _takes(f"grad_out query key value out logsumexp {_SEQUENCES} rng_state unused scale", 3),
)


# Optimizers and GradScaler


def _used_scaler(optimizer: Any) -> Any:
    """A scaler by 4, with an overflow in the gradient of `optimizer`'s only parameter."""
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = scaler.scale(torch.full_like(param, torch.inf))
    return scaler


def _small_optimizer() -> torch.optim.Optimizer:
    return torch.optim.SGD([torch.ones(1, device="cpu")])


def _records_overflow(check: Any) -> bool:
    scaler = _used_scaler(optimizer := _small_optimizer())
    check(scaler, optimizer)
    record = scaler_records(scaler)[id(optimizer)]
    return record["stage"].name == "READY" and sum(record["found_inf_per_device"].values()) == 1


def _lists_hooks(_: Any) -> bool:
    optimizer = _small_optimizer()
    before = has_step_hooks(optimizer)
    optimizer.register_step_pre_hook(lambda *_: None)
    return has_step_hooks(optimizer) and (not before or any(_global_step_hooks))


# The functions below call these on the instance, since subclasses override them.
_private(
    "torch.amp.GradScaler._check_scale_growth_tracker",
    lambda scale_of: scale_of(_used_scaler(_small_optimizer()), "step")[0] == 4,
)
_private("torch.amp.GradScaler._check_inf_per_device", _records_overflow)
_plain_skip = _private("torch.amp.GradScaler._maybe_opt_step", callable)
_global_step_hooks = [
    _private(f"torch.optim.optimizer._global_optimizer_{when}_hooks", _lists_hooks) for when in ("pre", "post")
]
_own_step_hooks: set[int] = set()
#: As a subclass's ``__torch_function__``, it has torch's functions return plain tensors.
no_torch_function = _private("torch._C._disabled_torch_function_impl", callable)


def _unscales(scaler: Any) -> None:
    make_scale(scaler, lambda: torch.device("cpu"))
    optimizer = _small_optimizer()
    optimizer.param_groups[0]["params"][0].grad = torch.ones(1, device="cpu")
    scaler.unscale_(optimizer)


_overridden("torch.amp.GradScaler._unscale_grads_", _unscales, torch.amp.GradScaler, device="cpu")


def make_scale(scaler: Any, device: Callable[[], torch.device]) -> None:
    """Unless it has one; torch makes it at the first call of `scale`."""
    if scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(device())


def _is_called_by_clip_grad_norm(_: Any) -> bool:
    return CLIPPING_HELPER in inspect.unwrap(torch.nn.utils.clip_grad.clip_grad_norm_).__code__.co_names


#: The function of ``torch.nn.utils.clip_grad`` to which ``clip_grad_norm_`` hands its parameters.
CLIPPING_HELPER = "_clip_grads_with_norm_"
_private(f"torch.nn.utils.clip_grad.{CLIPPING_HELPER}", _is_called_by_clip_grad_norm)


def mark_stepped(optimizer: Any) -> None:
    """Keeps a scheduler from warning that it came before the optimizer's first step."""
    optimizer._opt_called = True


def _marks_as_a_scheduler_does() -> bool:
    marked, stepped = _small_optimizer(), _small_optimizer()
    before = set(vars(marked))
    mark_stepped(marked)
    torch.optim.lr_scheduler.StepLR(stepped, 1)
    stepped.step()
    return all(vars(stepped).get(name) is True for name in vars(marked).keys() - before)


_relies_on("Optimizer._opt_called", _marks_as_a_scheduler_does)


def scale_of(scaler: Any) -> Tensor:
    return scaler._check_scale_growth_tracker("step")[0]


def check_for_overflow(scaler: Any, optimizer: Any) -> None:
    scaler._check_inf_per_device(optimizer)


def scaler_records(scaler: Any) -> dict[int, dict[str, Any]]:
    """By each optimizer's `id`, its "stage" and its "found_inf_per_device"."""
    return scaler._per_optimizer_states


def skips_as_torch_does(kind: type) -> bool:
    return getattr(kind, "_maybe_opt_step", None) is _plain_skip


def has_step_hooks(optimizer: Any) -> bool:
    """Not counting those from `after_every_step`."""
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return True
    return any(_global_step_hooks) and any(hooks.keys() - _own_step_hooks for hooks in _global_step_hooks)


_is_profiling = _private("torch.autograd._profiler_enabled", lambda ask: isinstance(ask(), bool), lambda: True)


def may_skip_label() -> bool:
    """Whether nobody would see the label that torch gives an optimizer's call, which costs as much as two launches."""
    return not (torch.compiler.is_compiling() or _is_profiling())


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """``Optimizer.profile_hook_step``, which goes straight to `step` when that has nothing to do."""
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not may_skip_label():  # a closure might register a hook
            return hooked(self, *args, **kwargs)
        if self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks or any(_global_step_hooks):
            return hooked(self)
        return step(self)

    return wrapper


def is_hooks_wrapper(function: Any) -> bool:
    """Whether it is torch's code or `with_step_hooks`."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return module.startswith("torch.") or module == __name__


def after_every_step(hook: Callable[..., None]) -> None:
    """Of any optimizer, for a hook that reads no gradient and does not care whether the step was skipped."""
    _own_step_hooks.add(register_optimizer_step_post_hook(hook).id)


def register_first_step_post_hook(optimizer: Any, hook: Callable[..., None]) -> Any:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
    return handle


def can_have_step_hooks(optimizer: Any) -> bool:
    """False for a wrapper that has skipped `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks") and hasattr(optimizer, "_optimizer_step_post_hooks")
