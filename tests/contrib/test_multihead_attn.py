import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.contrib.multihead_attn import EncdecMultiheadAttn, SelfMultiheadAttn, fast_mask_softmax_dropout_func
from tests.reference import attention as reference
from tests.reference.closeness import DTYPES, assert_near, assert_near_both_ways, exact

VARIANTS = {
    "plain": (SelfMultiheadAttn, {}),
    "fast norm": (SelfMultiheadAttn, {"bias": True, "include_norm_add": True}),
    "separate": (SelfMultiheadAttn, {"bias": True, "separate_qkv_params": True, "mask_additive": True}),
    "encdec": (EncdecMultiheadAttn, {}),
    "encdec norm": (EncdecMultiheadAttn, {"bias": True, "include_norm_add": True, "impl": "default"}),
}


def build(variant, width=24, heads=2, **more):
    kind, options = VARIANTS[variant]
    module = kind(width, heads, **options, **more)
    for param in module.parameters():
        if param.dim() == 1:
            torch.nn.init.uniform_(param, -1, 1)
    return module


def compare(module, queries, keys, batch, masks, autocast=None):
    like = module.out_proj_weight
    crossed = isinstance(module, EncdecMultiheadAttn)
    keys = keys if crossed else queries
    query, key = (
        torch.randn(batch, time, module.embed_dim).to(like).transpose(0, 1).requires_grad_() for time in (queries, keys)
    )
    bias, options = torch.zeros(batch, queries, keys, dtype=torch.float64), {}
    if "padding" in masks:
        hidden = torch.rand(batch, keys) < 0.3
        hidden[0] = True
        additive = getattr(module, "mask_additive", False)
        added = (torch.randint(-2, 3, hidden.shape) * additive).float().masked_fill(hidden, -math.inf)
        bias += added[:, None]
        options["key_padding_mask"] = (added if additive else 2 * hidden.to(torch.uint8)).to(like.device)
    if "time" in masks:
        hidden = (torch.rand(keys, queries) < 0.4).T
        bias.masked_fill_(hidden, -math.inf)
        options["attn_mask"] = hidden.to(like.device)
    with torch.autocast(like.device.type, autocast, enabled=autocast is not None):
        got, weights = module(query, key, None, need_weights=True, **options)
    assert weights is None
    assert got.dtype == (autocast if autocast and not module.include_norm_add else like.dtype)
    inputs = [query, key] if crossed else [query]
    exact_inputs, params = list(map(exact, inputs)), {name: exact(each) for name, each in module.named_parameters()}
    want = reference.multihead(params, module.num_heads, exact_inputs[0], exact_inputs[1] if crossed else None, bias)
    assert_near_both_ways(got, [*inputs, *module.parameters()], want, [*exact_inputs, *params.values()], autocast)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("masks", ["", "padding", "time", "padding time"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_values_and_gradients(variant, masks, dtype, device):
    compare(build(variant).to(device, dtype), 5, 7, 3, masks)


@given(st.sampled_from(list(VARIANTS)), *[st.integers(1, 5)] * 5, st.sampled_from(["", "padding time"]))
def test_any_sizes(variant, heads, width, queries, keys, batch, masks):
    torch.manual_seed(0)
    compare(build(variant, heads * width, heads).double(), queries, keys, batch, masks)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("variant", VARIANTS)
def test_autocast(variant, dtype, device):
    compare(build(variant).to(device), 5, 7, 3, "padding time", dtype)


def test_long_sequences(device):
    compare(build("plain", 16, 1).to(device), 1088, 0, 1, "")


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 3, 2), (3, 0, 2), (3, 3, 0)])
def test_empty_inputs(queries, keys, batch, device):
    query, key = (torch.ones(time, batch, 24, device=device, requires_grad=True) for time in (queries, keys))
    output, _ = build("encdec").to(device)(query, key, key, torch.zeros(batch, keys, dtype=torch.bool, device=device))
    assert torch.equal(output, torch.zeros_like(query))


def test_equals_torch_once_the_heads_are_uninterleaved():
    ours, theirs = SelfMultiheadAttn(12, 3), torch.nn.MultiheadAttention(12, 3, bias=False)
    rows = ours.in_proj_weight.view(3, 3, 4, 12).transpose(0, 1).reshape(36, 12)
    theirs.load_state_dict({"in_proj_weight": rows, "out_proj.weight": ours.out_proj_weight})
    x = torch.randn(5, 2, 12)
    torch.testing.assert_close(ours(x, x, x)[0], theirs(x, x, x)[0])


