"""A master never overwrites a newer weight, whoever keeps it."""

import copy

import pytest
import torch
from torch import nn

from apex import amp, fp16_utils
from apex.contrib import optimizers as older
from apex.optimizers import FusedSGD
from tests.optimizers.table import assert_equal, every_class, make_params, random_grads, take_step, with_masters

KEEPERS = ["optimizer", "amp", "amp torch", "wrapper", "wrapper torch", "older"]
RATE = 2**-14  # a step that only a master keeps


class Run:
    def __init__(self, keeper, device):
        self.model, self.keeper = nn.Linear(2, 1, bias=False).to(device), keeper
        self.weight = nn.init.ones_(self.model.weight)
        kind = torch.optim.SGD if "torch" in keeper else older.FusedSGD if keeper == "older" else FusedSGD
        if "amp" not in keeper:
            self.model.half()
        self.inner = self.optimizer = kind(
            [self.weight], lr=RATE, **{"master_weights": True} if keeper == "optimizer" else {}
        )
        if "amp" in keeper:
            amp.initialize(self.model, self.inner, opt_level="O2", loss_scale=2, verbosity=0)
        elif keeper != "optimizer":
            self.optimizer = (older if keeper == "older" else fp16_utils).FP16_Optimizer(self.inner, verbose=False)

    def step(self, before_step=lambda: None):
        self.optimizer.zero_grad()
        loss = self.weight.float().sum()
        if "amp" in self.keeper:
            with amp.scale_loss(loss, self.optimizer) as scaled:
                scaled.backward()
        else:
            getattr(self.optimizer, "backward", torch.Tensor.backward)(loss)
        before_step()
        self.optimizer.step()

    @property
    def master(self):
        (param,) = self.inner.param_groups[0]["params"]
        return self.inner.state[param]["master_param"] if param is self.weight else param


def through_data(run, new):
    run.weight.data.copy_(new)
    run.optimizer.refresh_masters()


def beside_an_older_checkpoint(run, new):
    saved = copy.deepcopy(run.optimizer.state_dict())
    run.model.load_state_dict({"weight": new})
    run.optimizer.load_state_dict(saved)


CHANGES = [
    lambda run, new: run.model.load_state_dict({"weight": new}),
    lambda run, new: run.weight.detach()[0, :1].fill_(4),
    lambda run, new: nn.utils.vector_to_parameters(new.flatten(), [run.weight]),
    through_data,
    beside_an_older_checkpoint,
]


@pytest.mark.parametrize("keeper", KEEPERS)
def test_a_changed_element_survives_and_the_others_keep_their_precision(keeper, device, backend):
    for change in CHANGES:
        for is_late in (False, True):
            run, new = Run(keeper, device), torch.tensor([[4, 1]], device=device).half()
            run.step()
            if is_late:
                run.step(lambda run=run, new=new, change=change: change(run, new))
            else:
                change(run, new)
                run.step()
            assert run.master.tolist() == [[4 - RATE, 1 - 2 * RATE]]
            assert_equal(run.weight, new)


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize(("when", "steps"), [("pre", 1), ("post", 0)])
def test_what_a_hook_writes_survives(keeper, when, steps):
    run = Run(keeper, "cpu")
    run.step()

    def write(*_):
        run.weight.detach()[0, 0] = 4

    with getattr(run.inner, f"register_step_{when}_hook")(write):
        run.step()
    run.step()
    assert run.master.tolist() == [[4 - (1 + steps) * RATE, 1 - 3 * RATE]]


@pytest.mark.parametrize("keeper", KEEPERS)
def test_a_write_to_the_master_still_reaches_the_weight(keeper):
    run = Run(keeper, "cpu")
    run.step()
    run.master.data.fill_(2)
    run.step()
    assert run.weight.tolist() == [[2, 2]]


@every_class
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_masters_of_awkward_sizes_follow(entry, dtype, device, backend):
    params = make_params(device, (dtype, dtype, torch.float32))
    optimizer = entry.build(params, **with_masters(entry, dtype))
    take_step(optimizer, random_grads(params))
    masters = [optimizer.state[param].get("master_param", param) for param in params]
    wanted = []
    for param, master in zip(params, masters, strict=True):
        chosen = torch.rand(param.shape, device=device) < 0.3
        wanted.append(master.detach().masked_fill(chosen, 64))
        param.data.masked_fill_(chosen, 64)
    optimizer.refresh_masters()
    assert_equal(masters, wanted)
