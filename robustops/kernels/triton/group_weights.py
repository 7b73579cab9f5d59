"""From the groups' partial totals to the loss, each in a single program.

robustops/kernels/reference/group_weights.py defines the formulas. A step first adds the partial
totals up, and then sweeps over the groups, with a barrier between sweeps.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from robustops.kernels.reference import group_weights as reference
from robustops.kernels.triton.group_reduce import ASSERTIONS, MOST_COMPARED_GROUPS
from robustops.kernels.triton.launch import divide_up, guard, launch, power_of_two_at_least

_MEMORY = tl.constexpr(reference.MEMORY)
_INFINITY = tl.constexpr(float("inf"))
# Float64 values that a program holds at a time, in any one array.
_TILE = tl.constexpr(1024)
# A lone program gains nothing from the occupancy that NVIDIA's assembler would spill registers for.
_LAUNCH = {"num_warps": 8} if torch.version.hip else {"num_warps": 8, "maxnreg": 255}


@triton.jit
def _add_parts(totals_ptr: tensor, parts: tensor, groups: tensor, size: tensor) -> tl.tuple:
    depth: constexpr = _TILE // groups.shape[0]
    sums = tl.zeros((depth, groups.shape[0]), tl.float64)
    counts = tl.zeros_like(sums)
    first = tl.zeros((), tl.int64)
    while first < parts:
        part = (first + tl.arange(0, depth))[:, None]
        pointers = totals_ptr + part * 2 * size + groups[None, :]
        mask = (part < parts) & (groups < size)[None, :]
        sums += tl.load(pointers, mask=mask, other=0.0)
        counts += tl.load(pointers + size, mask=mask, other=0.0)
        first += depth
    return tl.sum(sums, 0), tl.sum(counts, 0)


@triton.jit
def _row(table_ptr: tensor, row: constexpr, groups: tensor, size: tensor) -> tensor:
    """Past the last group this reads as a group that is absent and has no training example."""
    return tl.load(table_ptr + row * size + groups, mask=groups < size, other=0.0)


@triton.jit(do_not_specialize=["parts", "size"])
def _total_kernel(
    totals_ptr: tensor,
    parts: tensor,
    size: tensor,
    loss_ptr: tensor,
    coefficient_ptr: tensor,
    is_mean: constexpr,
    block: constexpr,
) -> None:
    only = tl.arange(0, block)
    sums, counts = _add_parts(totals_ptr, parts, only, size)
    divisor = counts if is_mean else tl.zeros_like(counts) + 1
    tl.store(loss_ptr + only, (sums / divisor).to(loss_ptr.dtype.element_ty))
    tl.store(coefficient_ptr + only, 1 / divisor)


@triton.jit(do_not_specialize=["parts", "size"])
def _summarise_kernel(
    totals_ptr: tensor,
    parts: tensor,
    size: tensor,
    sums_ptr: tensor,
    counts_ptr: tensor,
    means_ptr: tensor,
    coefficient_ptr: tensor,
    block: constexpr,
) -> None:
    groups = tl.program_id(0) * block + tl.arange(0, block)
    sums, counts = _add_parts(totals_ptr, parts, groups, size)
    exists, divisor = groups < size, tl.maximum(counts, 1.0)
    tl.store(sums_ptr + groups, sums.to(sums_ptr.dtype.element_ty), mask=exists)
    tl.store(counts_ptr + groups, counts.to(tl.int64), mask=exists)
    tl.store(means_ptr + groups, (sums / divisor).to(means_ptr.dtype.element_ty), mask=exists)
    tl.store(coefficient_ptr + groups, 1 / divisor, mask=exists)


@triton.jit
def _begin_step(
    totals_ptr: tensor,
    parts: tensor,
    size: tensor,
    constants_ptr: tensor,
    work_ptr: tensor,
    is_training: constexpr,
    block: constexpr,
) -> tl.tuple:
    """Leave the groups' means and counts in `work`. Return the plain loss and if it is usable."""
    loss = tl.zeros((block,), tl.float64)
    rows = tl.zeros_like(loss)
    start = tl.zeros((), tl.int32)
    while start < size:
        groups = start + tl.arange(0, block)
        sums, counts = _add_parts(totals_ptr, parts, groups, size)
        if is_training:
            tl.device_assert(
                (counts == 0) | (_row(constants_ptr, 0, groups, size) > 0),
                "group holds an id, but group_counts gives that group no training example",
            )
        tl.store(work_ptr + groups, sums / tl.maximum(counts, 1.0), mask=groups < size)
        tl.store(work_ptr + size + groups, counts, mask=groups < size)
        loss += sums
        rows += counts
        start += block
    tl.debug_barrier()
    plain_loss = tl.sum(loss, 0)
    return plain_loss, (tl.abs(plain_loss) < _INFINITY) & (tl.sum(rows, 0) > 0)


