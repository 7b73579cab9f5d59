"""Launches csrc/cross_entropy.cpp."""

import torch
from torch import Tensor

from robustops.kernels.batches import Rows, empty_like_rows
from robustops.kernels.cpu.native import native
from robustops.kernels.dtypes import compute_type

# Up to this many logits, measuring them again costs less than a tensor of statistics.
_MOST_REMEASURED = 2048


def forward(rows: Rows, statistics: int) -> tuple[Tensor, Tensor | None]:
    input = rows.input
    if rows.num_groups:
        output = input.new_empty(1, 2, rows.num_groups, dtype=torch.float64)
    else:
        output = empty_like_rows(rows, compute_type(input.dtype))
    saved = None
    if statistics and input.numel() > _MOST_REMEASURED:
        saved = empty_like_rows(rows, compute_type(input.dtype), statistics)
    native().cross_entropy_forward(rows, output, saved, torch.get_num_threads())
    return output, saved


def backward(
    rows: Rows, saved: Tensor | None, upstream: Tensor, coefficient: Tensor | None
) -> Tensor:
    gradient, threads = rows.new_gradient(), torch.get_num_threads()
    if saved is not None and gradient.numel() <= _MOST_REMEASURED:
        saved = None  # The registered op's placeholder.
    if upstream.ndim > 1:
        upstream = upstream.flatten()
    native().cross_entropy_backward(rows, saved, upstream, coefficient, gradient, threads)
    return gradient


def pseudo_labels(rows: Rows) -> Tensor:
    labels = torch.empty_like(rows.input, dtype=compute_type(rows.input.dtype))
    native().pseudo_labels(rows, labels, torch.get_num_threads())
    return labels
