"""Adds up scored rows by class and by group."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustops.evaluation.scoring import Rows
from robustops.ops.group_reduce import group_reduce
from robustops.support.assertions import checked_ids
from robustops.support.dtypes import total_type

_MAX_WAITING_ROWS = 1 << 15
_MAX_WAITING_BATCHES = 256
_ID_LIMIT = 1 << 31


class Tallies:
    """Rows of summed loss, summed score and count. The last class holds the rows with none.

    Adding up has a fixed cost, so small batches are checked at once and added up together.
    """

    def __init__(self, num_classes: int, num_groups: int | None) -> None:
        self.num_classes, self._num_groups = num_classes, num_groups
        self._classes: Tensor | None = None
        self._groups: Tensor | None = None
        self._waiting: list[list[Tensor | None]] = []
        self._waiting_rows = 0

    def add(self, rows: Rows, group: Tensor | None) -> None:
        """`group` has one id per sample or per row. A batch that is refused leaves no trace."""
        size = rows.loss.numel()
        if 4 * size > _MAX_WAITING_ROWS or (group is not None and group.is_floating_point()):
            self._add_now(rows, group)
            return
        if group is not None:
            if group.ndim < rows.loss.ndim:
                group = group.view(-1, *[1] * (rows.loss.ndim - 1)).expand_as(rows.loss)
            group = checked_ids(group, rows.counted, self._num_groups or _ID_LIMIT, "group")
        counted = rows.counted
        if counted is None:
            counted = torch.ones_like(rows.loss, dtype=torch.bool)
        # These may be the caller's own memory, which the next batch can overwrite.
        loss, label, group = (x if x is None else x.clone() for x in (rows.loss, rows.label, group))
        parts = [loss, rows.score, label, counted, group]
        if rows.loss.ndim > 1:
            parts = [x if x is None else x.flatten() for x in parts]
        self._waiting.append(parts)
        self._waiting_rows += size
        if self._waiting_rows >= _MAX_WAITING_ROWS or len(self._waiting) == _MAX_WAITING_BATCHES:
            self._add_waiting()

    def read(self) -> tuple[Tensor | None, Tensor | None]:
        """The `(3, C + 1)` and `(3, G)` totals, on the CPU."""
        self._add_waiting()
        classes, groups = (
            x if x is None else x.cpu().double() for x in (self._classes, self._groups)
        )
        return classes, groups

    def _add_waiting(self) -> None:
        if self._waiting:
            columns: Any = zip(*self._waiting, strict=True)
            joined: list[Any] = [None if each[0] is None else torch.cat(each) for each in columns]
            self._add_now(Rows(*joined[:-1]), joined[-1])
            self._waiting, self._waiting_rows = [], 0

    def _add_now(self, rows: Rows, group: Tensor | None) -> None:
        dtype, label = total_type(rows.loss.device), rows.label
        score = None if rows.score is None else rows.score.to(dtype)
        rows = Rows(rows.loss.to(dtype), score, label, rows.counted)
        if label is None:
            label = rows.loss.new_zeros(len(rows.loss), dtype=torch.uint8)
        classes = _tally(rows, label, self.num_classes + 1)
        if group is not None:
            num_groups = self._num_groups or _groups_seen(group, rows.counted)
            self._groups = added(self._groups, _tally(rows, group, num_groups))
        self._classes = added(self._classes, classes)


def added(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    """The sum of two totals, one of which may know more groups."""
    if left is None or right is None:
        return right if left is None else left
    if left.shape == right.shape:
        return left + right
    longer = right.shape[1] - left.shape[1]
    return F.pad(left, (0, max(longer, 0))) + F.pad(right, (0, max(-longer, 0)))


def _tally(rows: Rows, ids: Tensor, size: int) -> Tensor:
    losses = group_reduce(rows.loss, ids, size, mask=rows.counted)
    if rows.score is None:
        scores = torch.full_like(losses.sum, torch.nan)
    else:
        scores = group_reduce(rows.score, ids, size, mask=rows.counted).sum
    return torch.stack([losses.sum, scores, losses.count])


def _groups_seen(group: Tensor, counted: Tensor | None) -> int:
    if counted is not None:
        group = group.long() * (counted.flatten(1).any(1) if counted.ndim > group.ndim else counted)
    return max(int(group.long().max()), 0) + 1 if group.numel() else 1
