"""`initialize`, and the loss scalers' checkpoint."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from apex._step import checkpoints, holders, masters
from apex._step.state import HALF_DTYPES
from apex.amp import _casts, _deferral, _models, _optimizers, _overflow_log, _overrides, _replicas
from apex.amp._amp_state import _amp_state, master_params, maybe_print, warn_or_err
from apex.amp._properties import Properties, check_dtype, properties_of
from apex.amp.handle import AmpHandle, NoOpHandle
from apex.amp.scaler import LossScaler


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Prepares fp32 models and their optimizers in place, and returns them as given: one or a list of each.

    Args:
        enabled: False makes this call and `scale_loss` do nothing.
        opt_level: "O0" is fp32. "O1" keeps fp32 weights and casts for each operation. "O2" is a 16-bit model with
            fp32 batch norms and master weights. "O3" is 16 bits throughout. The next five arguments override it.
        cast_model_type: the model's dtype. At O1, torch.bfloat16 selects the dtype of the casts instead.
        patch_torch_functions: whether operations are cast.
        keep_batchnorm_fp32: whether affine batch norms stay fp32.
        master_weights: whether the optimizers update fp32 copies of 16-bit parameters.
        loss_scale: a number, or "dynamic".
        cast_model_outputs: the dtype of the models' outputs.
        num_losses: the number of loss scalers, for `scale_loss`'s `loss_id`.
        verbosity: 0 prints nothing.
        min_loss_scale, max_loss_scale: the bounds of a dynamic scale.
    """
    given = models if optimizers is None else (models, optimizers)
    if not enabled:
        _start_afresh(Properties(), [], verbosity)
        return given

    properties = properties_of(
        opt_level,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    if cast_model_outputs is not None:
        check_dtype("cast_model_outputs", cast_model_outputs)
    if not (isinstance(num_losses, int) and num_losses > 0):
        raise ValueError(f"amp.initialize: num_losses is {num_losses!r}; give a whole number above 0")
    model_list, optimizer_list = _checked_models(models), _checked_optimizers(optimizers)
    bounds: dict[str, Any] = {"min_loss_scale": min_loss_scale, "max_loss_scale": max_loss_scale}
    scalers = [LossScaler(properties.loss_scale, **bounds) for _ in range(num_losses)]
    if properties.master_weights:
        masters.check_separate("amp.initialize", (param for each in optimizer_list for param in master_params(each)))
    if properties.master_weights or properties.loss_scale != 1:
        for optimizer in optimizer_list:
            holders.refuse("amp", optimizer)

    _start_afresh(properties, scalers, verbosity)
    _replicas.watch(model_list)
    _amp_state.min_loss_scale, _amp_state.max_loss_scale = min_loss_scale, max_loss_scale
    lines = (f"  {name:<22}: {value}" for name, value in properties.options.items())
    maybe_print("\n".join([f"Selected optimization level {opt_level}", *lines]), rank0=True)

    weights_dtype, casts_dtype = _dtypes_of(properties)
    if weights_dtype:  # together, since they may share weights
        _models.convert(nn.ModuleList(model_list), weights_dtype, bool(properties.keep_batchnorm_fp32))
    for model in model_list:
        if weights_dtype in HALF_DTYPES:
            _models.save_in_fp32(model)
        outputs_dtype = cast_model_outputs or (torch.float32 if weights_dtype else None)
        _models.cast_forward(model, weights_dtype, outputs_dtype, casts_dtype if casts_dtype != torch.float16 else None)
    for optimizer in optimizer_list:
        if weights_dtype in HALF_DTYPES and optimizer.state and not properties.master_weights:
            optimizer.load_state_dict(optimizer.state_dict())  # which casts the state to suit its parameters
        _optimizers.attach(optimizer, bool(properties.master_weights))
    if casts_dtype:
        _amp_state.handle = AmpHandle(properties.loss_scale)
        _overrides.switch_on(_device_types(model_list), casts_dtype)
    return given


def _start_afresh(properties: Properties, scalers: list[LossScaler], verbosity: int) -> None:
    _casts.switch_off()
    _deferral.settle_all()
    _overflow_log.flush(wait=True)
    _amp_state.opt_properties, _amp_state.loss_scalers = properties, scalers
    _amp_state.verbosity, _amp_state.handle = verbosity, NoOpHandle()


def _dtypes_of(properties: Properties) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The dtypes to cast the weights and the operations to, if any."""
    chosen = properties.cast_model_type or None
    casts = (
        (torch.bfloat16 if chosen is torch.bfloat16 else torch.float16) if properties.patch_torch_functions else None
    )
    # At O1, only `hard_override` lets float16 through.
    return (chosen if properties.opt_level != "O1" or chosen is torch.float16 else None), casts


def _device_types(models: list[nn.Module]) -> set[str]:
    """A program that trains on a GPU keeps its CPU work, such as augmentation and metrics, in fp32."""
    found = {param.device.type for model in models for param in model.parameters()}
    found |= {"cuda"} if torch.cuda.is_available() else set()
    return set(filter(torch.amp.is_autocast_available, found)) or {"cpu"}


def _checked_models(models: Any) -> list[nn.Module]:
    listed = list(models) if isinstance(models, list | tuple) else [models]
    for model in listed:
        kind = type(model).__name__
        if not isinstance(model, nn.Module):
            raise TypeError(f"amp.initialize: a model is a {kind}; pass a torch.nn.Module, or a list of them")
        if isinstance(model, nn.DataParallel) or _replicas.is_named(model, "DistributedDataParallel"):
            raise RuntimeError(f"amp.initialize: the model is inside {kind}; call amp.initialize first, then wrap it")
        halved = next(((name, t.dtype) for name, t in _models.named_tensors(model) if t.dtype in HALF_DTYPES), None)
        if halved and not _amp_state.allow_incoming_model_not_fp32:
            warn_or_err(
                f"amp.initialize: {halved[0]} of {kind} is already {halved[1]}; pass an fp32 model, once, and leave"
                " out .half(), since amp does the casting"
            )
    return listed


def _checked_optimizers(optimizers: Any) -> list[Any]:
    if optimizers is None:
        return []
    listed = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    for index, optimizer in enumerate(listed):
        kind = type(optimizer).__name__
        if _replicas.is_named(optimizer, "FP16_Optimizer"):
            raise RuntimeError(f"amp.initialize: amp does the work of {kind}; pass the optimizer without that wrapper")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"amp.initialize: an optimizer is a {kind}; pass a torch.optim.Optimizer, or a list of them"
            )
        if hasattr(optimizer, "_amp_stash") or optimizer in listed[:index]:
            raise RuntimeError(
                f"amp.initialize: this {kind} has been passed before; pass each optimizer once, or build a new one"
            )
    return listed


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """Each loss scaler's scale, and its count of updates since that last changed."""
    saved = OrderedDict() if destination is None else destination
    for index, scaler in enumerate(getattr(_amp_state, "loss_scalers", ())):
        saved[f"loss_scaler{index}"] = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
    return saved


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restores the loss scalers, in order. Call it after `initialize`."""
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError("amp.load_state_dict came before amp.initialize, which makes the scalers; call it after")
    if not _amp_state.opt_properties.enabled:
        return
    checkpoints.check_keys("amp.load_state_dict", state_dict, ())
    if unexpected := [key for key in state_dict if "loss_scaler" not in str(key)]:
        raise RuntimeError(f"amp.load_state_dict: unexpected keys {unexpected}; pass what amp.state_dict() returned")
    values = [_checked_scaler(f"amp.load_state_dict, {name}", saved) for name, saved in state_dict.items()]
    scalers = _amp_state.loss_scalers
    if len(values) != len(scalers):
        print(f"Warning: the checkpoint has {len(values)} loss scalers, and amp.initialize made {len(scalers)}")
    for scaler, (scale, unskipped) in zip(scalers, values, strict=False):
        scaler._loss_scale, scaler._unskipped = scale, unskipped


def _checked_scaler(owner: str, saved: Any) -> tuple[float, int]:
    checkpoints.check_keys(owner, saved, ("loss_scale", "unskipped"))
    scale = checkpoints.checked_positive(owner, saved["loss_scale"], "loss_scale")
    return scale, checkpoints.checked_count(owner, saved["unskipped"], "the checkpoint's unskipped")
