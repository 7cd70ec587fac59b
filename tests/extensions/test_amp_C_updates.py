"""amp_C's optimizer steps and fused_adam_cuda, against the float64 formulas."""

import amp_C
import fused_adam_cuda
import pytest
import torch

from apex.multi_tensor_apply import multi_tensor_applier as apply
from tests.optimizers.table import assert_equal, assert_follows, clones, make_params, no_host_sync, random_grads
from tests.reference import optimizers as reference

BETAS, EPS, DECAY, LR = (0.8, 0.9), 0.01, 0.1, 0.05
SETTINGS = {"lr": LR, "betas": BETAS, "eps": EPS, "weight_decay": DECAY}


class Lists:
    def __init__(self, device):
        self.device, self.p = device, make_params(device)
        self.g, self.m, self.v, self.copy = random_grads(self.p), self.zeros(), self.zeros(), self.zeros(torch.bfloat16)
        self.flag = self.number(0, torch.int32)

    def zeros(self, dtype=None):
        return [torch.zeros_like(param, dtype=dtype) for param in self.p]

    def number(self, value, dtype=torch.float32):
        return torch.full((1,), value, dtype=dtype, device=self.device)

    def norms(self, tensors):
        return apply(amp_C.multi_tensor_l2norm, self.flag, [tensors], True)

    def check(self, model, call, has_copy=False):
        for step in (1, 2):
            model.step(self.g)
            with no_host_sync(self.device):
                call(step)
        assert_follows(self.p, model)
        if has_copy:
            assert_equal(self.copy, [param.bfloat16() for param in self.p])

    def check_obeys_the_flag(self, call):
        everything = [*self.g, *self.p, *self.m, *self.v, *self.copy]
        before = clones(everything)
        self.flag.fill_(1)
        call(3)
        assert_equal(everything, before)


@pytest.fixture
def x(device, backend):
    return Lists(device)


@pytest.mark.parametrize("mode", [0, 1])
def test_adam_ignores_the_flag(x, mode):
    def call(step):
        apply(amp_C.multi_tensor_adam, x.flag.fill_(1), [x.g, x.p, x.m, x.v], LR, *BETAS, EPS, step, mode, 1, DECAY)

    x.check(reference.Adam(x.p, **SETTINGS, adam_w_mode=mode), call)


@pytest.mark.parametrize("masters", [False, True])
def test_capturable_adam_unscales_in_place(x, masters):
    function = amp_C.multi_tensor_adam_capturable_master if masters else amp_C.multi_tensor_adam_capturable

    def call(step):
        scaled[:] = [grad * 8 for grad in x.g]
        lists = [scaled, x.copy, x.m, x.v, x.p] if masters else [scaled, x.p, x.m, x.v]
        apply(
            function,
            x.flag,
            lists,
            x.number(LR),
            *BETAS,
            EPS,
            x.number(step, torch.int32),
            1,
            1,
            DECAY,
            x.number(1 / 8),
        )

    scaled = []
    x.check(reference.Adam(x.p, **SETTINGS), call, has_copy=masters)
    assert_equal(scaled, x.g)
    x.check_obeys_the_flag(call)
    assert_equal(scaled, [grad * 8 for grad in x.g])


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd(x, momentum):
    def call(step):
        lists = [[grad * 4 for grad in x.g], x.p, x.m, x.copy]
        apply(amp_C.multi_tensor_sgd, x.flag, lists, DECAY, momentum, 0.2, LR, False, step == 1, False, 0.25)

    x.m = [buffer.fill_(torch.nan) for buffer in x.m]  # a new buffer's contents do not matter
    x.check(reference.Sgd(x.p, lr=LR, momentum=momentum, dampening=0.2, weight_decay=DECAY), call, has_copy=True)
    assert x.m[0].isnan().all() == (momentum == 0)
    x.check_obeys_the_flag(call)


def test_adagrad(x):
    model = reference.Adagrad(x.p, lr=LR, eps=EPS, weight_decay=DECAY, adagrad_w_mode=True)
    x.check(model, lambda step: apply(amp_C.multi_tensor_adagrad, x.flag, [x.g, x.p, x.v], LR, EPS, 1, DECAY))


@pytest.mark.parametrize("norm_type", [0, 2])
def test_novograd(x, norm_type):
    def call(step):
        apply(
            amp_C.multi_tensor_novograd,
            x.flag,
            [x.g, x.p, x.m],
            norms,
            LR,
            *BETAS,
            EPS,
            step,
            1,
            DECAY,
            1,
            1,
            norm_type,
        )

    norms = torch.zeros(len(x.p), device=x.device)
    x.check(reference.NovoGrad(x.p, **SETTINGS, norm_type=norm_type, init_zero=True), call)
    x.g[-2][0, 0] = torch.nan
    call(3)
    assert x.flag.item() == 1
    assert norms.isnan().tolist() == [False] * 5 + [True, False]
    norms = norms[:3]
    with pytest.raises(RuntimeError, match="grad_norms has 3 elements; pass 7"):
        call(4)


