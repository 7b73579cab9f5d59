"""What the package asks of torch.distributed; each call also works in one process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor, nn


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def from_all_ranks[T](value: T) -> list[T]:
    """Every rank's picklable value, in rank order."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise on every rank if the block raises on one, so that none is left waiting for it."""
    try:
        yield
    except Exception as error:
        from_all_ranks(error)
        raise
    for failure in from_all_ranks(None):
        if failure is not None:
            raise failure


def summed(values: Tensor, model: nn.Module, group: "dist.ProcessGroup | None") -> Tensor:
    """The sum over ranks of a CPU tensor, sent through a device that the group serves."""
    served = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    devices = (tensor.device for tensor in model.parameters() if tensor.device.type in served)
    total = values.to("cpu" if "cpu" in served else next(devices, served[0]), copy=True)
    dist.all_reduce(total, group=group)
    return total.cpu()
