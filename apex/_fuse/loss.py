"""The training forward of transformers' causal language models, with the head and the loss fused."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._fuse import guards
from apex._ops import backend
from apex.losses import linear_cross_entropy

_FOR_THE_HEAD = ("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep", "return_dict")


def obstacle(model: Any) -> str | None:
    from transformers.loss import loss_utils

    head, losses = model.lm_head, loss_utils.LOSS_MAPPING
    if reason := guards.why_linear_must_run(head):
        return f"lm_head {reason}"
    if not backend.takes_function(head.weight):
        return "lm_head's weight is no plain tensor"
    if head.weight.shape[0] != model.config.vocab_size:
        return "lm_head's size is not config.vocab_size"
    # Reading `model.loss_function` would log a warning for GPT-2, and so break a compiled graph.
    function = getattr(model, "_loss_function", losses.get(getattr(model, "loss_type", None), losses["ForCausalLM"]))
    return None if function is loss_utils.ForCausalLMLoss else "it has a loss function of its own"


def make_forward(original: Any) -> Callable[..., Any]:
    from transformers import modeling_outputs

    signature = inspect.signature(original.forward)
    names = guards.positional_names(signature)
    fields: tuple[str, ...] = ("past_key_values", "hidden_states", "attentions")
    output_type = modeling_outputs.CausalLMOutputWithPast
    if "encoder_hidden_states" in names:
        fields, output_type = (*fields, "cross_attentions"), modeling_outputs.CausalLMOutputWithCrossAttentions
    # Of the known classes only transformers 4's GPT-2 names return_dict, and only it keeps **kwargs from its body.
    passes_others = "return_dict" not in names

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = guards.by_name(names, args, kwargs)
        if not _needs_only_loss(self, given) or obstacle(self):
            return original.forward(self, *args, **kwargs)
        for_body = {k: v for k, v in given.items() if k not in _FOR_THE_HEAD and (passes_others or k in names)}
        outputs = getattr(self, self.base_model_prefix)(**for_body)
        loss = _loss(self.lm_head, outputs.last_hidden_state, given)
        return output_type(loss=loss, **{field: getattr(outputs, field) for field in fields})

    # Trainer and generate read it. accelerate would follow a `__wrapped__` back to the unfused function.
    forward.__signature__ = signature  # type: ignore[attr-defined]
    return forward


def _needs_only_loss(model: Any, given: dict[str, Any]) -> bool:
    """In a tuple, absent logits would move what follows them."""
    kept = given.get("logits_to_keep", 0)
    return (
        model.training
        and torch.is_grad_enabled()
        and given.get("labels") is not None
        and isinstance(kept, int)
        and kept == 0
        and given.get("return_dict") in (None, True)
        and model.config.return_dict
        and not getattr(model.config, "torchscript", False)
    )


def _loss(head: torch.nn.Linear, hidden: Tensor, given: dict[str, Any]) -> Tensor:
    ignored, targets, device = given.get("ignore_index", -100), given.get("shift_labels"), head.weight.device
    if targets is None:
        targets = functional.pad(given["labels"], (0, 1), value=ignored)[..., 1:]
    return linear_cross_entropy(
        hidden.flatten(0, -2).to(device),
        head.weight,
        targets.flatten().to(device),
        head.bias,
        ignore_index=ignored,
        num_items_in_batch=given.get("num_items_in_batch"),
    )
