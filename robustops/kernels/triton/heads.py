# mypy: allow-untyped-decorators
"""From the groups' totals to the result.

robustops/kernels/reference/heads.py defines the formulas. `numbers` is the gradient's scale, and
then the step size and the smoothing of Group DRO, or the alpha of CVaR.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from robustops.kernels.triton.robust_heads import cvar, dro, require_trained
from robustops.kernels.triton.sweeps import (
    EVERY_STAGE,
    LAST_STAGE,
    GroupRange,
    HeadConfig,
    add_up,
    read,
)

# With `ROWS` no head runs.
ROWS, TOTALS, GROUPS, TOTAL, SHARE, DRO, CVAR = map(tl.constexpr, range(7))


class GroupsHead(NamedTuple):
    sums: Any
    counts: Any
    means: Any
    coefficient: Any


class TotalHead(NamedTuple):
    loss: Any
    coefficient: Any
    group_weights: Any


class ShareHead(NamedTuple):
    loss: Any
    coefficient: Any
    constant_per_row: Any
    totals: Any


@triton.jit
def _copy(
    head: tl.tuple, config: HeadConfig, span: GroupRange, groups: tensor, known: tl.tuple
) -> tl.tuple:
    exists = groups < span.size
    tl.store(head[0] + groups, read(span.totals, 0, groups, span.size), mask=exists)
    tl.store(head[0] + span.size + groups, read(span.totals, 1, groups, span.size), mask=exists)
    return (groups,)


@triton.jit
def _summarise(
    head: GroupsHead, config: HeadConfig, span: GroupRange, groups: tensor, known: tl.tuple
) -> tl.tuple:
    sums, counts = read(span.totals, 0, groups, span.size), read(span.totals, 1, groups, span.size)
    exists, divisor = groups < span.size, tl.maximum(counts, 1.0)
    tl.store(head.sums + groups, sums.to(head.sums.dtype.element_ty), mask=exists)
    tl.store(head.counts + groups, counts.to(tl.int64), mask=exists)
    tl.store(head.means + groups, (sums / divisor).to(head.means.dtype.element_ty), mask=exists)
    tl.store(head.coefficient + groups, 1 / divisor, mask=exists)
    return (groups,)


@triton.jit
def _weighted_totals(
    head: TotalHead, config: HeadConfig, span: GroupRange, groups: tensor, known: tl.tuple
) -> tl.tuple:
    sums, counts = read(span.totals, 0, groups, span.size), read(span.totals, 1, groups, span.size)
    weights = read(head.group_weights, 0, groups, span.size)
    require_trained(counts, weights)
    return sums * weights, counts


@triton.jit
def _divide_weights(
    head: TotalHead, config: HeadConfig, span: GroupRange, groups: tensor, known: tl.tuple
) -> tl.tuple:
    weights = read(head.group_weights, 0, groups, span.size)
    tl.store(head.coefficient + groups, weights / known[0], mask=groups < span.size)
    return (groups,)


@triton.jit
def _total(head: TotalHead, config: HeadConfig, span: GroupRange) -> tensor:
    if head.group_weights is None:
        loss, rows = tl.load(span.totals), tl.load(span.totals + span.size)
    else:
        loss, rows = add_up(_weighted_totals, 2, 0, 0, head, config, span, ())
    divisor = rows if config.is_mean else tl.full((), 1, tl.float64)
    if head.group_weights is None:
        tl.store(head.coefficient, 1 / divisor)
    else:
        add_up(_divide_weights, 0, 1, 0, head, config, span, (divisor,))
    if config.stage == EVERY_STAGE or config.stage == LAST_STAGE:
        tl.store(head.loss, (loss / divisor).to(head.loss.dtype.element_ty))
    return divisor


@triton.jit
def _shared_totals(
    head: ShareHead, config: HeadConfig, span: GroupRange, groups: tensor, known: tl.tuple
) -> tl.tuple:
    sums, counts = read(span.totals, 0, groups, span.size), read(span.totals, 1, groups, span.size)
    if head.totals is not None:
        all_sums = read(head.totals, 0, groups, span.size) + sums
        all_counts = read(head.totals, 1, groups, span.size) + counts
        # If several threads hold one group, all must have read it.
        tl.debug_barrier()
        tl.store(head.totals + groups, all_sums, mask=groups < span.size)
        tl.store(head.totals + span.size + groups, all_counts, mask=groups < span.size)
    return sums * read(head.coefficient, 0, groups, span.size), counts


@triton.jit
def _share(head: ShareHead, config: HeadConfig, span: GroupRange) -> None:
    loss, rows = add_up(_shared_totals, 2, 0, 0, head, config, span, ())
    if config.stage == EVERY_STAGE or config.stage == LAST_STAGE:
        loss += rows * tl.load(head.constant_per_row)
        tl.store(head.loss, loss.to(head.loss.dtype.element_ty))


@triton.jit
def run_head(head: tl.tuple, config: HeadConfig, span: GroupRange, numbers: tl.tuple) -> tensor:
    """Returns what a `Total` divided by, and otherwise 1."""
    divisor = tl.full((), 1, tl.float64)
    if config.kind == TOTALS:
        add_up(_copy, 0, 0, 0, head, config, span, ())
    elif config.kind == GROUPS:
        add_up(_summarise, 0, 0, 0, head, config, span, ())
    elif config.kind == TOTAL:
        divisor = _total(head, config, span)
    elif config.kind == SHARE:
        _share(head, config, span)
    elif config.kind == DRO:
        dro(head, config, span, numbers)
    else:
        cvar(head, config, span, numbers)
    return divisor


@triton.jit
def as_numbers(first: tensor, second: tensor, third: tensor, dtype: tl.constexpr) -> tl.tuple:
    return tl.full((), first, dtype), tl.full((), second, dtype), tl.full((), third, dtype)


@triton.jit(do_not_specialize=["size", "groups_each"])
def head_kernel(
    head: tl.tuple,
    config: HeadConfig,
    totals: tensor,
    table: tensor,
    size: tl.int32,
    groups_each: tl.int32,
    gradient_scale: tl.float64,
    rate: tl.float64,
    smoothing: tl.float64,
) -> None:
    if config.stage == LAST_STAGE:  # noqa: SIM102 (the compiler decides this one)
        if tl.program_id(0) > 0:
            return
    first = tl.program_id(0) * groups_each
    span = GroupRange(totals, size, first, tl.minimum(first + groups_each, size), table)
    run_head(head, config, span, as_numbers(gradient_scale, rate, smoothing, tl.float64))
