"""A training loader as a stream of optimiser steps that can resume anywhere."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from robustops.data import splitting, workers
from robustops.data.loaders import has_rows_by_index, length_of, sampler_of, with_fresh_workers
from robustops.support import ranks
from robustops.support.randomness import RandomState


class StepStream:
    """Iterates over what is left of an epoch, yielding the micro-batches of one step at a time.

    Neither a shuffle in progress nor the generators in a loader's workers can be saved. So the
    state is the one that the epoch began with, and a resumed epoch reads its used batches again.

    Args:
        needs_own_rows: whether each rank is to train on other rows than the rest.
        needs_equal_steps: whether each step must have as many micro-batches on every rank.
    """

    checkpoint_kind = "StepStream"

    def __init__(
        self,
        loader: Iterable[Any],
        accumulation_steps: int,
        *,
        epoch: int,
        needs_own_rows: bool,
        needs_equal_steps: bool,
    ) -> None:
        self._keeps_workers = workers.can_keep_workers(loader)
        loader = with_fresh_workers(loader)
        self._own: Any = None
        self.epoch = epoch
        self._needs_own_rows, self._needs_equal_steps = needs_own_rows, needs_equal_steps
        self._splits_batches: bool | None = None if needs_own_rows else False
        self._batches_per_epoch = length_of(loader)
        self._loader, self._accumulation_steps = loader, accumulation_steps
        samplers = [getattr(loader, "batch_sampler", None), sampler_of(loader)]
        self._sources = [loader, getattr(loader, "dataset", None), *samplers]
        self._samplers: list[Any] = [each for each in samplers if hasattr(each, "state_dict")]
        generators = [getattr(source, "generator", None) for source in self._sources]
        self._random = RandomState(*(g for g in generators if isinstance(g, torch.Generator)))
        self._steps_taken = 0
        self._epoch_start: dict[str, Any] | None = None
        if len(set(lengths := ranks.from_all_ranks(self._batches_per_epoch))) > 1:
            raise ValueError(
                f"every rank needs the same number of training batches, but they have {lengths}; "
                "shard with BalancedSampler or DistributedSampler"
            )
        is_sure = isinstance(loader, list | tuple) or (has_rows_by_index(loader) and lengths[0])
        self._may_end_apart = len(lengths) > 1 and not all(ranks.from_all_ranks(bool(is_sure)))

    @property
    def epochs_begun(self) -> int:
        return self.epoch + (self._epoch_start is not None)

    @property
    def steps_per_epoch(self) -> float:
        """Infinite if the loader does not say."""
        batches = self._batches_per_epoch
        return math.ceil(batches / self._accumulation_steps) if batches else math.inf

    @property
    def is_at_epoch_end(self) -> bool:
        """Whether an epoch's last step was taken, but the loader has not yet been seen to end."""
        return self._steps_taken == self.steps_per_epoch

    def __iter__(self) -> Iterator[list[Any]]:
        loader = self._own_loader()
        if self._epoch_start is None:
            self._set_epoch()
            self._epoch_start = self._order_state()
            steps = self._steps(loader)
        else:
            with self._random.preserved():
                self._load_order_state(self._epoch_start)
                steps = self._steps(loader)
                replayed = sum(1 for _ in itertools.islice(steps, self._steps_taken))
            if replayed < self._steps_taken:
                raise ValueError(
                    f"train_loader ended after {replayed} steps, "
                    f"but the checkpoint is {self._steps_taken} steps into its epoch"
                )
        for step in self._in_step_with_all_ranks(steps) if self._may_end_apart else steps:
            if self._needs_own_rows:
                self._check_own_rows(step)
            self._steps_taken += 1
            yield step
        if self._steps_taken == 0:
            raise ValueError("train_loader gave no batches")
        self.epoch, self._steps_taken, self._epoch_start = self.epoch + 1, 0, None

    @contextmanager
    def preview(self) -> Iterator[Any]:
        """The loader, to be read with no effect on what the run will draw."""
        state = self._order_state()
        try:
            self._set_epoch()
            yield self._loader
        finally:
            self._load_order_state(state)

    def next_epoch_batches(self) -> Iterator[Any]:
        """The batches of the epoch after the last one that was begun."""
        self.epoch, self._steps_taken, self._epoch_start = self.epochs_begun, 0, None
        self._set_epoch()
        yield from self._own_loader()

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "steps_taken": self._steps_taken,
            "epoch_start": self._epoch_start,
            "now": self._order_state(),
            "splits_batches": self._splits_batches,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_order_state(state["now"])
        self.epoch, self._steps_taken = state["epoch"], state["steps_taken"]
        self._epoch_start = state["epoch_start"]
        self._splits_batches, self._own = state.get("splits_batches", self._splits_batches), None

    def _own_loader(self) -> Any:
        """The loader as this rank reads it. The first call is a collective."""
        if self._splits_batches is None:
            with self.preview() as loader:
                self._splits_batches = splitting.draws_same_rows(loader)
        if self._own is None:
            self._own = self._loader
            if self._splits_batches:
                self._own = splitting.with_split_batches(self._own)
            if self._keeps_workers:
                self._own = workers.with_reseeded_workers(self._own)
        return self._own

    def _steps(self, loader: Iterable[Any]) -> Iterator[list[Any]]:
        batches = iter(loader)
        while step := list(itertools.islice(batches, self._accumulation_steps)):
            yield step

    def _check_own_rows(self, first_step: list[Any]) -> None:
        self._needs_own_rows = False
        if not self._splits_batches and splitting.is_same_on_all_ranks(first_step):
            raise ValueError(
                "every rank's train_loader gives the same batches, and only a DataLoader that "
                f"batches rows by index can be split; {splitting.SHARD_ADVICE}, or in a stream "
                "by torch.distributed.get_rank()"
            )

    def _in_step_with_all_ranks(self, steps: Iterator[list[Any]]) -> Iterator[list[Any]]:
        """Raise on all ranks where one would leave the rest waiting in a collective."""
        # Counts that went through the GPU would make each step wait for it.
        group: Any = dist.new_group(backend="gloo")
        try:
            for step in itertools.chain(steps, [[]]):
                sizes = torch.zeros(ranks.world_size(), dtype=torch.int64, device="cpu")
                sizes[ranks.rank()] = len(step) if self._needs_equal_steps else bool(step)
                dist.all_reduce(sizes, group=group)
                if sizes.min() < sizes.max():
                    raise ValueError(
                        f"train_loader ended on rank {int(sizes.argmin())} before it did on rank "
                        f"{int(sizes.argmax())}, after {self._steps_taken} steps of the epoch; "
                        "give every rank the same number of batches, or stop earlier with steps="
                    )
                if step:
                    yield step
        finally:
            if dist.is_initialized():
                dist.destroy_process_group(group)

    def _set_epoch(self) -> None:
        source: Any
        for source in self._sources:
            if hasattr(source, "set_epoch"):
                source.set_epoch(self.epoch)

    def _order_state(self) -> dict[str, Any]:
        samplers = [copy.deepcopy(sampler.state_dict()) for sampler in self._samplers]
        return {"random": self._random.state_dict(), "samplers": samplers}

    def _load_order_state(self, state: dict[str, Any]) -> None:
        self._set_epoch()
        self._random.load_state_dict(state["random"])
        for sampler, saved in zip(self._samplers, state["samplers"], strict=True):
            sampler.load_state_dict(copy.deepcopy(saved))
