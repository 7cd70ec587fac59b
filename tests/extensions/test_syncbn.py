import pytest
import syncbn
import torch
from torch.testing import assert_close

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", [(7, 3), (5, 3, 4), (5, 3, 2, 4)])
@pytest.mark.parametrize("suffix", ["", "_c_last"])
@pytest.mark.parametrize("affine", [False, True])
def test_the_passes_over_two_shards_make_a_batch_norm(device, dtype, shape, suffix, affine):
    x, dy = (torch.randn(shape).to(device, dtype) for _ in range(2))
    weight, shift = (torch.randn(3).to(device, dtype) if affine else None for _ in range(2))
    leaves = [None if tensor is None else tensor.double().clone().requires_grad_() for tensor in (x, weight, shift)]
    running_mean, running_var = (torch.zeros(3, device=device, dtype=torch.float64) for _ in range(2))
    y = torch.nn.functional.batch_norm(leaves[0], running_mean, running_var, *leaves[1:], True, 1.0, 0.1)
    y.backward(dy.double())

    def shards(tensor):
        return (tensor.movedim(1, -1).contiguous() if suffix else tensor).tensor_split([2])

    def call(name, *args):
        return getattr(syncbn, name + suffix)(*args)

    def check(got, expected):
        assert_close(got, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype], check_dtype=False)

    counts = torch.tensor([part.numel() // 3 for part in shards(x)], dtype=torch.int32, device=device)
    means, variances = map(torch.stack, zip(*(call("welford_mean_var", part) for part in shards(x)), strict=True))
    mean, unbiased, inv_std = syncbn.welford_parallel(means, variances, counts, 0.1)
    assert mean.dtype == torch.promote_types(dtype, torch.float32)
    check([mean, unbiased], [running_mean, running_var])
    pairs = list(zip(shards(dy), shards(x), strict=True))
    sums = [
        sum(both) for both in zip(*(call("reduce_bn", *pair, mean, inv_std, weight) for pair in pairs), strict=True)
    ]
    check(sums[2:], [leaf.grad for leaf in leaves[1:]] if affine else [mean.new_empty(0)] * 2)
    for pair, expected, expected_grad in zip(pairs, shards(y), shards(leaves[0].grad), strict=True):
        got = call(
            "batchnorm_forward", pair[1], *[None] * bool(suffix), mean, inv_std, weight, shift, *[False] * bool(suffix)
        )
        grad = call("batchnorm_backward", *pair, mean, inv_std, weight, *sums[:2], counts)
        assert got.dtype == grad.dtype == dtype
        check([got, grad], [expected, expected_grad])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sums_are_fp32_throughout(device, dtype):
    x, dy = torch.randn(8, 3, 9, 9).to(device, dtype), (4000 * torch.rand(8, 3, 9, 9)).to(device, dtype)
    sum_dy = syncbn.reduce_bn(dy, x, torch.zeros(3, device=device), torch.ones(3, device=device), None)[0]
    assert_close(sum_dy, dy.float().sum((0, 2, 3)), rtol=1e-5, atol=0)


def test_add_and_relu(device):
    x, z, dy = torch.randn(3, 2, 4, 5, 3, device=device)
    mean, inv_std, weight, shift = vectors = torch.randn(3, 4, device=device).t()
    y = (x - mean) * inv_std * weight + shift + z
    assert_close(syncbn.batchnorm_forward_c_last(x, z, *vectors, True), y.relu())
    assert_close(syncbn.relu_bw_c_last(dy, x, z, *vectors), dy * (y > 0))


def test_wrong_sizes_never_reach_a_kernel(device):
    x, right, short = (torch.ones(shape, device=device) for shape in ((2, 3), 3, 2))
    with pytest.raises(ValueError, match="inv_std has shape"):
        syncbn.batchnorm_forward(x, right, short, None, None)
    with pytest.raises(ValueError, match="grad_output has shape"):
        syncbn.reduce_bn(x[:1], x, right, right, None)
    with pytest.raises(ValueError, match="sum_dy_xmu has shape"):
        syncbn.batchnorm_backward(x, x, right, right, None, right, short, short)
    with pytest.raises(ValueError, match=r"\[W, C\]"):
        syncbn.welford_parallel(x, x, right, 0.1)
