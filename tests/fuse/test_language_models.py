import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import apex
from apex.optimizers import FusedAdam
from tests.fuse.hand_written import kernels_of
from tests.fuse.models import VOCABULARY, assert_same_step, batch, build, double_by_hook, pair, step, transformers
from tests.op_contract import error_of

FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3"]
both_kinds = pytest.mark.parametrize("family", FAMILIES[:2])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_is_the_same(device, family):
    fused, plain = pair(family, device)
    report = apex.fusion_report(fused)
    kinds = {"LayerNorm", "GELU", "MLP"} if family == "gpt2" else {"RMSNorm", "SwiGLU", "rotary embedding"}
    assert (set(report.swapped.values()), report.left) == ({"linear cross-entropy", "block", *kinds}, {})
    assert_same_step(fused, plain, **batch(device))
    assert fused(**batch(device)).logits is None
    assert list(fused.state_dict()) == list(plain.state_dict())
    assert inspect.signature(fused.forward) == inspect.signature(plain.forward)
    assert not apex.fusion_report(plain).swapped


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_fused_model_alone_runs_on_the_kernels(device, family):
    layer = ["norm_forward", "qk_rotary_forward", "norm_forward", "gated_forward"]
    for model, expected in zip(pair(family, device), ([*layer, *layer, "norm_forward"], []), strict=True):
        assert kernels_of(model.model, batch(device)["input_ids"]) == expected


@both_kinds
def test_the_calls_options_count(device, family):
    fused, plain = pair(family, device)
    inputs = batch(device)
    tokens, labels = inputs.values()
    assert_same_step(fused, plain, tokens, labels=labels, num_items_in_batch=torch.tensor(50))
    assert_same_step(fused, plain, **inputs, shift_labels=tokens.flip(1), ignore_index=int(tokens[0, 0]))
    mask = (torch.arange(9) < torch.tensor([[9], [7], [5]])).to(device)
    assert_same_step(fused, plain, **inputs, attention_mask=mask, position_ids=tokens % 32)
    ours, theirs = (model(**inputs, output_hidden_states=True).hidden_states for model in (fused, plain))
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
@pytest.mark.parametrize("precision", ["autocast", "bf16"])
def test_bf16_is_as_exact_as_before(device, family, precision):
    models, inputs = pair(family, device), batch(device)
    exact = step(models[1], **inputs)
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
        ours, theirs = (step(model.bfloat16() if precision == "bf16" else model, **inputs) for model in models)
        outputs = [model.base_model(inputs["input_ids"]).last_hidden_state for model in models]
    assert outputs[0].dtype == outputs[1].dtype
    assert error_of(ours[0], exact[0]) < 0.01
    assert error_of(ours[1], exact[1]) < 2 * error_of(theirs[1], exact[1])


def test_a_hook_on_a_blocks_norm_sees_the_usual_dtype(device):
    model, dtypes = apex.fuse(build("llama", device)), []
    model.model.layers[0].input_layernorm.register_forward_hook(lambda module, args, y: dtypes.append(y.dtype))
    with torch.autocast(device.type, torch.bfloat16):
        model(**batch(device))
    assert dtypes == [torch.float32]


@both_kinds
def test_the_loss_follows_the_unfused_models_for_200_steps(device, family):
    def losses(model, optimizer):
        generator, history = torch.Generator().manual_seed(0), []
        for _ in range(200):
            starts, strides = torch.randint(VOCABULARY, (4, 1), generator=generator), torch.tensor([[1], [1], [2], [3]])
            tokens = ((starts + strides * torch.arange(12)) % VOCABULARY).to(device)
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            if not isinstance(optimizer, FusedAdam):
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            history.append(loss.detach())
        return torch.stack(history)

    fused, plain = pair(family, device, num_hidden_layers=1, initializer_range=0.02)
    ours = losses(fused, FusedAdam(fused.parameters(), 3e-3, weight_decay=0.01, max_grad_norm=1.0))
    theirs = losses(plain, torch.optim.AdamW(plain.parameters(), 3e-3, weight_decay=0.01))
    assert theirs[-10:].mean() < theirs[0] / 2
    assert_close(ours, theirs, rtol=0.01, atol=0)


@both_kinds
def test_logits_come_back_outside_a_training_step(device, family):
    fused, plain = pair(family, device)
    inputs = batch(device)
    expected = plain(**inputs).logits
    results = [fused(inputs["input_ids"]).logits, fused(**inputs, return_dict=False)[1]]
    with torch.no_grad():
        results.append(fused(**inputs).logits)
    results.append(apex.fuse(copy.deepcopy(fused), keep_logits=True)(**inputs).logits)
    results.append(fused.eval()(**inputs).logits)
    assert_close(results, [expected] * 5, rtol=1e-4, atol=1e-4)
    mask = torch.ones_like(inputs["input_ids"]).triu()
    texts = [
        model.eval().generate(inputs["input_ids"], attention_mask=mask, max_new_tokens=6) for model in (fused, plain)
    ]
    assert_close(*texts)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.filterwarnings("ignore:apex.fuse")
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("change", "name", "reason"),
    [
        (lambda m: double_by_hook(m.lm_head), "", "its head has a hook"),
        (lambda m: setattr(m.lm_head, "__class__", Doubled), "", "its head is a Doubled"),
        (
            lambda m: setattr(m, "loss_function", lambda logits, **_: logits.square().mean()),
            "",
            "it has a loss function of its own",
        ),
        (lambda m: double_by_hook(m.model.layers[0].mlp.act_fn), "model.layers.0.mlp", "has hooks"),
        (lambda m: setattr(m.model.layers[0].mlp, "act_fn", nn.Tanh()), None, None),
        (lambda m: double_by_hook(m.model.layers[0].mlp.down_proj), None, None),
        (lambda m: setattr(m.model.layers[0].mlp.down_proj, "__class__", Doubled), None, None),
        (lambda m: double_by_hook(m.model.layers[0].self_attn.q_proj), None, None),
    ],
)
def test_hooks_and_adapters_still_count(device, when, change, name, reason):
    fused, plain = build("llama", device), build("llama", device)
    change(plain)
    for action in (change, apex.fuse) if when == "before" else (apex.fuse, change):
        action(fused)
    left = apex.fusion_report(fused).left
    assert list(left) == ([name] if reason else [])
    assert all(reason in text for text in left.values())
    assert_same_step(fused, plain, **batch(device))


def test_a_patched_rotation_is_kept(device, monkeypatch):
    fused, plain = pair("llama", device)
    monkeypatch.setattr(inspect.getmodule(type(plain)), "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    assert "rotary embedding" not in apex.fusion_report(fused).swapped.values()
    assert_same_step(fused, plain, **batch(device))


@both_kinds
def test_it_copies_saves_and_loads(family, tmp_path):
    fused, plain = pair(family, tie_word_embeddings=True)
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert apex.fusion_report(other) == apex.fusion_report(fused)
        assert other.lm_head.weight is other.get_input_embeddings().weight
        assert_same_step(other, plain, **batch())
    fused.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == [type(plain).__name__]
    assert_close(loaded.state_dict(), plain.state_dict())


@both_kinds
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(device, family, reentrant):
    fused, plain = pair(family, device, use_cache=False)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(fused, plain, **batch(device))
    # An equal step does not show that any layer was computed again.
    assert "norm_forward" in kernels_of(fused(**batch(device)).loss.backward)


@both_kinds
def test_it_compiles_to_one_graph(device, family):
    torch.compiler.reset()
    fused, plain = pair(family, device, num_hidden_layers=1)
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    with torch.autocast(device.type, torch.bfloat16):
        assert_same_step(compiled, plain, tolerance=0.05, **batch(device))


def step_under_ddp(kind):
    rank = torch.distributed.get_rank()
    inputs = {name: tensor[rank:] for name, tensor in batch(kind).items()}
    assert_same_step(*map(nn.parallel.DistributedDataParallel, pair("llama", kind)), **inputs)
    return rank


def test_distributed_data_parallel(processes, device):
    assert processes.run(2, step_under_ddp, device.type) == [0, 1]


@both_kinds
def test_trainer_accumulates_and_evaluates_as_before(family, tmp_path):
    pytest.importorskip("accelerate")
    rows = [{name: tensor[i % 3] for name, tensor in batch().items()} | {"unused": "text"} for i in range(8)]
    results = []
    for model in pair(family):
        arguments = transformers.TrainingArguments(
            str(tmp_path), max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            learning_rate=1e-2, weight_decay=0.5, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        results.append((trainer.train().training_loss, trainer.predict(rows).predictions))
    assert_close(*results, rtol=1e-3, atol=1e-3)
