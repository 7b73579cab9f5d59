"""Tells an output's positions from its labels, and lays groups and labels along them."""

import torch
from torch import Tensor

from robustops.ops.elements import along, by_row, shapes_match


def groups_for(group: Tensor, shape: torch.Size, is_elementwise: bool) -> Tensor:
    """The ids, if they are one per sample, and otherwise one for each row of `shape`.

    Only where each output is a row do the several rows of a position share an id.
    """
    if group.shape != shape and (is_elementwise or shapes_match(group.shape, shape)):
        group = by_row(with_outputs_axis(group, shape), shape)
    if group.shape == shape or group.shape == shape[:1]:
        return group
    raise ValueError(
        f"group must have one id per sample, {tuple(shape[:1])}, per position or per row, "
        f"{tuple(shape)}; got shape {tuple(group.shape)}"
    )


def with_outputs_axis(values: Tensor, shape: torch.Size) -> Tensor:
    """`(N, T)` as `(N, T, 1)` or `(N, 1, T)`, where the sizes show which of them fits `shape`."""
    if values.ndim == 2 and len(shape) == 3 and shape[1] != shape[2]:
        if values.shape == shape[:2]:
            return values.unsqueeze(2)
        if values.shape == shape[::2]:
            return values.unsqueeze(1)
    return values


def label_axis(shape: torch.Size, group: Tensor | None, num_names: int) -> int:
    """1, unless the labels' names, the groups or a lone last output show that they come last."""
    if shape[1] != shape[-1] and num_names in (shape[1], shape[-1]):
        are_last = num_names == shape[-1]
    else:
        by_token = group is not None and with_outputs_axis(group, shape).shape == (*shape[:-1], 1)
        are_last = by_token or shape[2:] == (1,)
    return len(shape) - 1 if are_last else 1


def label_classes(is_positive: Tensor, axis: int) -> Tensor:
    """Label k along `axis` has two classes of its own: 2k, no, and 2k + 1, yes."""
    shape = is_positive.shape
    negatives = torch.arange(0, 2 * shape[axis], 2, dtype=torch.int32, device=is_positive.device)
    classes: Tensor = along(negatives, axis, shape) + is_positive
    return classes
