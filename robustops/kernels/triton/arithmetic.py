# mypy: allow-untyped-decorators
"""Small formulas that keep their accuracy, and their meaning on infinities."""

import math

import triton
import triton.language as tl
from triton.language import tensor

INFINITY = tl.constexpr(math.inf)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def exp(x: tensor) -> tensor:
    """As `tl.exp`, less the three instructions that it spends on results below 1e-38."""
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * _LOG2_E)


@triton.jit
def times_unless_zero(coefficient: tensor, value: tensor) -> tensor:
    """A zero coefficient contributes 0 even on a -inf logit."""
    return tl.where(coefficient == 0, 0.0, coefficient * value)


@triton.jit
def log_of_sum(first: tensor, second: tensor) -> tensor:
    """Adds back what rounding the sum lost, so that a tiny `second` beside 1 still counts."""
    total = first + second
    return tl.log(total) + ((first - total) + second) / total
