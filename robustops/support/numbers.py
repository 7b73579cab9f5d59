"""Reads numbers as users hold them: lists, arrays, mappings and pandas Series."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_GROUPS = 2**24


def as_integer(number: Any, name: str) -> int:
    if isinstance(number, int | torch.SymInt):
        return number  # type: ignore[return-value]
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {number!r}") from None


def refuse_gradient(value: Any, name: str) -> None:
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"{name} requires grad, but it cannot be learned; detach it")


def as_float_tensor(numbers: Any) -> Tensor:
    """Copy anything but a tensor to float64 on the CPU, by position."""
    return torch.from_numpy(np.array(numbers, dtype=np.float64))


def in_id_order(numbers: Any, name: str, size: int | None, omits_zeros: bool) -> Any:
    """Put a mapping or Series in the order of its keys, if those are class or group ids.

    `Counter` and `value_counts` come in any order, and leave out the ids that never occur.
    """
    if not hasattr(numbers, "items") or getattr(numbers, "ndim", 1) != 1:
        return numbers
    by_key = dict(numbers.items())
    # JSON and CSV files turn ids into text, which sorts as "0", "1", "10", "2".
    if all(isinstance(key, str) and key.isdecimal() for key in by_key):
        by_key = {int(key): value for key, value in by_key.items()}
    if not all(isinstance(key, int | np.integer) and 0 <= key < MAX_GROUPS for key in by_key):
        if list(by_key) != sorted(by_key):
            raise ValueError(f"{name} is not keyed by id, so its order is unknown; pass a list")
        return list(by_key.values())
    ids = range(max(size or 0, max(by_key, default=-1) + 1))
    if not omits_zeros and len(by_key) < len(ids):
        raise ValueError(f"{name} has no value for id {next(i for i in ids if i not in by_key)}")
    return [by_key.get(key, 0) for key in ids]