@triton.jit
def _apply_weights(
    weights: tensor,
    groups: tensor,
    size: tensor,
    work_ptr: tensor,
    coefficient_ptr: tensor,
    gradient_scale: tensor,
) -> tensor:
    counts = _row(work_ptr, 1, groups, size)
    coefficient = tl.where(counts > 0, gradient_scale * weights / counts, 0.0)
    tl.store(coefficient_ptr + groups, coefficient, mask=groups < size)
    return weights * _row(work_ptr, 0, groups, size)


@triton.jit
def _fold(top: tensor, values: tensor, wanted: tensor) -> tl.tuple:
    """For a running softmax: the new maximum, the factor on the old sums, and the new terms."""
    new_top = tl.maximum(top, tl.max(tl.where(wanted, values, -_INFINITY), 0))
    rescale = tl.where(new_top > top, tl.exp(top - new_top), 1.0)
    return new_top, rescale, tl.where(wanted, tl.exp(values - new_top), 0.0)


@triton.jit
def _scores(
    work_ptr: tensor, constants_ptr: tensor, groups: tensor, size: tensor, baseline: tensor
) -> tensor:
    """`baseline` is the score of an absent group, or None if it keeps its own."""
    scores = _row(work_ptr, 0, groups, size) + _row(constants_ptr, 1, groups, size)
    scores -= _row(constants_ptr, 2, groups, size)
    if baseline is not None:
        scores = tl.where(_row(work_ptr, 1, groups, size) > 0, scores, baseline)
    return tl.where(_row(constants_ptr, 0, groups, size) > 0, scores, 0.0)


@triton.jit
def _move_level(
    work_ptr: tensor,
    constants_ptr: tensor,
    log_weights_ptr: tensor,
    level_ptr: tensor,
    size: tensor,
    is_usable: tensor,
    block: constexpr,
) -> tensor:
    top = tl.full((), -_INFINITY, tl.float64)
    mass, weighted = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    start = tl.zeros((), tl.int32)
    while start < size:
        groups = start + tl.arange(0, block)
        is_present = _row(work_ptr, 1, groups, size) > 0
        top, rescale, shares = _fold(top, _row(log_weights_ptr, 0, groups, size), is_present)
        scores = _scores(work_ptr, constants_ptr, groups, size, None)
        mass = mass * rescale + tl.sum(shares, 0)
        weighted = weighted * rescale + tl.sum(shares * scores, 0)
        start += block
    memory = tl.full((), _MEMORY, tl.float64)
    above = memory * tl.load(level_ptr) + weighted / mass
    below = memory * tl.load(level_ptr + 1) + 1
    # Every thread reads the level before one overwrites it.
    tl.debug_barrier()
    tl.store(level_ptr, above, mask=is_usable)
    tl.store(level_ptr + 1, below, mask=is_usable)
    return above / below


