"""PEFT's LoRA layers, alone and in blocks, against PEFT's own code."""

import contextlib
import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributed, nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import apex
from apex import _torch
from apex._ops import head_chunks
from tests.fuse import hand_written as own
from tests.fuse import models
from tests.fuse.hand_written import WIDTH, assert_same_step, step
from tests.fuse.test_blocks import activations, nodes_behind
from tests.op_contract import error_of
from tests.processes import ON_LOOPBACK

peft = pytest.importorskip("peft", minversion="0.17")

LAYERS = ["qkv", "out", "w1", "w2", "w3", "both", "down", "0", "2"]


def configuration(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": LAYERS, "init_lora_weights": False} | options)


def adapted(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, configuration(**options))


def pair(model, device, when="after", **options):
    """`when` apex.fuse comes. Returns the fused model and the plain one."""
    early, plain = own.pair(model, device)
    plain = adapted(plain, **options)
    return adapted(early, **options) if when == "before" else apex.fuse(copy.deepcopy(plain)), plain


def block(feed=own.Apart):
    return own.PreNorm(feed, 0.0)


def is_fused(y):
    return not any(name.startswith(("Mm", "Addmm", "ToCopy")) for name in nodes_behind(y))


class Operators(_torch.DispatchMode):
    """The shape and dtype of every result, and the shapes of the GEMMs'."""

    def __init__(self):
        super().__init__()
        self.results, self.products = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.results += [(x.shape, x.dtype) for x in _torch.leaves(result) if isinstance(x, torch.Tensor)]
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.products.append(tuple(result.shape))
        return result


class Three(nn.Module):
    """Layers that share an input, and a gated one after them. It may leave a result out of its loss."""

    def __init__(self, width=WIDTH, inner=40, bias=True):
        super().__init__()
        self.w1, self.w3, self.out = (nn.Linear(width, inner, bias) for _ in range(3))
        self.w2, self.norm, self.uses_all = nn.Linear(inner, inner, bias), nn.RMSNorm(width), True

    def forward(self, x):
        x = self.norm(x)
        aside = self.out(x)
        y = self.w2(functional.silu(self.w1(x)) * self.w3(x))
        total = y + aside
        return aside, total if self.uses_all else y


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("kind", "feed", "rate"),
    [(own.PreNorm, own.Apart, 0.0), (own.PostNorm, own.Plain, 0.2), (own.Sandwich, own.Merged, 0.3)],
)
def test_a_step_is_the_same_and_draws_the_same_dropout(device, kind, feed, rate, when):
    (fused, plain), x = pair(kind(feed, rate), device, when, lora_dropout=rate), activations(device)
    report = apex.fusion_report(fused)
    assert (list(report.swapped.values()).count("LoRA"), report.left) == (4 + (feed is own.Apart), {})
    assert is_fused(fused(x))
    assert_same_step(fused, plain, x)
    with torch.no_grad():
        assert_close(fused.eval()(x), plain.eval()(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", "all-linear"), ("qwen3", ["q_proj", "v_proj", "down_proj"]), ("gpt2", "all-linear")],
)
def test_language_models(device, family, targets, when):
    options = {"target_modules": targets, "fan_in_fan_out": family == "gpt2", "use_rslora": True}
    early, plain = models.pair(family, device)
    plain = adapted(plain, **options)
    fused = adapted(early, **options) if when == "before" else apex.fuse(copy.deepcopy(plain))
    models.assert_same_step(fused, plain, **models.batch(device))
    nodes = nodes_behind(fused(**models.batch(device)).loss)
    assert (nodes["_FusedBackward"], nodes["MmBackward0"], nodes["AddmmBackward0"]) == (4, 0, 0)


def test_any_sizes_targets_and_trained_parameters(device):
    @given(
        leading=st.lists(st.integers(1, 5), min_size=1, max_size=3),
        sizes=st.tuples(st.integers(2, 19), st.integers(1, 19), st.booleans()),
        ranks=st.dictionaries(st.sampled_from(["w1", "w2", "w3", "out"]), st.integers(1, 9), min_size=1),
        options=st.fixed_dictionaries({"lora_dropout": st.sampled_from([0.0, 0.0, 0.4])}),
        random=st.randoms(use_true_random=False),
    )
    def check(leading, sizes, ranks, options, random):
        alphas = {name: rank * random.choice([2, 2, 3]) for name, rank in ranks.items()}
        options |= {"target_modules": list(ranks), "rank_pattern": ranks, "alpha_pattern": alphas}
        both, uses_all = pair(Three(*sizes), device, **options), random.random() < 0.5
        trained = [random.random() < 0.6 or ".lora_B" in name for name, _ in both[0].named_parameters()]
        x = torch.randn(sizes[0], *leading, device=device).movedim(0, -1).requires_grad_(random.random() < 0.5)
        results = []
        for model in both:
            model.base_model.model.uses_all, x.grad = uses_all or list(ranks) == ["out"], None
            for parameter, is_trained in zip(model.parameters(), trained, strict=True):
                parameter.requires_grad_(is_trained)
            results.append([*step(model, x if not options["lora_dropout"] else x.contiguous()), x.grad])
        assert_close(*results, rtol=1e-3, atol=1e-3)

    check()


@pytest.mark.parametrize(
    ("weights", "adapters", "autocast"),
    [
        (torch.bfloat16, torch.float32, None),
        (torch.bfloat16, torch.bfloat16, None),
        (torch.float16, torch.float16, None),
        (torch.bfloat16, torch.float32, torch.bfloat16),
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.float16, torch.float32, torch.float16),
    ],
    ids=str,
)
def test_each_gradient_is_about_as_exact_as_before(device, weights, adapters, autocast):
    fused, plain = pair(block().to(weights), device, r=8)
    for model in (fused, plain):
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(adapters if "lora_" in name else weights)
    x = activations(device).detach().to(weights)
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        assert is_fused(fused(x))
        ours, theirs = ([each.clone() for each in step(model, x) if each is not None] for model in (fused, plain))
    exact = [each for each in step(plain.double(), x.double()) if each is not None]
    for a, b, c in zip(ours, theirs, exact, strict=True):
        assert a.dtype == b.dtype
        assert error_of(a, c) < 3 * error_of(b, c) + 1e-5


