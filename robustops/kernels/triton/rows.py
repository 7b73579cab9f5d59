# mypy: allow-untyped-decorators
"""The loss and the gradient of a tile of logits.

robustops/kernels/reference/cross_entropy.py defines the formulas.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from robustops.kernels.triton.arithmetic import exp, log_of_sum, times_unless_zero
from robustops.kernels.triton.row_inputs import debias, read_bias, read_logits, read_targets
from robustops.kernels.triton.row_sums import Sums, add_block, add_body, measure_bias
from robustops.kernels.triton.tiles import (
    Block,
    Logits,
    LogitsConfig,
    Tile,
    body_block,
    edge_block,
    gather,
    locate,
    store,
    target_block,
)


class RowStatistics(NamedTuple):
    """What the gradient needs to know of each row. Plain index targets save the first three."""

    top: tensor
    rest: tensor
    # exp(the target's logit - top).
    own: tensor
    # The targets' total weight, and the share of them that de-biasing leaves.
    mass: tensor
    kept: tensor
    bias_top: tensor
    bias_total: tensor


@triton.jit
def _flat(column: tensor) -> tensor:
    return tl.reshape(column, (column.shape[0],))


@triton.jit
def conclude(
    batch: Logits, config: LogitsConfig, tile: Tile, sums: Sums, bias: tl.tuple
) -> tl.tuple:
    """The losses and the statistics, given the sums over each row's whole body."""
    if config.has_edges:
        sums = add_block(batch, config, tile, edge_block(batch, tile), sums, bias)
    top, rest = _flat(sums.top), _flat(sums.rest)
    kept = tl.full(top.shape, 1, config.dtype)
    if config.is_binary:
        losses, own, mass = _flat(sums.binary_loss), kept, kept
    else:
        smooth_mass = _flat(sums.smooth_mass)
        if config.is_soft:
            mass, gap, own = _flat(sums.mass), _flat(sums.gap), tl.full(top.shape, 0, config.dtype)
            if config.is_smoothed and config.is_debiased:
                kept = _flat(tl.where(sums.before == 0, 1.0, sums.after / sums.before))
            # A row of -inf logits that nothing points at has loss 0, not log 0.
            rest = tl.where(rest + tl.abs(mass) + kept * smooth_mass == 0, 1.0, rest)
        else:
            target = target_block(tile)
            if config.is_debiased:
                share = exp(read_bias(batch, config, tile, target) - sums.bias_top)
                left = sums.bias_rest
                if config.has_curriculum:
                    left += (1 - tile.curriculum) * share
                kept = _flat(left / (sums.bias_rest + share))
            picked = _flat(read_logits(batch, config, tile, target))
            own = exp(picked - top)
            mass = kept * gather(batch.weight, tile.labels, tile.counted, config.dtype)
            gap = times_unless_zero(mass, top - picked)
        log_sum = log_of_sum(own, rest)
        losses = gap + mass * log_sum
        if config.is_smoothed:
            spread = tile.smoothing / batch.classes * kept
            losses = times_unless_zero(1 - tile.smoothing, losses)
            losses += times_unless_zero(spread, _flat(sums.smooth_gap) + smooth_mass * log_sum)
            mass = (1 - tile.smoothing) * mass + spread * smooth_mass
    if batch.sample_weight is not None:
        losses *= gather(batch.sample_weight, tile.rows, tile.counted, config.dtype)
    statistics = RowStatistics(top, rest, own, mass, kept, bias[0], bias[1])
    return tl.where(tile.counted, losses, 0.0), statistics


@triton.jit
def measure(batch: Logits, config: LogitsConfig, tile: Tile) -> tl.tuple:
    """The losses and the statistics of whole rows."""
    bias = measure_bias(batch, config, tile, config.is_soft)
    sums = add_body(batch, config, tile, tl.full((), 0, tl.int32), batch.classes, bias)
    return conclude(batch, config, tile, sums, bias)


@triton.jit
def save(saved: tensor, config: LogitsConfig, tile: Tile, statistics: RowStatistics) -> None:
    first = saved + tile.rows * config.statistics
    for index in tl.static_range(config.statistics):
        tl.store(first + index, statistics[index], mask=tile.exists)