def test_gradcheck():
    module = build("fast norm", 4).double()
    mask = torch.tensor([[True, True, True], [False, True, False]])
    x = torch.randn(3, 2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: module(x, x, x, mask)[0], x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_dropout_has_one_mask_and_scale_both_ways(device, dtype):
    """With zero queries and one-hot values, the output is the matrix of attention weights."""
    module = EncdecMultiheadAttn(32, 1, dropout=0.25).to(device, dtype).eval()
    eye = torch.eye(32, device=device, dtype=dtype)
    module.load_state_dict({"in_proj_weight_q": 0 * eye, "in_proj_weight_kv": eye.repeat(2, 1), "out_proj_weight": eye})
    key = eye[:, None].clone().requires_grad_()
    weights = module(key.detach(), key, key)[0][:, 0]
    assert 0.15 < (weights == 0).float().mean() < 0.35
    assert_near(weights, (weights != 0) * (4 / 3 / 32))
    weights.backward(eye)
    assert_near(key.grad[:, 0], weights.T)
    assert_near(module.train()(key, key, key, is_training=False)[0], torch.full((32, 1, 32), 1 / 32))


def test_full_dropout_leaves_the_residual(device):
    x = torch.randn(4, 2, 24, device=device)
    assert torch.equal(build("fast norm", dropout=1.0).to(device)(x, x, x)[0], x)


@pytest.mark.parametrize(
    ("variant", "names"),
    [
        ("plain", "in_proj_weight out_proj_weight"),
        (
            "fast norm",
            "in_proj_weight out_proj_weight in_proj_bias out_proj_bias lyr_nrm_gamma_weights lyr_nrm_beta_weights",
        ),
        ("separate", "q_weight k_weight v_weight out_proj_weight q_bias k_bias v_bias out_proj_bias"),
        (
            "encdec norm",
            "in_proj_weight_q in_proj_weight_kv out_proj_weight in_proj_bias_q in_proj_bias_kv out_proj_bias"
            " lyr_nrm.weight lyr_nrm.bias",
        ),
    ],
)
def test_parameter_order_and_deferred_initialisation(variant, names):
    with torch.device("meta"):
        module = build(variant, 48)
    module.to_empty(device="cpu").reset_parameters()
    assert list(module.state_dict()) == names.split()
    for name, param in module.named_parameters():
        if param.dim() == 2:
            assert 0.24 < param.abs().max() <= 0.25
        else:
            assert (param == (name in ("lyr_nrm_gamma_weights", "lyr_nrm.weight"))).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["compile", "trace", "export", "copy"])
def test_works_with_the_rest_of_torch(way):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = pickle.loads(pickle.dumps(build("fast norm")))

        def forward(self, x, mask):
            return self.attention(x, x, x, mask)[0]

    model = Model()
    small, large = ((torch.randn(4, batch, 24), torch.rand(batch, 4) < 0.3) for batch in (2, 5))
    batch = torch.export.Dim.DYNAMIC
    converted = {
        "compile": lambda: torch.compile(model, fullgraph=True, backend="eager", dynamic=True),
        "trace": lambda: torch.jit.trace(model, small),
        "export": lambda: torch.export.export(model, small, dynamic_shapes=({1: batch}, {0: batch})).module(),
        "copy": lambda: copy.deepcopy(model),
    }[way]()
    torch.testing.assert_close(converted(*large), model(*large))


def test_bad_arguments_are_named():
    for arguments, error, text in [
        ((10, 3), AssertionError, "multiple"),
        ((8, 2, 1.5), ValueError, "1.5"),
        ((8, 2, 0, False, False, "slow"), AssertionError, "slow"),
    ]:
        with pytest.raises(error, match=text):
            SelfMultiheadAttn(*arguments)
    x = torch.randn(4, 2, 24)
    for variant, arguments, text in [
        ("plain", (x[0], x, x), "query is"),
        ("encdec", (x, x[:, :1], x), "key is"),
        ("plain", (x, x, x, torch.zeros(4, 2)), "key_padding_mask is"),
        ("plain", (x, x, x, None, False, torch.zeros(1, 4)), "attn_mask is"),
        ("separate", (x, x, x, torch.zeros(2, 4, dtype=torch.bool)), "mask_additive"),
    ]:
        with pytest.raises(RuntimeError, match=text):
            build(variant)(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_is_linear_in_length(dtype):
    length = 16384
    module = build("plain", dropout=0.1).to("cuda", dtype)

    def step(length):
        x = torch.randn(length, 1, 24, device="cuda", dtype=dtype)
        module(x, x, x, torch.rand(1, length, device="cuda") < 0.1)[0].sum().backward()

    step(8)  # cuBLAS allocates its workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(length)
    assert torch.cuda.max_memory_allocated() - before < length**2 / 2


@pytest.mark.gpu
def test_more_sequences_than_a_grid_holds():
    module = build("plain", 16).to("cuda", torch.float16)
    x = torch.randn(2, 70000, 16, device="cuda", dtype=torch.float16)
    tail = x[:, -3:]
    assert_near(module(x, x, x)[0][:, -3:], module(tail, tail, tail)[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["none", "hiding", "additive"])
def test_mask_softmax(kind, dtype, device):
    scores = torch.randn(6, 4, 5).to(device, dtype).requires_grad_()
    hidden = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 0, 0, 0], [0, 0, 0, 0, 0]], dtype=torch.uint8) * (kind != "none")
    added = (torch.full((3, 5), -1000.0) * (kind == "additive")).masked_fill(hidden.bool(), -math.inf)
    mask = {"none": None, "hiding": hidden.to(device), "additive": added.to(device).requires_grad_()}[kind]
    got = fast_mask_softmax_dropout_func(False, 2, scores, mask, kind == "additive", 0.5)
    leaf = exact(scores)
    assert got.dtype == dtype
    assert not fast_mask_softmax_dropout_func(False, 2, scores.detach(), mask, kind == "additive", 0).requires_grad
    assert_near_both_ways(got, [scores], reference.weights(leaf + added.repeat_interleave(2, 0)[:, None]), [leaf])


def test_mask_softmax_dropout(device):
    scores = torch.randn(4, 16, 16, device=device, requires_grad=True)
    got, leaf = fast_mask_softmax_dropout_func(True, 2, scores, None, False, 0.25), exact(scores)
    assert 0.15 < (got == 0).float().mean() < 0.35
    assert_near_both_ways(got, [scores], reference.weights(leaf) * (got != 0).cpu() * 4 / 3, [leaf])
    with pytest.raises(RuntimeError, match="pad_mask is"):
        fast_mask_softmax_dropout_func(True, 2, scores, scores[0], False, 0)
    with pytest.raises(RuntimeError, match="scores are"):
        fast_mask_softmax_dropout_func(True, 3, scores, None, False, 0)
