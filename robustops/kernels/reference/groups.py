"""Per-group sums and counts."""

import torch
from torch import Tensor

from robustops.support.assertions import checked_ids
from robustops.support.dtypes import total_type


def row_groups(
    group: Tensor | None, counted: Tensor | None, num_groups: int, like: Tensor
) -> Tensor:
    """A checked group id for each entry of `like`, and 0 where the row is not counted."""
    if group is None:
        return torch.zeros_like(like, dtype=torch.int64)
    if group.ndim < like.ndim:
        group = group.unsqueeze(1).expand_as(like)
    return checked_ids(group, counted, num_groups, "group")


def sum_by_group(values: Tensor, counts: Tensor, ids: Tensor, num_groups: int) -> Tensor:
    dtype = total_type(values.device)
    pairs = torch.stack([values.flatten().to(dtype), counts.flatten().to(dtype)])
    zeros = torch.zeros(2, num_groups, dtype=dtype, device=values.device)
    return zeros.scatter_add(1, ids.flatten().expand(2, -1), pairs).unsqueeze(0)


def spread_over_rows(upstream: Tensor, coefficient: Tensor | None, ids: Tensor) -> Tensor:
    factor = upstream if coefficient is None else upstream * coefficient
    return factor[ids] if factor.ndim else factor.expand_as(ids)
