"""Launches csrc/group_reduce.cpp."""

import torch
from torch import Tensor

from robustops.kernels.batches import Values, empty_like_rows
from robustops.kernels.cpu.native import native


def forward(batch: Values, statistics: int) -> tuple[Tensor, Tensor | None]:
    totals = batch.input.new_empty(1, 2, batch.num_groups, dtype=torch.float64)
    native().group_reduce_forward(batch, totals, torch.get_num_threads())
    return totals, None


def backward(
    batch: Values, saved: Tensor | None, upstream: Tensor, coefficient: Tensor | None
) -> Tensor:
    gradient = empty_like_rows(batch, batch.input.dtype)
    native().group_reduce_backward(batch, upstream, coefficient, gradient, torch.get_num_threads())
    return gradient
