"""Moments in 8 bits: their codes, their long runs, and their checkpoints."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex import _native
from apex._ops.multi_tensor import codes, rules
from apex._ops.multi_tensor.operands import Operands
from apex._ops.multi_tensor.update import Step, update
from apex.optimizers import FusedAdam
from tests.optimizers.table import (
    SHAPES,
    assert_equal,
    clones,
    make_params,
    no_host_sync,
    random_grads,
    set_grads,
    take_step,
)
from tests.optimizers.test_captured import captured, warmed
from tests.optimizers.test_sharded import only_on
from tests.reference import optimizers as reference

KEYS = ("exp_avg", "exp_avg_sq")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MODES = [{}, {"master_weights": True}, {"bf16_mode": "remainder"}, {"bf16_mode": "stochastic"}]
# With these and gradients of few bits, every product is exact, so a GPU's fused multiply-adds change nothing.
EXACT_BETAS = (0.75, 0.875)


def coded_adam(params, **options):
    return FusedAdam(params, moment_dtype=torch.int8, **options)


def stored(optimizer, params):
    return [optimizer.state[param][key].cpu() for param in params for key in KEYS]


def moments_of(optimizer, param):
    moments = [optimizer.state[param][key] for key in KEYS]
    return codes.decode(moments, param.shape) if moments[0].dtype == torch.int8 else moments


def spread_grads(params, octaves):
    """Of bf16's precision, with some zeros."""
    sizes = (
        torch.randint(-octaves, 1, param.shape).float().exp2() * (torch.rand(param.shape) > 0.01) for param in params
    )
    return [(torch.randn(size.shape).bfloat16() * size).to(param) for size, param in zip(sizes, params, strict=True)]


def trained(optimizer, params, steps=3):
    for _ in range(steps):
        take_step(optimizer, random_grads(params))
    return optimizer


