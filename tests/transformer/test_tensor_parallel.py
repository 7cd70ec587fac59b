"""The mappings, the cross-entropy and `broadcast_data`."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from apex.transformer import parallel_state, utils
from apex.transformer.tensor_parallel import broadcast_data, mappings, vocab_parallel_cross_entropy
from tests.transformer.support import own_shard, run

# What a rank ends with, given the list of every rank's tensor.
MOVES = {
    "same": lambda every: every[dist.get_rank()],
    "sum": sum,
    "keep last": lambda every: own_shard(every[dist.get_rank()], -1),
    "keep first": lambda every: own_shard(every[dist.get_rank()], 0),
    "join last": lambda every: torch.cat(every, -1),
    "join first": torch.cat,
    "sum, keep first": lambda every: own_shard(sum(every), 0),
}
MAPPINGS = [
    (mappings.copy_to_tensor_model_parallel_region, "same", "sum"),
    (mappings.reduce_from_tensor_model_parallel_region, "sum", "same"),
    (mappings.scatter_to_tensor_model_parallel_region, "keep last", "join last"),
    (mappings.gather_from_tensor_model_parallel_region, "join last", "keep last"),
    (mappings.scatter_to_sequence_parallel_region, "keep first", "join first"),
    (mappings.gather_from_sequence_parallel_region, "join first", "sum, keep first"),
    (lambda x: mappings.gather_from_sequence_parallel_region(x, False), "join first", "keep first"),
    (mappings.reduce_scatter_to_sequence_parallel_region, "sum, keep first", "join first"),
]


def check_mappings():
    def for_each_rank(shape, strided):
        tensors = [torch.randint(9, shape).bfloat16() for _ in range(dist.get_world_size())]
        return [tensor.mT.contiguous().mT for tensor in tensors] if strided else tensors

    for mapping, forward, backward in MAPPINGS:
        for strided in (False, True):
            inputs = for_each_rank((6, 2, 3), strided)
            x = inputs[dist.get_rank()].clone().requires_grad_()
            y = mapping(x)
            grads = for_each_rank(y.shape, strided)
            dy = grads[dist.get_rank()].clone()
            y.backward(dy)
            assert torch.equal(y, MOVES[forward](inputs))
            assert torch.equal(x.grad, MOVES[backward](grads))
            assert torch.equal(x, inputs[dist.get_rank()])
            assert torch.equal(dy, grads[dist.get_rank()])
        if "keep" in forward and dist.get_world_size() > 1:
            with pytest.raises(AssertionError, match=r"has 4 elements, .* among 3"):
                mapping(torch.ones(4, 4))
    part = utils.split_tensor_into_1d_equal_chunks(torch.arange(6).view(2, 3))
    assert torch.equal(part, own_shard(torch.arange(6), 0))
    assert torch.equal(utils.gather_split_1d_tensor(part), torch.arange(6))


@pytest.mark.parametrize("ranks", [1, 3])
def test_mappings(processes, ranks):
    run(processes, check_mappings, tensor=ranks)


def reference_loss(logits, target, smoothing):
    classes, log_p = logits.shape[-1], logits.log_softmax(-1)
    is_class = (target >= 0) & (target < classes)
    chosen = logits.gather(-1, target.clamp(0, classes - 1)[..., None])[..., 0]
    hit = torch.where(is_class, chosen, logits.detach().amax(-1)) - logits.logsumexp(-1)
    spread = smoothing * classes / (classes - 1)
    return -(1 - spread) * hit - spread * log_p.mean(-1) if smoothing else -hit


def check_loss(whole, target, smoothing):
    exact, weights = whole.detach().double().requires_grad_(), torch.rand(target.shape).to(whole)
    expected = reference_loss(exact, target, smoothing)
    (gradient,) = torch.autograd.grad(expected, exact, weights.double())
    logits, own_target = own_shard(whole.clone(), -1).requires_grad_(), target.clone()
    loss = vocab_parallel_cross_entropy(logits, own_target, smoothing)
    loss.backward(weights)
    assert_close(loss, expected.to(whole.dtype))
    assert_close(logits.grad, own_shard(gradient, -1).to(whole.dtype))
    assert torch.equal(logits, own_shard(whole, -1))
    assert torch.equal(own_target, target)


def check_losses(device):
    logits = own_shard(torch.tensor([1.0, 2, 3, 4], device=device), 0)
    assert vocab_parallel_cross_entropy(logits, torch.tensor(3, device=device), 0.1).item() == pytest.approx(0.640190)
    whole = 3 * torch.randn(2, 4, 74).to(device)
    target = torch.tensor([[0, 36, 37, 73], [-100, 74, 5, 60]], device=device)
    for smoothing in (0.0, 0.1):
        for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            check_loss(whole.to(dtype), target, smoothing)
        check_loss(whole + 10000, target, smoothing)
        check_loss(whole[:0], target[:0], smoothing)
    whole[..., 37:] = -torch.inf  # a padded vocabulary may hide a rank's every class
    check_loss(whole, target % 37, 0.0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_cross_entropy(processes, device, ranks):
    run(processes, check_losses, device, tensor=ranks, device=device)


@pytest.mark.usefixtures("no_groups")
@given(st.lists(st.integers(1, 4), max_size=3), st.integers(2, 40), st.floats(0, 0.99))
def test_cross_entropy_of_any_shape(leading, classes, smoothing):
    parallel_state.set_tensor_model_parallel_world_size(1)
    parallel_state.set_tensor_model_parallel_rank(0)
    check_loss(torch.randn(*leading, classes), torch.randint(-1, classes + 1, leading), smoothing)


def check_second_derivative():
    def penalty_gradient(loss_of, logits, total):
        (gradient,) = torch.autograd.grad(loss_of(logits).square().sum(), logits, create_graph=True)
        return torch.autograd.grad(total(gradient.pow(3).sum()), logits)[0]

    whole, target = torch.randn(3, 6, dtype=torch.float64, requires_grad=True), torch.tensor([0, 3, 5])
    expected = penalty_gradient(
        lambda x: F.cross_entropy(x, target, reduction="none", label_smoothing=0.12), whole, abs
    )
    found = penalty_gradient(
        lambda x: vocab_parallel_cross_entropy(x, target, 0.1),
        own_shard(whole, -1),
        lambda part: mappings.reduce_from_tensor_model_parallel_region(part).abs(),
    )
    assert_close(found, own_shard(expected, -1))


def test_cross_entropy_has_a_second_derivative(processes):
    run(processes, check_second_derivative, tensor=2)


@pytest.mark.parametrize(
    ("target", "smoothing", "error", "message"),
    [
        (torch.zeros(3, 2).long(), 0.0, RuntimeError, r"\[2, 3, 4\] and \[3, 2\]"),
        (torch.zeros(2, 3), 0.0, RuntimeError, "integer labels"),
        (torch.zeros(2, 3).long(), 1.0, AssertionError, "label_smoothing is 1.0"),
    ],
)
def test_cross_entropy_refuses(target, smoothing, error, message):
    with pytest.raises(error, match=message):
        vocab_parallel_cross_entropy(torch.zeros(2, 3, 4), target, smoothing)


def check_broadcast(device):
    replica, is_source = parallel_state.get_data_parallel_rank(), parallel_state.get_tensor_model_parallel_rank() == 0
    shapes = {"scalar": (), "empty": (2, 0), "deep": (1, 2, 1, 2, 1, 3, 2)}
    for dtype in (torch.int64, torch.bool, torch.bfloat16):
        data = {key: (torch.randint(2, shape) + replica).to(dtype) for key, shape in shapes.items()}
        data["deep"] = data["deep"].mT
        for keys in (list(shapes), ["empty"], []):
            found = broadcast_data(keys, data if is_source else None, dtype)
            assert_close(found, {key: data[key].to(device) for key in keys}, rtol=0, atol=0)
    with pytest.raises(AssertionError, match=r"'deep' is torch\.bfloat16, not torch\.int64"):
        broadcast_data(["deep"], data if is_source else None, torch.int64)
    with pytest.raises(KeyError, match="absent"):
        broadcast_data(["absent"], data if is_source else None, torch.int64)


def test_broadcast_data(processes, device):
    run(processes, check_broadcast, device, tensor=2, data=2 if device.type == "cpu" else 1, device=device)
