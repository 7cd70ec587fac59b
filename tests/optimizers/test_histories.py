"""Seeded random histories of a run, against the float64 rules."""

import io
import random

import pytest
import torch
from torch import nn

from apex import amp, fp16_utils
from tests.optimizers.table import every_class, with_masters
from tests.reference.optimizers import assert_near

SHAPES = [(3, 5), (5, 3), (7,), (7,)]
EVENTS = ["step", "step", "step", "overflow", "freeze", "cast", "add a group", "resume", "write", "rate"]


class History:
    """A run on 16-bit weights with masters, and its reference. Each group has a reference, for its count and rate."""

    def __init__(self, entry, keeper, device):
        self.entry, self.keeper, self.device = entry, keeper, device
        self.groups = [[0, 1]]
        self.values = [torch.randn(shape).half().double() for shape in SHAPES]
        self.references = [self.reference_of(self.groups[0])]
        self.start([True] * len(SHAPES))

    def reference_of(self, group):
        reference = self.entry.build_reference([], max_grad_norm=None)
        reference.params, reference.state = [self.values[at] for at in group], [{} for _ in group]
        return reference

    def start(self, trainable):
        self.model = nn.ParameterList(value.float().to(self.device) for value in self.values)
        for param, is_trainable in zip(self.model, trainable, strict=True):
            param.requires_grad_(is_trainable)
        groups = [{"params": [self.model[at] for at in group]} for group in self.groups]
        options = with_masters(self.entry, torch.float16) if self.keeper == "scaler" else {}
        self.inner = self.optimizer = self.entry.build(groups, max_grad_norm=None, **options)
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=64.0, enabled=self.keeper == "scaler")
        if self.keeper == "amp":
            amp.initialize(self.model, self.inner, opt_level="O2", max_loss_scale=64, verbosity=0)
            return
        self.model.half()
        if self.keeper == "wrapper":
            self.optimizer = fp16_utils.FP16_Optimizer(self.inner, 1, True, {"init_scale": 64}, verbose=False)

    def step(self, factor=1.0):
        # Sixteenths stay exact in fp16 at any of these scales.
        grads = [torch.randint(-32, 32, shape) / 16 for shape in SHAPES]
        trained = [at for group in self.groups for at in group if self.model[at].requires_grad]
        if not trained:
            return
        self.model.zero_grad()
        loss = sum((self.model[at] * grads[at].to(self.device)).sum() for at in trained) * factor
        if self.keeper == "amp":
            with amp.scale_loss(loss, self.optimizer) as scaled:
                scaled.backward()
        else:
            getattr(self.optimizer, "backward", torch.Tensor.backward)(self.scaler.scale(loss))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for group, reference in zip(self.groups, self.references, strict=True):
            if factor == 1:
                reference.step([grads[at] if at in trained else None for at in group])

    def resume(self):
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
        self.start([random.random() < 0.7 for _ in SHAPES])
        for owner, state in random.sample(list(zip((self.model, self.optimizer), saved, strict=True)), 2):
            owner.load_state_dict(state)

    def apply(self, event):
        at, number = random.randrange(len(SHAPES)), random.randrange(len(self.groups))
        if event in ("step", "overflow"):
            self.step(torch.inf if event == "overflow" else 1.0)
        elif event == "freeze":
            self.model[at].requires_grad_(not self.model[at].requires_grad)
        elif event == "cast":
            self.model.float().half()
        elif event == "add a group" and len(self.groups) < 3:
            self.groups.append([len(self.groups) + 1])
            self.references.append(self.reference_of(self.groups[-1]))
            self.inner.add_param_group({"params": [self.model[len(self.groups)]]})
        elif event == "resume":
            self.resume()
        elif event == "write":
            self.values[at].copy_(
                torch.randn(SHAPES[at]).half() - 8 * self.values[at].sign().half()
            )  # a change in every element
            self.model[at].detach().copy_(self.values[at])
        elif event == "rate":
            self.inner.param_groups[number]["lr"] = self.references[number].options["lr"] = random.random() / 10

    def check(self):
        for param, value in zip(self.model, self.values, strict=True):
            assert_near(param, value, 1e-3)
        self.model.requires_grad_()
        self.step()
        for group, reference in zip(self.inner.param_groups, self.references, strict=True):
            for param, value in zip(group["params"], reference.params, strict=True):
                assert_near(self.inner.state.get(param, {}).get("master_param", param), value, 2e-5)


@every_class
@pytest.mark.parametrize("keeper", ["scaler", "amp", "wrapper"])
def test_a_random_history_follows_float64(entry, keeper, device):
    for seed in range(3):
        random.seed(f"{entry.kind.__name__} {keeper} {seed}")
        history = History(entry, keeper, device)
        for event in random.choices(EVENTS, k=30):
            history.apply(event)
        history.check()
