"""Runs the Python in the README and the manual, each page in a process and a folder of its own.

A block that goes on from the reader's own program finds that program's names in `STAND_INS`. The pages need
transformers, accelerate and peft.
"""

import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

import torch  # noqa: F401  # once, before the forks

CHECKOUT = Path(__file__).resolve().parent.parent

MODEL = """
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
class Model(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1), torch.nn.Flatten(0))
model, batch = Model().to(device), torch.randn(4, 8, device=device)
optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler(device)
loss, grads, path = model(batch).sum(), [batch], "checkpoint.pt"
batches, loader, criterion = [batch], [(batch, batch[:, 0])], torch.nn.MSELoss()
"""
GROUP = """
import torch.distributed
torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
"""
STAND_INS = {
    "README.md": MODEL,
    "distributed.md": MODEL + GROUP + "ranks, place = [0], 0",
    "mixed-precision.md": MODEL,
    "optimizers.md": MODEL + "backbone = Model().to(device).requires_grad_(False)",
    "normalization.md": """
import torch
input, residual, (weight, bias), normalized_shape = torch.randn(4, 8), torch.randn(4, 8), torch.randn(2, 8), (8,)
""",
    "sharded-optimizers.md": MODEL
    + """
import functools, torch.distributed as dist
dist.init_process_group = functools.partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
loss = sum(parameter.sum() for parameter in model.parameters())
""",
    "model-parallelism.md": GROUP
    + f"""
import functools, sys
sys.path.insert(0, {str(CHECKOUT / "examples")!r})
from apex.transformer import parallel_state, tensor_parallel
from parallel_gpt import Config, ParallelGPT, forward_step
parallel_state.initialize_model_parallel(1, 1)
tensor_parallel.model_parallel_cuda_manual_seed(0)
provider, sequence, width = functools.partial(ParallelGPT, config=Config()), Config().context, Config().width
rank, D, P, global_batch_size, micro_batch_size = 0, 1, 1, 4, 2
tokens = torch.randint(256, (4, sequence + 1), device="cuda" if torch.cuda.is_available() else "cpu")
""",
}


def blocks_of(page: Path) -> list[str]:
    """Each is padded, so that a traceback gives the page's own line."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def run(page: Path, folder: str) -> None:
    os.chdir(folder)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    names = {"__name__": "manual"}
    exec(STAND_INS.get(page.name, ""), names)
    for block in blocks_of(page):
        exec(compile(block, page, "exec"), names)


def main() -> int:
    failed = []
    for page in filter(blocks_of, [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*/*.md"))]):
        print(page.name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            process = multiprocessing.get_context("fork").Process(target=run, args=(page, folder))
            process.start()
            process.join()
        if process.exitcode:
            failed.append(page.name)
    print(f"failed: {', '.join(failed)}" if failed else "every page ran")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
