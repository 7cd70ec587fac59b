"""Real families of models, fused with no knowledge of them."""

import copy
import inspect
from pathlib import Path

import pytest
import torch

import apex
from tests.fuse import families, hand_written
from tests.fuse.families import mismatches, step, tiny, tokens
from tests.fuse.models import transformers

NAMED = "gemma2 gemma3_text phi3 olmo2 granite smollm3 cohere gpt_neox qwen3_5_text mixtral gpt_oss"
PAGE = Path(__file__).parents[2] / "docs/reference/families.md"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.skipif(not transformers.__version__.startswith("5.17."), reason="the manual's table is for 5.17")
def test_every_causal_type(device):
    results = {name: result for name in families.causal_types() if (result := families.compare(name, device))}
    assert {name: wrong for name, (_, wrong) in results.items() if wrong} == {}
    fused = {name for name, (report, _) in results.items() if "" in report.swapped}
    assert len(fused) >= 0.75 * len(results) >= 84
    for name in NAMED.split():
        assert {"linear cross-entropy", "block", "rotary embedding"} <= set(results[name][0].swapped.values()), name
    if PAGE.exists():  # which families train at all depends on the libraries and the device
        listed = {row.split()[1]: row for row in PAGE.read_text(encoding="utf-8").splitlines() if row[:2] == "| "}
        rows = {name: families.row(name, report) for name, (report, _) in results.items() if name in listed}
        assert len(rows) > 100
        assert rows.items() <= listed.items()


def with_image(model, device):
    inputs, config = tokens(device), model.config
    if config.model_type == "llava":
        extras, count = {"pixel_values": torch.randn(2, 3, 8, 8)}, 4
    else:
        vision = config.vision_config
        pixels = torch.randn(8, 3 * vision.temporal_patch_size * vision.patch_size**2)
        extras, count = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 2, 2]] * 2)}, 1
    inputs["input_ids"][:, 1 : 1 + count] = config.image_token_id
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        extras["mm_token_type_ids"] = (inputs["input_ids"] == config.image_token_id).int()
    return inputs | {name: tensor.to(device) for name, tensor in extras.items()}


def build_llava():
    text = families.tiny_options(transformers.LlamaConfig()) | {"model_type": "llama"}
    vision = families.tiny_options(transformers.CLIPVisionConfig()) | {"image_size": 8, "patch_size": 4}
    auto = transformers.AutoModelForImageTextToText
    return tiny("llava", auto, text_config=text, vision_config=vision, image_token_index=2)


def build_qwen3_vl():
    defaults = transformers.AutoConfig.for_model("qwen3_vl")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = families.tiny_options(defaults.text_config) | {"rope_scaling": rope}
    vision = families.tiny_options(defaults.vision_config) | {"out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    ids = {"vision_start_token_id": 1, "video_token_id": 0}
    return tiny("qwen3_vl", transformers.AutoModelForImageTextToText, text_config=text, vision_config=vision, **ids)


OTHERS = {
    "bert": lambda: tiny("bert", transformers.AutoModelForMaskedLM, is_decoder=False),
    "modernbert": lambda: tiny("modernbert", transformers.AutoModelForMaskedLM),
    "t5": lambda: tiny("t5", transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0),
    "bart": lambda: tiny("bart", transformers.AutoModelForSeq2SeqLM),
    "llava": build_llava,
    "qwen3_vl": build_qwen3_vl,
}


@pytest.mark.skipif(transformers.__version__ < "5", reason="these sizes are for version 5's configurations")
@pytest.mark.parametrize("family", OTHERS)
def test_masked_sequence_to_sequence_and_vision_language_models(device, family):
    plain = OTHERS[family]().to(device)
    inputs = with_image(plain, device) if hasattr(plain.config, "vision_config") else tokens(device)
    fused = apex.fuse(copy.deepcopy(plain))
    ours = step(fused, inputs)
    assert ours[0].logits is None
    assert mismatches(ours, step(plain, inputs)) == []
    assert {"linear cross-entropy", "block"} <= set(apex.fusion_report(fused).swapped.values())


def test_vit(device):
    plain = tiny("vit", transformers.AutoModelForImageClassification, image_size=8, patch_size=4).to(device)
    inputs = {"pixel_values": torch.randn(2, 3, 8, 8, device=device), "labels": torch.tensor([0, 1], device=device)}
    fused = apex.fuse(copy.deepcopy(plain))
    assert mismatches(step(fused, inputs), step(plain, inputs)) == []
    assert hand_written.kernels_of(fused, inputs["pixel_values"]).count("bias_activation_forward") == 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_tiny_patch16_224", {"img_size": 32, "depth": 2, "embed_dim": 24, "init_values": 0.5, "qk_norm": True}),
        ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}),
        ("convnext_tiny", {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16), "drop_path_rate": 0.3}),
    ],
)
def test_timm(device, name, options):
    fused, plain = hand_written.pair(pytest.importorskip("timm").create_model(name, num_classes=5, **options), device)
    report, images = apex.fusion_report(fused), torch.randn(2, 3, 32, 32, device=device)
    norms = [name for name, module in plain.named_modules() if isinstance(module, torch.nn.LayerNorm)]
    assert ({report.swapped[name] for name in norms}, report.left) == ({"LayerNorm"}, {})
    assert hand_written.kernels_of(fused, images).count("norm_forward") == len(norms)
    with torch.backends.cudnn.flags(enabled=False):  # whose TF32 would drown the comparison
        hand_written.assert_same_step(fused, plain, images)


def test_a_model_on_the_meta_device_is_matched_once_for_all_its_layers(monkeypatch):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(num_hidden_layers=30))
    traces, trace = [], apex._fuse.match.trace
    monkeypatch.setattr(
        apex._fuse.match, "trace", lambda *args, **kwargs: traces.append(None) or trace(*args, **kwargs)
    )
    assert list(apex.fusion_report(apex.fuse(model)).swapped.values()).count("block") == 30
    assert len(traces) < 60
