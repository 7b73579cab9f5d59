"""Fused cross-entropy, over a whole batch or per group."""

from typing import Any

from torch import Tensor

from robustops.ops import reductions
from robustops.ops.checks import check_num_groups, check_tensor
from robustops.ops.reductions import GroupLoss
from robustops.ops.rows import CROSS_ENTROPY, make_rows


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    sample_weight: Tensor | None = None,
    logit_offset: Tensor | None = None,
    target_margin: Tensor | None = None,
    overwrite_logits: bool = False,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, fused, with four more options.

    Args:
        input: Logits of shape (C,), (N, C) or (N, C, d1, ...), with any strides. Half types
            compute in float32 and give a float32 loss.
        target: Class ids with the shape of `input` less its class dimension, or probabilities
            with the shape of `input`.
        weight: (C,) class weights.
        ignore_index: Rows with this class id have no loss and no gradient.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of the target that is spread evenly over the classes.
        sample_weight: One factor per row or per sample. The divisor of "mean" does not change.
        logit_offset: (C,), added to every row's logits. It may hold -inf.
        target_margin: (C,). `target_margin[y]` is subtracted from the logit of the target y.
        overwrite_logits: Let the backward pass write the gradient over the logits, which saves
            their size in memory and leaves them undefined. It acts in eager mode only.

    Example:
        >>> cross_entropy(torch.zeros(8, 4), torch.zeros(8, dtype=torch.long))
        tensor(1.3863)
    """
    return reduce_rows(
        input,
        target,
        reduction,
        weight=weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        sample_weight=sample_weight,
        logit_offset=logit_offset,
        target_margin=target_margin,
        overwrite_logits=overwrite_logits,
        counts_weights=reduction == "mean",
    )


def group_cross_entropy(
    input: Tensor, target: Tensor, group: Tensor, num_groups: int, **options: Any
) -> GroupLoss:
    """Each group's summed loss, row count and mean loss, in one pass over the logits.

    `group` has one id per row, or one per sample when a sample has many rows. The options are
    those of `cross_entropy`, less `reduction`. A class weight multiplies a row's loss and leaves
    the count alone.

    Example:
        >>> ids = torch.tensor([0, 0, 2])
        >>> group_cross_entropy(torch.zeros(3, 4), ids, ids, num_groups=3).mean
        tensor([1.3863, 0.0000, 1.3863])
    """
    group = check_tensor(group, "group")
    rows = make_rows(input, target, group, check_num_groups(num_groups), **options)
    return reductions.to_groups(CROSS_ENTROPY, rows)


def reduce_rows(input: Tensor, target: Tensor, reduction: str, **options: Any) -> Tensor:
    """Run the row kernel under one of torch's reductions."""
    if reduction == "mean" or reduction == "sum":
        rows = make_rows(input, target, None, 1, **options)
        return reductions.to_total(CROSS_ENTROPY, rows, reduction == "mean")
    check_reduction(reduction)
    losses = reductions.to_rows(CROSS_ENTROPY, make_rows(input, target, **options))
    if input.ndim == 1:
        return losses.squeeze(0)
    return losses.unflatten(1, input.shape[2:]) if input.ndim > 3 else losses


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
