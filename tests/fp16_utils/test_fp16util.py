"""Conversions, flat and separate masters, and the two plain loss scalers."""

import pytest
import torch
from torch import nn

from apex import fp16_utils

F16, F32 = torch.float16, torch.float32

NORMS = {
    "batch": (lambda: nn.BatchNorm1d(4), F32),
    "batch, not affine": (lambda: nn.BatchNorm1d(4, affine=False), F16),
    "instance": (lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True), F16),
    "group": (lambda: nn.GroupNorm(2, 4), F16),
    "layer": (lambda: nn.LayerNorm(5), F16),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("convert", "prefix"), [(fp16_utils.network_to_half, "1."), (fp16_utils.FP16Model, "network.")]
)
def test_halved_networks_stay_near_fp32(device, convert, prefix, norm, training):
    make, dtype = NORMS[norm]
    network, inputs = nn.Sequential(nn.Linear(5, 5), make()).to(device), torch.randn(6, 4, 5, device=device)
    expected = network.train(training)(inputs)
    expected = expected, torch.autograd.grad(expected.sin().mean(), network[0].weight)[0]
    halved = convert(network)
    result = halved(inputs)
    result.sin().mean().backward()
    assert result.dtype == halved.state_dict()[f"{prefix}0.weight"].dtype == F16
    assert {value.dtype for value in network[1].state_dict().values()} - {torch.int64} == {dtype}
    torch.testing.assert_close((result, network[0].weight.grad), expected, atol=0.01, rtol=0.01, check_dtype=False)


def test_convert_module_takes_gradients_and_leaves_children():
    module = nn.Linear(2, 2)
    module.child, weight = nn.Linear(2, 2), module.weight
    module(torch.ones(2)).sum().backward()
    fp16_utils.convert_module(module, torch.bfloat16)
    assert module.weight is weight
    assert (weight.dtype, weight.grad.dtype, module.child.weight.dtype) == (torch.bfloat16, torch.bfloat16, F32)


def test_bn_convert_float():
    network = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm2d(2))).half()
    assert fp16_utils.BN_convert_float(network) is network
    assert [network[0].weight.dtype, network[1][0].weight.dtype, network[1][0].running_var.dtype] == [F16, F32, F32]


@pytest.mark.parametrize("flat", [False, True])
def test_a_step_by_hand(device, backend, flat):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(device, memory_format=torch.channels_last)
    fp16_utils.convert_network(model, F16)[1].bias.requires_grad_(False)
    params, masters = fp16_utils.prep_param_lists(model, flat)
    assert (len(params), len(masters), masters[0].grad is not None) == (3, 1 if flat else 3, flat)
    assert all(master.dtype == F32 and master.requires_grad and master.is_leaf for master in masters)
    for param in params[::2]:
        param.grad = torch.randn_like(param)
    expected = [param.clone() if param.grad is None else param - param.grad for param in params]
    fp16_utils.model_grads_to_master_grads(params, masters, flat)
    assert flat or masters[1].grad is None
    torch.optim.SGD(masters, lr=1).step()
    fp16_utils.master_params_to_model_params(params, masters, flat)
    torch.testing.assert_close(params, expected, atol=0, rtol=0)
    with pytest.raises(ValueError, match="the same flat_master"):
        fp16_utils.master_params_to_model_params(params, masters, not flat)


def test_small_helpers():
    assert (fp16_utils.to_python_float(torch.tensor(2.5)), fp16_utils.to_python_float([3.5])) == (2.5, 3.5)
    assert fp16_utils.clip_grad_norm is nn.utils.clip_grad_norm_


@pytest.mark.parametrize("kind", [fp16_utils.LossScaler, fp16_utils.DynamicLossScaler])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("value", [3e37, torch.inf, torch.nan])
def test_scalers_scale_and_find_overflow(device, kind, sparse, value):
    scaler, param = kind(8), torch.ones(2, device=device, requires_grad=True)
    scaler.backward(param.sum())
    assert param.grad.tolist() == [8, 8]
    assert scaler.scale_gradient(None, (param[0], None), None) == (8, None)
    param.grad[1] = value
    param.grad = param.grad.to_sparse() if sparse else param.grad
    assert scaler.has_overflow([torch.ones(1), param]) is (kind is fp16_utils.DynamicLossScaler and value != 3e37)


def test_the_dynamic_schedule():
    scaler, scales = fp16_utils.DynamicLossScaler(2, scale_factor=4, scale_window=2), []
    for overflow in [False, False, False, True, True, False, False, False, False]:
        scaler.update_scale(overflow)
        scales.append(scaler.loss_scale)
    assert (scales, scaler.cur_iter, scaler.last_overflow_iter) == ([2, 8, 8, 2, 1, 1, 4, 4, 16], 9, 4)
