"""Group- and class-balanced sampling."""

import copy
import os
import zlib
from collections.abc import Iterator
from typing import Any, Self, override

import numpy as np
from torch.utils.data import DistributedSampler

from robustops.data.groups import factorize
from robustops.support import ranks

# Draws are made in blocks with a seed each, so an epoch takes no memory and starts anywhere.
_BLOCK = 1 << 16


# Lightning and others shard any sampler again unless it is a DistributedSampler.
class BalancedSampler(DistributedSampler[int]):
    """Draws rows with replacement so that every group, or class, is equally likely.

    A row of group g is drawn with probability 1 / (G n_g), G counting the groups that have rows
    (Sagawa et al., ICLR 2020, arXiv 1911.08731). Each pass is a new epoch with new draws. Under
    `torch.distributed` the ranks take the draws in turn, so together they see what one process
    would. The draws depend on `seed` and the epoch alone.

    Args:
        ids: the group id or class label of each row, as any column that `make_groups` takes.
        num_samples: draws per epoch over all ranks, rounded up to give each rank as many.
            The number of rows by default.
        seed: the same on every rank.
        rank, world_size: where they differ from those of the default process group.

    >>> sampler = BalancedSampler([0] * 99 + [1], num_samples=1000)
    >>> 450 < list(sampler).count(99) < 550
    True
    """

    def __init__(
        self,
        ids: Any,
        num_samples: int | None = None,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        _, codes = factorize(ids, "ids")
        if len(codes) == 0:
            raise ValueError("ids is empty, so there is no row to draw")
        if num_samples is not None and num_samples < 1:
            raise ValueError(f"num_samples must be at least 1, got {num_samples}")
        if seed < 0:
            raise ValueError(f"seed must not be negative, got {seed}")
        self._given_shard = None
        if rank is not None or world_size is not None:
            if rank is None or world_size is None or not 0 <= rank < world_size:
                raise ValueError(f"expected 0 <= rank < world_size, got {rank} and {world_size}")
            self._given_shard = rank, world_size
        self.num_samples = len(codes) if num_samples is None else int(num_samples)
        self.seed = int(seed)
        # A stable argsort by group, several times faster as a plain sort.
        self._rows = np.sort(codes * len(codes) + np.arange(len(codes))) % len(codes)
        self._counts = np.bincount(codes)
        self._starts = self._counts.cumsum() - self._counts
        self._checksum = zlib.crc32(codes.astype("<i8", copy=False).data)
        self.epoch = 0
        self._position = 0
        self._started = False

    @override
    def __len__(self) -> int:
        return -(-self.num_samples // self._shard()[1])

    @override
    def __iter__(self) -> Iterator[int]:
        if self._started:
            self.set_epoch(self.epoch + 1)
        self._started = True
        rank, world_size = self._shard()
        epoch, position, length = self.epoch, self._position, len(self)
        while position < length:
            block, offset = divmod(position * world_size + rank, _BLOCK)
            for row in self._draw(epoch, block)[offset::world_size][: length - position].tolist():
                self._position = position = position + 1
                yield row

    @override
    def set_epoch(self, epoch: int, position: int | None = None) -> None:
        """Choose the next pass's `epoch`, and the `position` in this rank's draws where it starts.

        Without `position` the pass is whole, unless a state of that epoch was just loaded.
        """
        if position is None:
            position = self._position if epoch == self.epoch and not self._started else 0
        if epoch < 0 or not 0 <= position <= len(self):
            raise ValueError(
                f"expected epoch >= 0 and 0 <= position <= {len(self)}, got {epoch} and {position}"
            )
        self.epoch, self._position, self._started = epoch, position, False

    def unsharded(self) -> Self:
        """A copy that yields the draws of all ranks, for a framework that shards it itself."""
        whole = copy.copy(self)
        whole._given_shard = 0, 1
        whole._position = min(self._position * self._shard()[1], self.num_samples)
        return whole

    def state_dict(self) -> dict[str, Any]:
        """The place of the next draw. DataLoader workers draw ahead of the batches in use."""
        finished, position = divmod(self._position, len(self))
        return {"epoch": self.epoch + finished, "position": position, **self._settings()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume at the `state` of a sampler that had the same ids and settings."""
        for name, value in self._settings().items():
            if state.get(name) != value:
                raise ValueError(
                    f"the sampler's {name} is {value}, but was {state.get(name)} when saved"
                )
        self.set_epoch(state["epoch"], state["position"])

    def _settings(self) -> dict[str, int]:
        return {
            "seed": self.seed,
            "num_samples": self.num_samples,
            "world_size": self._shard()[1],
            "checksum of ids": self._checksum,
        }

    def _shard(self) -> tuple[int, int]:
        if self._given_shard is not None:
            return self._given_shard
        if not ranks.is_distributed() and "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            # A schedule is built from the loader's length before Trainer joins torchrun's group.
            return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return ranks.rank(), ranks.world_size()

    def _draw(self, epoch: int, block: int) -> np.ndarray:
        # A group, then a row of it, in integers: float32 weights fail past 2^24 rows.
        random = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(epoch, block)))
        groups = random.integers(len(self._counts), size=_BLOCK)
        places = self._starts[groups] + random.integers(self._counts[groups])
        rows: np.ndarray = self._rows[places]
        return rows
