"""The definition of the running average, and the interface that the other back ends share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robustops.support.dtypes import compute_type

Weight = float | Tensor
# Takes the averages, the values, the weight and the dither.
Launch = Callable[[Sequence[Tensor], Sequence[Tensor], Weight, float], None]


class Span(NamedTuple):
    """The addresses of an average and a value whose elements line up, without gaps.

    A complex element counts as two real ones. Spans of uint8 are copied.
    """

    position: int
    average: int
    value: int
    size: int
    average_type: torch.dtype
    value_type: torch.dtype


def prepare(spans: Sequence[Span], device: torch.device) -> Launch:
    """Do the work that repeated updates of the same memory can share."""
    return functools.partial(average_positions, [span.position for span in spans])


@torch.no_grad()
def average_positions(
    positions: Sequence[int],
    averages: Sequence[Tensor],
    values: Sequence[Tensor],
    weight: Weight,
    dither: float,
) -> None:
    for position in positions:
        average, value = averages[position], values[position]
        if average.is_complex():
            _blend(average.real, value.real, weight, dither)
            _blend(average.imag, value.imag, weight, dither)
        elif average.is_floating_point():
            _blend(average, value, weight, dither)
        else:
            average.copy_(value)


def _blend(target: Tensor, value: Tensor, weight: Weight, dither: float) -> None:
    dtype = compute_type(target.dtype)
    average, value = target.to(dtype), value.to(dtype)
    weight = average.new_empty(()).fill_(
        weight.reshape(()) if isinstance(weight, Tensor) else weight
    )
    # Subtracting keeps the sign of an unchanging -0.0.
    step = weight * (average - value)
    nearest = average - step
    lost = (average - nearest) - step
    # Late in a long mean every step is below the average's last place, and rounding to nearest
    # drops them all. With a dither spread evenly over [0, 1), the result moves to the next float
    # just often enough to make up for that. A dither of 1 never moves it.
    following = torch.nextafter(nearest, torch.full_like(lost, math.inf).copysign(lost))
    result = torch.where(lost.abs() > dither * (following - nearest).abs(), following, nearest)
    # An infinite difference would turn a mask of -inf into NaN.
    result = torch.where(lost.isnan(), (1 - weight) * average + weight * value, result)
    target.copy_(torch.where(weight == 1, value, torch.where(weight == 0, average, result)))
