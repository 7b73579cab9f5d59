"""Joins small batches, which cost less to copy than to score one by one."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

type Scored = tuple[Tensor, Tensor, Tensor | None]

_MAX_VALUES = 1 << 18
_MAX_BATCHES = 256
_LARGEST_SMALL_BATCH = _MAX_VALUES // 4


def merged(batches: Iterable[Scored]) -> Iterator[Scored]:
    """The same `(output, target, group)` rows, in order and in fewer batches.

    The first batch of each layout passes as it is, so a wrong shape is named at once and in the
    user's own sizes. Those that wait are copied: a model or a loader may reuse its memory.
    """
    waiting: list[Scored] = []
    size, layout = 0, None
    for output, target, group in batches:
        previous, layout = layout, _layout(output, target, group)
        joins = layout is not None and layout == previous
        if joins:
            copied_group = None if group is None else group.clone()
            waiting.append((output.clone(), target.clone(), copied_group))
            size += output.numel()
        if waiting and (not joins or size >= _MAX_VALUES or len(waiting) == _MAX_BATCHES):
            yield _joined(waiting)
            waiting, size = [], 0
        if not joins:
            yield output, target, group
        del output  # large logits must be freed before the next are made
    if waiting:
        yield _joined(waiting)


def _layout(output: Tensor, target: Tensor, group: Tensor | None) -> tuple[Any, ...] | None:
    """What batches must share to be joined; None for one that is large or not plain."""
    if type(output) is not Tensor or output.is_nested or output.numel() > _LARGEST_SMALL_BATCH:
        return None
    shape, target_shape = output.shape, target.shape
    if not shape or not target_shape or shape[0] != target_shape[0]:
        return None
    layout = shape[1:], output.dtype, target_shape[1:], target.dtype
    if group is None:
        return layout
    group_shape = group.shape
    return (layout, group_shape[1:], group.dtype) if group_shape[:1] == shape[:1] else None


def _joined(batches: list[Scored]) -> Scored:
    if len(batches) == 1:
        return batches[0]
    outputs, targets, groups = zip(*batches, strict=True)
    return torch.cat(outputs), torch.cat(targets), None if groups[0] is None else torch.cat(groups)
