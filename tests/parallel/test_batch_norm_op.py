"""The op behind SyncBatchNorm, in a group of one rank."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.testing import assert_close

from apex._ops import batch_norm
from tests.op_contract import Call, OpContract


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    store = dist.FileStore(str(tmp_path_factory.mktemp("group") / "store"), 1)  # Windows has no HashStore
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def synchronized(x, weight=None, bias=None, mean=None, variance=None):
    return batch_norm.synchronized(x, weight, bias, batch_norm.Spec(mean, variance, 0.1, 1e-5, dist.group.WORLD))


def test_equals_torch_in_float64(kernel_device):
    x, dy, vectors = torch.randn(3, 4, 5), torch.randn(3, 4, 5), torch.rand(4, 4)

    def results(function, device, dtype):
        tensors = [tensor.to(device, dtype, copy=True) for tensor in (x, *vectors)]
        leaves = [tensor.requires_grad_() for tensor in tensors[:3]]
        y = function(*tensors)
        return y, *torch.autograd.grad(y, leaves, dy.to(y)), *tensors[3:]

    exact = results(lambda x, w, b, *running: functional.batch_norm(x, *running, w, b, True), "cpu", torch.float64)
    ours = results(synchronized, kernel_device, torch.float32)
    assert_close(ours, exact, check_device=False, check_dtype=False, atol=1e-5, rtol=1e-5)


class TestContract(OpContract):
    node = "SyncBatchNorm"
    launches = 0  # the kernels are torch's
    # It communicates, which none of these can follow; gloo does so on the host.
    test_meta = test_function_transforms = test_batched_gradients = test_cuda_graph_on_a_side_stream = None
    test_compile_with_dynamic_shapes = test_inductor_gives_the_kernels_own_results = None
    test_export_at_another_batch_size = test_trace_saves_and_runs_at_another_batch_size = None
    test_native_ops_refuse_any_operand_that_is_too_short = None

    def module(self, device, dtype=torch.float32):
        return Call(synchronized)

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(batch, 4, 5, device=device, dtype=dtype)]
