import collections

import pytest
import torch

from apex._autocast_utils import _cast_if_autocast_enabled


def test_passes_everything_through_without_cuda_autocast(device):
    x, nested = torch.ones(2, device=device), [torch.ones(2, device=device)]
    with torch.autocast("cpu", torch.bfloat16):
        result = _cast_if_autocast_enabled(x, nested, None)
    assert type(result) is tuple
    assert [id(item) for item in result] == [id(x), id(nested), id(None)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_casts_floating_cuda_tensors_at_any_depth(dtype):
    x, pair = torch.ones(2, device="cuda", requires_grad=True), collections.namedtuple("Pair", "left right")
    kept = (x.double(), x.long(), x.cpu(), "text", torch.Size([2]))
    with torch.autocast("cuda", dtype):
        cast, nested, *rest = _cast_if_autocast_enabled(x, {"key": [pair(x, 1)]}, *kept)
    assert cast.dtype == nested["key"][0].left.dtype == dtype
    assert all(after is before for after, before in zip(rest[:4], kept, strict=False))
    assert rest[4] == kept[4]
    cast.sum().backward()
    assert x.grad.tolist() == [1, 1]
