"""Per-group sums without atomics, so that every run gives the same bits."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from robustops.kernels.batches import Rows, Values, empty_like_rows, rows_per_id, upstream_shape
from robustops.kernels.dtypes import compute_type
from robustops.kernels.reference.group_reduce import row_groups
from robustops.kernels.triton.launch import divide_up, guard, launch, power_of_two_at_least

# Triton compiles assertions out unless asked, and would then also check every addition.
ASSERTIONS = {"debug": True, "sanitize_overflow": False}

# Up to here each row is compared with each group. Beyond it, the rows are sorted by group.
MOST_COMPARED_GROUPS = 1024
_COMPARISONS_PER_STEP = 2048
_GROUPS_PER_PROGRAM = 32
_PROGRAMS = 1024
# Keeps each float32 accumulator to a few thousand terms.
_MOST_CHUNK_ROWS = 2**18
_SORTED_BLOCK = 256
_GRADIENT_BLOCK = 1024


class Source(NamedTuple):
    """Where the gradient of each row's loss comes from."""

    upstream: Any
    row_stride: Any
    group_stride: Any
    coefficient: Any
    group: Any
    rows_per_id: Any
    num_groups: Any


@triton.jit
def _read_groups(
    group_ptr: tensor, rows: tensor, rows_per_id: tensor, counted: tensor, num_groups: tensor
) -> tl.tuple:
    """Each row's group, and whether the row is counted and its group in range."""
    ids = tl.load(group_ptr + rows // rows_per_id, mask=counted, other=0).to(tl.int64)
    is_valid = counted & (ids >= 0) & (ids < num_groups)
    tl.device_assert(is_valid == counted, "group holds an id outside the valid range")
    return ids.to(tl.int32), is_valid


@triton.jit
def row_gradients(source: Source, rows: tensor, counted: tensor, dtype: constexpr) -> tensor:
    if source.group is None:
        ids, is_valid = tl.zeros(rows.shape, tl.int32), counted
    else:
        ids, is_valid = _read_groups(
            source.group, rows, source.rows_per_id, counted, source.num_groups
        )
    offsets = rows * source.row_stride + ids.to(tl.int64) * source.group_stride
    gradients = tl.load(source.upstream + offsets, mask=is_valid, other=0.0).to(dtype)
    if source.coefficient is not None:
        gradients *= tl.load(source.coefficient + ids, mask=is_valid, other=0.0).to(dtype)
    return gradients


@triton.jit(do_not_specialize=["num_groups"])
def _compare_kernel(
    values_ptr: tensor,
    counts_ptr: tensor,
    group_ptr: tensor,
    totals_ptr: tensor,
    num_rows: tensor,
    chunk_rows: tensor,
    rows_per_id: tensor,
    num_groups: tensor,
    dtype: constexpr,
    block_groups: constexpr,
    block_rows: constexpr,
) -> None:
    """Sum one chunk of rows for one block of groups. A chunk's programs run together, in cache."""
    group_blocks = tl.cdiv(num_groups, block_groups)
    chunk = (tl.program_id(0) // group_blocks).to(tl.int64)
    groups = tl.program_id(0) % group_blocks * block_groups + tl.arange(0, block_groups)
    sums = tl.zeros((block_groups, block_rows), dtype)
    counts = tl.zeros((block_groups, block_rows), dtype)
    start = chunk * chunk_rows
    end = tl.minimum(start + chunk_rows, num_rows)
    while start < end:
        rows = start + tl.arange(0, block_rows)
        exists = rows < num_rows
        values = tl.load(values_ptr + rows, mask=exists, other=0.0).to(dtype)
        if counts_ptr is None:
            count = exists.to(dtype)
        else:
            count = tl.load(counts_ptr + rows, mask=exists, other=0).to(dtype)
        if group_ptr is None:
            sums += values[None, :]
            counts += count[None, :]
        else:
            ids, is_valid = _read_groups(group_ptr, rows, rows_per_id, count != 0, num_groups)
            is_member = tl.where(is_valid, ids, -1)[None, :] == groups[:, None]
            sums = tl.where(is_member, sums + values[None, :], sums)
            counts = tl.where(is_member, counts + 1, counts)
        start += block_rows
    totals = totals_ptr + chunk * 2 * num_groups + groups
    tl.store(totals, tl.sum(sums.to(tl.float64), 1), mask=groups < num_groups)
    tl.store(totals + num_groups, tl.sum(counts.to(tl.float64), 1), mask=groups < num_groups)


@triton.jit
def _sum_ranges(values_ptr: tensor, starts: tensor, ends: tensor) -> tensor:
    lanes = tl.arange(0, 64)[None, :]
    sums = tl.zeros((starts.shape[0], 64), tl.float64)
    longest = tl.max(ends - starts, 0)
    done = tl.zeros((), tl.int64)
    while done < longest:
        offsets = starts[:, None] + done + lanes
        sums += tl.load(values_ptr + offsets, mask=offsets < ends[:, None], other=0.0).to(
            tl.float64
        )
        done += 64
    return tl.sum(sums, 1)


@triton.jit(do_not_specialize=["num_groups"])
def _sorted_kernel(
    values_ptr: tensor,
    block_sums_ptr: tensor,
    bounds_ptr: tensor,
    totals_ptr: tensor,
    num_groups: tensor,
    block: constexpr,
    block_groups: constexpr,
) -> None:
    """Whole blocks inside a group are already summed, so one huge group holds nobody up."""
    groups = tl.program_id(0) * block_groups + tl.arange(0, block_groups)
    exists = groups < num_groups
    starts = tl.load(bounds_ptr + groups, mask=exists, other=0)
    ends = tl.load(bounds_ptr + groups + 1, mask=exists, other=0)
    head_ends = tl.minimum(tl.cdiv(starts, block) * block, ends)
    tail_starts = tl.maximum(ends // block * block, head_ends)
    sums = _sum_ranges(values_ptr, starts, head_ends)
    sums += _sum_ranges(block_sums_ptr, head_ends // block, tail_starts // block)
    sums += _sum_ranges(values_ptr, tail_starts, ends)
    tl.store(totals_ptr + groups, sums, mask=exists)
    tl.store(totals_ptr + num_groups + groups, (ends - starts).to(tl.float64), mask=exists)


@triton.jit
def _gradient_kernel(
    gradient_ptr: tensor,
    mask_ptr: tensor,
    source: Source,
    num_rows: tensor,
    dtype: constexpr,
    block: constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    exists = rows < num_rows
    counted = exists
    if mask_ptr is not None:
        counted = tl.load(mask_ptr + rows, mask=exists, other=0) != 0
    gradients = row_gradients(source, rows, counted, dtype)
    tl.store(gradient_ptr + rows, gradients.to(gradient_ptr.dtype.element_ty), mask=exists)


def forward(batch: Values, statistics: int) -> tuple[Tensor, Tensor | None]:
    _guard(batch)
    values, group, mask, num_groups = batch
    return sum_by_group(values, mask, group, num_groups), None


def backward(
    batch: Values, saved: Tensor | None, upstream: Tensor, coefficient: Tensor | None
) -> Tensor:
    _guard(batch)
    gradient = empty_like_rows(batch, batch.input.dtype)
    if num_rows := gradient.numel():
        launch(
            _gradient_kernel,
            (divide_up(num_rows, _GRADIENT_BLOCK),),
            gradient.device,
            *(gradient, batch.mask, gradient_source(batch, upstream, coefficient), num_rows),
            *(_triton_type(gradient), _GRADIENT_BLOCK),
        )
    return gradient


def guard_group(batch: Rows | Values) -> None:
    if (group := batch.group) is not None:
        size = math.prod(batch.row_shape()[: max(group.ndim, 1)])
        guard(group, "group", batch.input.device, size)


def _guard(batch: Values) -> None:
    values = batch.input
    guard(values, "values", values.device, math.prod(values.shape[:2]))
    guard(batch.mask, "mask", values.device, values.numel())
    guard_group(batch)


def gradient_source(batch: Rows | Values, upstream: Tensor, coefficient: Tensor | None) -> Source:
    guard(upstream, "upstream", batch.input.device, upstream_shape(batch) if upstream.ndim else 1)
    if upstream.ndim > 1:
        upstream = upstream.flatten()
    stride = upstream.stride(0) if upstream.ndim else 0
    strides = (0, stride) if batch.num_groups else (stride, 0)
    shared_rows = rows_per_id(batch.group, batch.row_shape())
    return Source(upstream, *strides, coefficient, batch.group, shared_rows, batch.num_groups)


def sum_by_group(
    values: Tensor, counts: Tensor | None, group: Tensor | None, num_groups: int
) -> Tensor:
    """With `group`, `counts` is a mask. Without, all `values` are summed and so are `counts`."""
    num_rows = values.numel()
    if num_rows == 0:
        return values.new_zeros((1, 2, num_groups), dtype=torch.float64)
    if num_groups > MOST_COMPARED_GROUPS:
        return _sum_sorted(values, counts, group, num_groups)
    block_groups = min(power_of_two_at_least(num_groups), _GROUPS_PER_PROGRAM)
    block_rows = _COMPARISONS_PER_STEP // max(block_groups, 2)
    group_blocks = divide_up(num_groups, block_groups)
    even_share = divide_up(num_rows * group_blocks, _PROGRAMS * block_rows) * block_rows
    chunk_rows = min(max(even_share, 4 * block_rows), _MOST_CHUNK_ROWS)
    chunks = divide_up(num_rows, chunk_rows)
    totals = values.new_empty((chunks, 2, num_groups), dtype=torch.float64)
    launch(
        _compare_kernel,
        (chunks * group_blocks,),
        values.device,
        *(values, counts, group, totals),
        *(num_rows, chunk_rows, rows_per_id(group, values.shape), num_groups),
        *(_triton_type(values), block_groups, block_rows),
        **ASSERTIONS,
    )
    return totals


def _sum_sorted(
    values: Tensor, mask: Tensor | None, group: Tensor | None, num_groups: int
) -> Tensor:
    ids = row_groups(group, mask, num_groups, values).int()
    if mask is not None:
        ids = torch.where(mask, ids, num_groups)
    ids, order = ids.flatten().sort(stable=True)
    bounds = torch.searchsorted(
        ids, torch.arange(num_groups + 1, dtype=ids.dtype, device=ids.device)
    )
    ordered = values.flatten()[order]
    blocks = ordered[: len(ordered) // _SORTED_BLOCK * _SORTED_BLOCK].view(-1, _SORTED_BLOCK)
    block_sums = blocks.sum(1, dtype=compute_type(values.dtype))
    totals = values.new_empty((1, 2, num_groups), dtype=torch.float64)
    launch(
        _sorted_kernel,
        (divide_up(num_groups, _GROUPS_PER_PROGRAM),),
        values.device,
        *(ordered, block_sums, bounds, totals, num_groups, _SORTED_BLOCK, _GROUPS_PER_PROGRAM),
        num_warps=8,
    )
    return totals


def _triton_type(values: Tensor) -> Any:
    return tl.float64 if values.dtype == torch.float64 else tl.float32
