# mypy: allow-untyped-decorators
"""The totals of very many groups, from rows that are sorted by group."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from robustops.kernels.triton.launch import divide_up, launcher

_ROWS_PER_BLOCK = 256
_GROUPS_PER_PROGRAM = 32


@triton.jit
def _sum_ranges(values: tensor, starts: tensor, ends: tensor) -> tensor:
    lanes = tl.arange(0, 64)[None, :]
    sums = tl.zeros((starts.shape[0], 64), tl.float64)
    longest = tl.max(ends - starts, 0)
    done = tl.zeros((), tl.int64)
    while done < longest:
        offsets = starts[:, None] + done + lanes
        sums += tl.load(values + offsets, mask=offsets < ends[:, None], other=0.0).to(tl.float64)
        done += 64
    return tl.sum(sums, 1)


@triton.jit(do_not_specialize=["num_groups"])
def sorted_totals_kernel(
    losses: tensor,
    block_sums: tensor,
    bounds: tensor,
    totals: tensor,
    num_groups: tl.int32,
    block: constexpr,
    block_groups: constexpr,
) -> None:
    """Whole blocks inside a group are already summed, so one huge group holds nobody up."""
    groups = tl.program_id(0) * block_groups + tl.arange(0, block_groups)
    exists = groups < num_groups
    starts = tl.load(bounds + groups, mask=exists, other=0)
    ends = tl.load(bounds + groups + 1, mask=exists, other=0)
    head_ends = tl.minimum(tl.cdiv(starts, block) * block, ends)
    tail_starts = tl.maximum(ends // block * block, head_ends)
    sums = _sum_ranges(losses, starts, head_ends)
    sums += _sum_ranges(block_sums, head_ends // block, tail_starts // block)
    sums += _sum_ranges(losses, tail_starts, ends)
    tl.store(totals + groups, sums, mask=exists)
    tl.store(totals + num_groups + groups, (ends - starts).to(tl.float64), mask=exists)


def sorted_totals(losses: Tensor, ids: Tensor, num_groups: int) -> Tensor:
    """Both are flat. A row that does not count has the id `num_groups`."""
    ids, order = ids.sort(stable=True)
    every_id = torch.arange(num_groups + 1, dtype=ids.dtype, device=ids.device)
    ordered = losses[order]
    blocks = ordered[: len(ordered) // _ROWS_PER_BLOCK * _ROWS_PER_BLOCK].view(-1, _ROWS_PER_BLOCK)
    totals = losses.new_empty((1, 2, num_groups), dtype=torch.float64)
    launcher(sorted_totals_kernel, losses.device, 8, losses.dtype)(
        divide_up(num_groups, _GROUPS_PER_PROGRAM),
        *(ordered, blocks.sum(1), torch.searchsorted(ids, every_id), totals),
        *(num_groups, _ROWS_PER_BLOCK, _GROUPS_PER_PROGRAM),
    )
    return totals
