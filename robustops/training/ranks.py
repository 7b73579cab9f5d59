"""What the training code asks of torch.distributed; each call also works in one process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from robustops.averaging.ranks import is_distributed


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