@triton.jit(do_not_specialize=["parts", "size"])
def _dro_kernel(
    totals_ptr: tensor,
    parts: tensor,
    size: tensor,
    constants_ptr: tensor,
    log_weights_ptr: tensor,
    level_ptr: tensor,
    work_ptr: tensor,
    loss_ptr: tensor,
    coefficient_ptr: tensor,
    is_training: constexpr,
    lagged: constexpr,
    gradient_scale: tl.float64,
    step_size: tl.float64,
    smoothing: tl.float64,
    normalize: constexpr,
    absent_at_level: constexpr,
    block: constexpr,
) -> None:
    plain_loss, is_usable = _begin_step(
        totals_ptr, parts, size, constants_ptr, work_ptr, is_training, block
    )
    lanes = tl.arange(0, block)
    if is_training:
        rate, mixed_in = tl.full((), step_size, tl.float64), tl.full((), smoothing, tl.float64)
        if absent_at_level:
            baseline = _move_level(
                work_ptr, constants_ptr, log_weights_ptr, level_ptr, size, is_usable, block
            )
        else:
            baseline: constexpr = None  # type: ignore[no-redef]
        if normalize:
            norm = tl.zeros((), tl.float64)
            start = tl.zeros((), tl.int32)
            while start < size:
                scores = _scores(work_ptr, constants_ptr, start + lanes, size, baseline)
                norm += tl.sum(tl.abs(scores), 0)
                start += block
            rate = tl.where(norm > 0, rate / norm, rate)
        top = tl.full((), -_INFINITY, tl.float64)
        mass, trained = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
        start = tl.zeros((), tl.int32)
        while start < size:
            groups = start + lanes
            is_trained = _row(constants_ptr, 0, groups, size) > 0
            moved = _row(log_weights_ptr, 0, groups, size)
            moved += rate * _scores(work_ptr, constants_ptr, groups, size, baseline)
            top, rescale, shares = _fold(top, moved, is_trained)
            mass = mass * rescale + tl.sum(shares, 0)
            trained += tl.sum(is_trained.to(tl.float64), 0)
            start += block
        log_mass, floor = tl.log(mass), mixed_in / trained

    loss = tl.zeros((block,), tl.float64)
    start = tl.zeros((), tl.int32)
    while start < size:
        groups = start + lanes
        is_trained = _row(constants_ptr, 0, groups, size) > 0
        log_weights = _row(log_weights_ptr, 0, groups, size)
        if is_training:
            moved = log_weights + rate * _scores(work_ptr, constants_ptr, groups, size, baseline)
            moved = (moved - top) - log_mass
            if mixed_in > 0:
                moved = tl.log((1 - mixed_in) * tl.exp(moved) + floor)
            moved = tl.where(is_usable, moved, log_weights)
            # With few groups several threads hold each one, and all must have read it.
            tl.debug_barrier()
            tl.store(log_weights_ptr + groups, moved, mask=is_trained)
            if not lagged:
                log_weights = moved
        weights = tl.where(is_trained, tl.exp(log_weights), 0.0)
        loss += _apply_weights(weights, groups, size, work_ptr, coefficient_ptr, gradient_scale)
        loss += weights * _row(constants_ptr, 1, groups, size)
        start += block
    tl.store(
        loss_ptr, tl.where(is_usable, tl.sum(loss, 0), plain_loss).to(loss_ptr.dtype.element_ty)
    )


