"""A tiny training run for each kind of checkpoint. Changing one invalidates its file, so add a new one instead."""

from functools import partial
from pathlib import Path

import torch
from torch import nn

from apex import amp, fp16_utils, optimizers
from apex.contrib import optimizers as contrib

FOLDER = Path(__file__).parent / "saved"
SAVED_AT = 4
SETTINGS = {"lr": 0.03, "weight_decay": 0.1}


def pattern(size, offset):
    """Sixteenths, which every dtype, device and version of torch holds exactly."""
    return ((torch.arange(size) * 7 + offset * 5) % 37 - 18) / 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(pattern(40, 1).view(5, 8)), nn.Parameter(pattern(5, 2))

    def forward(self, step):
        return sum((p.flatten().float() * pattern(p.numel(), step).to(p.device)).sum() for p in self.parameters())


class Run:
    def __init__(self, kind, dtype, device, **options):
        self.model = Model().to(device, dtype)
        groups = [{"params": [self.model.weight]}, {"params": [self.model.bias], "weight_decay": 0.0}]
        self.optimizer = kind(groups, **SETTINGS, **options)

    def backward(self, loss):
        loss.backward()

    def step(self, index):
        self.optimizer.zero_grad()
        self.backward(self.model(index))
        self.optimizer.step()

    def save(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, saved):
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])

    def outcome(self):
        return {name: param.detach().cpu().clone() for name, param in self.model.named_parameters()}


class AmpRun(Run):
    """At O2 the first step overflows, so the saved scale is not the initial one."""

    def __init__(self, level, kind, device):
        super().__init__(kind, torch.float32, device)
        amp.initialize(self.model, self.optimizer, opt_level=level, verbosity=0)

    def backward(self, loss):
        with amp.scale_loss(loss, self.optimizer) as scaled_loss:
            scaled_loss.backward()

    def save(self):
        return super().save() | {"amp": amp.state_dict()}

    def load(self, saved):
        super().load(saved)
        amp.load_state_dict(saved["amp"])

    def outcome(self):
        return super().outcome() | {key: torch.tensor(value) for key, value in amp.state_dict()["loss_scaler0"].items()}


class WrappedRun(Run):
    def __init__(self, wrapper, kind, device):
        super().__init__(kind, torch.float16, device)
        self.optimizer = wrapper(self.optimizer, dynamic_loss_scale=True, verbose=False)

    def backward(self, loss):
        self.optimizer.backward(loss)

    def outcome(self):
        return super().outcome() | {"loss_scale": torch.tensor(self.optimizer.loss_scale)}


def mixed_precision_lamb(groups, master_weights=False, **options):
    reduced = groups[0]["params"][0].dtype if master_weights else None
    return optimizers.FusedMixedPrecisionLamb(groups, reduced_precision_dtype=reduced, **options)


def muon(groups, **options):
    matrices, vectors = groups
    groups = [matrices | {"parts": (2, 3)}, vectors | {"use_muon": False}]
    return optimizers.FusedMuon(groups, ns_coefficients="polar_express", **options)


KINDS = {
    "adagrad": optimizers.FusedAdagrad,
    "adam": optimizers.FusedAdam,
    "lamb": optimizers.FusedLAMB,
    "mixed_precision_lamb": mixed_precision_lamb,
    "novograd": optimizers.FusedNovoGrad,
    "sgd": partial(optimizers.FusedSGD, momentum=0.9),
}
MODES = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "bf16_remainder": (torch.bfloat16, {"bf16_mode": "remainder"}),
    "bf16_stochastic": (torch.bfloat16, {"bf16_mode": "stochastic", "seed": 3}),
    "fp16_masters": (torch.float16, {"master_weights": True}),
}

#: Each takes a device.
RUNS = {
    **{
        f"{name}-{mode}": partial(Run, kind, dtype, **options)
        for name, kind in KINDS.items()
        for mode, (dtype, options) in MODES.items()
    },
    "adam-capturable": partial(Run, optimizers.FusedAdam, torch.bfloat16, capturable=True, master_weights=True),
    "adam-bf16_moments": partial(Run, optimizers.FusedAdam, torch.bfloat16, moment_dtype=torch.bfloat16, seed=3),
    "adam-int8_moments": partial(Run, optimizers.FusedAdam, torch.float32, moment_dtype=torch.int8, seed=3),
    "muon-fp64": partial(Run, muon, torch.float64),  # the one dtype that every device iterates in alike
    "muon-fp64_int8_moments": partial(Run, muon, torch.float64, moment_dtype=torch.int8, seed=3),
    "amp-O1": partial(AmpRun, "O1", optimizers.FusedAdam),
    "amp-O2": partial(AmpRun, "O2", optimizers.FusedAdam),
    "amp-O2_torch_sgd": partial(AmpRun, "O2", partial(torch.optim.SGD, momentum=0.9)),
    "fp16_optimizer": partial(WrappedRun, fp16_utils.FP16_Optimizer, optimizers.FusedAdam),
    "contrib-adam": partial(Run, contrib.FusedAdam, torch.float32),
    "contrib-lamb": partial(Run, contrib.FusedLAMB, torch.float32),
    "contrib-fp16_optimizer_adam": partial(WrappedRun, contrib.FP16_Optimizer, contrib.FusedAdam),
    "contrib-fp16_optimizer_sgd": partial(WrappedRun, contrib.FP16_Optimizer, partial(contrib.FusedSGD, momentum=0.9)),
}

#: These run on `RANKS` processes, and their files hold a list of what each rank saved.
RANKS = 2
SHARDED_RUNS = {
    "sharded-adam": partial(Run, contrib.DistributedFusedAdam, torch.float32),
    "sharded-adam_bf16_remainder": partial(
        Run,
        contrib.DistributedFusedAdam,
        torch.bfloat16,
        param_sync_dtype=torch.bfloat16,
        store_params=False,
        store_param_remainders=True,
    ),
    "sharded-lamb": partial(Run, contrib.DistributedFusedLAMB, torch.float32),
}


def start(name, device="cpu"):
    return (RUNS | SHARDED_RUNS)[name](device)


def resume(name, saved, device="cpu"):
    """The outcome of the step after a checkpoint."""
    run = start(name, device)
    run.load(saved)
    run.step(SAVED_AT)
    return run.outcome()