def saved_and_read(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def test_the_state_takes_two_and_a_quarter_bytes(device):
    params = make_params(device, [torch.bfloat16], [(96, 100)])
    state = trained(coded_adam(params), params, 1).state[params[0]]
    assert sum(value.untyped_storage().nbytes() for value in state.values()) == 2.25 * 9600


@given(size=st.integers(0, 200), least=st.integers(-45, 40), octaves=st.integers(0, 15), seed=st.integers(0, 99))
def test_codes_are_near_exact_in_bf16_and_stable(size, least, octaves, seed):
    torch.manual_seed(seed)
    root = (least + octaves * torch.rand(size)).exp2()
    mean, square = root * (2 * torch.rand(size) - 1), root.square()
    decoded = codes.decode(codes.encode([mean, square]), [size])
    assert ((decoded[0] - mean).abs() <= root / 32).all()
    torch.testing.assert_close(decoded[1], square, rtol=2**-4 if octaves > 3 else 2**-6, atol=0)
    assert_equal([moment.bfloat16().float() for moment in decoded], decoded)
    assert_equal(codes.decode(codes.encode(decoded), [size]), decoded)


def test_large_moments_are_converted_in_pieces(monkeypatch):
    state, key = [torch.randn(7, 43), torch.rand(7, 43)], torch.tensor(5)
    coded = codes.encode(state, key)
    decoded = codes.decode(coded, (7, 43))
    monkeypatch.setattr(codes, "_CHUNK", 64)
    assert_equal(codes.encode(state, key), coded)
    assert_equal(codes.decode(coded, (7, 43)), decoded)


@pytest.mark.parametrize("options", MODES)
def test_each_step_is_adams_from_the_decoded_moments(options, device, backend):
    params = make_params(device, DTYPES, [*SHAPES, (3, 1500), (4100,)])
    options = {"lr": 0.05, "weight_decay": 0.1, "max_grad_norm": 10.0, **options}
    with only_on(backend, device):
        optimizer, twins, grads = trained(coded_adam(params, **options), params), clones(params), random_grads(params)
        usual = FusedAdam(twins, **options)
        with torch.no_grad():
            for twin, param in zip(twins, params, strict=True):
                twin.copy_(param)
        usual.load_state_dict(saved_and_read(optimizer))
        take_step(optimizer, grads)
        take_step(usual, grads)
    for param, twin in zip(params, twins, strict=True):
        torch.testing.assert_close(param, twin, rtol=max(torch.finfo(param.dtype).eps, 1e-5), atol=1e-6)
        (mean, square), (exact_mean, exact_square) = moments_of(optimizer, param), moments_of(usual, twin)
        torch.testing.assert_close(square, exact_square, rtol=1 / 8, atol=0)
        assert ((mean - exact_mean).abs() <= square.sqrt() / 4).all()


def in_a_guarded_buffer(tensor, offset):
    buffer = torch.full((tensor.numel() + 64,), 7).to(tensor)
    return buffer[offset : offset + tensor.numel()].view_as(tensor).copy_(tensor), buffer


@pytest.mark.parametrize(
    "rule", [rules.Adam.of((0.0, 0.1), EXACT_BETAS, 1e-8, True), rules.Sgd(0, 0, 0.75, 0.25, True, 0)]
)
@pytest.mark.parametrize(
    ("dtype", "offset", "code_offset"),
    [(torch.float32, 16, 4), *((torch.bfloat16, *offsets) for offsets in [(16, 16), (16, 4), (4, 16), (1, 4)])],
)
def test_kernels_write_the_portable_forms_bytes_and_no_others(rule, dtype, offset, code_offset, device):
    sizes, moments = [1, 31, 32, 33, 0, 1023, 2048, 6200, 33_000], 2 if isinstance(rule, rules.Adam) else 1

    def run(backend, device):
        torch.manual_seed(0)
        params = [in_a_guarded_buffer(torch.randn(size).to(device, dtype), offset) for size in sizes]
        state = [
            [in_a_guarded_buffer(codes.zeros(size, device), code_offset) for size in sizes] for _ in range(moments)
        ]
        weights, *columns = ([view for view, _ in column] for column in (params, *state))
        with only_on(backend, device):
            for number, octaves in enumerate([0, 3, 40], 1):
                grads = spread_grads(weights, octaves)
                operands = Operands([grads, weights, None, *columns], range(1, 5), lambda *_: "", has_codes=True)
                update(operands, rule, Step(0.01, number, seed=3))
        return [buffer.cpu() for _, buffer in params], [buffer.cpu() for column in state for _, buffer in column]

    (params, state), (portable_params, portable_state) = run("native", device), run("portable", "cpu")
    assert_equal(state, portable_state)
    assert all((buffer[:code_offset] == 7).all() and (buffer[code_offset - 64 :] == 7).all() for buffer in state)
    torch.testing.assert_close(
        params, portable_params, **({"rtol": 2**-6, "atol": 1e-3} if dtype.itemsize == 2 else {})
    )


@pytest.mark.gpu
def test_large_tensors_whose_blocks_take_several_tiles():
    params = [torch.ones(size, dtype=torch.bfloat16, device="cuda") for size in (70_000_003, 5, 16_385)]
    grads, results = [torch.randn_like(param) for param in params], []
    for backend in ("native", "portable"):
        optimizer = coded_adam(own := clones(params), betas=EXACT_BETAS)
        with only_on(backend, "cuda"):
            take_step(optimizer, grads)
            take_step(optimizer, grads)
        results.append([optimizer.state[param][key] for param in own for key in KEYS])
    assert all(map(torch.equal, *results))


def test_one_signed_moment_follows_fp32_momentum_and_comes_to_rest(device):
    param, coded, exact = torch.zeros(2100, device=device), codes.zeros(2100, device), torch.zeros(2100)
    is_dying = torch.arange(2100) % 2 == 0
    for number in range(1, 301):
        grad = torch.randn(2100).masked_fill(is_dying & (number > 50), 0)
        operands = Operands([[grad.to(device)], [param], None, [coded]], (1, 3), lambda *_: "", has_codes=True)
        update(operands, rules.Sgd(momentum=0.95, is_new=False), Step(0.1, number))
        exact = 0.95 * exact + grad
    momentum = codes.decode([coded], [2100])[0].cpu()
    assert (momentum - exact).norm() < 0.05 * exact.norm()
    assert momentum[is_dying].count_nonzero() <= 1


SIZE, STEPS = 256, 3000
PLACE = torch.arange(SIZE)
#: The size of each element's gradient at a step, and the largest relative error of the updates.
HISTORIES = {
    "even": (lambda step: 1.0, 0.06),
    "spread over 3 decades": (lambda step: 10 ** -(PLACE % 4.0), 0.15),
    "spread over 8 decades": (lambda step: 10 ** (4 - PLACE % 9.0), 0.2),
    "tiny": (lambda step: 1e-15, 0.06),
    "huge": (lambda step: 1e15, 0.06),
    "sparse": (lambda step: torch.rand(SIZE) < 0.01, 0.1),
    "falling": (lambda step: 1.0 if step < 300 else 1e-3, 0.12),
    "half falling": (lambda step: 1.0 if step < 300 else 1e-3 ** (PLACE % 2.0), 0.15),
    "one spike": (lambda step: 1e6 ** (PLACE % 32 == 0).float() if step == 500 else 1.0, 0.2),
}


@pytest.mark.skipif(not _native.serves(torch.device("cpu")), reason="the portable form's bytes are the same, and slow")
def test_thousands_of_updates_follow_float64(device):
    param = torch.zeros(len(HISTORIES), SIZE, device=device)
    optimizer, model = coded_adam([param], lr=1.0, eps=1e-20), reference.Adam([param], lr=1.0, eps=1e-20)
    grads = torch.randn(STEPS, *param.shape) + 0.2
    for step, rows in enumerate(grads):
        for row, (size, _) in zip(rows, HISTORIES.values(), strict=True):
            row *= size(step)
    ours, exact = torch.empty_like(grads, device=device), torch.empty_like(grads)
    for step, grad in enumerate(grads.to(device)):
        param.zero_(), model.params[0].zero_()
        take_step(optimizer, [grad])
        model.step([grads[step]])
        ours[step], exact[step] = param, model.params[0]
    ours, square = ours.cpu(), moments_of(optimizer, param)[1].cpu()

    for row, (name, (_, tolerance)) in enumerate(HISTORIES.items()):
        late, exact_late = ours[-1000:, row], exact[-1000:, row]
        assert (late - exact_late).norm() < tolerance * exact_late.norm(), name
        assert ours[:, row].abs().max() < 2 * exact[:, row].abs().max(), name
        assert late.sum() / exact_late.sum() == pytest.approx(1, abs=0.08), name
        assert (square[row] / model.state[0]["v"][row]).mean() == pytest.approx(1, abs=0.08), name


def test_beyond_the_widest_span_steps_shorten(device):
    param = torch.zeros(64, device=device)
    optimizer, sizes = coded_adam([param], lr=1.0, eps=1e-20), torch.tensor([1e6, 1e-8]).repeat(32).to(device)
    for _ in range(20):
        take_step(optimizer, [sizes])
    torch.testing.assert_close(param[::2], torch.full_like(param[::2], -20), rtol=0.3, atol=0)
    assert ((param[1::2] < 0) & (param[1::2] > -20)).all()


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_non_finite_gradient_is_skipped_or_stays_in_its_block(bad, device, backend):
    params = make_params(device, shapes=[(2100,)])
    optimizer, grad = trained(coded_adam(params, max_grad_norm=1.0), params), torch.ones(2100, device=device)
    before, grad[40] = copy.deepcopy(stored(optimizer, params)), bad
    with no_host_sync(device) if backend == "native" else torch.no_grad():
        take_step(optimizer, [grad])
    assert_equal(stored(optimizer, params), before)
    optimizer.max_grad_norm = None
    take_step(optimizer, [grad])
    trained(optimizer, params, 1)
    assert (~params[0].isfinite()).nonzero().flatten().tolist() == list(range(32, 64))


def test_a_grad_scaler_unscales_in_the_step(device):
    plain = make_params(device)
    scaled, grads = clones(plain), random_grads(plain)
    take_step(usual := coded_adam(plain), grads)
    optimizer, scaler = coded_adam(scaled), torch.amp.GradScaler(device.type)
    set_grads(optimizer, scaler.scale(grads))
    scaler.step(optimizer)
    assert_equal(stored(optimizer, scaled), stored(usual, plain))


def test_the_layout_of_a_weight_may_differ_and_change(device, backend):
    plain = make_params(device, shapes=[(8, 5, 3, 3), (40, 7)])
    others = clones(plain)
    optimizers = coded_adam(plain), coded_adam(others)
    for memory_format in (torch.channels_last, torch.contiguous_format, torch.channels_last):
        others[0].data = others[0].data.contiguous(memory_format=memory_format)
        others[1].data = torch.empty(40, 14, device=device)[:, ::2].copy_(others[1].data)
        grads = random_grads(plain)
        with only_on(backend, device):
            for optimizer in optimizers:
                take_step(optimizer, grads)
    torch.testing.assert_close(others, plain)
    assert_equal(stored(optimizers[1], others), stored(optimizers[0], plain))


def test_float64_weights_keep_their_own_precision(device):
    params = make_params(device, (torch.float64, torch.float32))
    model, grads = reference.Adam(params, lr=1e-3), random_grads(params)
    take_step(coded_adam(params), grads)
    model.step(grads)
    torch.testing.assert_close([param.cpu() for param in params[::2]], model.params[::2], rtol=1e-12, atol=1e-12)


def test_the_seed_decides_the_rounding(device):
    def bytes_with(seed):
        torch.manual_seed(0)
        params = make_params(device, shapes=[(500,)])
        return torch.cat(stored(trained(coded_adam(params, seed=seed), params), params))

    assert torch.equal(bytes_with(1), bytes_with(1))
    assert not torch.equal(bytes_with(1), bytes_with(2))


@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize("way", ["codes", "through fp32 moments", "pickle"])
def test_a_resumed_run_equals_an_unbroken_one(way, options, device):
    params = make_params(device, DTYPES)
    unbroken = trained(coded_adam(params, seed=5, **options), params)
    if way == "pickle":
        resumed = pickle.loads(pickle.dumps(unbroken))
    else:
        saved, resumed = saved_and_read(unbroken), coded_adam(clones(params), **options)
        if way != "codes":
            usual = FusedAdam(clones(params), **options)
            usual.load_state_dict(saved)
            assert {state["exp_avg"].dtype for state in usual.state.values()} == {torch.float32}
            saved = usual.state_dict()
        resumed.load_state_dict(saved)
    for _ in range(3):
        grads = random_grads(params)
        take_step(unbroken, grads)
        take_step(resumed, grads)
    assert_equal(resumed.param_groups[0]["params"], params)


@pytest.mark.parametrize("source", [FusedAdam, torch.optim.AdamW])
def test_wide_moments_are_coded_as_they_load(source, device):
    params = [torch.randn(50, 60, device=device).t()]
    earlier, optimizer = trained(source(params), params, 10), coded_adam(params)
    optimizer.load_state_dict(earlier.state_dict())
    (mean, square), (exact_mean, exact_square) = (moments_of(each, params[0]) for each in (optimizer, earlier))
    torch.testing.assert_close(square, exact_square, rtol=2**-5, atol=0)
    assert (mean - exact_mean).norm() < 0.02 * exact_mean.norm()
    assert trained(optimizer, params, 1).param_groups[0]["step"] == 11


@pytest.mark.parametrize("kind", [FusedAdam, coded_adam])
@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        (
            "exp_avg",
            lambda coded: coded[:36],
            r"exp_avg of parameter 0 of group 0 has shape \(36,\) in place of \(72,\)",
        ),
        ("exp_avg_sq", lambda coded: None, "exp_avg_sq of parameter 0 of group 0 is missing"),
        ("exp_avg", torch.Tensor.float, "has dtype torch.float32 in place of torch.int8"),
        ("exp_avg_sq", lambda coded: torch.full_like(coded, -1), "exp_avg_sq of parameter 0 of group 0 holds nan"),
    ],
)
def test_damaged_codes_are_refused(kind, key, damage, message):
    params = make_params("cpu", shapes=[(5, 8)])
    saved, optimizer = saved_and_read(trained(coded_adam(params), params)), kind(params)
    saved["state"][0][key] = damage(saved["state"][0][key])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert not optimizer.state


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda coded: coded[:-4], "the codes of 40 elements take 72 bytes"),
        (lambda coded: torch.zeros(40, device=coded.device), "in place of int8 codes"),
        (lambda coded: (coded.untyped_storage().resize_(70), coded)[1], "memory freed or shrunk"),
    ],
)
def test_a_step_refuses_state_that_is_not_its_codes(change, message, device, backend):
    params = make_params(device, shapes=[(5, 8)])
    optimizer = trained(coded_adam(params), params)
    state, before = optimizer.state[params[0]], clones(params)
    state["exp_avg_sq"] = change(state["exp_avg_sq"])
    with pytest.raises(RuntimeError, match=f"exp_avg_sq of parameter 0 of group 0 .*{message}"):
        optimizer.step()
    assert_equal(params, before)


