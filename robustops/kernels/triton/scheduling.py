"""Shares a batch's tiles among programs, and decides when one read of the logits pays."""

import itertools
import math
from typing import NamedTuple

import torch

from robustops.kernels.interface import Cvar, Dro, Head, Operands, Rows, Share, Total
from robustops.kernels.triton.arrival import MOST_ARRIVALS
from robustops.kernels.triton.launch import divide_up, power_of_two_at_least
from robustops.kernels.triton.passes import MOST_SPLITS
from robustops.kernels.triton.row_sums import FIELDS
from robustops.kernels.triton.tiling import Tiling
from robustops.kernels.triton.totals import MOST_COMPARED_GROUPS, PER_THREAD, SPARE_COUNTERS

# None of these is read from the device, so that the order of every sum follows from the shapes.
# With fewer programs than this, wide rows are split.
_ENOUGH_PROGRAMS = 512
# With more than this, a program takes several tiles, up to so many elements.
_MANY_PROGRAMS = 1024
_ELEMENTS_EACH = 2**15
_LEAST_SPLIT_BLOCKS = 4
# A part is as large as the totals, so a team brings many rows to it. But the upper limit keeps each
# float32 sum to a few thousand terms.
_LEAST_TEAM_ROWS, _MOST_TEAM_ROWS = 64, 2**15

# Smaller inputs are still in the cache for the backward pass.
LEAST_EARLY_BYTES = 2**24
# Some 300 tiles are between their two reads at any time, and must fit in the cache together.
_MOST_EARLY_TILE_BYTES = 2**17
# Counting the rows first may add this share to what is read, all of it from the cache.
_MOST_COUNTING = 1 / 4
_MOST_COUNTED_GROUPS = 64


class Shares(NamedTuple):
    """Each of the `programs` takes `tiles_each` tiles, and of those one of `splits` spans."""

    programs: int
    tiles_each: int
    splits: int
    span: int


class Early(NamedTuple):
    """A forward pass that also writes the gradient."""

    shares: Shares
    counts_first: bool


def share_tiles(tiling: Tiling, may_split: bool) -> Shares:
    tiles, blocks = tiling.tiles, divide_up(tiling.classes, tiling.block_classes)
    if may_split and tiles and tiling.block_rows == 1 and blocks >= _LEAST_SPLIT_BLOCKS:
        wanted = min(_ENOUGH_PROGRAMS // tiles, MOST_SPLITS.value)
        if wanted > 1:
            span = divide_up(blocks, wanted) * tiling.block_classes
            splits = divide_up(tiling.classes, span)
            return Shares(tiles * splits, 1, splits, span)
    most = _ELEMENTS_EACH // (tiling.block_rows * tiling.classes)
    return _whole_rows(tiling, min(tiles // _MANY_PROGRAMS, most))


def _whole_rows(tiling: Tiling, tiles_each: int) -> Shares:
    tiles_each = max(tiles_each, 1)
    # An empty batch still has a head to run.
    return Shares(max(divide_up(tiling.tiles, tiles_each), 1), tiles_each, 1, tiling.classes)


def plan_early(batch: Operands, head: Head, tiling: Tiling, shares: Shares) -> Early | None:
    """How the forward pass should write the gradient, if its weights are known and that pays."""
    size = math.prod(batch.row_shape())
    if (
        size * tiling.row_bytes < LEAST_EARLY_BYTES
        or tiling.block_rows * tiling.row_bytes > _MOST_EARLY_TILE_BYTES
        or shares.splits > 1
        # Its gradient is nearly always scaled, and that of given losses reads nothing.
        or batch.input.dtype is torch.float16
        or batch.target is None
    ):
        return None
    at_once = Early(shares, False)
    if isinstance(head, Share) or (isinstance(head, Total) and not head.is_mean):
        return at_once
    if not isinstance(batch, Rows):
        return at_once if isinstance(head, Total) and batch.mask is None else None
    if isinstance(head, Total):
        if batch.is_soft():
            return at_once
        # Images and sequences usually have ignored rows, and a wrong guess costs one more write.
        may_guess = batch.input.ndim == 2 and not batch.sums_class_weights()
        return _counting_first(tiling, shares, 8 * size) or (at_once if may_guess else None)
    if isinstance(head, Dro | Cvar) and head.lagged and batch.num_groups <= _MOST_COUNTED_GROUPS:
        # Comparing an id with a group takes about as long as reading a byte.
        return _counting_first(tiling, shares, (16 + batch.num_groups) * size)
    return None


def _counting_first(tiling: Tiling, shares: Shares, cost: int) -> Early | None:
    """Every program reads `cost` bytes first, so it needs enough tiles to make up for them."""
    tiles_each = math.ceil(cost / (_MOST_COUNTING * tiling.block_rows * tiling.row_bytes))
    if tiles_each <= shares.tiles_each:
        return Early(shares, True)
    fewer = _whole_rows(tiling, tiles_each)
    return Early(fewer, True) if fewer.programs >= _MANY_PROGRAMS else None


def is_fused(num_groups: int) -> bool:
    """Whether the forward kernel goes on from the rows' losses to the head."""
    return 0 < num_groups <= MOST_COMPARED_GROUPS


def groups_per_block(tiling: Tiling, num_groups: int) -> int:
    return min(power_of_two_at_least(num_groups), 32 * tiling.warps)


def team_size(tiling: Tiling, shares: Shares, size: int, num_groups: int) -> int:
    per_step = PER_THREAD.value * 32 * tiling.warps // groups_per_block(tiling, num_groups)
    rows = min(max(4 * per_step, _LEAST_TEAM_ROWS, size // _MANY_PROGRAMS), _MOST_TEAM_ROWS)
    return min(max(rows // (shares.tiles_each * tiling.block_rows), 1), MOST_ARRIVALS)


def lay_out_work(
    shares: Shares, teams: int, num_groups: int, rows: int, itemsize: int
) -> tuple[tuple[int, ...], int]:
    """The `Places` in the scratch memory and its size, with room for `rows` losses and ids."""
    split_programs = shares.programs if shares.splits > 1 else 0
    words = (
        split_programs,
        teams,
        teams + SPARE_COUNTERS if teams else 0,
        split_programs * FIELDS.value,
        divide_up(rows * itemsize, 8),
        divide_up(rows, 2),
        teams * 2 * num_groups,
    )
    *starts, end = itertools.accumulate([count + -count % 16 for count in words], initial=0)
    return tuple(starts), end
