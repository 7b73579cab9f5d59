"""Fused cross-entropy, over a whole batch or per group."""

from collections.abc import Sequence

from torch import Tensor

from robustops.kernels.interface import Operands, Output, Rows, Total
from robustops.ops.checks import check_num_groups, check_tensor
from robustops.ops.group_reduce import GroupLoss
from robustops.ops.rows import as_chain, refuse_one_class, split_curriculum
from robustops.ops.step import run_step

_TOTALS = {"mean": Total(is_mean=True), "sum": Total(is_mean=False)}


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

    Returns:
        A scalar, or with "none" a loss for each row, in the shape of class ids.

    Example:
        >>> cross_entropy(torch.zeros(8, 4), torch.zeros(8, dtype=torch.long))
        tensor(1.3863)
    """
    vectors = weight, sample_weight, logit_offset, target_margin
    settings = int(reduction != "none"), ignore_index, label_smoothing, 1.0, False
    options = *vectors, None, None, (), *settings, reduction == "mean"
    rows = Rows(input, target, None, *options)
    return reduce_rows(rows, reduction, overwrite_logits)


def group_cross_entropy(
    input: Tensor,
    target: Tensor,
    group: Tensor,
    num_groups: int,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    sample_weight: Tensor | None = None,
    logit_offset: Tensor | None = None,
    target_margin: Tensor | None = None,
    overwrite_logits: bool = False,
    bias_logits: Tensor | Sequence[Tensor] = (),
    prior: Tensor | None = None,
    curriculum: float | Tensor | None = None,
) -> GroupLoss:
    """Each group's summed loss, row count and mean loss, in one pass over the logits.

    A class weight multiplies a row's loss and leaves the count alone.

    Args:
        input, target: As in `cross_entropy`.
        group: One id per row, or (N,) with one per sample.
        num_groups: The number of groups, G.
        weight, ignore_index, label_smoothing, sample_weight, logit_offset, target_margin,
            overwrite_logits: As in `cross_entropy`.
        bias_logits, prior, curriculum: As in `debiased_cross_entropy`.

    Returns:
        A `GroupLoss` of three (G,) tensors.

    Example:
        >>> ids = torch.tensor([0, 0, 2])
        >>> group_cross_entropy(torch.zeros(3, 4), ids, ids, num_groups=3).mean
        tensor([1.3863, 0.0000, 1.3863])
    """
    refuse_one_class(input, target, 'use group_reduce, or a criterion with loss="sigmoid"')
    if group is None:
        check_tensor(group, "group")
    on_device, on_host = split_curriculum(curriculum)
    vectors = weight, sample_weight, logit_offset, target_margin
    debias = prior, on_device, as_chain(bias_logits)
    settings = check_num_groups(num_groups), ignore_index, label_smoothing, 1.0, False, False
    options = *vectors, *debias, *settings, on_host
    rows = Rows(input, target, group, *options)
    return GroupLoss(*run_step(rows, Output.GROUPS, overwrite_logits))


def reduce_rows(batch: Operands, reduction: str, overwrite: bool = False) -> Tensor:
    """One of torch's reductions of a batch without groups: `num_groups` is 0 for "none", else 1."""
    if reduction != "none":
        check_reduction(reduction)
        loss: Tensor = run_step(batch, _TOTALS[reduction], overwrite)
        return loss
    losses: Tensor = run_step(batch, Output.ROWS, overwrite)
    shape = batch.input.shape
    if isinstance(batch, Rows):
        shape = shape[:1] + shape[2:] if len(shape) > 1 else shape[:0]
    return losses if losses.ndim == len(shape) else losses.view(shape)


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
