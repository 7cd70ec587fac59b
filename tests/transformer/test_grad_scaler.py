import pytest
import torch
import torch.distributed as dist

from apex.contrib.optimizers import DistributedFusedAdam
from apex.optimizers import FusedSGD
from apex.transformer import parallel_state
from apex.transformer.amp import GradScaler
from tests.transformer.support import run


class UnscalesItself(torch.optim.SGD):
    _custom_amp_unscale_grads = True

    def unscale_grads(self, inv_scale, found_inf, allow_fp16):
        (weight,) = self.param_groups[0]["params"]
        weight.grad, weight.main_grad = weight.main_grad * inv_scale, None
        return {found_inf.device: (~weight.grad.isfinite()).any().float()}


def overflow_on_one_rank(device):
    optimizers = [torch.optim.SGD, FusedSGD, UnscalesItself, lambda *args: torch.optim.SGD(*args, fused=True)]
    for make in optimizers:
        for unscales_first in (False, True):
            weight, idle = (torch.zeros(2, device=device, requires_grad=True) for _ in range(2))
            optimizer, without_gradients = make([weight], 0.5), torch.optim.SGD([idle], 0.5)
            scaler, history = GradScaler(8.0, growth_interval=2), []
            for overflows in (False, True, False, False):
                # As on a pipeline's earlier stages, the scaler never sees a loss.
                grad = torch.full_like(weight, torch.inf if overflows and dist.get_rank() == 1 else scaler.get_scale())
                setattr(weight, "main_grad" if make is UnscalesItself else "grad", grad)
                if unscales_first:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.step(without_gradients)
                scaler.update()
                history.append((weight[0].item(), scaler.get_scale()))
            assert history == [(-0.5, 8), (-0.5, 4), (-1, 4), (-1.5, 8)], (make, unscales_first)


@pytest.mark.parametrize("layout", [{"tensor": 2}, {"pipeline": 2}])
def test_all_ranks_skip_together(processes, device, layout):
    run(processes, overflow_on_one_rank, device, **layout, device=device)


def overflow_in_one_sharded_optimizer():
    for use in ("step", "unscale_", "unscale_grads"):
        weight = torch.zeros(2, requires_grad=True)
        optimizer = DistributedFusedAdam([weight], lr=0.5, process_group=parallel_state.get_data_parallel_group())
        scaler, history = GradScaler(8.0), []
        for overflows in (False, True, False):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * (torch.inf if overflows and dist.get_rank() == 1 else 1)).backward()
            if use == "unscale_":
                scaler.unscale_(optimizer)
            elif use == "unscale_grads":
                assert optimizer.unscale_grads(grad_scaler=scaler) == {weight.device: overflows}
            if use != "step" and not overflows:
                assert optimizer.clip_grad_norm(10.0).item() == pytest.approx(2**0.5)
            scaler.step(optimizer)
            scaler.update()
            history.append((round(weight[0].item(), 4), scaler.get_scale()))
        assert history == [(-0.5, 8), (-0.5, 4), (-1, 4)], use
        assert optimizer.state_dict()["state"]["step"] == 2


@pytest.mark.parametrize("layout", [{"tensor": 2}, {"pipeline": 2, "data": 2}])
def test_sharded_optimizers_of_one_model_skip_together(processes, layout):
    run(processes, overflow_in_one_sharded_optimizer, **layout)


def test_disabled_scaler_needs_no_groups():
    weight, scaler = torch.zeros(1, requires_grad=True), GradScaler(enabled=False)
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight], 1.0))
    scaler.update()
    assert weight.item() == -1
