"""FusedMuon in one process. On the stand-in device a CPU iterates in a GPU's 16-bit dtypes."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex import amp
from apex._ops import newton_schulz
from apex.optimizers import FusedAdam, FusedMuon, FusedSGD
from tests.optimizers.table import (
    assert_equal,
    clones,
    make_params,
    no_host_sync,
    params_of,
    random_grads,
    set_grads,
    take_step,
)
from tests.optimizers.test_captured import captured, warmed
from tests.reference import muon as reference

# Wide, tall and square; shapes that share a stack or a side; one row; none; experts; a convolution; then AdamW's.
SHAPES = [
    (16, 72),
    (72, 16),
    (16, 72),
    (16, 50),
    (24, 24),
    (17, 23),
    (1, 9),
    (0, 4),
    (3, 8, 40),
    (12, 4, 3, 3),
    (33,),
    (),
]
FORMATS = [
    (torch.float32, {}),
    (torch.bfloat16, {}),
    (torch.float16, {"master_weights": True}),
    (torch.bfloat16, {"bf16_mode": "remainder"}),
    (torch.bfloat16, {"bf16_mode": "stochastic"}),
    (torch.float32, {"moment_dtype": torch.bfloat16}),
    (torch.bfloat16, {"moment_dtype": torch.int8, "bf16_mode": "remainder"}),
]
every_format = pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)


def iterate_as_a_gpu(patch):
    usual = newton_schulz.input_dtype
    patch.setattr(newton_schulz, "input_dtype", lambda _, dtype: usual("cuda", dtype))


@pytest.fixture
def tolerance(request, device, monkeypatch):
    """Of a step's error, as a share of its length."""
    if request.node.callspec.params["device"] == "cpu":
        return 1e-3
    iterate_as_a_gpu(monkeypatch)
    return 0.04


def build(params, layout=(), **options):
    groups = [
        {"params": [param for param in params if param.dim() > 1], **dict(layout)},
        {"params": [param for param in params if param.dim() < 2], "use_muon": False},
    ]
    return FusedMuon(groups, **{"lr": 0.05, **options})


def assert_moved_alike(got, want, start, tolerance):
    for ours, theirs, first in zip(got, want, start, strict=True):
        ours, theirs, first = (each.detach().cpu().double() for each in (ours, theirs, first))
        assert (ours - theirs).norm() <= tolerance * (theirs - first).norm() + 1e-6 * first.norm(), ours.shape


def follow_reference(params, tolerance, layout=(), steps=3, **options):
    start, optimizer = clones(params), build(params, layout, **options)
    model = reference.Muon(params, lr=0.05, **dict(layout), **options)
    for _ in range(steps):
        grads = random_grads(params)
        take_step(optimizer, grads)
        model.step(grads)
        assert_equal([param.grad for param in params], grads)
    assert_moved_alike(params, model.params, start, tolerance)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw", "max_grad_norm": 0.1},
        {"momentum": 0, "weight_decay": 0, "adjust_lr_fn": "spectral_unclamped", "ns_steps": 1},
        {"ns_coefficients": [(3.0, -3.2, 1.2), (2.0, -1.5, 0.5)], "ns_steps": 9},
        {"ns_coefficients": [(1.5, -0.5, 0), (1.5, -0.5, 1e-4)]},
        {"ns_steps": 0, "eps": 100.0},
    ],
    ids=str,
)
def test_follows_the_reference(device, backend, tolerance, options):
    follow_reference(make_params(device, shapes=SHAPES), tolerance, **options)


@pytest.mark.kernels
def test_gram_matrices_in_strips_follow_the_reference(device, tolerance, monkeypatch):
    for name, value in {"_LEAST_MIRRORED_LENGTH": 1, "_ELEMENTS_PER_STRIP": 100, "_TILE": 2}.items():
        monkeypatch.setattr(newton_schulz, name, value)
    follow_reference(make_params(device, shapes=SHAPES), tolerance)


