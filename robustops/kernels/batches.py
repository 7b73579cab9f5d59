"""What the loss kernels take. Each back end's module for a family offers

    forward(batch, statistics) -> (output, saved)
    backward(batch, saved, upstream, coefficient) -> the gradient of the batch's first tensor

With `num_groups` 0, `output` and `upstream` have one value per row. Otherwise `output` is totals
of shape (P, 2, G): P partial sums, still to be added, of each group's loss and count. The gradient
of a row's loss is then `upstream[group] * coefficient[group]`, where `upstream` may be a scalar
and a missing `coefficient` is 1. `saved` is `statistics` values per row, private to the back end,
or None if it keeps none.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

# Up to here the backward pass recomputes a softmax faster than it would read one from memory.
_MOST_RECOMPUTED_CLASSES = 4


class Rows(NamedTuple):
    """A batch for the `cross_entropy` family.

    `input` is (N, C) or (N, C, D), and soft targets, `prior` and `bias_logits` have its shape, with
    any strides. Index targets and `sample_weight` are dense, and (N,) or (N, D). So is `group`,
    which may also be (N,) for (N, C, D) logits; without it every row is in group 0.
    """

    input: Tensor
    target: Tensor
    group: Tensor | None = None
    weight: Tensor | None = None
    sample_weight: Tensor | None = None
    logit_offset: Tensor | None = None
    target_margin: Tensor | None = None
    prior: Tensor | None = None
    curriculum: Tensor | None = None
    bias_logits: Sequence[Tensor] = ()
    num_groups: int = 0
    ignore_index: int = -100
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    is_binary: bool = False
    # A row counts as its class weight, not as 1. Only for index targets without `group`.
    counts_weights: bool = False

    def tensors(self) -> tuple[Any, ...]:
        return (*self[:9], *self.bias_logits) if self.bias_logits else self[:9]

    def settings(self) -> tuple[Any, ...]:
        return self[10:]

    @classmethod
    def assemble(cls, tensors: Sequence[Any], settings: Sequence[Any]) -> Self:
        return tuple.__new__(cls, (*tensors[:9], tensors[9:], *settings))

    def new_gradient(self) -> Tensor:
        return torch.empty_like(self.input)

    def is_soft(self) -> bool:
        return self.target.is_floating_point()

    def is_debiased(self) -> bool:
        return self.prior is not None or len(self.bias_logits) > 0

    def row_shape(self) -> tuple[int, ...]:
        shape = self.input.shape
        return (shape[0],) if len(shape) == 2 else (shape[0], shape[2])

    def statistics(self) -> int:
        """How many values per row the backward pass wants saved."""
        if self.is_binary or self.input.shape[1] <= _MOST_RECOMPUTED_CLASSES:
            return 0
        return 7 if self.is_soft() or self.is_debiased() or self.label_smoothing else 3


class Values(NamedTuple):
    """A batch for the `group_reduce` family: dense (N,) or (N, D) tensors, and `group` as above."""

    input: Tensor
    group: Tensor
    mask: Tensor | None
    num_groups: int

    def tensors(self) -> tuple[Any, ...]:
        return self[:3]

    def settings(self) -> tuple[Any, ...]:
        return self[3:]

    @classmethod
    def assemble(cls, tensors: Sequence[Any], settings: Sequence[Any]) -> Self:
        return cls._make((*tensors, *settings))

    def row_shape(self) -> tuple[int, ...]:
        return self.input.shape

    def statistics(self) -> int:
        return 0


def rows_per_id(group: Tensor | None, row_shape: Sequence[int]) -> int:
    """How many consecutive rows share one entry of `group`."""
    return 1 if group is None or group.ndim == len(row_shape) else max(row_shape[1], 1)


def upstream_shape(batch: Rows | Values) -> tuple[int, ...]:
    return (batch.num_groups,) if batch.num_groups else batch.row_shape()


def empty_like_rows(batch: Rows | Values, dtype: torch.dtype, *leading: int) -> Tensor:
    return batch.input.new_empty((*leading, *batch.row_shape()), dtype=dtype)
