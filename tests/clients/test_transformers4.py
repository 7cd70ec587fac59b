"""The last Trainer that has apex's mixed precision."""

import pytest
import torch

from apex import amp
from apex.normalization import FusedRMSNorm
from apex.optimizers import FusedAdam
from tests.clients.support import require

require("transformers", "4.57.6")
require("accelerate")

import transformers  # noqa: E402

STEPS, SAVED_AT = 16, 10
APEX_BACK_END = {"fp16": True, "half_precision_backend": "apex"}


class StartingScale(transformers.TrainerCallback):
    """Trainer neither takes nor saves a loss scale, and runs that skip different steps cannot be compared."""

    def __init__(self, scale):
        self.scale = scale

    def on_train_begin(self, *args, **kwargs):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": self.scale, "unskipped": 0}})


def train(folder, device, resume_from=None, scale=256.0, **options):
    amp.initialize([], enabled=False)  # as in a new process
    transformers.set_seed(0)
    config = transformers.T5Config(
        vocab_size=96, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, dropout_rate=0, decoder_start_token_id=0
    )
    arguments = transformers.TrainingArguments(
        str(folder),
        learning_rate=1e-2,
        weight_decay=0.01,
        per_device_train_batch_size=4,
        max_steps=STEPS,
        save_steps=SAVED_AT,
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        use_cpu=device.type == "cpu",
        **options,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(2, 96, (8, 12))]
    trainer = transformers.Trainer(transformers.T5ForConditionalGeneration(config), arguments, train_dataset=rows)
    trainer.add_callback(StartingScale(scale))
    trainer.train(resume_from and str(resume_from / f"checkpoint-{SAVED_AT}"))
    return trainer


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_fused_adam_follows_adamw_and_resumes(device, tmp_path):
    plain = train(tmp_path / "plain", device, optim="adamw_torch")
    ours = train(tmp_path / "ours", device, optim="adamw_apex_fused")
    assert type(ours.optimizer.optimizer) is FusedAdam
    assert type(ours.model.encoder.final_layer_norm) is FusedRMSNorm
    assert losses_of(ours) == pytest.approx(losses_of(plain), rel=0.01)

    resumed = train(tmp_path / "resumed", device, tmp_path / "ours", optim="adamw_apex_fused")
    torch.testing.assert_close(resumed.model.state_dict(), ours.model.state_dict(), rtol=0, atol=1e-4)


def test_fused_adam_resumes_a_run_of_adamw(device, tmp_path):
    plain = train(tmp_path / "plain", device, optim="adamw_torch")
    resumed = train(tmp_path / "resumed", device, tmp_path / "plain", optim="adamw_apex_fused")
    assert losses_of(resumed) == pytest.approx(losses_of(plain), rel=0.01)


@pytest.mark.parametrize(
    ("level", "dtype", "optim"),
    [
        ("O1", torch.float32, "adamw_apex_fused"),
        ("O2", torch.float16, "adamw_apex_fused"),
        ("O2", torch.float16, "adamw_torch"),
    ],
)
def test_the_apex_back_end_follows_fp32_and_resumes(device, tmp_path, level, dtype, optim):
    options = {"optim": optim, "fp16_opt_level": level, **APEX_BACK_END}
    plain = train(tmp_path / "plain", device, optim=optim)
    ours = train(tmp_path / "ours", device, **options)
    assert ours.model.lm_head.weight.dtype == dtype
    assert amp.state_dict()["loss_scaler0"]["unskipped"] == STEPS
    assert losses_of(ours) == pytest.approx(losses_of(plain), rel=0.03)

    resumed = train(tmp_path / "resumed", device, tmp_path / "ours", **options)
    masters = [list(amp.master_params(trainer.optimizer)) for trainer in (resumed, ours)]
    torch.testing.assert_close(*masters, rtol=0, atol=0 if device.type == "cpu" else 2e-3)


def test_the_apex_back_end_skips_steps_until_the_scale_fits(device, tmp_path, capsys):
    trainer = train(tmp_path, device, scale=2.0**20, optim="adamw_apex_fused", fp16_opt_level="O2", **APEX_BACK_END)
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] < 2.0**20
    assert "Gradient overflow" in capsys.readouterr().out
    assert losses_of(trainer)[-1] < 0.9 * losses_of(trainer)[0]