@triton.jit(do_not_specialize=["parts", "size"])
def _cvar_kernel(
    totals_ptr: tensor,
    parts: tensor,
    size: tensor,
    constants_ptr: tensor,
    running_ptr: tensor,
    seen_ptr: tensor,
    work_ptr: tensor,
    loss_ptr: tensor,
    coefficient_ptr: tensor,
    is_training: constexpr,
    lagged: constexpr,
    gradient_scale: tl.float64,
    alpha: tl.float64,
    block: constexpr,
) -> None:
    """All the groups are one block. Each counts the examples that rank ahead of it."""
    plain_loss, is_usable = _begin_step(
        totals_ptr, parts, size, constants_ptr, work_ptr, is_training, block
    )
    groups = tl.arange(0, block)
    running = _row(running_ptr, 0, groups, size)
    scores = running
    if is_training:
        moves = tl.where(is_usable, _row(work_ptr, 1, groups, size), 0.0) > 0
        means, memory = _row(work_ptr, 0, groups, size), tl.full((), _MEMORY, tl.float64)
        is_seen = _row(seen_ptr, 0, groups, size) > 0
        moved = tl.where(is_seen, memory * running + (1 - memory) * means, means)
        if not lagged:
            scores = tl.where(moves, moved, running)
    scores += _row(constants_ptr, 1, groups, size)
    tl.store(work_ptr + 2 * size + groups, scores, mask=groups < size)
    tl.debug_barrier()

    # Read back, so that a group's score has the same bits on both sides of each comparison.
    own = _row(work_ptr, 2, groups, size)[None, :]
    depth: constexpr = _TILE // block
    ahead = tl.zeros((depth, block), tl.float64)
    start = tl.zeros((), tl.int32)
    while start < size:
        others = (start + tl.arange(0, depth))[:, None]
        theirs = _row(work_ptr, 2, others, size)
        is_ahead = (theirs > own) | ((theirs == own) & (others < groups[None, :]))
        ahead += tl.where(is_ahead, _row(constants_ptr, 0, others, size), 0.0)
        start += depth
    sizes = _row(constants_ptr, 0, groups, size)
    budget = tl.full((), alpha, tl.float64) * tl.sum(sizes, 0)
    weights = tl.minimum(sizes, tl.maximum(budget - tl.sum(ahead, 0), 0.0)) / budget
    loss = tl.sum(
        _apply_weights(weights, groups, size, work_ptr, coefficient_ptr, gradient_scale), 0
    )
    tl.store(loss_ptr, tl.where(is_usable, loss, plain_loss).to(loss_ptr.dtype.element_ty))
    if is_training:
        tl.store(running_ptr + groups, moved, mask=moves)
        tl.store(seen_ptr + groups, 1.0, mask=moves)


def total(totals: Tensor, dtype: torch.dtype, is_mean: bool) -> tuple[Tensor, Tensor]:
    loss, coefficient = totals.new_empty((), dtype=dtype), totals.new_empty(1)
    _launch(_total_kernel, totals, loss, coefficient, is_mean)
    return loss, coefficient


def summarise(totals: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    size = totals.shape[2]
    sums, counts, means, coefficient = (
        totals.new_empty(size, dtype=kind) for kind in (dtype, torch.int64, dtype, torch.float64)
    )
    programs = divide_up(size, _TILE.value)
    _launch(_summarise_kernel, totals, sums, counts, means, coefficient, programs=programs)
    return sums, counts, means, coefficient


def dro_step(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _step(_dro_kernel, *arguments)


def cvar_step(totals: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    if totals.shape[2] > MOST_COMPARED_GROUPS:
        # Sorting beats comparing every pair of groups.
        return reference.cvar_step(totals, *arguments)
    return _step(_cvar_kernel, totals, *arguments)


def _step(
    kernel: Any,
    totals: Tensor,
    constants: Tensor,
    first_state: Tensor,
    second_state: Tensor,
    dtype: torch.dtype,
    *settings: bool | float,
) -> tuple[Tensor, Tensor]:
    size, device = totals.shape[2], totals.device
    for operand, name, values in (
        (constants, "constants", 3 * size),
        (first_state, "the criterion's state", size),
        (second_state, "the criterion's state", 2 if kernel is _dro_kernel else size),
    ):
        guard(operand, name, device, values)
        # Triton would compile for any type, and round the state to it at each step.
        if operand.dtype != totals.dtype:
            raise ValueError(
                f"{name} must be {totals.dtype}, not {operand.dtype}; was it replaced?"
            )
    loss, coefficient = totals.new_empty((), dtype=dtype), totals.new_empty(size)
    tensors = (constants, first_state, second_state, totals.new_empty(3 * size), loss, coefficient)
    _launch(kernel, totals, *tensors, *settings, **ASSERTIONS)
    return loss, coefficient


def _launch(
    kernel: Any, totals: Tensor, *arguments: Any, programs: int = 1, **options: Any
) -> None:
    parts, _, size = totals.shape
    block = min(power_of_two_at_least(size), _TILE.value)
    arguments = (totals, parts, size, *arguments, block)
    launch(kernel, (programs,), totals.device, *arguments, **_LAUNCH, **options)