def test_float64_stays_float64(device):
    params = make_params(device, [torch.float64], [(5, 20)])
    optimizer, model = build(params), reference.Muon(params, lr=0.05)
    take_step(optimizer, grads := random_grads(params))
    model.step(grads)
    torch.testing.assert_close(params[0].cpu(), model.params[0], rtol=1e-10, atol=1e-10)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((48, 8), {"parts": 3}),
        ((48, 12), {"parts": (32, 8, 8)}),
        ((8, 48), {"parts": 3, "transposed": True}),
        ((8, 48), {"transposed": True}),
        ((3, 32, 8), {"parts": 2}),
        ((3, 8, 36), {"parts": [16, 20], "transposed": True}),
        ((8, 6, 5), {"flatten": True}),
        ((12, 4, 3, 3), {"parts": 2}),
    ],
    ids=str,
)
def test_treats_a_weight_as_its_matrices(device, tolerance, shape, layout):
    follow_reference(make_params(device, shapes=[shape] * 2), tolerance, layout)


@given(st.lists(st.lists(st.integers(1, 9), min_size=2, max_size=4), min_size=1, max_size=4), st.data())
def test_any_shapes_layouts_and_batches(shapes, data):
    torch.manual_seed(0)
    params = []
    for shape in shapes * 2:
        order = data.draw(st.permutations(range(len(shape))))
        params.append(torch.empty_permuted(shape, order).normal_().requires_grad_())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(newton_schulz, "BATCH_ELEMENTS", data.draw(st.sampled_from([1, 60, 10_000])))
        follow_reference(params, 1e-3, {"flatten": data.draw(st.booleans())}, steps=2)


@pytest.mark.kernels
@pytest.mark.parametrize("nesterov", [True, False])
def test_equals_torchs_and_goes_on_from_its_checkpoint(device, tolerance, nesterov):
    theirs = make_params(device, shapes=[(32, 96), (96, 32), (40, 48)])
    ours, start = clones(theirs), clones(theirs)
    options = {"lr": 0.02, "momentum": 0.8, "nesterov": nesterov, "adjust_lr_fn": "match_rms_adamw"}
    torchs, optimizer = torch.optim.Muon(theirs, **options), FusedMuon(ours, **options)
    for _ in range(2):
        for grads in [random_grads(ours) for _ in range(2)]:
            take_step(torchs, grads)
            take_step(optimizer, grads)
        assert_moved_alike(ours, theirs, start, 0.05)
        torch.testing.assert_close(optimizer.state_dict()["state"], torchs.state_dict()["state"])
        ours, start = clones(theirs), clones(theirs)
        optimizer = FusedMuon(ours)
        optimizer.load_state_dict(copy.deepcopy(torchs.state_dict()))


@pytest.mark.kernels
@pytest.mark.parametrize(("coefficients", "bound"), [((3.4445, -4.775, 2.0315), 1.25), ("polar_express", 1.18)])
@pytest.mark.parametrize("steps", [5, 8])
def test_no_spectrum_or_scale_makes_it_diverge(device, tolerance, coefficients, bound, steps):
    left, _, right = torch.linalg.svd(torch.randn(48, 192), full_matrices=False)
    spectra = [torch.logspace(0, -6, 48), torch.arange(1, 49) ** -1.5, torch.eye(48)[0]]
    grads = [scale * left * values @ right for values in spectra for scale in (1e-4, 1e12)]
    grads += [torch.ones(48, 192), torch.zeros(48, 192), torch.full((48, 192), 1e-30)]
    params = [torch.zeros(48, 192, device=device, requires_grad=True) for _ in grads]
    optimizer = FusedMuon(params, lr=1, ns_coefficients=coefficients, ns_steps=steps, eps=0)
    take_step(optimizer, [grad.to(device) for grad in grads])
    largest = torch.linalg.matrix_norm(torch.stack(params).detach().cpu(), 2)
    assert largest.max() < bound
    assert largest[:-2].min() > 0.6


@pytest.mark.kernels
@pytest.mark.parametrize(("steps", "spread"), [(5, 0.17), (8, 0.01)])
def test_polar_express_lands_near_one(device, tolerance, steps, spread):
    param = torch.zeros(32, 128, device=device, requires_grad=True)
    take_step(FusedMuon([param], lr=1, ns_coefficients="polar_express", ns_steps=steps), random_grads([param]))
    assert (torch.linalg.svdvals(param.detach().cpu()) - 1).abs().max() < spread


