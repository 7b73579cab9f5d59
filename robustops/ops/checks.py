"""Checks that the loss ops share. Each returns its tensor in the form that the kernels read."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from robustops.support.dtypes import FLOAT_TYPES, compute_type
from robustops.support.numbers import MAX_GROUPS, as_float_tensor, as_integer

MAX_CLASSES = 2**30

_ID_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_WIDE_UNSIGNED_TYPES = (torch.uint16, torch.uint32, torch.uint64)


def check_num_groups(num_groups: object) -> int:
    num_groups = as_integer(num_groups, "num_groups")
    if not 1 <= num_groups <= MAX_GROUPS:
        raise ValueError(f"num_groups must be in [1, {MAX_GROUPS}], got {num_groups}")
    return num_groups


def check_grouping(num_groups: Any, group: Tensor | None) -> int:
    """A batch's `num_groups`, where 0 asks for a loss per row."""
    if num_groups == 0 and group is None:
        return 0
    if check_num_groups(num_groups) > 1 and group is None:
        raise ValueError("more than one group needs the group ids")
    return as_integer(num_groups, "num_groups")


def check_tensor(tensor: object, name: str, device: torch.device | None = None) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {device}")
    return tensor


def check_floats(tensor: object, name: str, device: torch.device | None = None) -> Tensor:
    tensor = check_tensor(tensor, name, device)
    if tensor.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} must be float64, float32, bfloat16 or float16, not {tensor.dtype}")
    # The imaginary part of a conjugate is negated lazily, which a kernel would not see.
    return tensor.resolve_neg()


def check_numbers(numbers: Any, name: str, like: Tensor) -> Tensor:
    """As `check_floats`, but lists, arrays and integers are converted."""
    if not isinstance(numbers, Tensor):
        numbers = as_float_tensor(numbers).to(like.device, compute_type(like.dtype))
    elif numbers.dtype in _ID_TYPES:
        numbers = numbers.to(compute_type(like.dtype))
    return check_floats(numbers, name, like.device)


def check_ids(ids: Tensor, name: str) -> Tensor:
    if ids.dtype not in _ID_TYPES:
        if ids.dtype not in _WIDE_UNSIGNED_TYPES:
            raise TypeError(f"{name} must hold integer ids, not {ids.dtype}")
        ids = ids.long()
    return ids.contiguous()


def flatten_rows(tensor: Tensor, name: str, row_shape: Sequence[int]) -> Tensor:
    """Take one value per row to (N,) or (N, D), and leave one value per sample as (N,)."""
    shape = tensor.shape
    if shape == row_shape:
        if len(shape) in (1, 2):
            return tensor
        return tensor.flatten(1) if shape else tensor.unsqueeze(0)
    if len(row_shape) > 1 and shape == row_shape[:1]:
        return tensor
    per_sample = f", or one per sample, {tuple(row_shape[:1])}" if len(row_shape) > 1 else ""
    raise ValueError(
        f"{name} must have one value per row, shape {tuple(row_shape)}{per_sample}; "
        f"got shape {tuple(shape)}"
    )


def check_group(group: Any, row_shape: Sequence[int], device: torch.device) -> Tensor:
    if check_tensor(group, "group", device).shape != row_shape[:1] or not row_shape:
        group = flatten_rows(group, "group", row_shape)
    return check_ids(group, "group")


def check_per_row(tensor: Tensor, name: str, row_shape: Sequence[int]) -> Tensor:
    """As `flatten_rows`, but dense, with a sample's value repeated for each of its rows."""
    if len(row_shape) > 1 and tensor.shape == row_shape[:1]:
        tensor = tensor.reshape(row_shape[0], *[1] * (len(row_shape) - 1)).expand(row_shape)
    return flatten_rows(tensor, name, row_shape).contiguous()


def check_exact(
    given: object, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    """For a tensor that our own code makes, but that a user could have replaced."""
    tensor = check_tensor(given, name)
    if (
        tensor.dtype is not dtype
        or tensor.shape != shape
        or tensor.device != device
        or not tensor.is_contiguous()
    ):
        raise ValueError(
            f"{name} must be a contiguous {dtype} tensor of shape {tuple(shape)} on {device}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )
