"""Models of transformers: their attention masks, their caches and their trainer."""

import contextlib
import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
from torch.nn import functional

import apex
from apex._ops import backend, ignored_rows
from apex.optimizers import FusedAdam
from tests.graphs.runs import compare, counting, with_graphs

transformers = pytest.importorskip("transformers", minversion="5")

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    ),
    "llama": lambda: transformers.LlamaConfig(**DECODER),
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **DECODER, sliding_window=4, layer_types=["sliding_attention", "full_attention"]
    ),
    "bert": lambda: transformers.BertConfig(**SIZES),
}
#: The fused loss leaves out ignored rows only outside a graph, and so adds in another order.
TOLERANCE = 2e-5


def build(family, device):
    kind = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    return apex.fuse(kind.from_config(CONFIGS[family]()).to(device).train())


def batch(device, number, form):
    tokens = torch.randint(1, 64, (2, 12), generator=torch.Generator().manual_seed(number)).to(device)
    positions = torch.arange(12, device=device).expand(2, -1)
    is_special = number >= 5 and number % 3 != 1  # so that the first graph is of the plain kind
    if form == "padded":
        mask = (positions >= (number % 4 + 1 if is_special else 0)).long()
        return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    if form == "masked":
        return {"input_ids": tokens, "labels": tokens.masked_fill(positions > (9 if is_special else number % 3), -100)}
    if form == "packed":
        packed = positions % (number % 4 + 3 if is_special else 12)
        return {"input_ids": tokens, "position_ids": packed, "labels": tokens, "use_cache": False}
    return {"input_ids": tokens, "labels": tokens}


def training(make, device, form, whole_step, count=11):
    def program(entry):
        model = make()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def train_step(**given):
            loss = model(**given).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        step = entry(train_step) if whole_step else entry(model) and train_step
        return [step(**batch(device, number, form)) for number in range(count)], model.state_dict()

    return functools.partial(compare, program, apex.capture if whole_step else with_graphs, tolerance=TOLERANCE)


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("gpt2", "padded"),
        ("llama", "padded"),
        ("llama", "packed"),
        ("gemma3", "padded"),
        ("gemma3", "packed"),
        ("bert", "padded"),
    ],
)
def test_each_batch_gets_its_own_mask(device, family, form, whole_step):
    training(lambda: build(family, device), device, form, whole_step)(replays=7, captures=2)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
@pytest.mark.parametrize("form", ["plain", "padded"])
def test_a_full_batch_gets_no_mask(device, family, form):
    plain, masks = functional.scaled_dot_product_attention, []

    def attention(*args, **kwargs):
        masks.append(kwargs.get("attn_mask"))
        return plain(*args, **kwargs)

    with mock.patch.object(functional, "scaled_dot_product_attention", attention):
        training(lambda: build(family, device), device, form, True, count=5)(replays=2)
    assert set(masks) == {None}


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("feature", ["checkpointing", "eager attention", "LoRA"])
def test_features(device, feature, whole_step):
    def make():
        model = build("gpt2" if device.type == "cuda" else "llama", device)  # the stand-in cannot draw dropout again
        if feature == "checkpointing":
            model.gradient_checkpointing_enable()
        elif feature == "eager attention":
            model.set_attn_implementation("eager")
        else:
            peft = pytest.importorskip("peft")
            return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1))
        return model

    training(make, device, "plain", whole_step, count=6)(replays=3)


@pytest.mark.kernels(skip_plain_cpu=True)
@pytest.mark.parametrize("whole_step", [False, True])
def test_fused_adapters_whose_gradients_share_memory(device, whole_step):
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    training(lambda: peft.get_peft_model(build("llama", device), adapters), device, "plain", whole_step, 6)(replays=3)


@pytest.mark.parametrize("whole_step", [False, True])
def test_a_sparse_batch_leaves_rows_out_and_a_full_one_loses_none(device, whole_step, monkeypatch):
    monkeypatch.setattr(ignored_rows, "_LEAST_WORK", 0)
    monkeypatch.setattr(ignored_rows, "ROW_MULTIPLE", 8)
    monkeypatch.setattr(ignored_rows, "_history", {})
    monkeypatch.setattr(backend, "is_on_gpu", lambda x: x.is_cuda or not x.is_floating_point())
    plain, kept = ignored_rows._rows_in_a_graph, []
    monkeypatch.setattr(ignored_rows, "_rows_in_a_graph", lambda *args: kept.append(plain(*args)) or kept[-1])
    training(lambda: build("bert", device), device, "masked", whole_step)(replays=7, captures=2)
    assert kept == [8, None]


def test_the_cache_of_a_replayed_forward_is_the_callers(device):
    def program(enable):
        model, caches = enable(build("llama", device)), []
        for number in range(6):
            output = model(**batch(device, number, "plain"), use_cache=True)
            output.loss.backward()
            caches.append(output.past_key_values)
        return [(layer.keys, layer.values) for cache in caches for layer in cache.layers]

    compare(program, with_graphs, replays=3, tolerance=TOLERANCE)


def test_a_loop_that_calls_the_backbone_and_has_a_head_of_its_own(device):
    """As TRL does."""

    def program(enable):
        model = enable(build("llama", device))
        for number in range(6):
            tokens = batch(device, number, "plain")["input_ids"]
            hidden = model.base_model(tokens, use_cache=False).last_hidden_state
            (hidden[tokens > 9] @ model.lm_head.weight.T).logsumexp(-1).mean().backward()
        return [param.grad for param in model.parameters()]

    compare(program, with_graphs, replays=3, tolerance=TOLERANCE)


def test_fuse_turns_graphs_on_and_off_and_copies_keep_them(device):
    model = build("llama", device)
    report = apex.fusion_report(model)
    assert apex.fusion_report(apex.fuse(model, graphs=True)) == report

    def replays_of(model):
        with counting("_replay") as replays:
            for number in range(4):
                model(**batch(device, number, "plain")).loss.backward()
        return len(replays)

    assert replays_of(model) == 1
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert replays_of(duplicate) == 1
        assert apex.fusion_report(duplicate) == report
    assert replays_of(apex.fuse(model)) == 0


@pytest.mark.parametrize("mixed", [False, True])
def test_trainer(device, mixed, tmp_path):
    pytest.importorskip("accelerate")
    rows = [{key: value[0] for key, value in batch("cpu", number, "padded").items()} for number in range(24)]

    def program(enable):
        model = enable(build("llama", device))
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=8,
            eval_strategy="steps",
            eval_steps=4,
            save_steps=4,
            bf16=mixed,
            use_cpu=device.type == "cpu",
            report_to=[],
            disable_tqdm=True,
        )
        optimizer = FusedAdam(model.parameters(), eps=0.01)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, eval_dataset=rows[:2], optimizers=(optimizer, None)
        )
        with contextlib.redirect_stdout(None):
            loss = trainer.train().training_loss
        model.eval().generate(torch.ones(1, 3, dtype=torch.long, device=device), max_new_tokens=2)
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-8")
        return loss, saved.state_dict()

    compare(program, with_graphs, replays=10, tolerance=2e-3 if mixed else TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_graph_casts_the_weights_as_an_eager_call_does(family):
    def program(entry):
        model = build(family, "cuda").eval()

        @entry
        def predict(tokens):
            with torch.autocast("cuda", torch.bfloat16), torch.no_grad():
                return model(tokens).logits

        results = []
        for number in range(6):
            results.append(predict(batch("cuda", number, "plain")["input_ids"]))
            for parameter in model.parameters():
                parameter.data.add_(0.01 * torch.randn_like(parameter))
        return results

    compare(program, replays=3)
