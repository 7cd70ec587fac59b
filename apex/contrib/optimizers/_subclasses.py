"""Finds subclasses that were written against the insides of upstream's DistributedFusedAdam, as NeMo's is."""

import inspect
from collections.abc import Iterator
from types import CodeType

# Upstream's private methods, and the keys of its `state` that describe its buckets.
_METHODS = frozenset(
    (
        *("_make_post_backward_hook", "_register_post_backward_hooks", "_make_pre_forward_hook"),
        *("_register_pre_forward_hooks", "_broadcast_params", "_init_param_state", "_init_grad_buffer", "_grad_copy"),
        *("_param_copy", "_param_copy_fragments", "_check_params_shard_dtypes", "_force_bucket_grad_sync"),
        *("_try_start_bucket_grad_sync", "_start_bucket_grad_sync", "_finish_bucket_grad_sync"),
        *("_try_start_bucket_param_sync", "_start_bucket_param_sync", "_finish_bucket_param_sync", "_local_grad_norm"),
        *("_local_step", "_local_step_with_param_remainders", "_local_step_with_scaled_states", "_apply_state_scale"),
        *("_grads_buckets", "_params_buckets", "_grad_buffers", "_param_buffers", "_state_dict_v1", "_state_dict_v2"),
    )
)
_STATE_KEYS = frozenset(("fragments", "buckets"))


def refuse_upstreams_insides(kind: type, base: type) -> None:
    """Such a class would have its overrides ignored, and fail at its first step or checkpoint."""
    for subclass in [each for each in kind.__mro__ if each not in base.__mro__]:
        used = _METHODS.intersection(vars(subclass))
        for member in vars(subclass).values():
            function = inspect.unwrap(getattr(member, "fget", None) or getattr(member, "__func__", member))
            for code in _with_nested(getattr(function, "__code__", None)):
                used |= _METHODS.intersection(code.co_names)
                if "state" in code.co_names:
                    used |= _STATE_KEYS.intersection(each for each in code.co_consts if isinstance(each, str))
        if used:
            raise RuntimeError(
                f"{subclass.__name__} relies on private members of upstream's {base.__name__}"
                f" ({', '.join(sorted(used))}), which are not served; use {base.__name__} through its public methods,"
                " or in NeMo choose optim.name=mcore_distributed_optim or fused_adam"
            )


def _with_nested(code: object) -> Iterator[CodeType]:
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _with_nested(constant)