def test_an_adamw_group_is_fused_adam(device):
    params = make_params(device, (torch.float32, torch.bfloat16))
    copies, settings = clones(params), {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.2}
    ours, adam = FusedMuon([{"params": params, "use_muon": False, **settings}]), FusedAdam(copies, **settings)
    for grads in [random_grads(params) for _ in range(3)]:
        take_step(ours, grads)
        take_step(adam, grads)
    assert_equal(params, copies)


@pytest.mark.parametrize("options", [{"master_weights": True}, {"bf16_mode": "remainder"}], ids=str)
def test_exact_modes_take_the_fp32_steps(device, options):
    narrow = make_params(device, [torch.bfloat16], SHAPES)
    wide = [param.detach().float().requires_grad_() for param in narrow]
    ours, exact = build(narrow, lr=2e-3, **options), build(wide, lr=2e-3)
    for grads in [random_grads(narrow) for _ in range(8)]:
        take_step(ours, grads)
        take_step(exact, [grad.float() for grad in grads])
    got, want = (torch.cat([param.detach().flatten().bfloat16() for param in each]) for each in (narrow, wide))
    assert (got != want).sum() <= 10  # ties round otherwise


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 2), (torch.int8, 1.15)])
def test_narrow_momentum_follows_fp32_and_converts(device, backend, dtype, size):
    params = make_params(device, shapes=SHAPES)
    params[-3] = params[-3].detach().to(memory_format=torch.channels_last).requires_grad_()
    start, copies = clones(params), clones(params)
    narrow, wide = build(params, moment_dtype=dtype, nesterov=False), build(copies, nesterov=False)
    for _ in range(2):
        for grads in [random_grads(params) for _ in range(4)]:
            take_step(narrow, grads)
            take_step(wide, grads)
        assert_moved_alike(params[:-1], copies[:-1], start[:-1], 0.08)
        buffer = narrow.state[params[0]]["momentum_buffer"]
        assert (buffer.dtype, buffer.nbytes <= size * params[0].numel()) == (dtype, True)
        saved = copy.deepcopy((wide.state_dict(), narrow.state_dict()))
        narrow.load_state_dict(saved[0])
        wide.load_state_dict(saved[1])


