"""Per-group sums and means of any per-row loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustops.kernels.interface import Elements, Output
from robustops.ops.checks import check_num_groups, check_tensor
from robustops.ops.step import run_step


class GroupLoss(NamedTuple):
    """Per-group results, each of shape (G,). `sum` and `mean` are differentiable.

    `count` is the number of rows not ignored, as int64. An empty group's `mean` is 0.
    """

    sum: Tensor
    count: Tensor  # type: ignore[assignment]  # hides tuple.count
    mean: Tensor


def group_reduce(
    values: Tensor, group: Tensor, num_groups: int, *, mask: Tensor | None = None
) -> GroupLoss:
    """Each group's sum, count and mean of `values`, with the same bits on every run.

    Args:
        values: One value per row, of shape (N, ...).
        group: An id for each row, position or sample: as (B, T, K), (B, T, 1) or (B,).
        num_groups: The number of groups, G.
        mask: Rows where this is false are ignored. Without it, padding counts as data.

    Returns:
        A `GroupLoss` of three (G,) tensors.

    Example:
        >>> group_reduce(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]), 2).mean
        tensor([2., 5.])
    """
    batch = given_losses(values, group, mask, check_num_groups(num_groups))
    return GroupLoss(*run_step(batch, Output.GROUPS))


def given_losses(values: Any, group: Any, mask: Tensor | None, num_groups: int) -> Elements:
    if not isinstance(values, Tensor) or group is None:
        check_tensor(values, "values")
        check_tensor(group, "group")
    if not (values.is_floating_point() or values.is_complex()):
        values = values.to(torch.float32)
    return Elements(values, group, mask, None, None, None, None, num_groups)
