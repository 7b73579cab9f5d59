"""What every criterion shares: its settings, and the `accumulate` context."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, override

import torch
import torch.distributed as dist
from torch import Tensor

from robustops.losses.accumulation import Labels, SplitStep, count_rows
from robustops.losses.row_functions import Function
from robustops.losses.state import StateModule
from robustops.ops.rows import check_label_smoothing
from robustops.support.process_groups import ProcessGroupAttribute
from robustops.support.torch_private import is_registered

type Loss = Literal["softmax", "sigmoid", "squared"] | Function

_HAS_DISTRIBUTED = dist.is_available()


class Criterion(StateModule):
    """The base class of all the losses here.

    A subclass that writes its own `forward` must return the mean over its rows. `Trainer` and
    `robustops.accumulate` then split its steps as they do those of any other function.

    Attributes:
        loss: What a row's loss is: "softmax", "sigmoid", "squared", or a function.
        uses_groups: Whether a call takes the rows' groups.
        corrects_imbalance: "classes" or "groups" if it makes up for their unequal sizes, which a
            balanced sampler would do a second time.
    """

    uses_groups = False
    num_groups = 1
    process_group = ProcessGroupAttribute()
    # The attributes that `settings` reports.
    _settings: tuple[str, ...] = ()

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        process_group: Any = None,
        synchronize: bool = True,
    ) -> None:
        super().__init__()
        check_label_smoothing(label_smoothing)
        self.loss: Any = "softmax"
        self.weight = self._keep_vector(weight, "weight")
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.process_group = process_group
        self.synchronize = synchronize
        self._split: SplitStep | None = None

    @property
    def corrects_imbalance(self) -> Literal["classes", "groups"] | None:
        return None

    def settings(self) -> dict[str, Any]:
        """What the criterion was built with, as plain values and tensors. Its state is not here."""
        names = ("loss", "weight", "ignore_index", "label_smoothing", *self._settings)
        values = {name.lstrip("_"): getattr(self, name) for name in names}
        if callable(self.loss):
            values["loss"] = "a function"
        # What is being learned changes from step to step, as state does.
        return {
            name: value
            for name, value in values.items()
            if not (isinstance(value, Tensor) and value.requires_grad)
        }

    @contextmanager
    def accumulate(
        self, targets: Labels | None, groups: Labels | None = None, *, masks: Labels | None = None
    ) -> Iterator[None]:
        """Make the calls inside one step, exactly as if the micro-batches and ranks were one batch.

        Each call returns its share of the step's loss: call `backward` on it undivided. State
        moves once, on a clean exit, so a group criterion acts as with `lagged=True`.

        Args:
            targets: The targets of each micro-batch. Under a softmax, a floating-point target with
                more than one dimension is read as soft scores, with its classes in dimension 1.
            groups: The group ids of each micro-batch, for a group criterion.
            masks: The mask of each micro-batch. For `reduce` they take the place of `targets`.
        """
        if self._split is not None:
            raise RuntimeError("accumulate() cannot be nested")
        if not self.splits_its_steps:
            raise TypeError(
                f"{type(self).__name__} computes its own loss, so it cannot share one out; use "
                "`with robustops.accumulate(criterion, targets, groups) as share`"
            )
        if self.uses_groups and groups is None:
            raise ValueError(f"{type(self).__name__}.accumulate() needs the groups")
        split = self._split = self._begin_split(targets, groups, masks)
        try:
            yield
        finally:
            self._split = None
        self._end_split(split)

    @property
    def splits_its_steps(self) -> bool:
        """Whether `accumulate` works, as it does for every criterion built on our losses."""
        return type(self)._end_split is not Criterion._end_split

    def _begin_split(
        self, targets: Labels | None, groups: Labels | None, masks: Labels | None
    ) -> SplitStep:
        declared = count_rows(
            targets, groups, masks, self.num_groups, self._reading(), self._counted_weight()
        )
        self._follow(declared.counts)
        is_training = self._is_training()
        ranks = self._ranks(is_training)
        return SplitStep(declared, is_training, ranks, self.process_group if ranks > 1 else None)

    def _end_split(self, split: SplitStep) -> None:
        """Check that the declared rows were seen, and move any state."""

    def _reading(self) -> tuple[Loss, int]:
        """The loss and the `ignore_index` by which `accumulate` finds the rows in a target."""
        return self.loss, self.ignore_index

    def _current_split(self, **overrides: Any) -> SplitStep | None:
        """The step that this call is part of, which must not change what was counted."""
        split = self._split
        # A validation pass in the middle of a step is no part of it.
        if split is None or split.is_training != self._is_training():
            return None
        for name, value in overrides.items():
            if value is not None and (name == "weight" or value != getattr(self, name)):
                raise ValueError(
                    f"accumulate() has counted the rows already, so give {name} to the "
                    "criterion's constructor and not to the call"
                )
        return split

    def _counted_weight(self) -> Tensor | None:
        """The class weights, if a mean divides by their sum and not by the number of rows."""
        return None

    def _is_training(self) -> bool:
        return self.training and torch.is_grad_enabled()

    def _ranks(self, is_training: bool) -> int:
        if is_training and self.synchronize and _HAS_DISTRIBUTED and dist.is_initialized():
            return dist.get_world_size(self.process_group)
        return 1

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.2.0 knew one loss. A copy is in no accumulate().
        earlier = {} if is_registered("loss", state) else {"loss": "softmax"}
        super().__setstate__({**earlier, **state, "_split": None})
