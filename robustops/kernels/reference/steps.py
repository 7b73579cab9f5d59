"""Whole steps in plain PyTorch, which autograd can differentiate any number of times."""

from typing import Any

from torch import Tensor

from robustops.kernels.interface import Head, Keep, Operands, Output, Plan, Rows
from robustops.kernels.reference import cross_entropy, elements
from robustops.kernels.reference.cross_entropy import pseudo_labels as pseudo_labels
from robustops.kernels.reference.heads import apply_head as apply_head
from robustops.kernels.reference.heads import summarise
from robustops.support.dtypes import compute_type


def output_of(batch: Operands) -> Tensor:
    """The rows' losses, or with groups their totals."""
    return cross_entropy.forward(batch) if isinstance(batch, Rows) else elements.forward(batch)


def gradient_of(batch: Operands, upstream: Tensor, coefficient: Tensor | None) -> Tensor:
    if isinstance(batch, Rows):
        return cross_entropy.backward(batch, upstream, coefficient)
    return elements.backward(batch, upstream, coefficient)


class _Plan:
    reads_any_signature = True

    def forward(
        self, batch: Operands, head: Head, keep: Keep
    ) -> tuple[Any, None, Tensor | None, None]:
        output, dtype = output_of(batch), compute_type(batch.input.dtype)
        if head is Output.GROUPS:
            summary, coefficient = summarise(output, dtype)
            return summary, None, coefficient, None
        if isinstance(head, Output):
            return output, None, None, None
        loss, coefficient = apply_head(output, head, dtype)
        return loss, None, coefficient, None

    def claim(self, early: Any, upstream: float) -> None:
        return None

    def backward(
        self,
        batch: Operands,
        saved: Tensor | None,
        upstream: Tensor,
        coefficient: Tensor | None,
        early: Any = None,
        spare: Tensor | None = None,
    ) -> Tensor:
        return gradient_of(batch, upstream, coefficient)


def plan(batch: Operands) -> Plan:
    return _Plan()
