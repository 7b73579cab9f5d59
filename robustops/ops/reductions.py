"""Autograd for the three things a batch reduces to: its rows, its groups, or one number.

Each is a single autograd node from the logits to the result, because at small batches a node costs
more than the arithmetic.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustops import kernels
from robustops.kernels.dtypes import compute_type
from robustops.kernels.reference import group_weights as reference
from robustops.ops.family import Batch, Family

# Takes the groups' totals and a type. Returns the loss, and its derivative in each group's sum.
Head = Callable[[Tensor, torch.dtype], tuple[Tensor, Tensor]]


class GroupLoss(NamedTuple):
    """Per-group results, each of shape (G,). `sum` and `mean` are differentiable.

    `count` is the number of rows not ignored, as int64. An empty group's `mean` is 0.
    """

    sum: Tensor
    count: Tensor  # type: ignore[assignment]  # hides tuple.count
    mean: Tensor


def to_rows(family: Family, batch: Batch) -> Tensor:
    losses = family.indirect_output(batch)
    return _apply(_Rows, family, batch, None) if losses is None else losses


def to_groups(family: Family, batch: Batch) -> GroupLoss:
    totals = family.indirect_output(batch)
    if totals is None:
        return GroupLoss(*_apply(_Groups, family, batch, None))
    return GroupLoss(*reference.summarise(totals, compute_type(batch.input.dtype))[:3])


def to_totals(family: Family, batch: Batch) -> Tensor:
    """The kernel's own (P, 2, G) partial sums and counts, for a batch that needs no gradient."""
    totals = family.indirect_output(batch)
    return kernels.load(family.name, batch.input).forward(batch, 0)[0] if totals is None else totals


def to_total(family: Family, batch: Batch, is_mean: bool) -> Tensor:
    totals = family.indirect_output(batch)
    if totals is None:
        return _apply(_Scalar, family, batch, _mean if is_mean else _sum)
    return reference.total(totals, compute_type(batch.input.dtype), is_mean)[0]


def to_weighted_total(family: Family, batch: Batch, head: Head) -> Tensor:
    totals = family.indirect_output(batch)
    if totals is None:
        return _apply(_Scalar, family, batch, head)
    loss, coefficient = head(totals.detach(), compute_type(batch.input.dtype))
    linear = (totals[0, 0] * coefficient).sum()
    # Adds 0 with the right gradient. An infinite loss must stay infinite, not become inf - inf.
    return loss + (linear - linear.detach().nan_to_num(0, 0, 0)).to(loss.dtype)


def _mean(totals: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return kernels.load("group_weights", totals).total(totals, dtype, True)


def _sum(totals: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return kernels.load("group_weights", totals).total(totals, dtype, False)


def _apply(function: Any, family: Family, batch: Batch, head: Head | None) -> Any:
    if torch.is_grad_enabled() and batch.input.requires_grad:
        # Skips Function.apply's Python wrapper, which serves only torch.func.
        return super(torch.autograd.Function, function).apply(batch.input, (family, batch, head))
    output, _ = kernels.load(family.name, batch.input).forward(batch, 0)
    return function.finish(output, compute_type(batch.input.dtype), head)[0]


class _Fused(torch.autograd.Function):
    """Subclasses give `finish`, from the kernel's output to the result and its coefficient."""

    finish: Callable[[Tensor, torch.dtype, Any], tuple[Any, Tensor | None]]

    @classmethod
    def forward(cls, ctx: Any, input: Tensor, call: tuple[Family, Batch, Head | None]) -> Any:
        family, batch, head = call
        output, saved = kernels.load(family.name, input).forward(batch, batch.statistics())
        result, coefficient = cls.finish(output, compute_type(input.dtype), head)
        family.save(ctx, batch, saved, coefficient)
        return result

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, None]:
        return ctx.kept[0].input_gradient(ctx, upstream[0]), None


class _Rows(_Fused):
    @staticmethod
    def finish(losses: Tensor, dtype: torch.dtype, head: None) -> tuple[Tensor, None]:
        return losses, None


class _Scalar(_Fused):
    @staticmethod
    def finish(totals: Tensor, dtype: torch.dtype, head: Head) -> tuple[Tensor, Tensor]:
        return head(totals, dtype)


class _Groups(_Fused):
    @staticmethod
    def finish(totals: Tensor, dtype: torch.dtype, head: None) -> tuple[Any, Tensor]:
        summary = kernels.load("group_weights", totals).summarise(totals, dtype)
        return summary[:3], summary[3]

    @classmethod
    def forward(cls, ctx: Any, input: Tensor, call: tuple[Family, Batch, Head | None]) -> Any:
        # Usually only the sum or the mean is used, and the backward pass is then one launch.
        ctx.set_materialize_grads(False)
        return super().forward(ctx, input, call)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, None]:
        of_sum, _, of_mean = upstream
        if of_sum is None and of_mean is None:
            return None, None
        return ctx.kept[0].input_gradient(ctx, of_mean, of_sum), None
