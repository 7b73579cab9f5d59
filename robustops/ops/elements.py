"""Checks a batch in which every element is a row."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from robustops.kernels.interface import Elements
from robustops.ops import checks
from robustops.support.numbers import as_integer

_VECTORS = ("sample_weight", "pos_weight", "logit_offset")


def check_elements(batch: Elements) -> Elements:
    """Check a batch as a user gave it, and return it in the form that the kernels read."""
    name = "values" if batch.target is None else "input"
    input = checks.check_floats(batch.input, name)
    shape, device = input.shape, input.device
    target, group, mask = batch.target, batch.group, batch.mask
    if target is not None:
        target = like_input(checks.check_tensor(target, "target", device), input)
        check = checks.check_floats if target.is_floating_point() else checks.check_ids
        target = checks.flatten_rows(check(target, "target"), "target", shape).contiguous()
    if group is not None:
        group = checks.check_group(
            by_row(checks.check_tensor(group, "group"), shape), shape, device
        )
    if mask is not None:
        mask = by_row(checks.check_tensor(mask, "mask", device), shape)
        mask = checks.check_per_row(mask, "mask", shape)
        mask = mask if mask.dtype == torch.bool else mask != 0
    for field, vector, repeat in zip(_VECTORS, batch[4:7], batch[10:], strict=True):
        if vector is not None:
            _check_cycle(checks.check_floats(vector, field, device), repeat, field)
    vectors = [None if each is None else each.resolve_neg().contiguous() for each in batch[4:7]]
    return Elements(
        checks.flatten_rows(input, name, shape).contiguous(),
        group,
        mask,
        target,
        vectors[0],
        vectors[1],
        vectors[2],
        checks.check_grouping(batch.num_groups, group),
        batch.is_sigmoid,
        as_integer(batch.ignore_index, "ignore_index"),
        *batch[10:],
    )


def _check_cycle(vector: Tensor, repeat: int, name: str) -> None:
    if vector.ndim != 1 or len(vector) == 0 or repeat < 1:
        raise ValueError(f"{name} must be a vector that is not empty, with a positive repeat")


def shapes_match(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes are the same, but for dimensions of size 1 after the first."""
    return _essential(first) == _essential(second)


def _essential(shape: Sequence[int]) -> list[int]:
    # A scalar is what squeeze() leaves of a last batch of one sample.
    return [shape[0] if shape else 1, *[size for size in shape[1:] if size != 1]]


def like_input(target: Tensor, input: Tensor) -> Tensor:
    """The target in the shape of the input. (N, 1) against (N,) must not broadcast."""
    if target.shape == input.shape:
        return target
    if not shapes_match(target.shape, input.shape):
        raise ValueError(
            f"target must have one value for each of the input's, {tuple(input.shape)}, "
            f"but has the shape {tuple(target.shape)}"
        )
    return target.reshape(input.shape)


def by_row(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Give a value per position to each of its outputs. One per sample stays as (N,)."""
    if tensor.shape == shape or (tensor.ndim == 1 and tensor.shape == shape[:1]):
        return tensor
    if shapes_match(tensor.shape, shape):
        return tensor.reshape(shape)
    if shapes_match(tensor.shape, shape[:1]):
        return tensor.reshape(shape[:1])
    given, full = tuple(tensor.shape), tuple(shape)
    if len(given) == len(full) and given[0] == full[0] and _fits(given, full):
        return tensor.expand(shape)
    if len(full) > 2:
        is_first, is_last = given == (full[0], *full[2:]), given == full[:-1]
        if is_first and len(full) > 3 and not is_last:  # An image's pixels.
            return tensor.unsqueeze(1).expand(shape)
        # For a sequence the sizes decide nothing: padding would make them equal in some batch.
        if is_first or is_last:
            raise ValueError(
                f"a group, mask or sample_weight of shape {given} does not say which dimension of "
                f"{full} holds a position's outputs; unsqueeze(-1) it if they come last, as a "
                "token's do, or unsqueeze(1) if they are dimension 1"
            )
    return tensor


def _fits(sizes: Sequence[int], shape: Sequence[int]) -> bool:
    return all([size == 1 or size == full for size, full in zip(sizes, shape, strict=True)])  # noqa: C419


def expanded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A value per sample, position or row, as one per row."""
    tensor = by_row(tensor, shape)
    return (along(tensor, 0, shape) if tensor.ndim == 1 else tensor).expand(shape)


def times_sample_weight(
    factors: Tensor | None, sample_weight: Any, input: Tensor, shape: Sequence[int]
) -> Tensor:
    """Factors for rows of this shape, merged with a user's. The result broadcasts to the shape."""
    given = by_row(checks.check_numbers(sample_weight, "sample_weight", input), shape)
    given = along(given, 0, shape) if given.ndim == 1 else given
    return given if factors is None else factors * given


def weighted(batch: Elements, weight: Any, sample_weight: Any) -> Elements:
    """`weight` broadcasts as in torch's binary losses, and `sample_weight` as groups do."""
    input = batch.input
    factors = weight if weight is None else checks.check_numbers(weight, "weight", input)
    if sample_weight is not None:
        factors = times_sample_weight(factors, sample_weight, input, input.shape)
    assert factors is not None
    vector, repeat = as_cycle(factors, input.shape, "sample_weight" if weight is None else "weight")
    return batch._replace(sample_weight=vector, sample_weight_repeat=repeat)


def as_cycle(factors: Tensor, shape: Sequence[int], name: str) -> tuple[Tensor, int]:
    """A vector and its repeat, which give what broadcasting `factors` to `shape` would."""
    shape = shape or (1,)
    sizes = (1,) * (len(shape) - factors.ndim) + tuple(factors.shape)
    if len(sizes) > len(shape) or not _fits(sizes, shape):
        raise ValueError(
            f"{name} of shape {tuple(factors.shape)} does not broadcast to the input's, "
            f"{tuple(shape)}"
        )
    varying = [dimension for dimension, size in enumerate(sizes) if size != 1]
    if not varying or 0 in shape:
        return (factors.reshape(1) if factors.numel() == 1 else factors.new_ones(1)), 1
    span = slice(varying[0], varying[-1] + 1)
    if factors.ndim > 1:
        factors = factors.reshape(sizes[span]).expand(shape[span]).flatten()
    return factors, math.prod(shape[span.stop :])


def along(vector: Tensor, dimension: int, shape: Sequence[int]) -> Tensor:
    """Lay a vector along one dimension of `shape`, for broadcasting."""
    trailing = len(shape) - dimension - 1
    return vector.reshape(-1, *[1] * trailing) if trailing > 0 else vector
