"""Launches the C++ steps: one call for each pass, with the head inside the forward one."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robustops.kernels.cpu.native import native
from robustops.kernels.interface import Cvar, Dro, Keep, Operands, Output, Plan, Rows, Share, Total
from robustops.support.dtypes import compute_type

# The values of HeadKind in csrc/step/heads.h.
_ROWS, _TOTALS, _GROUPS = range(3)
_OUTPUT_KINDS = {Output.ROWS: _ROWS, Output.TOTALS: _TOTALS, Output.GROUPS: _GROUPS}
_LOSS_KINDS = {Total: 3, Share: 4, Dro: 5, Cvar: 6}
# Up to this many logits, a second pass over them costs less than a second call or a saved tensor.
_MOST_REMEASURED = 2048
# Longer rows are several blocks, whose exponentials a backward pass that measures would take twice.
_MOST_CLASSES_IN_A_BLOCK = 4096


@dataclass(slots=True)
class _Guess:
    """The upstream gradient to expect: 1, a loss scale or a micro-batch's 1 / k.

    A wrong guess costs time, and never changes a bit of the result.
    """

    # None while the last guess awaits its backward pass, or while the value keeps changing.
    expected: float | None = 1.0
    last: float = 1.0


@functools.lru_cache(maxsize=256)
def _guess_for(*kind_of_step: Any) -> _Guess:
    return _Guess()


class _Plan:
    # csrc/tensor/tensors.h compares each operand with what the kernel will touch.
    reads_any_signature = True

    def __init__(self, batch: Operands) -> None:
        input, is_rows, module = batch.input, isinstance(batch, Rows), native()
        self._forward = module.rows_forward if is_rows else module.elements_forward
        self._backward = module.rows_backward if is_rows else module.elements_backward
        self._dtype, self._groups = compute_type(input.dtype), batch.num_groups
        self._row_shape, self._is_rows = batch.row_shape(), is_rows
        self._is_tiny = input.numel() <= _MOST_REMEASURED
        self._statistics = 0 if self._is_tiny else batch.statistics()
        classes = input.shape[1] if is_rows else 0
        self._has_long_rows = classes > _MOST_CLASSES_IN_A_BLOCK
        # Shared by batches of every length.
        has_tensors = [tensor is not None for tensor in batch.tensors()]
        self._guess = _guess_for(input.dtype, classes, batch.planned_settings(), *has_tensors)

    def forward(
        self, batch: Operands, head: Any, keep: Keep
    ) -> tuple[Any, Tensor | None, Tensor | None, Any]:
        new, kind = batch.input.new_empty, _LOSS_KINDS.get(type(head))
        statistics = 0 if keep is Keep.NOTHING else self._statistics
        gradient = upstream = early = saved = None
        if kind is None:
            kind = _OUTPUT_KINDS[head]
            result, coefficient = self._outputs(new, kind)
        else:
            result = new((), dtype=self._dtype)
            is_share = type(head) is Share
            coefficient = head.coefficient if is_share else new(self._groups, dtype=torch.float64)
            if keep is Keep.GRADIENT and (self._is_tiny or self._reads_once(head)):
                statistics = statistics if self._has_long_rows else 0
                upstream, self._guess.expected = self._guess.expected, None
                gradient = None if upstream is None else torch.empty_like(batch.input)
                early = gradient, upstream
        if statistics:
            saved = new((statistics, *self._row_shape), dtype=self._dtype)
        threads = torch.get_num_threads()
        self._forward(
            batch, head, kind, result, coefficient, saved, gradient, upstream or 0, threads
        )
        return result, saved, coefficient, early

    def claim(self, early: Any, upstream: float) -> Tensor | None:
        guess = self._guess
        guess.expected, guess.last = upstream if upstream == guess.last else None, upstream
        return early[0] if upstream == early[1] else None

    def backward(
        self,
        batch: Operands,
        saved: Tensor | None,
        upstream: Tensor,
        coefficient: Tensor | None,
        early: Any = None,
        spare: Tensor | None = None,
    ) -> Tensor:
        gradient = spare if early is None else early[0]
        if gradient is None or gradient.shape != batch.input.shape:
            gradient = torch.empty_like(batch.input)
        if not self._statistics:
            saved = None  # The registered op's placeholder.
        if upstream.ndim > 1:
            upstream = upstream.flatten()
        self._backward(batch, saved, upstream, coefficient, gradient, torch.get_num_threads())
        return gradient

    def _outputs(self, new: Any, kind: int) -> tuple[Any, Tensor | None]:
        groups, dtype = self._groups, self._dtype
        if kind == _ROWS:
            return new(self._row_shape, dtype=dtype), None
        if kind == _TOTALS:
            return new((1, 2, groups), dtype=torch.float64), None
        summary = new(groups, dtype=dtype), new(groups, dtype=torch.int64), new(groups, dtype=dtype)
        return summary, new(groups, dtype=torch.float64)

    def _reads_once(self, head: Total | Share | Dro | Cvar) -> bool:
        if not isinstance(head, Dro | Cvar):
            return True
        # Counting each group's rows first pays only where it spares a softmax.
        return self._is_rows and (head.lagged or not head.is_training)


def plan(batch: Operands) -> Plan:
    return _Plan(batch)


def apply_head(totals: Tensor, head: Dro | Cvar, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    loss, coefficient = totals.new_empty((), dtype=dtype), totals.new_empty(totals.shape[2])
    native().apply_head(totals, head, _LOSS_KINDS[type(head)], loss, coefficient)
    return loss, coefficient


def pseudo_labels(rows: Rows) -> Tensor:
    labels = torch.empty_like(rows.input, dtype=compute_type(rows.input.dtype))
    native().pseudo_labels(rows, labels, torch.get_num_threads())
    return labels
