"""Generates with a T5, then fine-tunes it. Usage: t5.py DEVICE MODEL, where MODEL is a hub's name or "random"."""

import json
import sys
import tempfile

import torch
from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration, Trainer, TrainingArguments

PROMPTS = [
    "translate English to German: The house is wonderful.",
    "translate English to French: The cat sleeps in the sun all day.",
]
TARGETS = ["The answer is red.", "The answer is blue."]


def class_name(value):
    return f"{type(value).__module__}.{type(value).__name__}"


def save_random_model(folder):
    config = T5Config(vocab_size=96, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config)
    for name, param in model.named_parameters():
        if "layer_norm" in name:  # ones would hide a weight that is left out
            torch.nn.init.uniform_(param, 0.5, 1.5)
    model.save_pretrained(folder)


def load(source, dtype, device):
    return T5ForConditionalGeneration.from_pretrained(source, dtype=dtype, dropout_rate=0.0).to(device)


@torch.no_grad()
def infer(model, batch):
    batch = {name: tensor.to(model.device) for name, tensor in batch.items()}
    tokens = model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=16)
    return {"tokens": tokens.tolist(), "logits": model(**batch).logits[..., :96].float().tolist()}


def fine_tune(model, batch, folder):
    arguments = TrainingArguments(
        folder,
        optim="adamw_apex_fused" if sys.modules.get("apex") else "adamw_torch",
        learning_rate=1e-3,
        weight_decay=0.01,
        max_steps=4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=model.device.type == "cpu",
    )
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"optimizer": class_name(trainer.optimizer.optimizer), "losses": losses}


def main(device, source, folder):
    torch.manual_seed(0)
    if source == "random":
        source, tokenizer = folder, None
        save_random_model(folder)
        tokens = torch.randint(2, 96, (2, 2, 12))
        batch = {"input_ids": tokens[0], "attention_mask": torch.ones_like(tokens[0]), "labels": tokens[1]}
    else:
        tokenizer = AutoTokenizer.from_pretrained(source)
        batch = dict(tokenizer(PROMPTS, text_target=TARGETS, padding=True, return_tensors="pt"))

    model = load(source, torch.float32, device)
    report = {"norm": class_name(model.encoder.final_layer_norm), "float32": infer(model, batch)}
    if tokenizer is None:
        # This keeps one layer of each block in fp32, so the 16-bit norms get fp32 input.
        report["float16"] = infer(load(source, torch.float16, device), batch)
    else:
        report["text"] = tokenizer.batch_decode(report["float32"]["tokens"], skip_special_tokens=True)
    report |= fine_tune(model, batch, folder)
    print(json.dumps(report))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(*sys.argv[1:], scratch)
