# mypy: allow-untyped-decorators
"""The running sums over a row's classes, from which its loss follows.

Sums over different classes can be merged: those of a program's threads, and those of the programs
that share a row.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from robustops.kernels.triton.arithmetic import INFINITY, exp, log_of_sum, times_unless_zero
from robustops.kernels.triton.row_inputs import debias, read_bias, read_logits, read_targets
from robustops.kernels.triton.tiles import (
    Block,
    Logits,
    LogitsConfig,
    Tile,
    body_block,
    edge_block,
    gather,
)


class Sums(NamedTuple):
    """Each is of shape (rows, lanes). The compiler drops those that a loss does not need."""

    # The largest logit, and the sum of exp(logit - top). An index target is left out of the sum,
    # to keep a tiny loss exact.
    top: tensor
    rest: tensor
    # The same of the biased ensemble, with index targets.
    bias_top: tensor
    bias_rest: tensor
    # The sums of the soft targets' weights, and of weight x (top - logit).
    mass: tensor
    gap: tensor
    # The same of the class weights, for label smoothing.
    smooth_mass: tensor
    smooth_gap: tensor
    # The sums of the soft targets before and after de-biasing.
    before: tensor
    after: tensor
    binary_loss: tensor


FIELDS = tl.constexpr(len(Sums._fields))


@triton.jit
def _by_lane(values: tensor, sums: tensor) -> tensor:
    """Neighbouring classes, which one thread loads together, go to one lane of `sums`."""
    return tl.reshape(values, (sums.shape[0], sums.shape[1], values.shape[1] // sums.shape[1]))


@triton.jit
def _add(sums: tensor, values: tensor) -> tensor:
    return sums + tl.sum(_by_lane(values, sums), 2)


@triton.jit
def _fold(top: tensor, rest: tensor, logits: tensor, block: Block, skips: constexpr) -> tl.tuple:
    """Add a block to a running softmax, without the target if it `skips` that."""
    logits = _by_lane(tl.where(block.inside, logits, -INFINITY), top)
    new_top = tl.maximum(top, tl.max(logits, 2))
    terms = exp(logits - new_top[:, :, None])
    if skips:
        terms = tl.where(_by_lane(block.is_target, top), 0.0, terms)
    return new_top, tl.fma(rest, exp(top - new_top), tl.sum(terms, 2))


@triton.jit
def _weigh(
    mass: tensor, gap: tensor, weights: tensor, logits: tensor, top: tensor, rise: tensor
) -> tl.tuple:
    weights = _by_lane(tl.broadcast_to(weights, logits.shape), top)
    gaps = times_unless_zero(weights, top[:, :, None] - _by_lane(logits, top))
    return mass + tl.sum(weights, 2), gap + times_unless_zero(mass, rise) + tl.sum(gaps, 2)


@triton.jit
def add_block(
    batch: Logits, config: LogitsConfig, tile: Tile, block: Block, sums: Sums, bias: tl.tuple
) -> Sums:
    top, rest, bias_top, bias_rest, mass, gap, smooth_mass, smooth_gap, before, after, loss = sums
    logits = read_logits(batch, config, tile, block)
    if config.is_binary:
        labels = debias(batch, config, tile, block, read_targets(batch, config, tile, block), bias)
        terms = times_unless_zero(tl.where(logits < 0, -labels, 1 - labels), logits)
        terms += log_of_sum(1.0, exp(-tl.abs(logits)))
        loss = _add(loss, tl.where(block.inside, terms, 0.0))
    else:
        top, rest = _fold(top, rest, logits, block, not config.is_soft)
        if config.is_smoothed or config.is_soft:
            weights = gather(batch.weight, block.columns, block.inside, config.dtype)
            rise = top - sums.top
        if config.is_smoothed:
            inner = tl.where(block.inside, weights, 0.0)
            smooth_mass, smooth_gap = _weigh(smooth_mass, smooth_gap, inner, logits, top, rise)
        if config.is_soft:
            targets = read_targets(batch, config, tile, block)
            labels = debias(batch, config, tile, block, targets, bias)
            mass, gap = _weigh(mass, gap, labels * weights, logits, top, rise)
            if config.is_smoothed and config.is_debiased:
                before, after = _add(before, targets), _add(after, labels)
        elif config.is_debiased:
            biased = read_bias(batch, config, tile, block)
            bias_top, bias_rest = _fold(bias_top, bias_rest, biased, block, True)
    return Sums(
        top, rest, bias_top, bias_rest, mass, gap, smooth_mass, smooth_gap, before, after, loss
    )


@triton.jit
def _across(sums: tensor) -> tensor:
    return tl.sum(sums, 1)[:, None]


@triton.jit
def _merge_softmax(tops: tensor, rests: tensor) -> tl.tuple:
    top = tl.max(tops, 1)[:, None]
    return top, _across(rests * exp(tops - top))


@triton.jit
def merge(sums: Sums) -> Sums:
    """Leave one lane."""
    top, rest = _merge_softmax(sums.top, sums.rest)
    bias_top, bias_rest = _merge_softmax(sums.bias_top, sums.bias_rest)
    rise = top - sums.top
    return Sums(
        top,
        rest,
        bias_top,
        bias_rest,
        _across(sums.mass),
        _across(sums.gap + times_unless_zero(sums.mass, rise)),
        _across(sums.smooth_mass),
        _across(sums.smooth_gap + times_unless_zero(sums.smooth_mass, rise)),
        _across(sums.before),
        _across(sums.after),
        _across(sums.binary_loss),
    )


@triton.jit
def add_body(
    batch: Logits, config: LogitsConfig, tile: Tile, start: tensor, end: tensor, bias: tl.tuple
) -> Sums:
    """The sums over a span of each row's body, in one lane."""
    top = tl.full((config.block_rows, config.lanes), config.lowest, config.dtype)
    zero = tl.full(top.shape, 0, config.dtype)
    sums = Sums(top, zero, top, zero, zero, zero, zero, zero, zero, zero, zero)
    while start < end:
        sums = add_block(batch, config, tile, body_block(batch, config, tile, start), sums, bias)
        start += config.block_classes
    return merge(sums) if config.lanes > 1 else sums


