import torch

from apex.normalization import FusedLayerNorm, FusedRMSNorm, fused_add_rms_norm
from tests.op_contract import Call, OpContract


def with_random_parameters(layer):
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, 0.5, 1.5, torch.Generator().manual_seed(0))
    return layer


class TestLayerNorm(OpContract):
    node = "Norm"
    test_autocast_changes_nothing = None  # see test_autocast_narrows_only_the_result
    workspaces = ("workspace",)

    def module(self, device, dtype=torch.float32):
        return with_random_parameters(FusedLayerNorm(24)).to(device, dtype)

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(batch, 3, 24, device=device, dtype=dtype)]


class TestFromOutput(TestLayerNorm):
    test_output_may_be_changed_in_place = None  # backward reads it

    def module(self, device, dtype=torch.float32):
        return with_random_parameters(FusedRMSNorm(24, memory_efficient=True)).to(device, dtype)


class TestWithSum(TestLayerNorm):
    node = "AddNorm"

    def module(self, device, dtype=torch.float32):
        return Call(lambda x: torch.add(*fused_add_rms_norm(x, x.flip(1), None, (24,), 1e-5)))
