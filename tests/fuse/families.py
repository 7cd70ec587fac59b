"""Every family of transformers' causal language models, at a tiny size.

`python -m tests.fuse.families PAGE` writes the manual's table of them.
"""

import contextlib
import copy
import sys
import warnings
from pathlib import Path

import torch

import apex
from tests.fuse.models import transformers

VOCABULARY = 131
MOST_PARAMETERS = 5_000_000
_SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim embedding_dim lru_width "
    "input_embedding_size output_embedding_size attention_hidden_size pooler_hidden_size",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_ff dff d_inner ffn_hidden_size hidden_dim "
    "intermediate_size_mlp shared_intermediate_size dense_intermediate_size block_ff_dim mlp_dim",
    16: "head_dim d_kv d_head moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size kv_channels "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim "
    "global_head_dim hidden_size_per_layer_input qk_head_dim index_head_dim attention_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size "
    "mamba_chunk_size chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers depth "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
    64: "max_position_embeddings n_positions max_seq_len",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}


def tiny_options(config):
    options = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            options[name] = {"model_type": value.model_type, **tiny_options(value)}
        elif name in _TINY and (type(value) is int or name in ("head_dim", "num_key_value_heads")):
            options[name] = _TINY[name]
        elif name.endswith("_token_id") and type(value) is int:
            options[name] = {"pad_token_id": 0, "bos_token_id": 1}.get(name, 2)
        elif name in ("layer_types", "layers_block_type", "mlp_layer_types") and value:
            options[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif name == "is_decoder" and not getattr(config, "is_encoder_decoder", False):
            options[name] = True
    return options


def perturbed(model):
    """Else every norm's weight would be alike, every bias zero, and attention too even to show a wrong rotation."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def tiny(model_type, auto=None, **options):
    auto = auto or transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(model_type)
    config = transformers.AutoConfig.for_model(model_type, **tiny_options(config) | options)
    with torch.device("meta"):
        if (count := auto.from_config(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"{model_type} still has {count} parameters")
    torch.manual_seed(0)
    return perturbed(auto.from_config(config, dtype=torch.float32)).train()


def tokens(device):
    ids = torch.randint(3, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(1)).to(device)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


def step(model, inputs):
    """The outputs, and each parameter's gradient."""
    torch.manual_seed(2)
    outputs = model(**inputs)
    outputs.loss.backward()
    return outputs, {name: parameter.grad for name, parameter in model.named_parameters()}


def mismatches(ours, theirs):
    """The loss and the gradients that differ, each held to its own size and a little of the largest's."""
    (outputs, grads), (expected, expected_grads) = ours, theirs
    floor = 1e-5 * max(grad.norm() for grad in expected_grads.values() if grad is not None)
    pairs = [
        ("loss", outputs.loss, expected.loss),
        *((name, grads[name], grad) for name, grad in expected_grads.items()),
    ]
    return [
        name
        for name, a, b in pairs
        if (a is None) != (b is None) or (a is not None and not (a - b).norm() <= 1e-3 * b.norm() + floor)
    ]


def causal_types():
    return sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def compare(model_type, device):
    """The fused model's report and its mismatches. None for a family that does not train at this size."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = None
        with contextlib.suppress(Exception):
            plain = tiny(model_type).to(device)
            fused, expected = copy.deepcopy(plain), step(plain, tokens(device))
        if expected is None or not expected[0].loss.isfinite():
            return None
        outputs, grads = step(apex.fuse(fused), tokens(device))
    report = apex.fusion_report(fused)
    assert ("" in report.swapped) == (outputs.logits is None), f"{model_type}: {report}"
    return report, mismatches((outputs, grads), expected)


_COLUMNS = {
    "Loss": {"linear cross-entropy"},
    "Norms": {"LayerNorm", "RMSNorm"},
    "MLP": {"SwiGLU", "GeGLU", "gated MLP", "MLP"},
    "Rotary": {"rotary embedding"},
    "Blocks": {"block"},
    "Experts": {"experts"},
}


def row(name, report):
    cells = ("yes" if forms & set(report.swapped.values()) else "" for forms in _COLUMNS.values())
    return f"| {' | '.join((name, *cells))} |"


def page(reports):
    table = [f"| Model type | {' | '.join(_COLUMNS)} |", "|---" * (1 + len(_COLUMNS)) + "|"]
    table += [row(*item) for item in reports.items()]
    fused = sum("" in report.swapped for report in reports.values())
    return (
        "# Families that apex.fuse serves\n\n"
        f"Of the {len(causal_types())} causal model types in transformers {transformers.__version__}, {len(reports)} "
        f"train at a tiny size, and {fused} of those get a fused loss. Each gives the unfused model's loss and "
        "gradients. An empty cell means that the family has no such module, or that it keeps its own code. "
        "[`apex.fuse`](../guide/fuse.md) knows no family by name, so one that is missing here may be served too.\n\n"
        "`python -m tests.fuse.families PAGE` writes this page.\n\n" + "".join(f"{line}\n" for line in table)
    )


if __name__ == "__main__":
    from tests import stand_ins

    with stand_ins.active():
        results = {name: result for name in causal_types() if (result := compare(name, "cpu"))}
    if wrong := {name: names for name, (_, names) in results.items() if names}:
        sys.exit(f"wrong results: {wrong}")
    Path(sys.argv[1]).write_text(page({name: report for name, (report, _) in results.items()}), encoding="utf-8")
