"""Launches csrc/group_weights.cpp, on totals that are a single partial sum."""

import functools
from typing import Any

import torch
from torch import Tensor

from robustops.kernels.cpu.native import native


def total(totals: Tensor, dtype: torch.dtype, is_mean: bool) -> tuple[Tensor, Tensor]:
    loss, coefficient = totals.new_empty((), dtype=dtype), totals.new_empty(1)
    native().total(totals, is_mean, loss, coefficient)
    return loss, coefficient


def summarise(totals: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    groups = totals.shape[2]
    sums, means = totals.new_empty(groups, dtype=dtype), totals.new_empty(groups, dtype=dtype)
    counts, coefficient = totals.new_empty(groups, dtype=torch.int64), totals.new_empty(groups)
    native().summarise(totals, sums, counts, means, coefficient)
    return sums, counts, means, coefficient


def _step(
    name: str,
    totals: Tensor,
    constants: Tensor,
    first_state: Tensor,
    second_state: Tensor,
    dtype: torch.dtype,
    *settings: Any,
) -> tuple[Tensor, Tensor]:
    outputs = totals.new_empty((), dtype=dtype), totals.new_empty(totals.shape[2])
    getattr(native(), name)(*outputs, totals, constants, first_state, second_state, *settings)
    return outputs


dro_step, cvar_step = functools.partial(_step, "dro_step"), functools.partial(_step, "cvar_step")
