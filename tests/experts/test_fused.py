"""The experts of transformers' mixtures, under apex.fuse."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

import apex
from tests import stand_ins as every_stand_in
from tests.experts.support import can_capture
from tests.fuse import families, models
from tests.fuse.models import assert_same_step, batch, double_by_hook, step
from tests.graphs.cpu_pool import graphs_on
from tests.graphs.runs import compare, with_graphs
from tests.op_contract import NativeCalls, error_of

transformers = pytest.importorskip("transformers", minversion="5")
moe = pytest.importorskip("transformers.integrations.moe")

FIRST, SECOND = (f"model.layers.{layer}.mlp.experts" for layer in range(2))


@pytest.fixture
def device(kernel_device):
    return kernel_device


def build(device="cpu", **options):
    sizes = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
    return models.build("qwen3_moe", device, **sizes | options)


def pair(device, **options):
    return apex.fuse(build(device, **options)), build(device, **options)


def fused_calls(model, device):
    """How many experts modules run on the kernels in a forward."""
    with NativeCalls() as native:
        model(**batch(device))
    return sum(op is torch.ops.apex.experts_sort.default for op, _ in native.calls)


def routed(device, dtype=torch.float32):
    x, weights = (torch.randn(shape).to(device, dtype).requires_grad_() for shape in ((19, 32), (19, 2)))
    return x, torch.randint(5, (19, 2), device=device), weights


def assert_same_call(fused, plain, inputs, tolerance=1e-5):
    """Of two experts modules, whose routing no rounding can change."""
    results = []
    for module in (fused, plain):
        output = module(*inputs)
        leaves = [inputs[0], inputs[2], *module.parameters()]
        results.append([output, *torch.autograd.grad(output.float().square().sum(), leaves)])
    assert [each.dtype for each in results[0]] == [each.dtype for each in results[1]]
    assert all(error_of(ours, theirs.double()) < tolerance for ours, theirs in zip(*results, strict=True))


def test_a_step_and_the_routers_loss_are_the_unfused_models(device):
    fused, plain = pair(device, output_router_logits=True, router_aux_loss_coef=0.5)
    report = apex.fusion_report(fused)
    assert report.swapped[FIRST] == report.swapped[SECOND] == "experts"
    assert fused_calls(fused, device) == 2
    assert_same_step(fused, plain, **batch(device))
    assert error_of(fused(**batch(device)).aux_loss, plain(**batch(device)).aux_loss) < 1e-5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("mixtral", None),
        ("granitemoe", None),
        ("glm4_moe", None),
        ("gpt_oss", "its gate and its values are interleaved"),
    ],
)
def test_families(device, family, reason):
    plain = families.tiny(family).to(device)
    fused, inputs = apex.fuse(copy.deepcopy(plain)), families.tokens(device)
    names = [name for name, module in fused.named_modules() if hasattr(module, "_apply_gate")]
    report = apex.fusion_report(fused)
    assert {report.left.get(name) for name in names} == {reason}
    assert fused_calls(fused, device) == (0 if reason else len(names))
    assert families.mismatches(families.step(fused, inputs), families.step(plain, inputs)) == []


@pytest.mark.parametrize(
    ("weights", "input", "autocast"),
    [
        (torch.bfloat16, torch.bfloat16, False),
        (torch.float16, torch.float16, False),
        (torch.bfloat16, torch.float32, False),
        (torch.bfloat16, torch.float32, True),
        (torch.float32, torch.float32, True),
        (torch.float32, torch.bfloat16, True),
    ],
)
def test_dtypes(device, weights, input, autocast):
    fused, plain = (model.get_submodule(FIRST).to(weights) for model in pair(device, initializer_range=0.1))
    inputs = routed(device, input)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast), NativeCalls() as native:
        fused(*inputs)
    assert native.calls[-1][1][-1].dtype == (torch.bfloat16 if autocast else weights)
    fused.forward = torch.autocast(device.type, torch.bfloat16, enabled=autocast)(fused.forward)
    assert_same_call(fused, plain, inputs, 4e-2)


def custom(device, act_fn=functional.silu, **options):
    @moe.use_experts_implementation(**options)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 5, act_fn
            shape = (5, 16, 32) if options.get("is_transposed") else (5, 32, 16)
            self.gate_up_proj = nn.Parameter(torch.randn(5, 32, 32) / 6)
            self.down_proj = nn.Parameter(torch.randn(shape) / 4)

    return Experts(transformers.PretrainedConfig(experts_implementation="grouped_mm")).to(device)


@pytest.mark.parametrize(
    "options", [{}, {"is_transposed": True}, {"act_fn": nn.GELU("tanh")}, {"act_fn": functional.gelu}], ids=str
)
def test_layouts_and_activations_that_are_served(device, options):
    plain, inputs = custom(device, **options), routed(device)
    fused = apex.fuse(copy.deepcopy(plain))
    assert apex.fusion_report(fused).swapped == {"": "experts"}
    assert fused(*inputs).grad_fn.name() == "ExpertsBackward"
    assert_same_call(fused, plain, inputs)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: custom("cpu", has_bias=True), "biases"),
        (lambda: custom("cpu", has_gate=False), "no gate"),
        (lambda: custom("cpu", experts_interface=moe.ExpertsInterface()), "implementations of its own"),
        (lambda: custom("cpu", nn.Mish()), "activation is not known"),
        (lambda: custom("cpu", torch.tanh), "activation is not known"),
        (lambda: custom("cpu").double(), "torch.float64"),
        (lambda: build(moe_intermediate_size=6).get_submodule(FIRST), "multiples of 4"),
    ],
)
def test_others_are_left_with_a_reason(make, reason):
    module = make()
    config = module.config
    assert reason in apex.fusion_report(apex.fuse(module)).left[""]
    assert module.config is config


def test_an_option_of_a_later_release_is_a_reason(monkeypatch):
    module = custom("cpu")
    monkeypatch.setitem(moe.use_experts_implementation.__kwdefaults__, "has_scales", False)
    module.has_scales = True
    assert apex.fusion_report(apex.fuse(module)).left == {"": "it has has_scales=True"}


def clamp_the_gate(model):
    module = model.get_submodule(FIRST)
    module._apply_gate = lambda both: type(module)._apply_gate(module, both.clamp(max=0.5))


@pytest.mark.parametrize(
    ("change", "reason", "calls"),
    [
        (lambda model: double_by_hook(model.get_submodule(FIRST)), None, 2),
        (lambda model: setattr(model.get_submodule(FIRST), "act_fn", nn.GELU()), None, 2),
        (lambda model: double_by_hook(model.get_submodule(FIRST).act_fn), "activation has hooks", 1),
        (clamp_the_gate, "gate of its own", 1),
        (lambda model: model.set_experts_implementation("eager"), "set_experts_implementation('grouped_mm')", 0),
    ],
)
def test_a_later_change_takes_effect(device, change, reason, calls):
    fused, plain = pair(device)
    step(fused, **batch(device))
    change(fused), change(plain)
    left = apex.fusion_report(fused).left
    assert reason in left[FIRST] if reason else FIRST not in left
    assert fused_calls(fused, device) == calls
    assert_same_step(fused, plain, **batch(device))


def test_a_replaced_implementation_keeps_running(device, monkeypatch):
    fused, stock = apex.fuse(custom(device)), moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"]
    expected = 2 * fused(*(inputs := routed(device)))
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "grouped_mm", lambda *args: 2 * stock(*args))
    assert error_of(fused(*inputs), expected) < 1e-5
    assert "has been replaced" in apex.fusion_report(fused).left[""]


def test_without_kernels_it_runs_transformers_own_code():
    plain, inputs = custom("cpu"), routed("cpu")
    assert torch.equal(apex.fuse(copy.deepcopy(plain))(*inputs), plain(*inputs))


def test_a_model_that_shares_its_configuration_is_unaffected(device):
    fused = build(device)
    before, implementation = type(fused)(fused.config).to(device), fused.get_experts_implementation()
    after = type(fused)(apex.fuse(fused).config).to(device)
    assert before.config is fused.config is after.config
    assert fused.get_experts_implementation() == implementation
    assert [fused_calls(model, device) for model in (before, fused, after)] == [0, 2, 0]
    assert "has not been asked" in apex.fusion_report(after).left[FIRST]


def test_the_modules_configuration_is_still_the_models():
    model = apex.fuse(apex.fuse(build()))
    view = model.get_submodule(FIRST).config
    view.router_aux_loss_coef, model.config.hidden_act = 0.25, "gelu"
    assert (model.config.router_aux_loss_coef, view.hidden_act) == (0.25, "gelu")


def test_the_registered_name_can_be_chosen_like_any_other(device):
    apex.fuse(build())
    model, plain = build(device), build(device)
    model.set_experts_implementation("apex")
    assert fused_calls(model, device) == 2
    for each in (model, plain):
        clamp_the_gate(each)
    assert_same_step(model, plain, **batch(device))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_has_its_own_configuration(device, monkeypatch, duplicate):
    fused, plain = pair(device)
    monkeypatch.delitem(moe.ExpertsInterface._global_mapping, "apex")  # as in a new process
    other = duplicate(fused)
    assert apex.fusion_report(other) == apex.fusion_report(fused)
    assert_same_step(other, plain, **batch(device))
    other.set_experts_implementation("eager")
    assert (fused_calls(fused, device), fused_calls(other, device)) == (2, 0)


def test_save_pretrained_writes_the_same_files(tmp_path):
    for name, model in zip(("fused", "plain"), pair("cpu"), strict=True):
        model.save_pretrained(tmp_path / name)
    ours, theirs = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("fused", "plain")
    )
    assert ours == theirs
    assert "config.json" in ours


def test_generate(device):
    prompt = batch(device)["input_ids"]
    ours, theirs = (model.eval().generate(prompt, max_new_tokens=3, do_sample=False) for model in pair(device))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    fused, plain = pair(device, use_cache=False)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(fused, plain, **batch(device))


def test_a_hook_that_comes_before_the_recomputation(device):
    fused, inputs = apex.fuse(custom(device, nn.SiLU())), routed(device)
    expected = torch.autograd.grad(fused(*inputs).sum(), inputs[0])
    output = torch.utils.checkpoint.checkpoint(fused, *inputs, use_reentrant=False)
    fused.act_fn.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), inputs[0]), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fuse_first", [False, True])
def test_lora_on_the_experts_weights(device, fuse_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(3)
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    fused = adapted(apex.fuse(build(device))) if fuse_first else apex.fuse(adapted(build(device)))
    assert fused_calls(fused, device) == 2
    assert_same_step(fused, adapted(build(device)), **batch(device))


def test_experts_that_a_device_map_offloads(stand_ins, tmp_path):
    pytest.importorskip("accelerate")
    plain = build(num_hidden_layers=1)
    plain.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    model = type(plain).from_pretrained(
        tmp_path, device_map=places | {"model.layers.0": "disk"}, offload_folder=tmp_path / "o"
    )
    assert apex.fusion_report(apex.fuse(model.train())).swapped[FIRST] == "experts"
    assert fused_calls(model, "cpu") == 1
    assert error_of(model(**batch()).loss, plain(**batch()).loss) < 1e-5


def step_on_two_ranks(is_sharded):
    plain, x = custom("cpu"), routed("cpu")
    fused = apex.fuse(copy.deepcopy(plain))
    wrapped = (
        fully_shard(fused, mesh=init_device_mesh("cpu", (2,)))
        if is_sharded
        else nn.parallel.DistributedDataParallel(fused)
    )
    plain(*x).square().sum().backward()
    with every_stand_in.active(), NativeCalls() as native:
        wrapped(*x).square().sum().backward()
    grads = [each.grad.full_tensor() if is_sharded else each.grad for each in fused.parameters()]
    assert all(error_of(ours, theirs.grad) < 1e-5 for ours, theirs in zip(grads, plain.parameters(), strict=True))
    return len(native.calls), apex.fusion_report(fused).swapped


@pytest.mark.parametrize("is_sharded", [False, True], ids=["DDP", "FSDP2"])
def test_data_parallel(processes, is_sharded):
    assert processes.run(2, step_on_two_ranks, is_sharded, backend="gloo") == [(10, {"": "experts"})] * 2


def test_torch_compile_sees_the_modules_own_code(device):
    if device.type == "cpu" and torch.__version__ < "2.11":
        pytest.skip("transformers' own code does not compile there")
    torch.compiler.reset()
    plain, inputs = custom(device, nn.SiLU()).bfloat16(), routed(device, torch.bfloat16)
    fused = torch.compile(apex.fuse(copy.deepcopy(plain)), fullgraph=True, backend="eager")
    assert torch.equal(fused(*inputs), plain(*inputs))


@pytest.mark.filterwarnings("error:.*runs without a CUDA graph")
@pytest.mark.parametrize("whole_step", [False, True])
def test_a_replay_follows_each_batchs_routing(device, whole_step):
    if device.type == "cuda" and not can_capture():
        pytest.skip("torch's grouped GEMM waits for this GPU")

    def program(entry):
        model = apex.fuse(build(device, num_experts=16).to(torch.bfloat16 if device.type == "cuda" else torch.float32))

        def train_step(tokens):
            model.zero_grad()
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            return loss.detach()

        run, results = entry(train_step) if whole_step else entry(model) and train_step, []
        for tokens in torch.randint(1, models.VOCABULARY, (6, 2, 5)).to(device):
            results += [run(tokens), *(each.grad.clone() for each in model.get_submodule(FIRST).parameters())]
        return [result.float() for result in results]

    with graphs_on(device):
        tolerance = 2e-2 if device.type == "cuda" else 2e-5
        compare(program, apex.capture if whole_step else with_graphs, replays=3, captures=1, tolerance=tolerance)
