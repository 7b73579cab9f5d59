# mypy: allow-untyped-decorators
"""The two kernels of a step.

In the forward pass each program takes some tiles of rows, or a span of one wide row. From then on,
only the last program to finish a piece of work goes on to the next:

1. Of the programs that share a row, the last merges their sums into the row's loss.
2. Of a *team* of programs, the last sums the team's losses by group, which makes a part.
3. The parts are added as a tree.
4. Whoever completes the tree runs the head.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from robustops.kernels.triton.arrival import is_last
from robustops.kernels.triton.elements import element_losses, read_elements, write_element_gradient
from robustops.kernels.triton.foresight import foresee, foreseen_coefficients
from robustops.kernels.triton.heads import ROWS, as_numbers, run_head
from robustops.kernels.triton.row_sums import (
    FIELDS,
    add_body,
    load_sums,
    measure_bias,
    merge,
    store_sums,
)
from robustops.kernels.triton.rows import conclude, measure, recall, save, write_gradient
from robustops.kernels.triton.sweeps import GroupRange, HeadConfig
from robustops.kernels.triton.tiles import first_row, gather, locate
from robustops.kernels.triton.totals import add_parts, read_groups, sum_by_group

MOST_SPLITS = tl.constexpr(32)


class Outputs(NamedTuple):
    """What the forward pass writes besides the head's results. Any may be None."""

    # Scratch memory, in float64.
    work: Any
    saved: Any
    # Each row's loss and group, for a caller that wants them.
    losses: Any
    ids: Any
    # The early gradient, and the upstream gradient for which it is right.
    gradient: Any
    assumed: Any


class Places(NamedTuple):
    """Where each kind of scratch value starts in `work`."""

    row_counters: Any
    team_counters: Any
    tree_counters: Any
    row_sums: Any
    losses: Any
    ids: Any
    parts: Any


class Schedule(NamedTuple):
    """How the forward pass is compiled to share its work."""

    is_split: constexpr
    # Without groups each program's sums are a part, and no row's loss goes through memory.
    is_grouped: constexpr
    block_groups: constexpr
    counts_first: constexpr


@triton.jit
def _place(work: tensor, offset: tensor, dtype: constexpr) -> tensor:
    return (work + offset).to(tl.pointer_type(dtype))


@triton.jit
def _rows_memory(outputs: Outputs, places: Places, dtype: constexpr) -> tl.tuple:
    if outputs.losses is None:
        losses = _place(outputs.work, places.losses, dtype)
        ids = _place(outputs.work, places.ids, tl.int32)
    else:
        losses = outputs.losses
        ids = losses if outputs.ids is None else outputs.ids
    return losses, ids


@triton.jit
def _record(
    batch: tl.tuple,
    config: tl.tuple,
    outputs: Outputs,
    places: Places,
    schedule: Schedule,
    tile: tl.tuple,
    losses: tensor,
    ids: tensor,
    running: tl.tuple,
) -> tl.tuple:
    """Leave a tile's losses in memory, or add them to the `running` sums and counts."""
    sums, counts = running
    if outputs.losses is not None or schedule.is_grouped:
        all_losses, all_ids = _rows_memory(outputs, places, config.dtype)
        tl.store(all_losses + tile.rows, losses, mask=tile.exists)
        if schedule.is_grouped:
            tl.store(all_ids + tile.rows, ids, mask=tile.exists)
    else:
        sums += losses.to(tl.float64)
        if config.counts_weights:
            counts += gather(batch.weight, tile.labels, tile.counted, config.dtype).to(tl.float64)
        else:
            counts += tile.counted.to(counts.dtype)
    return sums, counts


@triton.jit
def _first_row(batch: tl.tuple, config: tl.tuple, index: tensor, size: tensor) -> tensor:
    if config.has_classes:
        row = first_row(batch, config, index)
    else:
        row = index.to(tl.int64) * config.block_rows
    return tl.minimum(row, size)


