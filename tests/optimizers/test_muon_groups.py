"""How muon_groups sorts a model's parameters."""

import pytest
import torch
from torch import nn

from apex.optimizers import FusedMuon, muon_groups


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.gate_up_bias = nn.Parameter(torch.zeros(2, 8, 4)), nn.Parameter(torch.zeros(2, 8))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.positions = nn.Embedding(9, 4), nn.Parameter(torch.zeros(1, 5, 4))
        self.tied, self.frozen = nn.Linear(4, 9, bias=False), nn.Linear(4, 4).requires_grad_(False)
        self.tied.weight = self.table.weight
        self.norm, self.gate = nn.LayerNorm((5, 4)), nn.Linear(4, 1)
        self.line, self.plane, self.depthwise = nn.Conv1d(4, 4, 3), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3, groups=4)
        self.patch_embed = nn.Sequential(nn.Conv2d(3, 4, 2))
        self.attention, self.experts, self.out = nn.MultiheadAttention(4, 2), Experts(), nn.Linear(4, 9)


def layouts(model, **options):
    """For each of Muon's parameters, its group's parts, transposed and flatten."""
    groups, names = muon_groups(model, **options), {param: name for name, param in model.named_parameters()}
    listed = [names[param] for group in FusedMuon(groups).param_groups for param in group["params"]]
    assert sorted(listed) == sorted(name for param, name in names.items() if param.requires_grad)
    return {
        names[param]: (group["parts"], group["transposed"], group["flatten"])
        for group in groups
        if group["use_muon"]
        for param in group["params"]
    }


def test_only_hidden_matrices_go_to_muon():
    assert layouts(Model(), parts={"in_proj_weight": 3, "experts": [3, 5]}) == {
        "line.weight": (1, False, True),
        "plane.weight": (1, False, False),
        "attention.in_proj_weight": (3, False, False),
        "attention.out_proj.weight": (1, False, False),
        "experts.gate_up": ((3, 5), False, False),
    }


def test_the_head_can_be_named():
    usual = layouts(Model()).keys()
    assert layouts(Model(), head=()).keys() == usual | {"out.weight"}
    assert layouts(Model(), head="plane").keys() ^ usual == {"out.weight", "plane.weight"}


def test_adamw_has_its_own_settings():
    first, *_, last = FusedMuon(muon_groups(Model(), adamw={"lr": 0.5}), lr=0.1).param_groups
    assert (first["lr"], first["eps"], last["lr"], last["eps"], last["use_muon"]) == (0.1, 1e-7, 0.5, 1e-8, False)


def test_refuses_what_it_cannot_use():
    for options, message in [
        ({"parts": {"qkv": 3}}, "under 'qkv'"),
        ({"head": "ou"}, "under 'ou'"),
        ({"parts": {"out": 3}}, "no hidden matrix"),
    ]:
        with pytest.raises(ValueError, match=message):
            muon_groups(Model(), **options)
    with pytest.raises(TypeError, match="model is a generator"):
        muon_groups(Model().parameters())


def test_knows_transformers_models():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11, tie_word_embeddings=False)
    assert layouts(transformers.GPT2LMHeadModel(config), parts={"c_attn": 3}) == {
        f"transformer.h.0.{name}.weight": (3 if "c_attn" in name else 1, True, False)
        for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    }
