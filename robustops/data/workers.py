"""Lets persistent DataLoader workers draw the same numbers whether or not a run has resumed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from robustops.data.loaders import has_rows_by_index, indices_of, seed_everything, with_indices


def can_keep_workers(loader: Iterable[Any]) -> bool:
    """Only new workers see a dataset's `set_epoch`, rerun `worker_init_fn` or reseed a stream."""
    if not (has_rows_by_index(loader) and loader.persistent_workers):
        return False
    return loader.worker_init_fn is None and not hasattr(loader.dataset, "set_epoch")


def with_reseeded_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Left alone, the workers' generators would depend on every earlier epoch."""
    indices = _SeededIndices(indices_of(loader), loader.generator)
    # The loader draws a seed only when its workers start, which must not move the run's generator.
    return with_indices(loader, indices, persistent_workers=True, generator=torch.Generator())


@dataclass
class _SeededIndices:
    indices: Any
    generator: torch.Generator | None

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator["_SeededIndex"]:
        # The draw that starting new workers makes, so that the shuffle after it is the same.
        seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.generator)
        for number, index in enumerate(self.indices, int(seed)):
            yield _SeededIndex(index, number)


@dataclass
class _SeededIndex:
    """Unpickles as the bare index, and so seeds the worker just before it reads that batch."""

    index: Any
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.index, self.seed)


def _arrive(index: Any, seed: int) -> Any:
    seed_everything(seed)
    return index
