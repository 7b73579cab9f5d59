"""The importance-weighting baseline."""

from typing import Any, Literal, override

import torch
from torch import Tensor

from robustops.losses.accumulation import (
    Labels,
    Ranks,
    SplitStep,
    count_rows,
    reduce_in_step,
    sum_of_class_weights,
)
from robustops.losses.criterion import Criterion, Loss
from robustops.losses.cross_entropy import ReducedLoss
from robustops.losses.row_functions import class_weights_of
from robustops.ops import Elements, Operands, Rows, Total
from robustops.ops.checks import check_ids, check_tensor
from robustops.ops.cross_entropy import check_reduction, reduce_rows
from robustops.ops.elements import expanded
from robustops.ops.group_reduce import group_reduce
from robustops.ops.heads import check_trained
from robustops.ops.rows import as_chain, check_class_vector
from robustops.ops.step import run_step
from robustops.support.assertions import checked_ids
from robustops.support.counts import as_counts


class ImportanceWeightedLoss(ReducedLoss):
    """A loss that weights a row of group g by N / (G n_g), so that all groups count alike.

    This is the reweighting baseline of Sagawa et al. (ICLR 2020, arXiv 1911.08731). G counts the
    groups that have examples, so the weights average 1 over the training set. Pair it with plain
    shuffling: a balanced sampler would correct the imbalance a second time.

    Args:
        group_counts: Each group's number of training examples, n_g.
        loss, pos_weight: As in `GroupDROLoss`.
        reduction, weight, ignore_index, label_smoothing, process_group, synchronize: As in
            `CrossEntropyLoss`.

    Example:
        >>> criterion = ImportanceWeightedLoss([90, 10], reduction="none")
        >>> criterion(torch.zeros(2, 2), torch.tensor([0, 0]), torch.tensor([0, 1]))
        tensor([0.3851, 3.4657])
    """

    uses_groups = True
    _constants = ("importance", "pos_weight")
    _settings = (*ReducedLoss._settings, "importance")

    def __init__(
        self,
        group_counts: Any,
        *,
        loss: Loss = "softmax",
        reduction: str = "mean",
        pos_weight: Any = None,
        weight: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        process_group: Ranks = None,
        synchronize: bool = True,
    ) -> None:
        options = ignore_index, label_smoothing, process_group, synchronize
        super().__init__(loss, reduction, weight, pos_weight, *options)
        counts = as_counts(group_counts, "group_counts")
        self.num_groups = len(counts)
        self.importance = torch.where(counts > 0, counts.sum() / (counts > 0).sum() / counts, 0)

    @property
    @override
    def corrects_imbalance(self) -> Literal["groups"]:
        return "groups"

    @override
    def _reduce(
        self, batch: Operands, reduction: str | None, split: SplitStep | None, overwrite: bool
    ) -> Tensor:
        if split is not None:
            self._current_split(reduction=reduction)
        check_reduction(reduction := reduction or self.reduction)
        if reduction == "none":
            return self._weighted_rows(batch, overwrite)
        if split is not None and reduction == "mean":
            return reduce_in_step(batch, reduction, split, overwrite)
        divisor = _weighted_divisor(batch) if reduction == "mean" else None
        head = Total(reduction == "mean" and divisor is None, self.importance)
        loss: Tensor = run_step(batch, head, overwrite)
        if divisor is not None:
            return loss / divisor.to(loss.dtype)
        return loss if split is None else loss * split.ranks

    @override
    def _rescaled(
        self, batch: Elements, target: Tensor, reduction: str | None, split: SplitStep | None
    ) -> Elements:
        weight, is_mean = class_weights_of(self.loss), (reduction or self.reduction) == "mean"
        if weight is None or not is_mean or split is not None or target.is_floating_point():
            return batch
        assert batch.mask is not None
        scale = batch.mask.sum() / sum_of_class_weights(target, batch.mask, weight)
        return batch._replace(input=batch.input * scale.to(batch.input.dtype))

    def _weighted_rows(self, batch: Operands, overwrite: bool) -> Tensor:
        losses = reduce_rows(batch._replace(group=None, num_groups=0), "none", overwrite)
        group = check_ids(check_tensor(batch.group, "group", losses.device), "group")
        counted = torch.ones_like(losses, dtype=torch.bool)
        if not isinstance(batch, Rows) and batch.mask is not None:
            counted = expanded(batch.mask != 0, losses.shape)
        if (
            batch.target is not None
            and self.loss != "squared"
            and batch.target.numel() == losses.numel()
        ):
            counted = counted & (batch.target.long() != batch.ignore_index).view_as(losses)
        ids = checked_ids(expanded(group, losses.shape), counted, self.num_groups, "group")
        check_trained(
            group_reduce(counted, ids, self.num_groups, mask=counted).count, self.importance
        )
        return losses * self.importance[ids].to(losses.dtype)

    @override
    def _counted_weight(self) -> None:
        """The kernels count rows by group, so `_begin_split` sums any class weights itself."""

    @override
    def _begin_split(
        self, targets: Labels | None, groups: Labels | None, masks: Labels | None
    ) -> SplitStep:
        targets, masks = (x if x is None else as_chain(x) for x in (targets, masks))
        split = Criterion._begin_split(self, targets, groups, masks)
        check_trained(split.counts, self.importance)
        divisor = split.counts.sum()
        weight = self.weight if self._counts_weights() else class_weights_of(self.loss)
        if weight is not None:
            weighted = count_rows(targets, None, masks, 1, self._reading(), weight.detach())
            divisor = split.add_ranks(weighted.counts)
        split.weigh(self.importance * split.counts / divisor)
        return split


def _weighted_divisor(batch: Operands) -> Tensor | None:
    """The sum of the rows' class weights, if torch's mean would divide by that."""
    if not (isinstance(batch, Rows) and batch.counts_weights):
        return None
    if check_tensor(batch.target, "target").is_floating_point():
        return None
    shape = check_tensor(batch.input, "input").shape
    weight = check_class_vector(batch.weight, "weight", shape[min(1, len(shape) - 1)], batch.input)
    return sum_of_class_weights(batch.target, batch.target.long() != batch.ignore_index, weight)
