"""Reads per-class and per-group numbers as users hold them."""

from typing import Any

import torch
from torch import Tensor

from robustops.support.assertions import require
from robustops.support.dtypes import total_type
from robustops.support.numbers import as_float_tensor, in_id_order, refuse_gradient


def as_vector(
    numbers: Any, name: str, size: int | None = None, omits_zeros: bool = False
) -> Tensor:
    """Copy a list, array, tensor, mapping or pandas Series to a float64 vector on the CPU.

    Given `size`, one number stands for all.
    """
    refuse_gradient(numbers, name)
    if isinstance(numbers, Tensor):
        if numbers.is_meta:
            raise ValueError(
                f"{name} is on the meta device and holds no values; in a model that is built "
                'there, pass a list, or a tensor made with device="cpu"'
            )
        # A compiled graph keeps to its device, where a failed check is an assertion.
        vector = numbers if torch.compiler.is_compiling() else numbers.cpu()
        vector = vector.to(total_type(vector.device), copy=True)
    else:
        vector = as_float_tensor(in_id_order(numbers, name, size, omits_zeros))
    if vector.ndim == 0 and size is not None:
        return vector.repeat(size)
    if vector.ndim != 1 or len(vector) == 0 or size not in (None, len(vector)):
        expected = "a vector" if size is None else f"a vector of length {size}"
        raise ValueError(f"{name} must be {expected}, got shape {tuple(vector.shape)}")
    return vector


def as_counts(counts: Any, name: str, size: int | None = None) -> Tensor:
    vector = as_vector(counts, name, size, omits_zeros=True)
    require(vector.isfinite(), f"{name} must be finite")
    require(vector >= 0, f"{name} must not be negative")
    require(vector.sum() > 0, f"{name} must not be all zero")
    return vector


def class_prior(class_counts: Any) -> Tensor:
    """The class frequencies, with an empty class as frequent as the rarest one that has examples.

    A tiny frequency instead would make the empty class win every post-hoc prediction.
    """
    counts = as_counts(class_counts, "class_counts")
    counts = counts.maximum(torch.where(counts > 0, counts, torch.inf).min())
    return counts / counts.sum()


def log_odds(class_counts: Any) -> Tensor:
    """Each label's log(positives / negatives), from counts of shape (2,) or (labels, 2).

    As in `class_prior`, a side with no example is as frequent as the rarest one that has some.
    """
    table = class_counts
    if not isinstance(table, Tensor):
        table = as_float_tensor(in_id_order(table, "class_counts", 2, omits_zeros=True))
    if table.ndim not in (1, 2) or table.shape[-1] != 2:
        raise ValueError(
            "under a sigmoid class_counts must be (negatives, positives), of shape (2,) or "
            f"(labels, 2), got shape {tuple(table.shape)}"
        )
    negatives, positives = class_prior(table.flatten()).log().view(-1, 2).unbind(1)
    return positives - negatives
