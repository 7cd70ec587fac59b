"""FSDP2's DTensor parameters, on more ranks than a weight has rows."""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist

from apex.optimizers import FusedAdam, FusedLAMB, FusedNovoGrad

OPTIONS = {"lr": 0.05, "weight_decay": 0.1}
PAIRS = [
    (FusedAdam, torch.optim.AdamW, {}),
    (FusedAdam, FusedAdam, {"max_grad_norm": 0.1}),
    (FusedLAMB, FusedLAMB, {}),
    (FusedNovoGrad, FusedNovoGrad, {"norm_type": 0}),
]


def compare_with_one_process(rank, store_path):
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=dist.FileStore(store_path, 2), rank=rank, world_size=2, timeout=timeout)
    mesh = dist.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for sharded_kind, whole_kind, options in PAIRS:
        whole = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 1))
        sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
        batches = torch.randn(3, 5, 4)
        for model, kind in [(whole, whole_kind), (sharded, sharded_kind)]:
            optimizer = kind(model.parameters(), **OPTIONS, **options)
            for batch in batches:
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                optimizer.load_state_dict(optimizer.state_dict())
        torch.testing.assert_close([param.full_tensor() for param in sharded.parameters()], list(whole.parameters()))
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available() or os.name == "nt", reason="needs gloo on the loopback interface")
def test_equals_unsharded_training(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)  # so that the processes can import this module
    torch.multiprocessing.spawn(compare_with_one_process, (str(tmp_path / "store"),), nprocs=2)
