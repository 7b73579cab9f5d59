"""Reads a user's DataLoader, and makes altered copies of it."""

import copy
import random
from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from robustops.support.torch_private import IDLE_LOADER


def sampler_of(loader: object) -> Any:
    """The sampler of a loader's rows, also where it is inside a batch sampler; or None."""
    sampler = getattr(loader, _index_source(loader), None)
    return getattr(sampler, "sampler", sampler)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # a DataLoader has __len__ even when its dataset has none
        return None


def has_rows_by_index(loader: object) -> TypeGuard[DataLoader[Any]]:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def indices_of(loader: DataLoader[Any]) -> Any:
    """What gives the loader the indices of each batch."""
    return getattr(loader, _index_source(loader))


def with_indices(loader: DataLoader[Any], indices: Any, **attributes: object) -> DataLoader[Any]:
    # Persistent workers that have started would go on reading the old indices.
    return _altered(loader, **{_index_source(loader): indices}, **IDLE_LOADER, **attributes)


def for_one_batch(loader: DataLoader[Any], rows: list[Any]) -> DataLoader[Any]:
    """A loader of these rows alone, which leaves the original's generator and workers be."""
    workers = min(loader.num_workers, 1)
    return with_indices(
        loader, [rows], num_workers=workers, persistent_workers=False, generator=None
    )


def seed_everything(seed: int) -> None:
    """Seed the generators that a dataset draws from."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 1 << 32))


def with_fresh_workers(loader: Iterable[Any]) -> Iterable[Any]:
    """The loader, starting its workers anew for each pass."""
    if isinstance(loader, DataLoader) and loader.persistent_workers:
        return _altered(loader, persistent_workers=False)
    return loader


def without_padding(loader: Iterable[Any]) -> Iterable[Any]:
    """The loader, less the rows that DistributedSampler repeats to even out the ranks."""
    sampler = sampler_of(loader)
    if getattr(type(sampler), "__iter__", None) is not DistributedSampler.__iter__:
        return loader
    length = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    if length >= len(sampler):
        return loader
    rows, name = list(sampler)[:length], _index_source(loader)
    source = getattr(loader, name)
    source = rows if source is sampler else _altered(source, sampler=rows)
    return _altered(with_fresh_workers(loader), **{name: source})


def _index_source(loader: object) -> str:
    return "sampler" if getattr(loader, "batch_sampler", None) is None else "batch_sampler"


def _altered[T](original: T, **attributes: object) -> T:
    altered = copy.copy(original)
    vars(altered).update(attributes)  # DataLoader refuses to have these assigned
    return altered
