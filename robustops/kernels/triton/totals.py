# mypy: allow-untyped-decorators
"""Per-group sums in a fixed order, without floating-point atomics, so that every run is the same.

A *part* is the totals of some rows: G sums, then G counts, in float64.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from robustops.kernels.triton.arrival import is_last

# Up to here each row is compared with each group. Beyond it, the rows are sorted by group.
MOST_COMPARED_GROUPS = 1024
# Values that a thread holds at a time. More would cost the whole kernel registers.
PER_THREAD = tl.constexpr(8)
# Counters that `add_parts` needs beyond one for each part.
SPARE_COUNTERS = 8


@triton.jit
def read_groups(group: tensor, owners: tensor, counted: tensor, num_groups: tensor) -> tensor:
    """Each row's group, or `num_groups` if the row does not count."""
    if group is None:
        ids = tl.where(counted, 0, num_groups)
    else:
        given = tl.load(group + owners, mask=counted, other=0).to(tl.int64)
        is_valid = counted & (given >= 0) & (given < num_groups)
        tl.device_assert(is_valid == counted, "group holds an id outside the valid range")
        ids = tl.where(is_valid, given.to(tl.int32), num_groups)
    return ids


@triton.jit
def sum_by_group(
    part: tensor,
    losses: tensor,
    ids: tensor,
    first: tensor,
    end: tensor,
    num_groups: tensor,
    block_groups: constexpr,
    threads: constexpr,
) -> None:
    """Make a part of the rows from `first` to `end`."""
    depth: constexpr = PER_THREAD * threads // block_groups
    count = (end - first).to(tl.int32)
    start = tl.full((), 0, tl.int32)
    while start < num_groups:
        groups = start + tl.arange(0, block_groups)
        sums = tl.full((depth, block_groups), 0, losses.dtype.element_ty)
        counts = tl.full((depth, block_groups), 0, tl.int32)
        done = tl.full((), 0, tl.int32)
        while done < count:
            rows = (done + tl.arange(0, depth))[:, None]
            exists = rows < count
            is_member = tl.load(ids + first + rows, mask=exists, other=-1) == groups[None, :]
            sums = tl.where(is_member, sums + tl.load(losses + first + rows, mask=exists), sums)
            counts += is_member.to(tl.int32)
            done += depth
        exists = groups < num_groups
        tl.store(part + groups, tl.sum(sums.to(tl.float64), 0), mask=exists)
        tl.store(part + num_groups + groups, tl.sum(counts, 0).to(tl.float64), mask=exists)
        start += block_groups


@triton.jit
def _add_into_first(
    first: tensor,
    count: tensor,
    stride: tensor,
    width: tensor,
    block: constexpr,
    depth: constexpr,
) -> None:
    start = tl.full((), 0, tl.int32)
    while start < width:
        columns = start + tl.arange(0, block)
        sums = tl.full((depth, block), 0, tl.float64)
        done = tl.full((), 0, tl.int32)
        while done < count:
            lines = (done + tl.arange(0, depth))[:, None]
            mask = (lines < count) & (columns < width)[None, :]
            sums += tl.load(first + lines * stride + columns[None, :], mask=mask, other=0.0)
            done += depth
        total = tl.sum(sums, 0)
        tl.debug_barrier()
        tl.store(first + columns, total, mask=columns < width)
        start += block


@triton.jit
def add_parts(
    parts: tensor,
    counters: tensor,
    tag: tensor,
    own: tensor,
    count: tensor,
    num_groups: tensor,
    block_groups: constexpr,
    threads: constexpr,
) -> tensor:
    """Add `count` parts into the first. True in the one program that finishes this.

    Each program brings its `own` part. They are added as a tree, each node by the program that
    completes it, so that no program is left alone with megabytes.
    """
    block: constexpr = min(2 * block_groups, threads)
    depth: constexpr = PER_THREAD // 2 * threads // block
    fan_in: constexpr = max(2 * depth, 8)
    width = 2 * num_groups
    node, level = own, tl.full((), 0, tl.int32)
    stride = width.to(tl.int64)
    goes_on = count > 0
    while goes_on & (count > 1):
        first = node // fan_in * fan_in
        siblings = tl.minimum(count - first, fan_in)
        # No two nodes share a counter, since there are fewer levels than siblings.
        goes_on = is_last(counters + first + level, tag, siblings)
        if goes_on:
            _add_into_first(parts + first * stride, siblings, stride, width, block, depth)
        node, count = node // fan_in, tl.cdiv(count, fan_in)
        stride *= fan_in
        level += 1
    tl.debug_barrier()
    return goes_on
