"""Shares out a loader that would give every rank the same rows."""

import hashlib
import io
import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard, override

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from robustops.data.loaders import (
    for_one_batch,
    has_rows_by_index,
    indices_of,
    length_of,
    sampler_of,
    seed_everything,
    with_indices,
)
from robustops.support import ranks
from robustops.support.randomness import RandomState

# Rank 0 sends its order in pieces, since a sampler may be huge or endless.
_BATCHES_PER_MESSAGE = 1024
_ROWS_COMPARED = 8

SHARD_ADVICE = "give each rank its own rows, with DistributedSampler or BalancedSampler"


def is_same_on_all_ranks(value: object) -> bool:
    digests = ranks.from_all_ranks(_digest(value))
    return None not in digests and len(set(digests)) == 1


def draws_same_rows(loader: Iterable[Any]) -> bool:
    """Whether every rank's DataLoader begins with the same rows. It advances the sampler."""
    first = list(itertools.islice(indices_of(loader), 4)) if has_rows_by_index(loader) else None
    return is_same_on_all_ranks(first) and _is_same_dataset(loader, first)


def with_split_batches(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Each rank gets a part of each batch, so the run and its schedules stay one process's."""
    return with_indices(loader, _SplitBatches(indices_of(loader)))


def with_own_batches(loader: Iterable[Any]) -> Iterable[Any]:
    """A validation loader that gives this rank its share, if all ranks would read every row."""
    batches = None
    if has_rows_by_index(loader) and type(source := indices_of(loader)) is BatchSampler:
        sampler, size = sampler_of(loader), length_of(loader.dataset)
        is_permutation = type(sampler) is RandomSampler and not sampler.replacement
        if (type(sampler) is SequentialSampler or is_permutation) and len(sampler) == size:
            batches = list(BatchSampler(range(len(sampler)), source.batch_size, source.drop_last))
    if is_same_on_all_ranks(batches) and batches and _is_same_dataset(loader, batches):
        return with_indices(loader, batches[ranks.rank() :: ranks.world_size()])
    return loader


class _SplitBatches:
    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[Any]]:
        rank, world_size = ranks.rank(), ranks.world_size()
        # BatchNorm needs two rows on each rank.
        for batch in _with_last_filled(self._in_rank_0s_order(), 2 * world_size):
            if len(batch) < world_size:
                raise ValueError(
                    f"every rank's train_loader draws the same rows, and a batch of {len(batch)} "
                    f"cannot be split over {world_size} ranks; {SHARD_ADVICE}"
                )
            yield batch[rank::world_size]

    def _in_rank_0s_order(self) -> Iterator[list[Any]]:
        """The ranks' generators drift apart as soon as their dropout draws unequal amounts."""
        batches = (b.tolist() if hasattr(b, "tolist") else list(b) for b in self._batches)
        while True:
            own = list(itertools.islice(batches, _BATCHES_PER_MESSAGE))
            if not (piece := ranks.from_all_ranks(own if ranks.rank() == 0 else [])[0]):
                return
            yield from piece


def _with_last_filled(batches: Iterator[list[Any]], size: int) -> Iterator[list[Any]]:
    """A last batch below `size` takes rows from the one before it."""
    held = list(itertools.islice(batches, 2))
    for batch in batches:
        yield held.pop(0)
        held.append(batch)
    if len(held) == 2 and len(held[1]) < size:
        rows = held[0] + held[1]
        cut = max(len(rows) - size, (len(rows) + 1) // 2)
        held = [rows[:cut], rows[cut:]]
    yield from held


def _is_same_dataset(loader: object, batches: list[Any] | None) -> TypeGuard[DataLoader[Any]]:
    """Ranks that each hold their own part of the data draw the same indices too."""
    if not (batches and has_rows_by_index(loader)):
        return False
    if not isinstance(batches[0], Iterable) or isinstance(batches[0], str | tuple):
        return False
    rows = [row for batch in batches for row in batch]
    # Through the loader, since a dataset may be readable only in its workers.
    probe = for_one_batch(loader, rows[:: len(rows) // _ROWS_COMPARED + 1])
    with RandomState().preserved():
        seed_everything(0)
        return is_same_on_all_ranks(list(probe))


class _ValuePickler(pickle.Pickler):
    @override
    def persistent_id(self, value: object) -> str | None:
        """A tensor's own pickle holds its address."""
        if not isinstance(value, Tensor):
            return None
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest()


def _digest(value: object) -> str | None:
    """None for a value that cannot be compared."""
    try:
        _ValuePickler(file := io.BytesIO()).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return None
    return hashlib.sha256(file.getbuffer()).hexdigest()
