"""The opt levels, and the checks of their overrides."""

import dataclasses
import math
from typing import Any

import torch

from apex._step.state import HALF_DTYPES
from apex.amp._amp_state import warn_or_err


@dataclasses.dataclass
class Properties:
    enabled: bool = False
    opt_level: str | None = None
    cast_model_type: Any = None
    patch_torch_functions: bool = False
    keep_batchnorm_fp32: bool | None = None
    master_weights: bool | None = None
    loss_scale: float | str = 1.0

    @property
    def options(self) -> dict[str, Any]:
        return dict(vars(self))


_LEVELS = {
    "O0": Properties(True, "O0", torch.float32, False, None, False, 1.0),
    "O1": Properties(True, "O1", None, True, None, None, "dynamic"),
    "O2": Properties(True, "O2", torch.float16, False, True, True, "dynamic"),
    "O3": Properties(True, "O3", torch.float16, False, False, False, 1.0),
}


def properties_of(opt_level: str, **overrides: Any) -> Properties:
    """The level's properties, with each override that is not None."""
    if not isinstance(opt_level, str) or opt_level not in _LEVELS:
        raise RuntimeError(
            f"amp.initialize: opt_level is {opt_level!r}; choose 'O0', 'O1', 'O2' or 'O3', with the letter O, not zero"
        )
    given = {name: value for name, value in overrides.items() if value is not None}
    if "loss_scale" in given and given["loss_scale"] != "dynamic":
        given["loss_scale"] = positive("loss_scale", given["loss_scale"], ' or "dynamic"')
    if "keep_batchnorm_fp32" in given:
        keep = given["keep_batchnorm_fp32"]
        if keep not in (True, False, "True", "False"):
            raise ValueError(f"amp.initialize: keep_batchnorm_fp32 is {keep!r}; give True or False")
        given["keep_batchnorm_fp32"] = keep in (True, "True")
    if given.get("cast_model_type", False) is not False:  # False leaves the model as it is
        check_dtype("cast_model_type", given["cast_model_type"])
    _check_agreement(opt_level, given)
    return dataclasses.replace(_LEVELS[opt_level], **given)


def _check_agreement(opt_level: str, given: dict[str, Any]) -> None:
    if opt_level != "O1":
        if given.get("patch_torch_functions"):
            warn_or_err(f"amp.initialize: patch_torch_functions=True came with {opt_level}; use opt_level='O1'")
        return
    for name, value in given.items():
        if name in ("master_weights", "keep_batchnorm_fp32") or value is torch.float16:
            warn_or_err(
                f"amp.initialize: {name}={value} came with O1, whose weights all stay fp32;"
                " leave it out, or use opt_level='O2'"
            )


def check_dtype(name: str, dtype: Any) -> None:
    if dtype not in (*HALF_DTYPES, torch.float32, torch.float64):
        raise TypeError(f"amp.initialize: {name} is {dtype!r}; give a floating dtype, such as torch.bfloat16")


def positive(name: str, value: Any, alternative: str = "") -> float:
    """`value` as a float. It may be a string from a command line."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"amp: {name} is {value!r}; give a finite number above 0{alternative}")
    return number