@triton.jit
def measure_bias(batch: Logits, config: LogitsConfig, tile: Tile, is_wanted: constexpr) -> tl.tuple:
    """The ensemble's largest logit and softmax sum, which soft targets need before the logits."""
    if is_wanted and config.is_debiased and not config.is_binary:
        tops = tl.full((config.block_rows, config.lanes), config.lowest, config.dtype)
        totals = tl.full(tops.shape, 0, config.dtype)
        start = tl.full((), 0, tl.int32)
        while start < batch.classes:
            block = body_block(batch, config, tile, start)
            tops, totals = _fold(tops, totals, read_bias(batch, config, tile, block), block, False)
            start += config.block_classes
        top, total = _merge_softmax(tops, totals)
        if config.has_edges:
            edges = edge_block(batch, tile)
            top, total = _fold(top, total, read_bias(batch, config, tile, edges), edges, False)
        bias = tl.reshape(top, tile.rows.shape), tl.reshape(total, tile.rows.shape)
    else:
        one = tl.full(tile.rows.shape, 1, config.dtype)
        bias = one, one
    return bias


@triton.jit
def store_sums(table: tensor, sums: Sums, split: tensor) -> None:
    """`table` has a line for each of the programs that share one row."""
    place = table + split * FIELDS + tl.full((1, 1), 0, tl.int32)
    for field in tl.static_range(FIELDS):
        tl.store(place + field, sums[field])


@triton.jit
def load_sums(table: tensor, config: LogitsConfig, splits: tensor, most: constexpr) -> Sums:
    lines = tl.arange(0, most)[None, :]
    first, exists = table + lines * FIELDS, lines < splits
    return Sums(
        tl.where(exists, tl.load(first, mask=exists), tl.full((), config.lowest, config.dtype)),
        tl.load(first + 1, mask=exists, other=0.0),
        tl.where(exists, tl.load(first + 2, mask=exists), tl.full((), config.lowest, config.dtype)),
        tl.load(first + 3, mask=exists, other=0.0),
        tl.load(first + 4, mask=exists, other=0.0),
        tl.load(first + 5, mask=exists, other=0.0),
        tl.load(first + 6, mask=exists, other=0.0),
        tl.load(first + 7, mask=exists, other=0.0),
        tl.load(first + 8, mask=exists, other=0.0),
        tl.load(first + 9, mask=exists, other=0.0),
        tl.load(first + 10, mask=exists, other=0.0),
    )
