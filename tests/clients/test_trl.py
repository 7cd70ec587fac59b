"""TRL's trainers take the same steps with apex.fuse and FusedAdam as without."""

import importlib

import pytest
import torch

import apex
from apex._fuse.program import Program
from apex.optimizers import FusedAdam
from tests.clients.support import require
from tests.fuse.models import VOCABULARY, build, transformers
from tests.op_contract import error_of

require("trl", "1.20")
datasets, peft, tokenizers, trl = map(importlib.import_module, ("datasets", "peft", "tokenizers", "trl"))

RATE, STEPS = 1e-2, 3
TRAINERS = {
    "SFT": ("completion", {}),
    "DPO": ("chosen rejected", {}),
    "GRPO": ("", {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}),
}


def word_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def texts(columns):
    """Of uneven lengths, so that batches are padded."""
    torch.manual_seed(0)
    rows = {name: torch.randint(2, VOCABULARY, (12, 6)).tolist() for name in columns}
    texts = {
        name: ["".join(f" w{n}" for n in row[: 3 + row[0] % 3]) + " " for row in each] for name, each in rows.items()
    }
    # datasets would hash the table by pickling it, which fails with some versions of Python and pyarrow.
    return datasets.Dataset(datasets.table.InMemoryTable.from_pydict(texts), fingerprint="texts")


def reward(completion_ids, **_):
    return [sum(tokens) / VOCABULARY for tokens in completion_ids]


def run(method, is_fused, has_lora, device, folder):
    """The logged figures, and the change of the weights."""
    columns, options = TRAINERS[method]
    build("llama", eos_token_id=1).save_pretrained(folder)  # TRL loads a reference model from there
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    if is_fused:
        apex.fuse(model)
    arguments = getattr(trl, f"{method}Config")(
        str(folder / "out"),
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        bf16=False,
        use_cpu=device.type == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    torch.manual_seed(0)
    trainer = getattr(trl, f"{method}Trainer")(
        model,
        args=arguments,
        train_dataset=texts(["prompt", *columns.split()]),
        processing_class=word_tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if has_lora else None,
        **({"reward_funcs": reward} if method == "GRPO" else {}),
    )
    # A large epsilon, or Adam would blow up the rounding of gradients near zero.
    trainer.optimizer_cls_and_kwargs = (FusedAdam if is_fused else torch.optim.AdamW, {"lr": RATE, "eps": 1e-4})
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    trainer.train()
    logs = [[row[name] for name in ("loss", "grad_norm", "entropy")] for row in trainer.state.log_history[:STEPS]]
    return torch.tensor(logs), torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before


@pytest.mark.parametrize("has_lora", [False, True], ids=["whole", "LoRA"])
@pytest.mark.parametrize("method", TRAINERS)
def test_a_trainer_takes_the_same_steps(kernel_device, tmp_path, monkeypatch, method, has_lora):
    backward, steps = Program.backward, set()

    def noting_steps(program, *args):
        steps.update(type(node.step).__name__ for node in program.nodes)
        return backward(program, *args)

    monkeypatch.setattr(Program, "backward", noting_steps)
    (logs, change), (plain_logs, plain_change) = (
        run(method, is_fused, has_lora, kernel_device, tmp_path / str(is_fused)) for is_fused in (True, False)
    )
    assert {"AddNorm", "Rotary", "Adapted" if has_lora else "Linear"} <= steps
    assert plain_change.abs().max() > RATE
    torch.testing.assert_close(logs, plain_logs, rtol=1e-3, atol=1e-4)
    assert error_of(change, plain_change) < 1e-2