def test_stochastic_rounding_keeps_small_steps_and_differs_between_batches(device, monkeypatch):
    monkeypatch.setattr(newton_schulz, "BATCH_ELEMENTS", 1)
    params = [torch.ones(16, 1024, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in range(2)]
    take_step(FusedMuon(params, lr=1e-2, bf16_mode="stochastic"), list(map(torch.zeros_like, params)))
    assert params[0].float().mean().item() == pytest.approx(0.999, abs=1e-4)
    assert not torch.equal(*params)


@every_format
def test_a_step_that_overflows_changes_nothing(device, dtype, options):
    params = make_params(device, [dtype], SHAPES)
    optimizer = build(params, max_grad_norm=1.0, **options)
    take_step(optimizer, random_grads(params))
    before, grads = copy.deepcopy((params, optimizer.state_dict()["state"])), random_grads(params)
    grads[-2][0] = torch.nan
    set_grads(optimizer, grads)
    with no_host_sync(device):
        optimizer.step()
    assert_equal((params, optimizer.state_dict()["state"]), before)
    assert [int(group["step"]) for group in optimizer.param_groups] == [1, 1]


def test_unscales_for_grad_scaler_and_ignores_autocast(device):
    params = make_params(device, shapes=SHAPES)
    copies, grads, scaler = clones(params), random_grads(params), torch.amp.GradScaler(device.type)
    optimizer, plain = build(params), build(copies)
    scaler.scale(sum((param * grad).sum() for param, grad in zip(params, grads, strict=True))).backward()
    with torch.autocast(device.type, torch.bfloat16):
        scaler.step(optimizer)
    take_step(plain, grads)
    torch.testing.assert_close([param.grad for param in params], grads)
    torch.testing.assert_close(params, copies)
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


def test_trains_under_amp(device):
    model, inputs = torch.nn.Linear(16, 8).to(device), torch.randn(32, 16, device=device)
    optimizer, losses = build(list(model.parameters())), []
    try:
        amp.initialize(model, optimizer, opt_level="O2", loss_scale=128.0, verbosity=0)
        for _ in range(10):
            optimizer.zero_grad()
            losses.append(model(inputs).square().mean())
            with amp.scale_loss(losses[-1], optimizer) as scaled:
                scaled.backward()
            optimizer.step()
    finally:
        amp.initialize([], enabled=False)
    assert losses[-1] < 0.3 * losses[0]


def test_a_parameter_without_a_gradient_stays(device):
    params = make_params(device, shapes=[(4, 6)] * 3)
    before, optimizer = clones(params), build(params)
    take_step(optimizer, [torch.ones_like(params[0]), None, torch.ones_like(params[0])])
    assert [torch.equal(*pair) for pair in zip(params, before, strict=True)] == [False, True, False]
    assert params[1] not in optimizer.state


@every_format
@pytest.mark.parametrize("way", ["checkpoint", "pickle"])
def test_a_resumed_run_equals_an_unbroken_one(device, dtype, options, way):
    params = make_params(device, [dtype], SHAPES)
    optimizer = build(params, ns_coefficients="polar_express", **options)
    take_step(optimizer, random_grads(params))
    if way == "pickle":
        resumed = pickle.loads(pickle.dumps(optimizer))
    else:
        resumed = build(clones(params), **options)
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for grads in [random_grads(params) for _ in range(2)]:
        take_step(optimizer, grads)
        take_step(resumed, grads)
    assert_equal(params_of(resumed), params)


def test_torchs_checkpoint_leaves_the_layout():
    params = make_params("cpu", shapes=[(4, 6)])
    optimizer = FusedMuon([{"params": params, "parts": 2}])
    optimizer.load_state_dict(torch.optim.Muon(params, lr=0.5).state_dict())
    assert (optimizer.param_groups[0]["parts"], optimizer.param_groups[0]["lr"]) == (2, 0.5)


@pytest.mark.parametrize(
    ("make", "damage", "message"),
    [
        (FusedAdam, None, "another optimizer's"),
        (lambda params: FusedSGD(params, 0.1, 0.9), None, "another optimizer's"),
        (lambda params: FusedMuon([{"params": params, "use_muon": False}]), None, "another optimizer's"),
        (FusedMuon, lambda saved: saved["param_groups"][0].update(use_muon=False), "use_muon=False"),
        (FusedMuon, lambda saved: saved["param_groups"][0].update(parts=3), "parts=3"),
        (FusedMuon, lambda saved: saved["param_groups"][0].update(ns_steps=-1), "ns_steps is -1"),
        (FusedMuon, lambda saved: saved["state"][0]["momentum_buffer"].fill_(torch.nan), "holds nan"),
        (FusedMuon, lambda saved: saved["state"][0]["momentum_buffer"].t_(), "has shape"),
    ],
)
def test_refuses_a_bad_checkpoint(make, damage, message):
    params = make_params("cpu", shapes=[(4, 6)])
    source, optimizer = make(params), FusedMuon(params)
    take_step(source, random_grads(params))
    saved, before = source.state_dict(), optimizer.state_dict()
    if damage:
        damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.state_dict() == before


BAD_SETTINGS = [
    ({"ns_steps": 100}, "ns_steps is 100"),
    ({"ns_steps": 2.5}, "ns_steps is 2.5"),
    ({"ns_coefficients": (1, 2)}, "ns_coefficients is"),
    ({"ns_coefficients": "123"}, "ns_coefficients is"),
    ({"ns_coefficients": [(1, 2, torch.nan)]}, "ns_coefficients is"),
    ({"adjust_lr_fn": "rms"}, "adjust_lr_fn is 'rms'"),
    ({"momentum": -1}, "momentum is -1"),
    ({"momentum": 1}, "momentum is 1; give a number from 0 and below 1"),
    ({"use_muon": "no"}, "use_muon is 'no'"),
    ({"parts": 0}, "parts is 0"),
    ({"parts": 3}, r"parameter 0 of group 1 has shape \(4, 6\), whose 4 outputs"),
    ({"parts": (2, 2), "transposed": True}, "whose 6 outputs"),
    ({"params": [torch.zeros(3)]}, "no matrix; put it in a group with use_muon=False"),
]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *BAD_SETTINGS,
        ({"betas": (0.9, 0.9)}, "no use for betas"),
        ({"use_muon": False, "parts": 2}, "no use for parts"),
        ({"use_muon": False, "betas": (1, 1)}, "betas is"),
    ],
)
def test_refuses_a_bad_group(settings, message):
    optimizer = FusedMuon([torch.zeros(2, 2)])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [torch.zeros(4, 6)], **settings})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(("settings", "message"), [*BAD_SETTINGS, ({"use_muon": False}, "lacks betas")])
