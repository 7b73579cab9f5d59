"""Models under DDP and FSDP2."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from robustops.support import ranks
from robustops.support.modules import PARALLEL_WRAPPERS, fsdp_modules, uncompiled
from robustops.support.shards import is_sharded


def sync_gradients(enabled: bool, *models: nn.Module) -> AbstractContextManager[None]:
    """Around a forward and backward pass, let DDP reduce the gradients only if `enabled`.

    Args:
        enabled: True for a step's last micro-batch.
        models: Those that are not under DDP pass through. FSDP reduces after every micro-batch,
            which keeps its gradients sharded.

    Returns:
        The context manager to run both passes in.

    >>> model, batches = nn.Linear(2, 1), torch.ones(3, 4, 2)
    >>> for number, batch in enumerate(batches, 1):
    ...     with sync_gradients(number == len(batches), model):
    ...         model(batch).sum().backward()
    >>> model.bias.grad
    tensor([12.])
    """
    return nullcontext() if enabled else _no_sync(models)


@contextmanager
def _no_sync(models: Sequence[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for replica in map(_replica, models):
            if replica is not None:
                stack.enter_context(replica.no_sync())
        yield


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside the wrappers of `torch.compile`, DDP and `DataParallel`."""
    inner = model.module if isinstance(model, PARALLEL_WRAPPERS) else uncompiled(model)
    return model if inner is model else unwrap(inner)


def share_buffers(model: nn.Module) -> None:
    """Give every DDP replica rank 0's buffers, as its next forward would."""
    if (replica := _replica(model)) is None or not replica.broadcast_buffers:
        return
    for name, buffer in replica.module.named_buffers():
        if name not in replica.parameters_to_ignore:
            dense = buffer.detach().contiguous()  # NCCL refuses any other
            dist.broadcast(dense, group=replica.process_group, group_src=0)
            if not buffer.is_contiguous():
                buffer.detach().copy_(dense)


def is_replicated(model: nn.Module) -> bool:
    return _replica(model) is not None


def has_shards(model: nn.Module) -> bool:
    return bool(fsdp_modules(model)) or any(map(is_sharded, model.parameters()))


def reshard(model: nn.Module) -> None:
    """FSDP keeps gathered weights after a forward with no backward, and would use them again."""
    for module in fsdp_modules(model):
        module.reshard()


def is_trainable(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def device_of(model: nn.Module) -> torch.device:
    tensor = next(model.parameters(), next(model.buffers(), None))
    return torch.device("cpu") if tensor is None else tensor.device


def choose_device(model: nn.Module, device: torch.device | str | None) -> torch.device:
    """The device to train on. Under `torchrun` this also joins the process group."""
    if device is None:
        device = device_of(model)
        if device.type == "cpu" and torch.cuda.is_available() and not _is_parallel(model):
            device = "cuda"
    device = torch.device(device)
    if device.type == "cuda":
        if device.index is None:
            index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
            device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device))
        atexit.register(_leave_process_group)
    return device


def parallelize(model: nn.Module, device: torch.device) -> nn.Module:
    """The model on `device`, and under DDP if ranks would otherwise train it apart."""
    if _is_parallel(model):
        return model
    model.to(device)
    if ranks.world_size() > 1 and is_trainable(model):
        return DistributedDataParallel(model)
    return model


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _is_parallel(model: nn.Module) -> bool:
    return is_replicated(model) or has_shards(model)


def _replica(model: nn.Module) -> DistributedDataParallel | None:
    model = uncompiled(model)
    return model if isinstance(model, DistributedDataParallel) else None
