"""All that apex.fuse knows of Hugging Face's libraries. None is imported for it, and no family of models is named."""

import functools
import inspect
import re
import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch

# A version whose cache layers mention anything else may keep state that `_adopt` would not set.
_KNOWN_NAMES = {"keys", "values", "dtype", "device", "is_initialized", "lazy_initialization", "torch", "tensor", "cat"}
_FIRST_TRL_WITHOUT_LOGITS = (1, 10)
_EXPERTS_HOME = "transformers.integrations.moe"
_EXPERTS_FLAGS = {
    "has_bias": "its projections have biases",
    "has_gate": "it has no gate",
    "has_post_expert_norm": "it has a norm after each expert",
    "is_concatenated": "its gate and its values are interleaved",
}
#: The default implementations of experts: the first of version 5, and that of its later releases.
GROUPED_EXPERTS, AUTOMATIC_EXPERTS = "grouped_mm", "auto"


@functools.lru_cache(maxsize=1024)
def _is_function(function: Any, home: str, name: str) -> bool:
    """False for a patch, even one that has taken the function's names."""
    return (
        getattr(function, "__globals__", {}).get("__name__") == f"transformers.{home}"
        and getattr(function, "__qualname__", None) == name
    )


def is_conv1d(forward: Any) -> bool:
    """GPT-2's linear layer, whose weight is [in, out]."""
    return _is_function(forward, "pytorch_utils", "Conv1D.forward")


def is_context_variable(value: Any) -> bool:
    """Of the kernels library, which sets one around attention. Its methods only keep a value."""
    return type(value).__name__ == "CompileableContextVar" and type(value).__module__.startswith("kernels.")