def test_misaligned_codes_are_copied_into_line(device, backend):
    params = make_params(device, shapes=[(2100,)])
    optimizer, grads = trained(coded_adam(params), params), random_grads(params)
    twin = copy.deepcopy(optimizer)
    for key in KEYS:
        optimizer.state[params[0]][key] = in_a_guarded_buffer(optimizer.state[params[0]][key], 1)[0]
    take_step(optimizer, grads)
    take_step(twin, grads)
    assert_equal(stored(optimizer, params), stored(twin, twin.param_groups[0]["params"]))


@pytest.mark.gpu
def test_replays_equal_eager_steps_through_a_load():
    params = make_params("cuda", DTYPES)
    twins, grads = clones(params), random_grads(params)
    replayed, eager = coded_adam(params, capturable=True), coded_adam(twins, capturable=True)
    for optimizer in (replayed, eager):
        set_grads(optimizer, grads)
        warmed(optimizer.step)
    saved, graph = saved_and_read(eager), captured(replayed.step)
    for _ in range(2):
        for _ in range(3):
            graph.replay()
            eager.step()
        assert_equal(stored(replayed, params), stored(eager, twins))
        for optimizer in (replayed, eager):
            optimizer.load_state_dict(copy.deepcopy(saved))
    assert_equal(params, twins)