def test_refuses_a_changed_setting_before_any_update(settings, message):
    params = make_params("cpu", shapes=[(4, 6)] * 2)
    before, optimizer = clones(params), FusedMuon([{"params": [param]} for param in params])
    set_grads(optimizer, random_grads(params))
    optimizer.param_groups[1].update(settings)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert_equal(params, before)


def test_refuses_a_group_that_lacks_its_rules_keys():
    params = make_params("cpu", shapes=[(4, 6)] * 2)
    optimizer = FusedMuon([{"params": params[:1], "use_muon": False}])
    optimizer.param_groups.append({**optimizer.defaults, "params": params[1:]})
    with pytest.raises(ValueError, match=r"group 1: it lacks use_muon, parts.*add_param_group"):
        take_step(optimizer, random_grads(params))
    optimizer.param_groups[0]["use_muon"] = True
    with pytest.raises(ValueError, match="group 0: it lacks parts"):
        optimizer.step()


def test_equal_shapes_share_their_products_in_bounded_batches(monkeypatch):
    batches, usual = [], newton_schulz._polynomial
    monkeypatch.setattr(
        newton_schulz, "_polynomial", lambda *args, **kwargs: batches.append(len(args[0])) or usual(*args, **kwargs)
    )
    monkeypatch.setattr(newton_schulz, "BATCH_ELEMENTS", 4 * 24)
    params = make_params("cpu", shapes=[*[(4, 6)] * 6, (5, 4, 6)])
    take_step(FusedMuon(params, ns_steps=1), random_grads(params))
    assert batches == [4, 2, 4, 1]
    params = make_params("cpu", shapes=[(2, 8), (9, 2), (2, 2), (2, 8)])
    take_step(FusedMuon(params, ns_steps=1), random_grads(params))
    assert batches[4:] == [3, 1]


@pytest.mark.gpu
def test_follows_the_reference_at_a_models_size():
    follow_reference(make_params("cuda", shapes=[(256, 1024), (1024, 256), (384, 512)] * 2), 0.02, steps=1)


@pytest.mark.gpu
def test_equals_torchs_at_a_size_that_takes_strips():
    theirs = make_params("cuda", shapes=[(2000, 4200), (4200, 2000)] * 4)
    ours, start, grads = clones(theirs), clones(theirs), random_grads(theirs)
    take_step(torch.optim.Muon(theirs, lr=1.0, weight_decay=0), grads)
    take_step(FusedMuon(ours, lr=1.0, weight_decay=0), grads)
    assert_moved_alike(ours, theirs, start, 0.03)


@pytest.mark.gpu
@every_format
def test_replays_equal_eager_steps(dtype, options):
    params = make_params("cuda", [dtype], SHAPES)
    copies, grads = clones(params), random_grads(params)
    optimizer, eager = (build(each, capturable=True, max_grad_norm=1.0, **options) for each in (params, copies))
    set_grads(optimizer, grads)
    warmed(optimizer.step)
    take_step(eager, grads)
    graph = captured(optimizer.step)
    for factor in (1, torch.inf, 1):
        grads = [grad * factor for grad in random_grads(params)]
        for param, grad in zip(params, grads, strict=True):
            param.grad.copy_(grad)
        for each in (optimizer, eager):
            each.param_groups[0]["lr"].mul_(0.5)
        graph.replay()
        take_step(eager, grads)
        torch.testing.assert_close(params, copies)
