"""Launches csrc/cross_entropy.cpp."""

import torch
from torch import Tensor

from robustops.kernels.batches import Rows, empty_like_rows
from robustops.kernels.cpu.native import native
from robustops.kernels.dtypes import compute_type


def forward(rows: Rows, statistics: int) -> tuple[Tensor, Tensor | None]:
    input = rows.input
    if rows.num_groups:
        output = input.new_empty(1, 2, rows.num_groups, dtype=torch.float64)
    else:
        output = empty_like_rows(rows, compute_type(input.dtype))
    saved = empty_like_rows(rows, compute_type(input.dtype), statistics) if statistics else None
    native().cross_entropy_forward(rows, output, saved, torch.get_num_threads())
    return output, saved


def backward(
    rows: Rows, saved: Tensor | None, upstream: Tensor, coefficient: Tensor | None
) -> Tensor:
    gradient, threads = rows.new_gradient(saved), torch.get_num_threads()
    if upstream.ndim > 1:
        upstream = upstream.flatten()
    native().cross_entropy_backward(rows, saved, upstream, coefficient, gradient, threads)
    return gradient


def pseudo_labels(rows: Rows) -> Tensor:
    labels = torch.empty_like(rows.input, dtype=compute_type(rows.input.dtype))
    native().pseudo_labels(rows, labels, torch.get_num_threads())
    return labels