@triton.jit
def recall(saved: tensor, batch: Logits, config: LogitsConfig, tile: Tile) -> RowStatistics:
    one, counted = tl.full(tile.rows.shape, 1, config.dtype), tile.counted
    if config.is_binary:
        statistics = RowStatistics(one, one, one, one, one, one, one)
    elif saved is None:
        statistics = measure(batch, config, tile)[1]
    else:
        first = saved + tile.rows * config.statistics
        top = tl.load(first, mask=counted, other=0.0)
        rest = tl.load(first + 1, mask=counted, other=1.0)
        own = tl.load(first + 2, mask=counted, other=0.0)
        if config.statistics > 3:
            mass = tl.load(first + 3, mask=counted, other=0.0)
            kept = tl.load(first + 4, mask=counted, other=0.0)
            bias_top = tl.load(first + 5, mask=counted, other=0.0)
            bias_total = tl.load(first + 6, mask=counted, other=1.0)
        else:
            mass = gather(batch.weight, tile.labels, counted, config.dtype)
            kept, bias_top, bias_total = one, one, one
        statistics = RowStatistics(top, rest, own, mass, kept, bias_top, bias_total)
    return statistics


@triton.jit
def _write_block(
    batch: Logits,
    config: LogitsConfig,
    tile: Tile,
    block: Block,
    statistics: RowStatistics,
    upstream: tensor,
    gradient: tensor,
) -> None:
    """Under softmax: softmax(z) times the targets' total mass, less each class's own."""
    top, rest, own, mass, kept, bias_top, bias_total = statistics
    logits = read_logits(batch, config, tile, block)
    if config.is_binary or config.is_soft:
        targets = read_targets(batch, config, tile, block)
        targets = debias(batch, config, tile, block, targets, (bias_top, bias_total))
    if config.is_binary:
        values = (tl.sigmoid(logits) - targets) * upstream[:, None]
    else:
        share = upstream / (own + rest) * mass
        values = share[:, None] * exp(logits - top[:, None])
        weights = gather(batch.weight, block.columns, block.inside, config.dtype)
        if config.is_soft:
            values -= (upstream * (1 - tile.smoothing))[:, None] * (targets * weights)
        else:
            if config.is_smoothed:
                weight = gather(batch.weight, tile.labels, tile.counted, config.dtype)
                at_target = share * own - upstream * ((1 - tile.smoothing) * kept * weight)
            else:
                at_target = -share * rest
            values = tl.where(block.is_target, at_target[:, None], values)
        if config.is_smoothed:
            values -= (upstream * tile.smoothing / batch.classes * kept)[:, None] * weights
    store(batch, config, tile, block, gradient, values)


@triton.jit
def write_gradient(
    batch: Logits,
    config: LogitsConfig,
    tile: Tile,
    statistics: RowStatistics,
    upstream: tensor,
    gradient: tensor,
    start: tensor,
    end: tensor,
) -> None:
    """Write a span of each row's body. The edges go with the first span."""
    if config.is_scaled:
        upstream *= tile.scale
    if batch.sample_weight is not None:
        upstream *= gather(batch.sample_weight, tile.rows, tile.counted, config.dtype)
    if config.has_edges:  # noqa: SIM102 (the compiler decides this one, and the GPU the next)
        if start == 0:
            edges = edge_block(batch, tile)
            _write_block(batch, config, tile, edges, statistics, upstream, gradient)
    while start < end:
        block = body_block(batch, config, tile, start)
        _write_block(batch, config, tile, block, statistics, upstream, gradient)
        start += config.block_classes


@triton.jit
def pseudo_labels_kernel(
    batch: Logits, config: LogitsConfig, output: tensor, curriculum: tl.float64
) -> None:
    number = tl.full((), curriculum, config.dtype)
    tile = locate(batch, config, tl.program_id(0), (number, number, number))
    bias = measure_bias(batch, config, tile, True)
    start = tl.full((), 0, tl.int32)
    while start < batch.classes:
        block = body_block(batch, config, tile, start)
        labels = debias(batch, config, tile, block, read_targets(batch, config, tile, block), bias)
        store(batch, config, tile, block, output, labels)
        start += config.block_classes