@triton.jit(
    do_not_specialize=["size", "tiles", "tiles_each", "span", "team_size", "num_groups", "tag"]
)
def forward_kernel(
    batch: tl.tuple,
    config: tl.tuple,
    head: tl.tuple,
    head_config: HeadConfig,
    outputs: Outputs,
    places: Places,
    schedule: Schedule,
    size: tl.int64,
    tiles: tl.int32,
    tiles_each: tl.int32,
    span: tl.int32,
    team_size: tl.int32,
    num_groups: tl.int32,
    tag: tl.int64,
    label_smoothing: tl.float64,
    logit_scale: tl.float64,
    curriculum: tl.float64,
    gradient_scale: tl.float64,
    rate: tl.float64,
    smoothing: tl.float64,
) -> None:
    """A program takes `tiles_each` of the `tiles` of `size` rows, or `span` classes of one row."""
    numbers = as_numbers(label_smoothing, logit_scale, curriculum, config.dtype)
    head_numbers = as_numbers(gradient_scale, rate, smoothing, tl.float64)
    work, zero = outputs.work, tl.full((), 0, tl.int32)
    count_type: constexpr = tl.float64 if config.counts_weights else tl.int32
    shape: constexpr = (config.block_rows,)
    running = tl.full(shape, 0, tl.float64), tl.full(shape, 0, count_type)
    worker, workers = tl.program_id(0), tl.num_programs(0)
    if schedule.is_split:
        splits = workers // tiles
        worker, workers, split = worker // splits, tiles, worker % splits
        tile = locate(batch, config, worker, numbers)
        bias = measure_bias(batch, config, tile, False)
        end = tl.minimum(split * span + span, batch.classes)
        sums = add_body(batch, config, tile, split * span, end, bias)
        table = _place(work, places.row_sums, config.dtype) + worker * splits * FIELDS
        store_sums(table, sums, split)
        if not is_last(_place(work, places.row_counters, tl.int64) + worker, tag, splits):
            return
        sums = merge(load_sums(table, config, splits, MOST_SPLITS))
        losses, statistics = conclude(batch, config, tile, sums, bias)
        if outputs.saved is not None:
            save(outputs.saved, config, tile, statistics)
        ids = read_groups(batch.group, tile.owners, tile.counted, num_groups)
        running = _record(batch, config, outputs, places, schedule, tile, losses, ids, running)
    else:
        if outputs.gradient is not None:
            foreseen = foresee(
                batch, config, head, head_config, head_numbers, size, num_groups,
                schedule.block_groups, schedule.counts_first,
            )  # fmt: skip
        index = worker * tiles_each
        last = tl.minimum(index + tiles_each, tiles)
        while index < last:
            if config.has_classes:
                tile = locate(batch, config, index, numbers)
                losses, statistics = measure(batch, config, tile)
                if outputs.saved is not None:
                    save(outputs.saved, config, tile, statistics)
            else:
                tile = read_elements(batch, config, index)
                losses = element_losses(batch, config, tile)
            ids = read_groups(batch.group, tile.owners, tile.counted, num_groups)
            running = _record(batch, config, outputs, places, schedule, tile, losses, ids, running)
            if outputs.gradient is not None:
                factors = foreseen_coefficients(head, head_config, foreseen, ids, num_groups)
                factors = tl.where(ids < num_groups, factors.to(config.dtype), 0.0)
                if config.has_classes:
                    write_gradient(
                        batch, config, tile, statistics, factors, outputs.gradient,
                        zero, batch.classes,
                    )  # fmt: skip
                else:
                    write_element_gradient(batch, config, tile, factors, outputs.gradient)
            index += 1
    if head_config.kind != ROWS:
        team, teams = worker // team_size, tl.cdiv(workers, team_size)
        parts = work + places.parts
        part = parts + team.to(tl.int64) * 2 * num_groups
        if schedule.is_grouped:
            members = tl.minimum(workers - team * team_size, team_size)
            if not is_last(_place(work, places.team_counters, tl.int64) + team, tag, members):
                return
            first = _first_row(batch, config, team * team_size * tiles_each, size)
            past = _first_row(batch, config, (team * team_size + members) * tiles_each, size)
            all_losses, all_ids = _rows_memory(outputs, places, config.dtype)
            sum_by_group(
                part, all_losses, all_ids, first, past, num_groups,
                schedule.block_groups, config.threads,
            )  # fmt: skip
        else:
            tl.store(part, tl.sum(running[0], 0))
            tl.store(part + 1, tl.sum(running[1], 0).to(tl.float64))
        counters = _place(work, places.tree_counters, tl.int64)
        if add_parts(
            parts, counters, tag, team, teams, num_groups, schedule.block_groups, config.threads
        ):
            every_group = GroupRange(parts, num_groups, zero, num_groups, parts)
            divisor = run_head(head, head_config, every_group, head_numbers)
            if outputs.gradient is not None:
                tl.store(outputs.assumed, tl.where(divisor == foreseen[0], 1.0, float("nan")))


@triton.jit(
    do_not_specialize=["upstream_stride", "tiles", "tiles_each", "span", "num_groups"],
    do_not_specialize_on_alignment=["saved", "upstream", "coefficient"],
)
def backward_kernel(
    batch: tl.tuple,
    config: tl.tuple,
    gradient: tensor,
    assumed: tensor,
    saved: tensor,
    upstream: tensor,
    coefficient: tensor,
    upstream_stride: tl.int64,
    is_by_row: constexpr,
    tiles: tl.int32,
    tiles_each: tl.int32,
    span: tl.int32,
    num_groups: tl.int32,
    label_smoothing: tl.float64,
    logit_scale: tl.float64,
    curriculum: tl.float64,
) -> None:
    """A program takes `span` classes of `tiles_each` tiles."""
    if assumed is not None:  # noqa: SIM102 (the compiler decides this one)
        if tl.load(upstream) == tl.load(assumed):
            return
    numbers = as_numbers(label_smoothing, logit_scale, curriculum, config.dtype)
    splits = tl.num_programs(0) // tl.cdiv(tiles, tiles_each)
    index, start = tl.program_id(0) // splits * tiles_each, tl.program_id(0) % splits * span
    last = tl.minimum(index + tiles_each, tiles)
    while index < last:
        if config.has_classes:
            tile = locate(batch, config, index, numbers)
        else:
            tile = read_elements(batch, config, index)
        if is_by_row:
            ids, is_valid = tile.rows, tile.counted
        else:
            ids = read_groups(batch.group, tile.owners, tile.counted, num_groups)
            is_valid = ids < num_groups
        pointers = upstream + ids.to(tl.int64) * upstream_stride
        factors = tl.load(pointers, mask=is_valid, other=0.0).to(config.dtype)
        if coefficient is not None:
            factors *= tl.load(coefficient + ids, mask=is_valid, other=0.0).to(config.dtype)
        if config.has_classes:
            statistics = recall(saved, batch, config, tile)
            end = tl.minimum(start + span, batch.classes)
            write_gradient(batch, config, tile, statistics, factors, gradient, start, end)
        else:
            write_element_gradient(batch, config, tile, factors, gradient)
        index += 1
