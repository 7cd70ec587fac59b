"""The fused loss under what people wrap around a model."""

import sys
import types

import pytest
import torch
from torch.testing import assert_close

import apex
from tests.fuse.models import assert_same_step, batch, build, pair, transformers

pytestmark = pytest.mark.filterwarnings("error:apex.fuse")


def assert_fused_and_the_same(fused, plain, device):
    assert_same_step(fused, plain, **batch(device))
    assert fused(**batch(device)).logits is None
    assert "linear cross-entropy" in apex.fusion_report(fused).swapped.values()


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["lm_head", "up_proj"], "lora_dropout": 0.2, "lora_alpha": 5},
    ],
    ids=["layers", "saved head", "adapted head"],
)
def test_peft(device, when, options):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))

    fused = (
        adapted(apex.fuse(build("llama", device))) if when == "before" else apex.fuse(adapted(build("llama", device)))
    )
    plain = adapted(build("llama", device))
    assert_fused_and_the_same(fused, plain, device)
    with fused.disable_adapter(), plain.disable_adapter():
        assert_close(fused(**batch(device)).loss, plain(**batch(device)).loss)


@pytest.mark.parametrize("offloaded", ["model.layers.1", "lm_head"])
def test_a_device_map(device, tmp_path, offloaded):
    pytest.importorskip("accelerate")
    plain = build("llama", device)
    plain.save_pretrained(tmp_path)
    names = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    places = dict.fromkeys(names, "cpu" if device.type == "cpu" else 0) | {offloaded: "disk"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "o", use_kernels=False
    )
    report = apex.fusion_report(apex.fuse(model.train()))
    assert (report.swapped["model.layers.0.mlp"], report.left) == ("SwiGLU", {})
    ours, theirs = model(**batch(device)), plain(**batch(device))
    assert ours.logits is None
    grads = [torch.autograd.grad(y.loss, m.model.embed_tokens.weight) for y, m in ((ours, model), (theirs, plain))]
    assert_close((ours.loss, grads[0]), (theirs.loss, grads[1]), rtol=1e-4, atol=1e-4)


def test_a_patched_loss_counts(device, monkeypatch):
    utilities = transformers.loss.loss_utils
    stock, models = utilities.fixed_cross_entropy, pair("llama", device)
    monkeypatch.setattr(utilities, "fixed_cross_entropy", lambda *args, **kwargs: 2 * stock(*args, **kwargs))
    assert_fused_and_the_same(*models, device)
    monkeypatch.setattr(utilities, "fixed_cross_entropy", lambda logits, *_, **__: logits.logsumexp(-1).mean())
    with pytest.warns(UserWarning, match="logsumexp"):
        assert_same_step(*models, **batch(device))
    assert "" in apex.fusion_report(models[0]).left


def test_evaluation_without_logits(device):
    fused, plain = (model.eval() for model in pair("llama", device))
    with torch.no_grad():
        results = [fused(**batch(device), skip_logits=True), apex.fuse(fused, eval_logits=False)(**batch(device))]
        assert [outputs.logits for outputs in results] == [None, None]
        assert_close([outputs.loss for outputs in results], [plain(**batch(device)).loss] * 2)
        assert fused(**batch(device), skip_logits=False).logits is not None
        assert fused(batch(device)["input_ids"]).logits is not None
    with pytest.raises(ValueError, match="needs labels"):
        fused(batch(device)["input_ids"], skip_logits=True)


def test_trainer_evaluates_without_logits(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{name: tensor[i] for name, tensor in batch().items()} for i in range(3)]
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[], disable_tqdm=True)
    fused, plain, logits = apex.fuse(build("llama"), eval_logits=False), build("llama"), []
    fused.register_forward_hook(lambda module, args, outputs: logits.append(outputs.logits))
    assert_close(
        *(transformers.Trainer(model, arguments).evaluate(rows)["eval_loss"] for model in (fused, plain)),
        rtol=1e-4,
        atol=0,
    )
    assert logits == [None]


def test_an_sft_trainer_that_reads_the_logits_gets_them(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", types.SimpleNamespace(__version__="0.29.0"))
    monkeypatch.setitem(sys.modules, "trl.trainer.sft_trainer", types.SimpleNamespace())
    fused, plain = pair("llama")
    with pytest.warns(UserWarning, match="TRL 0.29.0 reads the logits.*keep_logits"):
        assert_close(fused(**batch()).logits, plain(**batch()).logits)


def test_a_loss_function_of_ones_own_keeps_the_logits():
    fused, plain = pair("llama")
    fused.loss_function = lambda logits, labels, **_: torch.nn.functional.cross_entropy(logits[0], labels[0])
    outputs = fused(**batch())
    outputs.loss.backward()
    torch.optim.SGD(fused.parameters(), 1.0).step()
    assert_close(outputs.logits.clone(), plain(**batch()).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("how", ["eager", "compiled", "as a tuple"])
def test_what_a_subclass_adds_to_the_output_stays(how):
    class Extended(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            outputs = super().forward(input_ids, labels=labels)
            outputs["count"], outputs.note = labels.sum(), "kept"
            return (outputs.loss, outputs.logits) if how == "as a tuple" else outputs

    plain = build("llama", num_hidden_layers=1)
    model = apex.fuse(Extended(plain.config).train())
    model.load_state_dict(plain.state_dict())
    outputs = (torch.compile(model, backend="eager") if how == "compiled" else model)(**batch())
    if how == "as a tuple":
        assert_close(outputs[1].clone(), plain(**batch()).logits, rtol=1e-4, atol=1e-4)
    else:
        assert (outputs["count"], outputs.note) == (batch()["labels"].sum(), "kept")
        assert outputs.logits is None
        assert how == "compiled" or "logits" not in outputs
