"""Cross-entropy as a module, and the base of the losses that reduce as torch's do."""

from typing import Any, override

from torch import Tensor

from robustops.losses.accumulation import Labels, Ranks, SplitStep, reduce_in_step
from robustops.losses.criterion import Loss
from robustops.losses.fused import FusedCriterion
from robustops.ops import Operands
from robustops.ops.cross_entropy import check_reduction


class ReducedLoss(FusedCriterion):
    """A loss with a `reduction`. Outside `accumulate` each rank reduces its own rows."""

    _constants: tuple[str, ...] = ("pos_weight",)
    _settings: tuple[str, ...] = ("reduction", "pos_weight")

    def __init__(
        self,
        loss: Loss,
        reduction: str,
        weight: Any,
        pos_weight: Any,
        ignore_index: int,
        label_smoothing: float,
        process_group: Ranks,
        synchronize: bool,
    ) -> None:
        check_reduction(reduction)
        super().__init__(
            loss, weight, pos_weight, ignore_index, label_smoothing, process_group, synchronize
        )
        self.reduction = reduction

    @override
    def _reduce(
        self, batch: Operands, reduction: str | None, split: SplitStep | None, overwrite: bool
    ) -> Tensor:
        if split is not None:
            self._current_split(reduction=reduction)
        return reduce_in_step(batch, reduction or self.reduction, split, overwrite)

    @override
    def _counts_weights(self) -> bool:
        return self.loss == "softmax"

    @override
    def _begin_split(
        self, targets: Labels | None, groups: Labels | None, masks: Labels | None
    ) -> SplitStep:
        return super()._begin_split(targets, None, masks)

    @override
    def _end_split(self, split: SplitStep) -> None:
        if self.reduction == "mean":
            split.check_seen_here(is_weighted=self._counted_weight() is not None)


class CrossEntropyLoss(ReducedLoss):
    """`torch.nn.CrossEntropyLoss`, fused. A call also takes the options of `cross_entropy`.

    Args:
        weight, size_average, ignore_index, reduce, reduction, label_smoothing: As in torch.
        process_group: The ranks that share a step inside `accumulate`; all of them by default.
        synchronize: False keeps each rank's step its own.

    Example:
        >>> CrossEntropyLoss()(torch.zeros(8, 4), torch.zeros(8, dtype=torch.long))
        tensor(1.3863)
    """

    _allows_one_class = True

    def __init__(
        self,
        weight: Any = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        process_group: Ranks = None,
        synchronize: bool = True,
    ) -> None:
        if size_average is not None or reduce is not None:
            reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
        options = ignore_index, label_smoothing, process_group, synchronize
        super().__init__("softmax", reduction, weight, None, *options)