def test_dropout_in_16_bits_has_its_rate_and_one_mask_for_both_passes(device):
    """A GPU draws other masks for bf16 than for PEFT's widened copy, so here the mask is read from the result."""
    layer = nn.Linear(64, 64, bias=False, device=device, dtype=torch.bfloat16)
    model = apex.fuse(adapted(nn.Sequential(layer), r=64, lora_alpha=64, lora_dropout=0.5))
    _, a, b = model.parameters()
    nn.init.zeros_(layer.weight), nn.init.eye_(a), nn.init.eye_(b)
    x, grad = (1 + torch.rand(2, 100, 64, device=device)).bfloat16()
    y = model(x.requires_grad_())
    y.backward(grad)
    assert 0.45 < (y != 0).float().mean() < 0.55
    assert_close((y, x.grad), (2 * x * (y != 0), 2 * grad * (y != 0)))
    assert max(error_of(each.grad, grad.double().t() @ y.double()) for each in (a, b)) < 4e-3


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_nothing_wide_is_made_the_product_is_not_kept_and_frozen_weights_cost_no_gemm(device, rate):
    mlp, saved = pair(own.Apart().bfloat16(), device, lora_dropout=rate)[0], []
    x = activations(device).detach().bfloat16().requires_grad_()
    with Operators() as seen, torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        mlp(x).backward(x.detach())
    assert not [shape for shape, dtype in seen.results if dtype == torch.float32 and {33, 11} & set(shape)]
    kept = {each.data_ptr() for each in saved if each.numel() == 33 * 40 and each.is_floating_point()}
    assert len(kept) == 2  # the gate and the up values
    assert not {(40, WIDTH), (WIDTH, 40)} & set(seen.products)
    # Each layer has two large GEMMs and six thin ones. Stacked, two layers share three of those.
    assert len(seen.products) == 3 * 8 - 3 * (rate == 0)