def call_method(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls it, but fills an empty key-value cache without copying.

    A model makes a cache even for a training step, and an empty one concatenates its first entries with nothing.
    """
    if (
        len(args) > 2
        and _is_function(method.__func__, "cache_utils", "Cache.update")
        and not method.__self__.offloading
    ):
        layers, index = method.__self__.layers, args[2]
        if index < len(layers) and _is_empty_and_stock(layers[index]):
            return _adopt(layers[index], *args[:2])
    return method(*args, **kwargs)


def _is_empty_and_stock(layer: Any) -> bool:
    for name in ("update", "lazy_initialization"):
        if name in vars(layer) or not _is_known(getattr(type(layer), name, None), name):
            return False
    return not layer.is_initialized


@functools.lru_cache
def _is_known(method: Any, name: str) -> bool:
    return _is_function(method, "cache_utils", f"DynamicLayer.{name}") and set(method.__code__.co_names) <= _KNOWN_NAMES


def _adopt(layer: Any, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    # Autograd would forbid `reset()` and `detach_()` on what it knew to be views. Nothing else uses their memory.
    keys, values = _torch.untracked_view(keys, keys.shape), _torch.untracked_view(values, values.shape)
    vars(layer).update(keys=keys, values=values, dtype=keys.dtype, device=keys.device, is_initialized=True)
    return keys, values


def window_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int, int, Tensor] | None:
    """The fields of a `window.Hint`, for a call of an attention function with a sliding window and a mask."""
    width = kwargs.get("sliding_window")
    if type(width) is not int or width < 1 or len(args) < 5:
        return None
    module, mask = args[0], args[4]
    if type(mask) is not Tensor or mask.dtype != torch.bool:
        return None
    return width - 1, 0 if getattr(module, "is_causal", True) else width - 1, id(module), mask


def is_model(module: nn.Module) -> bool:
    return is_model_class(type(module))


def is_model_class(kind: type) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and issubclass(kind, base)


def expects_subclasses(kind: type) -> bool:
    """Whether a subclass needs its `__init_subclass__`.

    A model's notes which outputs can be recorded. In later releases a layer's wraps `forward` in the activation
    checkpoint, of which only the outermost acts.
    """
    hook = getattr(kind.__init_subclass__, "__func__", None)
    return is_model_class(kind) or _is_function(hook, "modeling_layers", "GradientCheckpointingLayer.__init_subclass__")


def head_of(model: Any) -> nn.Module | None:
    """The output layer of a model that can compute a loss."""
    if "labels" not in _parameters_of(type(model)):
        return None
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, nn.Module) else None


def predicts_tokens(model: Any) -> bool:
    return "labels" in _parameters_of(type(model)) and model.can_generate()


@_torch.constant_result
def _parameters_of(kind: Any) -> tuple[str, ...]:
    return _parameter_names(kind.forward)


@functools.lru_cache(maxsize=256)
def _parameter_names(method: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)[1:]


def takes(model: nn.Module, name: str) -> bool:
    return name in _parameters_of(type(model))


def argument(model: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in kwargs or not args:
        return kwargs.get(name)
    return dict(zip(_parameters_of(type(model)), args, strict=False)).get(name)


def asks_for_loss_alone(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """In a tuple, absent logits would move what follows them."""
    kept, as_dict = argument(model, "logits_to_keep", args, kwargs), argument(model, "return_dict", args, kwargs)
    return (
        argument(model, "labels", args, kwargs) is not None
        and (kept is None or (isinstance(kept, int) and kept == 0))
        and (model.config.return_dict if as_dict is None else as_dict)
        and not getattr(model.config, "torchscript", False)
    )


@_torch.constant_result
def why_logits_are_read() -> str | None:
    """Why the trainer that may be calling needs the logits of a training step."""
    if "trl.trainer.sft_trainer" not in sys.modules:
        return None
    version = sys.modules["trl"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= _FIRST_TRL_WITHOUT_LOGITS:
        return None
    return f"the SFTTrainer of TRL {version} reads the logits; upgrade TRL to 1.10, or pass keep_logits=True"


def overrides(kind: Any) -> dict[str, Any]:
    """For a fused class. A model without a type of loss, such as GPT-2, logs that, which breaks a compiled graph."""
    stock = getattr(kind, "loss_function", None)
    if not isinstance(stock, property) or not _is_function(
        stock.fget, "modeling_utils", "PreTrainedModel.loss_function"
    ):
        return {}
    losses = stock.fget.__globals__["LOSS_MAPPING"]  # type: ignore[union-attr]

    def loss_function(model: Any) -> Any:
        is_default = getattr(model, "loss_type", None) is None and not has_own_loss(model)
        return losses["ForCausalLM"] if is_default else stock.fget(model)  # type: ignore[misc]

    return {"loss_function": stock.getter(loss_function)}


def is_taken_over(model: nn.Module) -> bool:
    """TRL from 1.10 on gives a model a forward with a chunked head of its own, which accelerate may then wrap."""
    forwards = (vars(model).get(name) for name in ("forward", "_original_forward"))
    return any(getattr(forward, "__globals__", {}).get("__name__", "").startswith("trl.") for forward in forwards)


def has_own_loss(model: nn.Module) -> bool:
    return hasattr(model, "_loss_function")


def is_output(value: Any) -> bool:
    base = getattr(sys.modules.get("transformers.utils.generic"), "ModelOutput", None)
    return base is not None and isinstance(value, base)


def set_field(output: Any, name: str, value: Any) -> None:
    """In place, since a caller may have added to an output. A field that is None is no key of it."""
    if value is None:
        OrderedDict.__delitem__(output, name)
        object.__setattr__(output, name, None)
    else:
        output[name] = value


def is_experts(module: nn.Module) -> bool:
    """Whether its class has the decorator `use_experts_implementation`."""
    forward = getattr(type(module), "forward", None)
    return getattr(forward, "__globals__", {}).get("__name__") == _EXPERTS_HOME


def experts_functions() -> Any:
    """The registry of implementations, each a function of the module and its three arguments."""
    return sys.modules[_EXPERTS_HOME].ALL_EXPERTS_FUNCTIONS


def experts_implementation(config: Any) -> str | None:
    return config._experts_implementation


def experts_matrices(module: nn.Module) -> tuple[Tensor, Tensor]:
    return _torch.tensor_of(module, "gate_up_proj"), _torch.tensor_of(module, "down_proj")


def why_not_plain_experts(module: Any) -> str | None:
    """Why the grouped implementation would do more than two products with `act_fn(gate) * up` between them."""
    home = sys.modules[_EXPERTS_HOME]
    if not _asks(type(module).forward, id(home.ALL_EXPERTS_FUNCTIONS)):
        return "it has implementations of its own, as quantised experts do"
    # Each option of the decorator is an attribute, so one that a later release adds is seen too.
    for name, default in home.use_experts_implementation.__kwdefaults__.items():
        if type(default) is bool and name != "is_transposed" and getattr(module, name, default) != default:
            return _EXPERTS_FLAGS.get(name, f"it has {name}={not default}")
    gate = getattr(getattr(module, "_apply_gate", None), "__func__", None)
    if not _is_function(gate, "integrations.moe", "_default_apply_gate"):
        return "it has a gate of its own, such as a clamped one"
    if not _is_function(home.ALL_EXPERTS_FUNCTIONS[GROUPED_EXPERTS], "integrations.moe", "grouped_mm_experts_forward"):
        return f"the implementation {GROUPED_EXPERTS!r} has been replaced"
    return None


@functools.lru_cache(maxsize=256)
def _asks(forward: Any, registry: int) -> bool:
    """Whether a decorated forward uses the registry of this id."""
    variables = inspect.getclosurevars(forward)
    return registry in map(id, (*variables.nonlocals.values(), *variables.globals.values()))
