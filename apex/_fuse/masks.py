"""Keeps attention on its causal kernel under torch.compile.

There transformers always builds a mask, with which attention takes 2.7 times as long on an H100. Where the call shows
that the mask would be the plain causal one, the model is handed that mask, and a second reference to it travels down
with the keywords. A fused attention that receives both drops them, as eager transformers would; to any other code the
mask is still the right one.
"""

from typing import Any

import torch

KEYWORD = "_apex_causal_mask"
# Arguments that have no bearing on the mask.
_HARMLESS = ("input_ids", "inputs_embeds", "use_cache", "output_hidden_states")


def announced(config: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments for a model's body, with the mask and its twin if it is known to be the causal one."""
    if not torch.compiler.is_compiling() or config._attn_implementation != "sdpa":
        return arguments
    if any(value is not None and name not in _HARMLESS for name, value in arguments.items()):
        return arguments
    tokens = arguments.get("input_ids")
    sequences, dims = (arguments.get("inputs_embeds"), 3) if tokens is None else (tokens, 2)
    if sequences is None or sequences.dim() != dims or not getattr(config, "is_causal", True):
        return arguments
    samples, length = sequences.shape[:2]
    window = getattr(config, "sliding_window", None)
    if window is not None and length >= window:
        return arguments
    mask = sequences.new_ones(length, length, dtype=torch.bool).tril().expand(samples, 1, length, length)
    return {**arguments, "attention_mask": mask, KEYWORD: mask}


def dropped(arguments: dict[str, Any]) -> dict[str, Any]:
    """An attention's arguments without `KEYWORD`, and without the mask unless something has replaced it."""
    rest = {name: value for name, value in arguments.items() if name != KEYWORD}
    return {**rest, "attention_mask": None} if rest.get("attention_mask") is arguments[KEYWORD] else rest
