"""How channels pass through modules. These rules take the module first, and are otherwise as in `_operations`."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from apex import _torch
from apex.contrib.sparsity import _operations as operations
from apex.contrib.sparsity._channels import Flow, Ledger
from apex.contrib.sparsity._operations import UNKNOWN, Rule, Unknown, as_flow, require
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm


def _linear(module: Any, ledger: Ledger, input: Any) -> Flow:
    return operations.linear(ledger, input, module.weight, module.bias)


def _convolution(module: Any, ledger: Ledger, input: Any) -> Flow:
    return operations.convolution(ledger, input, module.weight, module.bias, groups=module.groups)


def _transposed_convolution(module: Any, ledger: Ledger, input: Any) -> Flow:
    require(module.groups == 1)
    weight = module.weight
    operations.read(ledger, input, weight, 0, 1 - weight.dim())
    ledger.follow(ledger.axis(weight, 1), 0, module.bias)
    ledger.pin(weight, but=[0, 1])
    return Flow(ledger.axis(weight, 1), 1 - weight.dim(), module.out_channels, weight.dim())


def _embedding(module: Any, ledger: Ledger, input: Any) -> Flow:
    require(isinstance(input, (Unknown, Tensor)))
    if isinstance(input, Tensor):
        ledger.pin(input)
    ledger.pin(module.weight, but=[1])
    return Flow(ledger.axis(module.weight, 1), -1, module.embedding_dim, None)


def _attention(module: Any, ledger: Ledger, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """The channels within the heads stay."""
    for option in (*args, *kwargs.values()):
        require(isinstance(option, (Unknown, Tensor)) or operations.is_inert(option))
        if isinstance(option, Tensor):
            ledger.pin(option)
    for x, separate in ((query, module.q_proj_weight), (key, module.k_proj_weight), (value, module.v_proj_weight)):
        weight = module.in_proj_weight if separate is None else separate
        operations.read(ledger, x, weight, 1, -1)
        ledger.pin(weight, but=[1])
    for tensor in (module.in_proj_bias, module.bias_k, module.bias_v):
        if tensor is not None:
            ledger.pin(tensor)
    return [_linear(module.out_proj, ledger, UNKNOWN), UNKNOWN]


def _per_channel(rank: int | None, module: Any, ledger: Ledger, input: Any) -> Flow:
    """Vectors along dim 1. The layer or the input must tell the rank: equal widths also fit [N, L, C] with L = C."""
    flow = as_flow(ledger, input)
    vectors = [getattr(module, name, None) for name in ("weight", "bias", "running_mean", "running_var")]
    require((rank or flow.rank) == 1 - flow.axis)
    require(all(vector is None or len(vector) == flow.width for vector in vectors))
    ledger.follow(flow.channels, 0, *vectors)
    return flow


def _prelu(module: Any, ledger: Ledger, input: Any) -> Flow:
    return as_flow(ledger, input) if module.num_parameters == 1 else _per_channel(None, module, ledger, input)


def _layer_norm(module: Any, ledger: Ledger, input: Any) -> Flow:
    return operations.layer_norm(ledger, input, (), module.weight, getattr(module, "bias", None))


def _unchanged(module: Any, ledger: Ledger, input: Any) -> Flow:
    return as_flow(ledger, input)


def _spatial(dims: int, module: Any, ledger: Ledger, input: Any) -> Flow:
    return operations.spatial(dims, ledger, input, return_indices=getattr(module, "return_indices", False))


def _by_types() -> dict[type, Rule]:
    rules: dict[type, Rule] = {
        nn.Linear: _linear,
        nn.Embedding: _embedding,
        nn.MultiheadAttention: _attention,
        nn.PReLU: _prelu,
        nn.SyncBatchNorm: functools.partial(_per_channel, None),
        nn.Flatten: lambda module, ledger, input: operations.flattened(ledger, input, module.start_dim, module.end_dim),
        nn.Upsample: lambda module, ledger, input: operations.resampled(ledger, input),
    }
    norms = (nn.LayerNorm, nn.RMSNorm, FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm)
    rules.update(dict.fromkeys(norms, _layer_norm))
    for names in (
        "Identity ReLU LeakyReLU ELU SELU CELU GELU SiLU Mish Sigmoid Tanh Hardtanh Hardswish Hardsigmoid Softplus",
        "Softsign LogSigmoid Softmax LogSoftmax Dropout Dropout1d Dropout2d Dropout3d AlphaDropout",
    ):
        rules.update({getattr(nn, name): _unchanged for name in names.split()})
    for dims in (1, 2, 3):
        families: dict[str, Rule] = {
            "Conv": _convolution,
            "ConvTranspose": _transposed_convolution,
            "BatchNorm": functools.partial(_per_channel, dims + 2 if dims > 1 else None),  # 1d takes [N, C] too
            "InstanceNorm": functools.partial(_per_channel, dims + 2),
        }
        within = "MaxPool AvgPool AdaptiveMaxPool AdaptiveAvgPool ConstantPad ReflectionPad ReplicationPad"
        families.update(dict.fromkeys(within.split(), functools.partial(_spatial, dims)))
        rules.update({getattr(nn, f"{name}{dims}d"): rule for name, rule in families.items()})
    return rules


_RULES = _by_types()


def rule_of(module: nn.Module) -> Rule | None:
    """The rule of the nearest known class, if the module still computes what that class does."""
    if any(
        _torch.forward_hooks(part)
        or _torch.forward_pre_hooks(part)
        or "forward" in vars(part)
        or parametrize.is_parametrized(part)
        for part in module.modules()
    ):
        return None
    kind = type(module)
    if kind.__name__ == "SyncBatchNorm" and kind.__module__.startswith("apex.parallel"):
        return None if module.channel_last else functools.partial(_per_channel, None, module)
    base = next((base for base in kind.__mro__ if base in _RULES), None)
    if base is None or any(
        getattr(kind, method, None) is not getattr(base, method, None) for method in ("forward", _torch.CONV_FORWARD)
    ):
        return None
    return functools.partial(_RULES[base], module)
