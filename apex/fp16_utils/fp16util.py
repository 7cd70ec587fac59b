"""Halves networks, and copies between their parameters and fp32 masters."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_ as clip_grad_norm

from apex.amp import _gradients
from apex.amp._models import convert, convert_module, convert_network, is_affine_batchnorm

__all__ = [
    "BN_convert_float",
    "FP16Model",
    "clip_grad_norm",
    "convert_module",
    "convert_network",
    "master_params_to_model_params",
    "model_grads_to_master_grads",
    "network_to_half",
    "prep_param_lists",
    "to_python_float",
    "tofp16",
]


class tofp16(nn.Module):
    """Halves its input."""

    def forward(self, input: Tensor) -> Tensor:
        return input.half()


class FP16Model(nn.Module):
    """A network in fp16 but for its affine batch norms, with its floating inputs halved."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Tensor) -> Any:
        return self.network(*(input.half() if input.is_floating_point() else input for input in inputs))


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Makes the affine batch norms fp32, in place, and returns the module."""
    for norm in filter(is_affine_batchnorm, module.modules()):
        convert(norm, torch.float32, keep_batchnorm=False)
    return module


def network_to_half(network: nn.Module) -> nn.Sequential:
    """`tofp16`, then the network in fp16 with fp32 batch norms."""
    return nn.Sequential(tofp16(), BN_convert_float(convert_network(network, torch.float16)))


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[Tensor], list[Tensor]]:
    """The trainable parameters and their fp32 copies, or with `flat_master` one flat copy of them all."""
    model_params: list[Tensor] = [param for param in model.parameters() if param.requires_grad]
    if not flat_master:
        return model_params, [param.detach().to(torch.float32, copy=True).requires_grad_() for param in model_params]
    if len(devices := {str(param.device) for param in model_params}) != 1:
        raise ValueError(
            f"prep_param_lists: the trainable parameters are on {sorted(devices)}, and a flat master has one device;"
            " leave out flat_master"
        )
    flat = nn.Parameter(torch.cat([param.detach().float().reshape(-1) for param in model_params]))
    flat.grad = torch.zeros_like(flat)
    return model_params, [flat]


@torch.no_grad()
def model_grads_to_master_grads(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool = False
) -> None:
    """Copies the gradients, unchanged in scale. A missing one leaves its master none, or zeros in a flat master."""
    models, masters = _checked(model_params, master_params, flat_master)
    rows = []
    if flat_master:
        flat = masters[0]
        flat.grad = torch.empty_like(flat) if flat.grad is None else flat.grad
        for model, part in zip(models, _parts(flat.grad, models), strict=True):
            if model.grad is None:
                part.zero_()
            else:
                rows.append((model.grad.to_dense(), part))
    else:
        for model, master in zip(models, masters, strict=True):
            if model.grad is None or model.grad.is_sparse:
                master.grad = None if model.grad is None else model.grad.to(master.dtype, copy=True)
                continue
            if master.grad is None or master.grad.is_sparse:
                master.grad = torch.empty_like(master)
            rows.append((model.grad, master.grad))
    _gradients.scale(rows, 1.0)


def master_params_to_model_params(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool = False
) -> None:
    """Rounds the masters into the model."""
    models, masters = _checked(model_params, master_params, flat_master)
    sources = _parts(masters[0].detach(), models) if flat_master else masters
    _gradients.scale(list(zip(sources, models, strict=True)), 1.0)


def to_python_float(t: Any) -> float:
    return t.item() if hasattr(t, "item") else t[0]


def _parts(flat: Tensor, likes: list[Tensor]) -> list[Tensor]:
    parts = flat.split([like.numel() for like in likes])
    return [part.view(like.shape) for part, like in zip(parts, likes, strict=True)]


def _checked(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool
) -> tuple[list[Tensor], list[Tensor]]:
    models, masters = list(model_params), list(master_params)
    sizes = [param.numel() for param in models]
    if [master.numel() for master in masters] != ([sum(sizes)] if flat_master else sizes):
        raise ValueError(
            f"fp16_utils: {len(masters)} masters do not match {len(models)} parameters with flat_master={flat_master};"
            " pass the two lists of prep_param_lists, and the same flat_master"
        )
    return models, masters
