"""The importance-weighting baseline."""

from typing import Any

import torch
from torch import Tensor

from robustops.kernels.reference.ids import checked_ids, require
from robustops.losses.counts import as_counts
from robustops.losses.cross_entropy import CrossEntropyLoss, scale_rows
from robustops.ops.checks import check_ids, check_per_row, check_tensor


class ImportanceWeightedLoss(CrossEntropyLoss):
    """Cross-entropy that weights a row of group g by N / (G n_g), so that all groups count alike.

    This is the reweighting baseline of Sagawa et al. (ICLR 2020, arXiv 1911.08731). G counts the
    groups that have examples, so the weights average 1 over the training set. Pair it with plain
    shuffling: a balanced sampler would correct the imbalance a second time.

    Args:
        group_counts: Each group's number of training examples, n_g.
        **options: Those of `CrossEntropyLoss`.

    Example:
        >>> criterion = ImportanceWeightedLoss([90, 10], reduction="none")
        >>> criterion(torch.zeros(2, 2), torch.tensor([0, 0]), torch.tensor([0, 1]))
        tensor([0.3851, 3.4657])
    """

    uses_groups = True
    _constants = ("importance",)
    _has_empty_group = True  # A criterion pickled without this attribute always checks.

    def __init__(self, group_counts: Any, **options: Any) -> None:
        super().__init__(**options)
        counts = as_counts(group_counts, "group_counts")
        self.num_groups = len(counts)
        self._has_empty_group = not counts.all()
        self.importance = torch.where(counts > 0, counts.sum() / (counts > 0).sum() / counts, 0)

    def forward(  # type: ignore[override]
        self, input: Tensor, target: Tensor, group: Tensor, **options: Any
    ) -> Tensor:
        """`group` has one id per row or one per sample. The options are `cross_entropy`'s."""
        self._follow(input)
        shape = input.shape[:1] + input.shape[2:]
        group = check_ids(check_tensor(group, "group", input.device), "group")
        if group.shape != shape:
            group = check_per_row(group, "group", shape).view(shape)
        counted = None
        if check_tensor(target, "target", input.device).shape == shape:
            counted = target.long() != options.get("ignore_index", self.ignore_index)
        weight = self.importance.take(checked_ids(group, counted, self.num_groups, "group"))
        if self._has_empty_group:
            is_trained = weight > 0 if counted is None else (weight > 0) | ~counted
            require(is_trained, "group holds an id whose group_counts entry is 0")
        scale_rows(options, weight, input)
        return super().forward(input, target, **options)
