"""Trains a small GPT with tensor, pipeline and data parallelism, on GPUs or CPUs.

    torchrun --standalone --nproc-per-node 4 examples/train_model_parallel.py --tensor 2 --pipeline 2

Processes that neither size uses become data-parallel replicas. Every layout prints the same losses, but for rounding.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import corpus
from apex.optimizers import FusedAdam
from apex.transformer import parallel_state, tensor_parallel
from apex.transformer.pipeline_parallel import build_model, get_forward_backward_func, utils
from byte_gpt import as_tokens, random_windows
from parallel_gpt import Config, ParallelGPT, finish_gradients, forward_step


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tensor", type=int, default=1, help="ranks that share each layer")
    parser.add_argument("--pipeline", type=int, default=1, help="stages")
    parser.add_argument("--chunks", type=int, help="interleave this many chunks of layers on each stage")
    parser.add_argument("--sequence-parallel", action="store_true", help="cut the sequence among the tensor ranks too")
    parser.add_argument("--checkpoint", action="store_true", help="recompute each block in backward")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=16, help="windows per step, over all replicas")
    parser.add_argument("--microbatch", type=int, default=2)
    parser.add_argument("--corpus", type=Path, help="a text file; by default, Python's docstrings")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this program with torchrun, as --help shows")
    return options


def join_processes() -> torch.device:
    """NCCL needs a GPU for each process. gloo runs on CPUs, and lets processes share a GPU."""
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group(
        "nccl" if dist.is_nccl_available() and gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    )
    return torch.device("cuda" if gpus else "cpu")


def train(options: argparse.Namespace, text: bytes, device: torch.device) -> None:
    parallel_state.initialize_model_parallel(options.tensor, options.pipeline, options.chunks)
    replica, replicas = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    utils.setup_microbatch_calculator(dist.get_rank(), None, options.batch, options.microbatch, replicas)
    tensor_parallel.model_parallel_cuda_manual_seed(0)

    config = Config(sequence_parallel=options.sequence_parallel, checkpoint=options.checkpoint)
    model = build_model(ParallelGPT, True, options.chunks, config=config)
    optimizer = FusedAdam([parameter for chunk in model for parameter in chunk.parameters()], lr=2e-3)
    forward_backward = get_forward_backward_func(options.chunks, options.pipeline)
    tokens, generator = as_tokens(text), torch.Generator().manual_seed(0)

    for step in range(1, options.steps + 1):
        windows = random_windows(tokens, options.batch, config.context, generator).chunk(replicas)[replica]
        losses = forward_backward(
            forward_step,
            [windows.to(device)],
            model,
            forward_only=False,
            tensor_shape=(config.context, options.microbatch, config.width),
            sequence_parallel_enabled=config.sequence_parallel,
        )
        finish_gradients(utils.unwrap_model(model))
        optimizer.step()
        optimizer.zero_grad()
        if losses and (step == 1 or step % 10 == 0):  # only the last stage has losses
            loss = utils.average_losses_across_data_parallel_group(losses).mean()
            if dist.get_rank() == dist.get_world_size() - 1:
                print(f"step {step}: loss {loss.item():.4f}", flush=True)


def main() -> None:
    options = parse_options()
    try:
        text = corpus.load(options.corpus)
    except corpus.CorpusError as error:
        sys.exit(f"error: {error}")
    train(options, text, join_processes())
    dist.barrier()  # no process leaves while another still talks to it
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
