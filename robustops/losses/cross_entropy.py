"""Cross-entropy as a module, and the base of the losses that reduce as torch's do."""

from typing import Any

from torch import Tensor

from robustops.losses.accumulation import Labels, SplitStep, check_seen
from robustops.losses.criterion import Criterion
from robustops.ops.checks import check_numbers, check_per_row
from robustops.ops.cross_entropy import check_reduction, reduce_rows
from robustops.ops.reductions import to_weighted_total
from robustops.ops.rows import CROSS_ENTROPY, check_class_vector, make_rows

# Class weights are added in float32 tiles by the kernels and in float64 by accumulate().
_WEIGHT_SUM_TOLERANCE = 1e-5


class ReducedLoss(Criterion):
    """A loss with a `reduction`. Outside `accumulate` each rank reduces its own rows."""

    def __init__(self, weight: Any = None, *, reduction: str = "mean", **options: Any) -> None:
        super().__init__(weight, **options)
        check_reduction(reduction)
        self.reduction = reduction

    def _reduce(
        self,
        input: Tensor,
        target: Tensor,
        options: dict[str, Any],
        split: SplitStep | None,
        is_recorded: bool = True,
    ) -> Tensor:
        reduction = options.pop("reduction", self.reduction)
        if split is None or reduction == "none":
            return reduce_rows(input, target, reduction, **options)
        if reduction == "sum":
            return reduce_rows(input, target, reduction, **options) * split.ranks
        rows = make_rows(input, target, None, 1, **options)
        if rows.counts_weights and rows.weight is not None and rows.weight.requires_grad:
            raise ValueError("accumulate() cannot differentiate a mean's divisor: detach `weight`")
        split.check_declared(rows)
        head = split.record_and_share if is_recorded else split.share
        return to_weighted_total(CROSS_ENTROPY, rows, head)

    def _begin_split(
        self, targets: Labels | None, groups: Labels | None, masks: Labels | None
    ) -> SplitStep:
        return super()._begin_split(targets, None, masks)

    def _end_split(self, split: SplitStep) -> None:
        if self.reduction == "mean":
            tolerance = 0.0 if self._counted_weight() is None else _WEIGHT_SUM_TOLERANCE
            check_seen(split.totals[0, 1], split.local_counts, tolerance)


class CrossEntropyLoss(ReducedLoss):
    """`torch.nn.CrossEntropyLoss`, fused. A call also takes the options of `cross_entropy`.

    Example:
        >>> CrossEntropyLoss()(torch.zeros(8, 4), torch.zeros(8, dtype=torch.long))
        tensor(1.3863)
    """

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        process_group: Any = None,
        synchronize: bool = True,
    ) -> None:
        super().__init__(
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            process_group=process_group,
            synchronize=synchronize,
        )

    def forward(self, input: Tensor, target: Tensor, **options: Any) -> Tensor:
        options = self._options(input, {"counts_weights": True, **options})
        options = self._adjust(input, target, options)
        return self._reduce(input, target, options, self._current_split())

    def _adjust(self, input: Tensor, target: Tensor, options: dict[str, Any]) -> dict[str, Any]:
        """Where a subclass adds its margins to a call's options."""
        return options

    def _counted_weight(self) -> Tensor | None:
        return self.weight


def add_class_vector(options: dict[str, Any], name: str, vector: Tensor | None) -> None:
    """Add a criterion's own offset or margin to any that the call brought."""
    given = options.get(name)
    if given is None:
        options[name] = vector
    elif vector is not None:
        options[name] = vector + check_class_vector(given, name, len(vector), vector)


def scale_rows(options: dict[str, Any], factors: Tensor, input: Tensor) -> None:
    """Multiply a criterion's own factor per row into any `sample_weight` that the call brought."""
    if (given := options.get("sample_weight")) is not None:
        given = check_numbers(given, "sample_weight", input)
        factors = factors * check_per_row(given, "sample_weight", factors.shape).view_as(factors)
    options["sample_weight"] = factors
