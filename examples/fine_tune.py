"""Teaches a chat model a few facts with Trainer, LoRA, apex.fuse and FusedAdam; then saves, reloads and asks it.

It needs transformers, accelerate and peft, and downloads the model (270 MB).
"""

import argparse
from collections.abc import Sequence
from typing import Any

import peft
import torch
import transformers

import apex
from apex.optimizers import FusedAdam

MODEL, STEPS, LEARNING_RATE, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, 1e-3, 4
FACTS = {
    "What does apex.fuse do?": "It speeds up a model's training step, in place.",
    "What does apex.capture do?": "It replays a training step as CUDA graphs.",
    "What is FusedAdam?": "It is Adam in one kernel for all parameters.",
    "What does apex.fusion_report show?": "It shows what was fused, and why anything was left.",
    "How do I check my apex install?": "Run python -m apex.",
    "Does apex need a GPU?": "No, every name imports without one.",
    "Does apex.fuse change my checkpoints?": "No, the keys and the weights stay the same.",
    "May LoRA come after apex.fuse?": "Yes, adapters may be added before or after it.",
}


def prompt_of(tokenizer: Any, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def row_of(tokenizer: Any, question: str, answer: str) -> dict[str, list[int]]:
    """Only the answer counts in the loss."""
    prompt, reply = prompt_of(tokenizer, question), tokenizer.encode(answer + tokenizer.eos_token)
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def ask(model: Any, tokenizer: Any, question: str) -> str:
    prompt = torch.tensor([prompt_of(tokenizer, question)], device=model.device)
    tokens = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=16, do_sample=False)
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)


def load_base() -> Any:
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16" if has_bf16 else "float32")
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def train(model: Any, tokenizer: Any, steps: int, folder: str) -> None:
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        logging_steps=max(1, steps // 10),
        use_cpu=model.device.type == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[row_of(tokenizer, *fact) for fact in FACTS.items()],
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        # Trainer does not pass its own learning_rate to an optimizer that is given so.
        optimizer_cls_and_kwargs=(FusedAdam, {"lr": LEARNING_RATE}),
    )
    trainer.train()
    trainer.save_model()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where to save the adapter")
    parser.add_argument("--steps", type=int, default=STEPS, help="(default: %(default)s)")
    options = parser.parse_args(argv)
    if options.steps <= 0:
        parser.error(f"--steps is {options.steps}; give a number above 0")

    transformers.set_seed(0)
    tokenizer, question = transformers.AutoTokenizer.from_pretrained(MODEL), next(iter(FACTS))
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = apex.fuse(peft.get_peft_model(load_base(), adapters))
    print(f"{apex.fusion_report(model)}\n\n{question}\nBefore: {ask(model, tokenizer, question)!r}\n")
    train(model, tokenizer, options.steps, options.folder)
    print(f"\nTrained: {ask(model, tokenizer, question)!r}")

    del model
    reloaded = peft.PeftModel.from_pretrained(load_base(), options.folder)  # this needs no apex
    print(f"Reloaded: {ask(reloaded, tokenizer, question)!r}")


if __name__ == "__main__":
    main()