@pytest.mark.parametrize("targets", [["up_proj"], ["up_proj", "lm_head"]], ids=["frozen", "adapted"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_frozen_head_costs_no_gemm_either(device, monkeypatch, targets, autocast):
    add_product, totals = head_chunks.add_product, []

    def noting_total(total, *args, **kwargs):
        totals.append(total.shape)
        add_product(total, *args, **kwargs)

    monkeypatch.setattr(head_chunks, "add_product", noting_total)
    plain = adapted(models.build("llama", device), target_modules=targets, r=8)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        fused, tolerance = apex.fuse(copy.deepcopy(plain)), 0.1 if autocast else 1e-4
        models.assert_same_step(fused, plain, **models.batch(device), tolerance=tolerance)
    assert len(totals) == len(targets)  # the hidden states' gradient, and any adapter's
    assert [columns for _, columns in totals[1:]] == [8] * ("lm_head" in targets)


@pytest.mark.parametrize("when", ["before", "after"])
def test_adapters_may_be_disabled_merged_switched_and_rescaled_between_calls(device, when):
    both, x = pair(block(), device, when), activations(device)

    def after(change, fused=True):
        for model in both:
            torch.manual_seed(0)
            change(model)
        assert is_fused(both[0](x)) == fused
        assert_same_step(*both, x)

    after(lambda model: model.base_model.disable_adapter_layers())
    after(lambda model: model.base_model.enable_adapter_layers())
    after(lambda model: model.merge_adapter())
    after(lambda model: model.base_model.disable_adapter_layers(), fused=False)  # this call unmerges
    after(lambda model: model.base_model.enable_adapter_layers())
    after(lambda model: model.add_adapter("other", configuration(r=3, target_modules=["w1", "out"])))
    after(lambda model: model.set_adapter("other"))
    after(lambda model: model.feed.w1.set_scale("other", 0.25))
    after(lambda model: model.base_model.set_adapter(["default", "other"]), fused=False)
    assert set(apex.fusion_report(both[0]).left.values()) == {"several adapters are active"}
    after(lambda model: model.delete_adapter("other"))
    after(lambda model: model.merge_and_unload())


def test_a_batch_may_mix_adapters(device):
    both, x = [model.eval() for model in pair(block(), device)], activations(device)
    names = ["default", "__base__", "default"]
    assert_close(*(model.base_model.forward(x) for model in both), rtol=1e-4, atol=1e-4)
    with contextlib.ExitStack() as stack:
        for model in both:
            stack.enter_context(model.base_model._enable_peft_forward_hooks(adapter_names=names))
        assert_close(*(model.base_model.forward(x) for model in both), rtol=1e-4, atol=1e-4)


class Quantised(nn.Linear):
    def forward(self, x):
        return functional.linear(x, (8 * self.weight).round() / 8, self.bias)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("kind", "reason"),
    [("DoRA", "Dora"), ("bias", "without a bias"), ("IA3", "not LoRA"), ("quantised", "is a Quantised")],
)
def test_other_kinds_keep_their_code_in_a_fused_block(device, when, kind, reason):
    def adapt(model):
        options = {"use_dora": kind == "DoRA", "lora_bias": kind == "bias", "target_modules": ["w1", "out"]}
        other = peft.IA3Config(target_modules=["w1", "out"], feedforward_modules=[], init_ia3_weights=False)
        torch.manual_seed(0)
        return peft.get_peft_model(model, other if kind == "IA3" else configuration(**options))

    model, x = block(), activations(device)
    if kind == "quantised":
        model.feed.w1.__class__ = model.mixer.out.__class__ = Quantised
    early, plain = own.pair(model, device)
    plain = adapt(plain)
    fused = adapt(early) if when == "before" else apex.fuse(copy.deepcopy(plain))
    report = apex.fusion_report(fused)
    assert [reason in text for text in report.left.values()] == [True, True]
    assert {"norm_forward", "qk_rotary_forward", "gated_forward"} <= set(own.kernels_of(fused, x))
    assert_same_step(fused, plain, x)


def test_a_forward_with_unknown_features_is_left(device, monkeypatch):
    layer = peft.tuners.lora.layer
    source = "class Linear:\n def forward(self, x): return self.base_layer(x) * len(self.lora_variant or self.r)"
    exec(source, names := {"__name__": layer.__name__})
    monkeypatch.setattr(layer.Linear, "forward", names["Linear"].forward)
    (fused, plain), x = pair(block(), device), activations(device)
    assert all("version of PEFT" in reason for reason in apex.fusion_report(fused).left.values())
    assert_same_step(fused, plain, x)


def test_fp16_outside_autocast_does_not_narrow_wide_adapters(device):
    both, x = pair(own.Apart().half(), device), activations(device).detach().half()
    for model in both:
        model.w2.lora_B.default.weight.data *= 1e-4
        (1e-4 * model(x).float().sum()).backward()
    ours, theirs = (model.w2.lora_A.default.weight.grad for model in both)
    assert error_of(ours, theirs) < 1e-2


def test_mixed_dtypes_stay_an_error_where_peft_does_not_cast(device):
    fused = pair(own.Apart().bfloat16(), device)[0]
    with peft.helpers.disable_input_dtype_casting(fused), pytest.raises(RuntimeError, match="dtype"):
        fused(activations(device).bfloat16())


@pytest.mark.parametrize("part", ["", ".base_layer", ".lora_A.default", ".lora_B.default", ".lora_dropout.default"])
def test_a_hook_on_any_part_takes_effect(device, part):
    both = pair(block(), device)
    for model in both:
        models.double_by_hook(model.base_model.model.get_submodule(f"feed.w1{part}"))
    assert_same_step(*both, activations(device))


def test_a_layer_outside_any_block_is_fused_alone(device):
    (fused, plain), x = pair(nn.Sequential(nn.Linear(WIDTH, 7)), device), activations(device)
    assert nodes_behind(fused(x)) == {"_FusedBackward": 1, "AccumulateGrad": 3}
    for each in (x, x[0], x[0, 0], x[:0]):
        assert_same_step(fused, plain, each)
    assert_close(*(model(x).mul_(2) for model in (fused, plain)), rtol=1e-4, atol=1e-4)
    later = pair(nn.Sequential(nn.Linear(WIDTH, 7)), device, "before")[0]
    assert "has not been asked" in apex.fusion_report(later).left["base_model.model.0"]


def test_a_result_that_nothing_reads_still_draws_its_dropout(device):
    class Idle(Three):
        def forward(self, x):
            self.out(x)
            return self.w2(functional.silu(self.w1(x)) * self.w3(x))

    assert_same_step(*pair(Idle(), device, lora_dropout=0.3), activations(device))


@pytest.mark.parametrize(("reentrant", "rate"), [(False, 0.0), (False, 0.2), (True, 0.2)])
def test_checkpointing_and_accumulation(device, reentrant, rate):
    both, x = pair(block(), device, lora_dropout=rate), activations(device)
    for model in both:
        torch.manual_seed(0)
        for _ in range(2):
            checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
    assert_close(*([each.grad for each in model.parameters()] for model in both), rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("rate", [0.0, 0.2])
def test_double_backward(device, rate):
    results, x = [], activations(device)
    for model in pair(Three(), device, lora_dropout=rate):
        torch.manual_seed(0)
        leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
        first = torch.autograd.grad(model(x)[1].sin().mean(), leaves, create_graph=True)
        results.append([*first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)])
    assert_close(*results, rtol=1e-3, atol=1e-4)


def test_copies_pickles_and_torch_compile(device):
    (fused, plain), x = pair(own.Apart(), device), activations(device)
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert is_fused(other(x))
        assert_same_step(other, plain, x)
    assert fused.state_dict().keys() == plain.state_dict().keys()
    assert_same_step(torch.compile(fused.base_model.model, backend="eager", fullgraph=True), plain, x)


@pytest.fixture
def one_rank(monkeypatch, tmp_path):
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    yield distributed.device_mesh.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_under_a_wrapper(stand_ins, one_rank, wrapper):
    (fused, plain), x = pair(block(), "cpu"), activations("cpu")
    if wrapper == "DDP":
        fused = nn.parallel.DistributedDataParallel(fused, gradient_as_bucket_view=True)
    else:
        fsdp = pytest.importorskip("torch.distributed.fsdp")
        fsdp.fully_shard(fused.base_model.model.feed, mesh=one_rank)
        fsdp.fully_shard(fused, mesh=one_rank)
    assert list(apex.fusion_report(fused).swapped.values()).count("LoRA") == 5
    for _ in range(2):
        ours = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in step(fused, x)]
        assert_close(ours, step(plain, x), rtol=2e-4, atol=2e-4)
    assert is_fused(fused(x))
