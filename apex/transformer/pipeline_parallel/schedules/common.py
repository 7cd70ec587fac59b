"""Builds this stage's part of a model."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from apex.normalization import FusedLayerNorm
from apex.transformer import parallel_state
from apex.transformer._device import current_device
from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel.utils import listify_model
from apex.transformer.tensor_parallel.layers import set_defaults_if_not_set_tensor_model_parallel_attributes


def _required_split_rank() -> int:
    split = parallel_state.get_pipeline_model_parallel_split_rank()
    if split is None:
        raise RuntimeError(
            "an encoder-decoder model in a pipeline needs the decoder's first stage; pass it to"
            " initialize_model_parallel as pipeline_model_parallel_split_rank_"
        )
    return split


def _roles(model_type: ModelType) -> dict[str, bool]:
    """The provider's keywords for a stage that has one chunk."""
    stage = parallel_state.get_pipeline_model_parallel_rank()
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    if model_type is not ModelType.encoder_and_decoder:
        return {"pre_process": stage == 0, "post_process": stage == stages - 1}
    split = _required_split_rank() if stages > 1 else 0
    return {
        "pre_process": stage in (0, split),
        "post_process": stage in (split - 1, stages - 1),
        "add_encoder": parallel_state.is_pipeline_stage_before_split(),
        "add_decoder": parallel_state.is_pipeline_stage_after_split(),
    }


def _build_chunks(build: Callable[..., nn.Module], count: int, model_type: ModelType) -> list[nn.Module]:
    if model_type is ModelType.encoder_and_decoder:
        raise RuntimeError("an encoder-decoder model cannot be interleaved; leave the virtual pipeline size None")
    if count != (expected := parallel_state.get_virtual_pipeline_model_parallel_world_size()):
        raise RuntimeError(
            f"build_model's virtual size is {count}, but parallel_state's is {expected}; make them equal"
        )
    chunks = []
    for index in range(count):
        parallel_state.set_virtual_pipeline_model_parallel_rank(index)
        first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
        chunks.append(build(pre_process=first, post_process=last))
    return chunks


def build_model(
    model_provider_func: Callable[..., nn.Module],
    wrap_with_ddp: bool = True,
    virtual_pipeline_model_parallel_size: int | None = None,
    model_type: ModelType = ModelType.encoder_or_decoder,
    *args: Any,
    **kwargs: Any,
) -> list[nn.Module]:
    """This stage's chunks, on the device. Without interleaving, the list holds one.

    The provider gets `args` and `kwargs`, and the keywords `pre_process` and `post_process`, which say whether the
    chunk begins or ends the model. An encoder-decoder model's also gets `add_encoder` and `add_decoder`.
    """

    def build(**roles: bool) -> nn.Module:
        return model_provider_func(*args, **{**kwargs, **roles})

    if parallel_state.get_pipeline_model_parallel_world_size() > 1 and virtual_pipeline_model_parallel_size is not None:
        chunks = _build_chunks(build, virtual_pipeline_model_parallel_size, model_type)
    else:
        chunks = [build(**_roles(model_type))]
        chunks[0].model_type = model_type  # type: ignore[assignment]
    for chunk in chunks:
        for parameter in chunk.to(current_device()).parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    if not wrap_with_ddp:
        return chunks
    device, group = current_device(), parallel_state.get_data_parallel_group()
    device_ids = [device] if device.type == "cuda" else None
    return [DistributedDataParallel(chunk, device_ids, process_group=group) for chunk in chunks]


def _get_params_for_weight_decay_optimization(
    model: nn.Module | list[nn.Module], *, no_weight_decay_modules: tuple[type, ...] = (FusedLayerNorm,)
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two parameter groups. The second, which does not decay, has the biases and those modules' own parameters."""
    is_exempt: dict[nn.Parameter, bool] = {}
    for module in nn.ModuleList(listify_model(model)).modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_exempt.setdefault(parameter, name == "bias" or isinstance(module, no_weight_decay_modules))
    return (
        {"params": [parameter for parameter, exempt in is_exempt.items() if not exempt]},
        {"params": [parameter for parameter, exempt in is_exempt.items() if exempt], "weight_decay": 0.0},
    )
