"""What a fused op owes the rest of torch, as tests that a subclass inherits by describing one sample."""

import io

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

KERNEL_DTYPES = [torch.float32, torch.float16, torch.bfloat16]

#: For a test that takes the portable form on every device, so that the stand-in case says all that the CPU's would.
portable_anyway = pytest.mark.kernels(skip_plain_cpu=True)


def error_of(result, exact):
    return float((result.detach().double() - exact.detach()).norm() / exact.detach().norm().clamp(min=1e-30))


def assert_as_exact_as_torch(ours, torchs, exact):
    """Within twice torch's error; one rounding is allowed where torch happens to be exact."""
    assert ours.shape == exact.shape
    error, bound = error_of(ours, exact), max(2 * error_of(torchs, exact), torch.finfo(ours.dtype).eps)
    assert error <= bound, f"error {error:.3g} exceeds {bound:.3g}"


def misaligned(tensor):
    """A copy with the same dense layout, one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1).as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class NativeCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "apex":
            self.calls.append((op, [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]))
        return result


def run(function, x, *rest):
    """The output, and the gradient of x under a fixed cotangent."""
    x = x.detach().requires_grad_()
    output = function(x, *rest)
    cotangent = torch.arange(output.numel(), device=x.device).view(output.shape).cos().to(output.dtype)
    return output.detach(), torch.autograd.grad(output, x, cotangent)[0]


def node_names(node):
    return set() if node is None else {node.name()}.union(*(node_names(each) for each, _ in node.next_functions))


@pytest.mark.kernels
class OpContract:
    node = None  # the name of the `Op`
    launches = 2  # of native operators, in a forward and a backward pass
    workspaces = ()  # operands for which a kernel can make do with less

    def module(self, device, dtype=torch.float32):
        raise NotImplementedError

    def inputs(self, device, dtype=torch.float32, batch=2):
        """The first is the differentiable one."""
        raise NotImplementedError

    def test_runs_as_its_node(self, kernel_device):
        module, (x, *rest) = self.module(kernel_device, torch.float16), self.inputs(kernel_device, torch.float16)
        output = module(x.requires_grad_(), *rest)
        assert f"{self.node}Backward" in node_names(output.grad_fn)

    def test_meta(self):
        on_meta, on_cpu = (run(self.module(device), *self.inputs(device)) for device in ("meta", "cpu"))
        assert [(t.shape, t.dtype) for t in on_meta] == [(t.shape, t.dtype) for t in on_cpu]

    def test_empty_batch(self, device):
        x, *rest = self.inputs(device, batch=0)
        output, grad = run(self.module(device), x, *rest)
        assert output.numel() == 0
        assert grad.shape == x.shape

    def test_float64_derivatives(self):
        module, (x, *rest) = self.module("cpu", torch.float64), self.inputs("cpu", torch.float64)
        assert torch.autograd.gradcheck(lambda x: module(x, *rest), x.requires_grad_(), fast_mode=True)
        assert torch.autograd.gradgradcheck(lambda x: module(x, *rest), x, fast_mode=True)

    def test_double_backward(self, device):
        def penalty_gradient(module, x, *rest):
            x = x.detach().requires_grad_()
            (grad,) = torch.autograd.grad(module(x, *rest).sin().sum(), x, create_graph=True)
            return torch.autograd.grad(grad.square().sum(), x)[0]

        module, (x, *rest) = self.module(device), self.inputs(device)
        ours = penalty_gradient(module, x, *rest)
        assert error_of(ours, penalty_gradient(module.double(), x.double(), *rest)) < 1e-4

    @pytest.mark.parametrize("dtype", KERNEL_DTYPES)
    def test_repeats_and_leaves_its_inputs(self, device, dtype):
        module, inputs = self.module(device, dtype), self.inputs(device, dtype, batch=67)
        before = [tensor.clone() for tensor in inputs]
        assert_close(run(module, *inputs), run(module, *inputs), rtol=0, atol=0)
        assert_close(inputs, before, rtol=0, atol=0)

    def test_gradient_of_stride_zero(self, device):
        module, (x, *rest) = self.module(device), self.inputs(device)
        output = module(x.requires_grad_(), *rest)
        expected = torch.autograd.grad(output, x, torch.ones_like(output), retain_graph=True)
        assert_close(torch.autograd.grad(output.sum(), x), expected)

    def test_output_may_be_changed_in_place(self, device):
        module, inputs = self.module(device), self.inputs(device)
        assert_close(run(lambda *args: module(*args).mul_(2), *inputs), run(lambda *args: module(*args) * 2, *inputs))

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_autocast_changes_nothing(self, device, dtype):
        for inputs in (self.inputs(device), self.inputs(device, dtype)):
            module = self.module(device)
            expected = run(module, *inputs)
            with torch.autocast(device.type, dtype):
                assert_close(run(module, *inputs), expected, rtol=0, atol=0)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpoint(self, device, reentrant):
        module, (x, *rest) = self.module(device), self.inputs(device)
        expected = torch.autograd.grad(module(x.requires_grad_(), *rest).sin().sum(), x)[0]
        checkpoint(module, x, *rest, use_reentrant=reentrant).sin().sum().backward()
        assert_close(x.grad, expected)

    def test_compile_with_dynamic_shapes(self, device):
        torch.compiler.reset()
        module = self.module(device)
        compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
        for batch in (3, 5):
            inputs = self.inputs(device, batch=batch)
            assert_close(run(compiled, *inputs), run(module, *inputs))

    @pytest.mark.gpu
    def test_inductor_gives_the_kernels_own_results(self):
        torch.compiler.reset()
        module, inputs = self.module("cuda"), self.inputs("cuda")
        assert_close(run(torch.compile(module, fullgraph=True), *inputs), run(module, *inputs), rtol=0, atol=0)

    @portable_anyway
    def test_export_at_another_batch_size(self, device):
        module, sample, inputs = self.module(device), self.inputs(device), self.inputs(device, batch=5)
        shapes = torch.export.ShapesCollection()
        for small, large in zip(sample, inputs, strict=True):
            shapes[small] = {
                dim: torch.export.Dim.DYNAMIC for dim in range(small.dim()) if small.size(dim) != large.size(dim)
            }
        exported = torch.export.export(module, tuple(sample), dynamic_shapes=shapes).module()
        assert_close(run(exported, *inputs), run(module, *inputs))

    @pytest.mark.filterwarnings("ignore:.*torch.jit.*", "error::torch.jit.TracerWarning")
    @portable_anyway
    def test_trace_saves_and_runs_at_another_batch_size(self, device):
        module, inputs, file = self.module(device), self.inputs(device, batch=5), io.BytesIO()
        torch.jit.save(torch.jit.trace(module, tuple(self.inputs(device)), check_trace=False), file)
        with torch.jit.optimized_execution(False):
            assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(*inputs), module(*inputs))

    @portable_anyway
    def test_function_transforms(self, device):
        module, (x, *rest) = self.module(device), self.inputs(device)
        stack = torch.stack([x, 2 * x])
        expected = [torch.autograd.grad(module(y, *rest).sin().sum(), y)[0] for y in stack.clone().requires_grad_()]
        grads = torch.func.vmap(torch.func.grad(lambda x: module(x, *rest).sin().sum()))(stack)
        assert_close(grads, torch.stack(expected), rtol=1e-4, atol=1e-4)

    def test_batched_gradients(self, device):
        module, (x, *rest) = self.module(device), self.inputs(device)
        output = module(x.requires_grad_(), *rest)
        cotangents = torch.randn(2, *output.shape, device=device)
        expected = [torch.autograd.grad(output, x, cotangent, retain_graph=True)[0] for cotangent in cotangents]
        assert_close(torch.autograd.grad(output, x, cotangents, is_grads_batched=True)[0], torch.stack(expected))

    def test_kernels_run_both_ways_and_pass_opcheck(self, kernel_device):
        with NativeCalls() as native:
            run(self.module(kernel_device), *self.inputs(kernel_device))
        assert len(native.calls) == self.launches
        for op, args in native.calls if kernel_device.type == "cuda" else ():
            # What a workspace holds beyond its used part is compared too.
            args = [arg.nan_to_num() if isinstance(arg, torch.Tensor) else arg for arg in args]
            torch.library.opcheck(op, args)

    def test_native_ops_refuse_any_operand_that_is_too_short(self, kernel_device):
        with NativeCalls() as native:
            run(self.module(kernel_device), *self.inputs(kernel_device))
        for op, args in native.calls:
            for index, parameter in enumerate(op._schema.arguments[: len(args)]):  # defaults are left out
                if parameter.alias_info and args[index] is not None and parameter.name not in self.workspaces:
                    with pytest.raises(RuntimeError, match=r"needs|must be"):
                        op(*args[:index], args[index][1:], *args[index + 1 :])

    def test_keeps_at_most_one_activation(self, kernel_device):
        module = self.module(kernel_device, torch.bfloat16)
        x, *rest = self.inputs(kernel_device, torch.bfloat16, batch=500)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
            module(x.requires_grad_(), *rest)
        assert 0 < sum(saved) < 1.5 * x.nbytes

    @pytest.mark.gpu
    def test_cuda_graph_on_a_side_stream(self):
        module, inputs, fresh = self.module("cuda"), self.inputs("cuda"), self.inputs("cuda")
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run(module, *inputs)
        with torch.cuda.graph(graph, stream=stream):
            captured = run(module, *inputs)
        for tensor, values in zip(inputs, fresh, strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_close(captured, run(module, *fresh), rtol=0, atol=0)

    @pytest.mark.gpu
    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_runs_on_its_tensors_device(self):
        module, inputs = self.module("cuda:0"), self.inputs("cuda:0")
        expected = run(module, *inputs)
        assert_close(run(module.to("cuda:1"), *(t.to("cuda:1") for t in inputs)), expected, check_device=False)
