"""Methods of `torch.Tensor`."""

import torch

from apex.amp.lists import torch_overrides

MODULE = torch.Tensor


def _methods(functions: list[str], *operators: str) -> list[str]:
    return [name for name in (*functions, *(f"__{name}__" for name in operators)) if hasattr(MODULE, name)]


FP16_FUNCS = _methods(torch_overrides.FP16_FUNCS, "matmul")
FP32_FUNCS = _methods([*torch_overrides.FP32_FUNCS, "cpu"], "pow", "ipow", "rpow")
CASTS = _methods(
    torch_overrides.CASTS,
    *(prefix + name for name in ("add", "sub", "mul", "div", "truediv") for prefix in ("", "i", "r")),
    *("eq", "ne", "lt", "le", "gt", "ge"),
)
SEQUENCE_CASTS: list[str] = []