@pytest.mark.parametrize(("decay", "nvlamb", "limit"), [(DECAY, None, 2.0), (0, True, 0), (0, False, None)])
def test_lamb(x, decay, nvlamb, limit):
    def call(step):
        settings = LR, *BETAS, EPS, step, 1, decay, 1, 1, x.norms(x.g)[0], limit, nvlamb
        apply(amp_C.multi_tensor_lamb, x.flag, [x.g, x.p, x.m, x.v], *settings)

    x.check(reference.Lamb(x.p, **SETTINGS | {"weight_decay": decay}, use_nvlamb=nvlamb, max_grad_norm=limit), call)


def test_mixed_precision_lamb(x):
    def call(step):
        scaled = [grad * 8 for grad in x.g]
        settings = (
            x.number(LR),
            *BETAS,
            EPS,
            x.number(step, torch.int32),
            1,
            DECAY,
            1,
            1,
            norm * 8,
            x.number(2 * 8),
            False,
        )
        apply(
            amp_C.multi_tensor_lamb_mp, x.flag, [scaled, x.p, x.m, x.v, x.copy], *settings, x.number(0), x.number(1 / 8)
        )

    norm = x.norms(x.g)[0]
    x.check(reference.Lamb(x.p, **SETTINGS, max_grad_norm=2.0), call, has_copy=True)
    x.check_obeys_the_flag(call)
    x.flag.zero_()
    x.g[-1].fill_(torch.nan)
    before = x.p[0].clone()
    call(3)
    assert x.flag.item() == 1
    assert (x.p[0] != before).all()


def test_lamb_in_two_stages(x):
    def call(step):
        lists = [x.g, x.p, x.m, x.v, updates]
        apply(amp_C.multi_tensor_lamb_stage1_cuda, x.flag, lists, decays, step - 1, *BETAS, EPS, x.norms(x.g)[0], 2.0)
        norms = x.norms(x.p)[1], x.norms(updates)[1]
        apply(amp_C.multi_tensor_lamb_stage2_cuda, x.flag, [x.p, updates], *norms, LR, DECAY, None)

    updates, decays = x.zeros(), torch.full((len(x.p),), DECAY, device=x.device)
    x.check(reference.Lamb(x.p, **SETTINGS, max_grad_norm=2.0), call)


def test_a_count_of_zero_is_refused_only_with_bias_correction(x):
    lists = [x.g, x.p, x.m, x.v]
    with pytest.raises(ValueError, match="step is 0"):
        apply(amp_C.multi_tensor_adam, x.flag, lists, LR, *BETAS, EPS, 0, 1, 1, DECAY)
    model = reference.Adam(x.p, **SETTINGS, bias_correction=False)
    x.check(model, lambda step: apply(amp_C.multi_tensor_adam, x.flag, lists, LR, *BETAS, EPS, 0, 1, 0, DECAY))


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("copy_kind", ["empty", "itself", "half"])
@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16])
def test_the_older_one_tensor_adam(mode, copy_kind, grad_dtype, device, backend):
    p, m, v = (torch.rand(3000, device=device) for _ in range(3))
    g = torch.randn(3000).to(device, grad_dtype)
    d = g.double() / 4
    want_m, want_v = 0.8 * m.double() + 0.2 * d, 0.9 * v.double() + 0.1 * d**2
    divisor = want_v.sqrt() + EPS if mode else (want_v + EPS).sqrt()
    want = p.double() - LR * (1 - 0.9**3) ** 0.5 / (1 - 0.8**3) * (want_m / divisor + DECAY * p.double())
    copy = {"empty": torch.tensor([]), "itself": p, "half": p.half()}[copy_kind]
    fused_adam_cuda.adam(p, copy, m, v, g, LR, *BETAS, EPS, 4.0, 3, mode, 1, DECAY)
    for got, wanted in [(p, want), (m, want_m), (v, want_v)]:
        reference.assert_near(got, wanted)
    if copy.numel():
        assert_equal(copy, p.to(copy.dtype))
    with pytest.raises(RuntimeError, match=r"v has shape \(2999,\)"):
        fused_adam_cuda.adam(p, copy, m, v[1:], g, LR, *BETAS, EPS, 4.0, 3, mode, 1, DECAY)


def test_an_int16_copy_is_not_taken_for_remainders(x):
    lists = [x.g, x.p, x.m, x.zeros(torch.int16)]
    with pytest.raises(RuntimeError, match=r"list 3 has dtype torch\.int16"):
        apply(amp_C.multi_tensor_sgd, x.flag, lists, 0.0, 0.9, 0.0, LR, False, True, False, 1.0)
