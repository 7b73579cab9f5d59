"""Runs a function in real processes on loopback: on NCCL, or on a gloo that is as strict."""

import datetime
import multiprocessing
import os
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

needs_nccl = pytest.mark.skipif(
    not (torch.cuda.is_available() and dist.is_nccl_available()), reason="needs a GPU and NCCL"
)


def share_imports():
    """Ranks and loaders' workers fork from one server, which pays for these imports once."""
    slow = ["pytest", "robustops", "torch._dynamo", "torch.distributed.fsdp"]
    multiprocessing.set_forkserver_preload(slow)


def run_on_ranks(worker, tmp_path, *args, world_size=2, backend="gloo"):
    """Call `worker(rank, *args)` on each rank and return what the ranks returned, on the CPU.

    With `backend="nccl"` each rank has its own GPU as its current device, so there are at most as
    many ranks as GPUs.
    """
    if backend == "nccl":
        world_size = min(world_size, torch.cuda.device_count())
    arguments = worker, tmp_path, world_size, backend, args, dict(os.environ)
    # CUDA may not survive a fork.
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    torch.multiprocessing.start_processes(_run, arguments, world_size, start_method=method)
    return [
        torch.load(tmp_path / f"rank{rank}.pt", map_location="cpu", weights_only=False)
        for rank in range(world_size)
    ]


def _run(rank, worker, folder, world_size, backend, args, environment):
    from tests.support.strict_group import (
        refusing_what_nccl_refuses,  # slow, and only a rank needs it
    )

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.clear()  # the server's is that of the first test to need it
    os.environ.update(environment, GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        backend,
        init_method=(folder / "rendezvous").as_uri(),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(minutes=5),
        device_id=torch.device("cuda", rank) if backend == "nccl" else None,
    )
    with nullcontext() if backend == "nccl" else refusing_what_nccl_refuses():
        result = worker(rank, *args)
    torch.save(result, folder / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
