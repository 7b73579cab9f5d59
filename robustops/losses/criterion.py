"""What every criterion shares, and all that a user's own needs: settings and split steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, override

import torch
import torch.distributed as dist
from torch import Tensor

from robustops.losses.accumulation import (
    Labels,
    Ranks,
    Reading,
    SplitStep,
    count_rows,
    reduce_in_step,
)
from robustops.losses.row_functions import (
    Function,
    ignore_index_of,
    losses_of,
    spread_over,
    task_of,
)
from robustops.losses.state import StateModule
from robustops.ops import Elements
from robustops.ops.rows import check_label_smoothing
from robustops.support.process_groups import ProcessGroupAttribute
from robustops.support.torch_private import is_registered

type Loss = Literal["softmax", "sigmoid", "squared"] | Function

_HAS_DISTRIBUTED = dist.is_available()


class Criterion(StateModule):
    """The base class of all the losses here.

    To write your own, override `row_losses`. A call then gives the mean over the rows, and a step
    that `accumulate` or `Trainer` splits over micro-batches and ranks equals the unsplit one. A
    subclass that overrides only `forward` must return the mean over the target's elements, and is
    split as any other function is.

    Args:
        weight: (C,) class weights, which are kept as `self.weight`, on the input's device.
        ignore_index: Rows whose integer target is this do not count.
        label_smoothing: Kept as `self.label_smoothing`.
        process_group: The ranks that share a step; all of them by default.
        synchronize: False keeps each rank's step its own.

    Attributes:
        loss: What a row's loss is: "softmax", "sigmoid", "squared", or a function.
        uses_groups: Whether a call takes the rows' groups.
        corrects_imbalance: "classes" or "groups" if it makes up for their unequal sizes, which a
            balanced sampler would do a second time.

    Example:
        >>> class Absolute(Criterion):
        ...     def row_losses(self, input, target):
        ...         return (input - target).abs()
        >>> Absolute()(torch.tensor([1.0, 4.0]), torch.zeros(2))
        tensor(2.5000)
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
        process_group: Ranks = None,
        synchronize: bool = True,
    ) -> None:
        super().__init__()
        check_label_smoothing(label_smoothing)
        if callable(getattr(type(self), "loss", None)):
            raise TypeError(
                f"{type(self).__name__} has a method `loss`, but that attribute says what a row's "
                "loss is; rename the method"
            )
        self.loss: Loss = self.row_losses if self._has_row_losses() else "softmax"
        self.weight = self._keep_vector(weight, "weight")
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.process_group = process_group
        self.synchronize = synchronize
        self._split: SplitStep | None = None

    def row_losses(self, input: Tensor, target: Tensor) -> Tensor:
        """Override this to give each row's loss, (N, ...), from the output and the target."""
        raise NotImplementedError(f"{type(self).__name__} must override row_losses or forward")

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The mean of `row_losses`, or inside `accumulate` this call's share of the step's."""
        self._follow(input)
        split = self._current_split()
        batch = self._function_batch(self.row_losses, input, target, None, None, None, split)
        return reduce_in_step(batch, "mean", split, False)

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

        Example:
            >>> criterion = robustops.CrossEntropyLoss()
            >>> logits, target = torch.zeros(8, 4), torch.zeros(8, dtype=torch.long)
            >>> with criterion.accumulate(target.split(6)):
            ...     list(map(criterion, logits.split(6), target.split(6)))
            [tensor(1.0397), tensor(0.3466)]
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
        return type(self)._end_split is not Criterion._end_split or self._has_row_losses()

    def _has_row_losses(self) -> bool:
        return type(self).row_losses is not Criterion.row_losses

    def _function_batch(
        self,
        function: Function,
        input: Tensor,
        target: Tensor,
        group: Tensor | None,
        mask: Tensor | None,
        ignore_index: int | None,
        split: SplitStep | None,
    ) -> Elements:
        ignored = self._reading()[1] if ignore_index is None else ignore_index
        losses, mask = losses_of(function, input, target, mask, ignored)
        batch = Elements(losses, group, mask, num_groups=self.num_groups)
        if split is None or split.declared.is_shaped_by_masks or task_of(function) is not None:
            return batch
        return spread_over(batch, target, ignored)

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
        split.check_seen_here()

    def _reading(self) -> Reading:
        if callable(self.loss) and self.ignore_index == -100:
            return self.loss, ignore_index_of(self.loss, -100)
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
