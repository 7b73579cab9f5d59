"""The arithmetic of every loss, on a tile of rows x classes.

robustops/kernels/reference/cross_entropy.py defines the formulas.
A matrix is (pointer, sample stride, class stride, position stride).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from robustops.kernels.triton.group_reduce import row_gradients

_INFINITY = tl.constexpr(float("inf"))


class Batch(NamedTuple):
    """`Rows` as the kernels take it. (N, C) logits are one sample with N positions."""

    input: Any
    bias_logits: Any
    prior: Any
    # One of these two is always None. Triton 3.6 loses the constants inside a nested tuple unless a
    # constant field comes after it, so they must stay behind the matrices above, in this order.
    scores: Any
    labels: Any
    weight: Any
    sample_weight: Any
    logit_offset: Any
    target_margin: Any
    curriculum: Any
    classes: Any
    positions: Any
    ignore_index: Any


class Config(NamedTuple):
    """What a kernel is compiled for."""

    block_rows: constexpr
    block_classes: constexpr
    # Divides the number of classes and every matrix's sample and position strides.
    alignment: constexpr
    dtype: constexpr
    # A running maximum starts finite, so that a block of -inf logits gives exp(-inf), not NaN.
    lowest: constexpr
    statistics: constexpr
    is_smoothed: constexpr
    is_scaled: constexpr
    is_debiased: constexpr
    is_binary: constexpr


class Tile(NamedTuple):
    """One program's rows. All but `sample` are vectors."""

    sample: tensor
    positions: tensor
    rows: tensor
    exists: tensor
    labels: tensor
    counted: tensor


@triton.jit
def _locate(batch: Batch, config: Config, block: tensor) -> Tile:
    """A tile never spans two samples, so its rows lie one stride apart."""
    blocks_per_sample = tl.cdiv(batch.positions, config.block_rows)
    sample = (block // blocks_per_sample).to(tl.int64)
    first = (block % blocks_per_sample).to(tl.int64) * config.block_rows
    positions = first + tl.arange(0, config.block_rows)
    rows = sample * batch.positions + positions
    exists = positions < batch.positions
    if batch.labels is None:
        labels = tl.full((config.block_rows,), -1, tl.int32)
        counted = exists
    else:
        ids = tl.load(batch.labels + rows, mask=exists, other=0).to(tl.int64)
        is_wanted = exists & (ids != batch.ignore_index)
        counted = is_wanted & (ids >= 0) & (ids < batch.classes)
        tl.device_assert(counted == is_wanted, "target holds an id outside the valid range")
        labels = tl.where(counted, ids, -1).to(tl.int32)
    return Tile(sample, positions, rows, exists, labels, counted)


@triton.jit
def _columns(batch: Batch, config: Config, start: tensor) -> tl.tuple:
    columns = (start + tl.arange(0, config.block_classes))[None, :]
    # Spelling out the alignment lets the compiler use wide loads.
    return columns, columns < batch.classes // config.alignment * config.alignment


@triton.jit
def _pointers(matrix: tl.tuple, config: Config, tile: Tile, columns: tensor) -> tensor:
    sample_stride = matrix[1] // config.alignment * config.alignment
    position_stride = matrix[3] // config.alignment * config.alignment
    starts = tile.sample * sample_stride + tile.positions * position_stride
    return matrix[0] + starts[:, None] + columns.to(tl.int64) * matrix[2]


@triton.jit
def _load(matrix: tl.tuple, config: Config, tile: Tile, columns: tensor, inside: tensor) -> tensor:
    """Ignored rows are never read."""
    mask = tile.counted[:, None] & inside
    return tl.load(_pointers(matrix, config, tile, columns), mask=mask, other=0.0).to(config.dtype)


@triton.jit
def _store(
    matrix: tl.tuple, config: Config, tile: Tile, columns: tensor, inside: tensor, values: tensor
) -> None:
    values = tl.where(tile.counted[:, None], values, 0.0).to(matrix[0].dtype.element_ty)
    tl.store(_pointers(matrix, config, tile, columns), values, mask=tile.exists[:, None] & inside)


@triton.jit
def _gather(
    vector: tensor, config: Config, index: tensor, mask: tensor, missing: constexpr
) -> tensor:
    """Read an optional vector, which is `missing` throughout if it is None."""
    if vector is None:
        values = tl.full(index.shape, missing, config.dtype)
    else:
        values = tl.load(vector + index, mask=mask, other=0.0).to(config.dtype)
    return values


@triton.jit
def _times_unless_zero(coefficient: tensor, value: tensor) -> tensor:
    """A zero coefficient contributes 0 even on a -inf logit."""
    return tl.where(coefficient == 0, 0.0, coefficient * value)


@triton.jit
def _log_of_sum(first: tensor, second: tensor) -> tensor:
    """Adds back what rounding the sum lost, so that a tiny `second` beside 1 still counts."""
    total = first + second
    return tl.log(total) + ((first - total) + second) / total


@triton.jit
def _logits(
    batch: Batch, config: Config, tile: Tile, columns: tensor, inside: tensor, scale: tensor
) -> tensor:
    logits = _load(batch.input, config, tile, columns, inside)
    if config.is_scaled:
        logits *= scale
    if batch.logit_offset is not None:
        logits += _gather(batch.logit_offset, config, columns, inside, 0)
    if batch.target_margin is not None:
        margin = _gather(batch.target_margin, config, tile.labels, tile.counted, 0)
        logits = tl.where(columns == tile.labels[:, None], logits - margin[:, None], logits)
    return logits


@triton.jit
def _bias(batch: Batch, config: Config, tile: Tile, columns: tensor, inside: tensor) -> tensor:
    """The biased ensemble: summed logits under softmax, summed probabilities under sigmoid."""
    total = tl.zeros((config.block_rows, columns.shape[1]), config.dtype)
    for model in tl.static_range(len(batch.bias_logits)):
        logits = _load(batch.bias_logits[model], config, tile, columns, inside)
        total += tl.sigmoid(logits) if config.is_binary else logits
    if batch.prior is not None:
        prior = _load(batch.prior, config, tile, columns, inside)
        total += prior if config.is_binary else tl.log(prior)
    return total


@triton.jit
def _fold(top: tensor, rest: tensor, logits: tensor, inside: tensor, is_target: tensor) -> tl.tuple:
    """Add a block to a running softmax. The target is left out, to keep a tiny loss exact."""
    logits = tl.where(inside, logits, -_INFINITY)
    new_top = tl.maximum(top, tl.max(logits, 1))
    terms = tl.where(is_target, 0.0, tl.exp(logits - new_top[:, None]))
    return new_top, rest * tl.exp(top - new_top) + tl.sum(terms, 1)


@triton.jit
def _weigh(sums: tl.tuple, weights: tensor, logits: tensor, top: tensor, rise: tensor) -> tl.tuple:
    """Add a block to the running sums of the weights, and of weight x (top - logit)."""
    mass, gap = sums
    gap += _times_unless_zero(mass, rise) + tl.sum(
        _times_unless_zero(weights, top[:, None] - logits), 1
    )
    return mass + tl.sum(weights, 1), gap


@triton.jit
def _curriculum(batch: Batch) -> tensor:
    if batch.curriculum is None:
        share = 1.0
    else:
        share = tl.load(batch.curriculum)
        tl.device_assert((share >= 0) & (share <= 1), "curriculum must be in [0, 1]")
    return share


@triton.jit
def _measure_bias(batch: Batch, config: Config, tile: Tile) -> tl.tuple:
    """The ensemble's largest logit and softmax sum, and the share that an index target keeps."""
    top = tl.full((config.block_rows,), config.lowest, config.dtype)
    total = tl.zeros_like(top)
    kept = total + 1
    if config.is_debiased and not config.is_binary:
        start = tl.zeros((), tl.int32)
        while start < batch.classes:
            columns, inside = _columns(batch, config, start)
            logits = _bias(batch, config, tile, columns, inside)
            top, total = _fold(top, total, logits, inside, columns == tile.labels[:, None])
            start += config.block_classes
        if batch.labels is not None:
            picked = _bias(batch, config, tile, tile.labels[:, None], tile.counted[:, None])
            own = tl.exp(tl.sum(picked, 1) - top)
            kept = (total + (1 - _curriculum(batch)) * own) / (total + own)
            total += own
    return top, total, kept


@triton.jit
def _targets(batch: Batch, config: Config, tile: Tile, columns: tensor, inside: tensor) -> tensor:
    if batch.labels is None:
        targets = _load(batch.scores, config, tile, columns, inside)
    else:
        targets = (columns == tile.labels[:, None]).to(config.dtype)
    return targets


@triton.jit
def _debias(
    batch: Batch,
    config: Config,
    tile: Tile,
    columns: tensor,
    inside: tensor,
    targets: tensor,
    bias: tl.tuple,
) -> tensor:
    """The comparisons are arranged so that NaN passes through."""
    if config.is_debiased:
        biased = _bias(batch, config, tile, columns, inside)
        if config.is_binary:
            biased = tl.where(biased > 1, 1.0, biased)
        else:
            biased = tl.exp(biased - bias[0][:, None]) * (1 / bias[1])[:, None]
        if batch.curriculum is None:
            targets -= biased
            targets = tl.where(targets < 0, 0.0, tl.where(targets > 1, 1.0, targets))
        else:
            targets *= 1 - _curriculum(batch) * biased
        targets = tl.where(inside, targets, 0.0)
    return targets


@triton.jit
def _measure(
    batch: Batch, config: Config, tile: Tile, smoothing: tensor, scale: tensor
) -> tl.tuple:
    """The softmax losses, and the statistics that their gradient needs."""
    bias = _measure_bias(batch, config, tile)
    top = tl.full((config.block_rows,), config.lowest, config.dtype)
    zeros = tl.zeros_like(top)
    rest, before, after = zeros, zeros, zeros
    sharp, smooth = (zeros, zeros), (zeros, zeros)
    start = tl.zeros((), tl.int32)
    while start < batch.classes:
        columns, inside = _columns(batch, config, start)
        logits = _logits(batch, config, tile, columns, inside, scale)
        old_top = top
        top, rest = _fold(top, rest, logits, inside, columns == tile.labels[:, None])
        weights = tl.where(inside, _gather(batch.weight, config, columns, inside, 1), 0.0)
        if config.is_smoothed:
            smooth = _weigh(smooth, weights, logits, top, top - old_top)
        if batch.labels is None:
            targets = _targets(batch, config, tile, columns, inside)
            labels = _debias(batch, config, tile, columns, inside, targets, bias)
            sharp = _weigh(sharp, labels * weights, logits, top, top - old_top)
            if config.is_smoothed and config.is_debiased:
                before += tl.sum(targets, 1)
                after += tl.sum(labels, 1)
        start += config.block_classes

    if batch.labels is None:
        mass, gap = sharp
        own, kept = zeros, tl.where(before == 0, 1.0, after / before)
        # A row of -inf logits that nothing points at has loss 0, not log 0.
        rest = tl.where(rest + tl.abs(mass) + kept * smooth[0] == 0, 1.0, rest)
    else:
        picked = tl.sum(
            _logits(batch, config, tile, tile.labels[:, None], tile.counted[:, None], scale), 1
        )
        own, kept = tl.exp(picked - top), bias[2]
        mass = kept * _gather(batch.weight, config, tile.labels, tile.counted, 1)
        gap = _times_unless_zero(mass, top - picked)
    log_sum = _log_of_sum(own, rest)
    losses = gap + mass * log_sum
    spread = smoothing / batch.classes * kept
    if config.is_smoothed:
        losses = _times_unless_zero(1 - smoothing, losses)
        losses += _times_unless_zero(spread, smooth[1] + smooth[0] * log_sum)
        mass = (1 - smoothing) * mass + spread * smooth[0]
    return losses, (top, rest, own, mass, kept, bias[0], bias[1])


@triton.jit
def _binary_losses(batch: Batch, config: Config, tile: Tile) -> tensor:
    losses = tl.zeros((config.block_rows,), config.dtype)
    start = tl.zeros((), tl.int32)
    while start < batch.classes:
        columns, inside = _columns(batch, config, start)
        logits = _load(batch.input, config, tile, columns, inside)
        targets = _targets(batch, config, tile, columns, inside)
        labels = _debias(batch, config, tile, columns, inside, targets, ())
        terms = _times_unless_zero(tl.where(logits < 0, -labels, 1 - labels), logits)
        terms += _log_of_sum(1.0, tl.exp(-tl.abs(logits)))
        losses += tl.sum(tl.where(inside, terms, 0.0), 1)
        start += config.block_classes
    return losses


@triton.jit
def row_losses_kernel(
    batch: Batch,
    config: Config,
    losses_ptr: tensor,
    counts_ptr: tensor,
    saved_ptr: tensor,
    label_smoothing: tl.float64,
    logit_scale: tl.float64,
) -> None:
    tile = _locate(batch, config, tl.program_id(0))
    rows, exists, labels, counted = tile.rows, tile.exists, tile.labels, tile.counted
    if config.is_binary:
        losses = _binary_losses(batch, config, tile)
    else:
        smoothing = tl.full((), label_smoothing, config.dtype)
        scale = tl.full((), logit_scale, config.dtype)
        losses, statistics = _measure(batch, config, tile, smoothing, scale)
        for index in tl.static_range(config.statistics):
            tl.store(saved_ptr + rows * config.statistics + index, statistics[index], mask=exists)
    losses *= _gather(batch.sample_weight, config, rows, counted, 1)
    tl.store(losses_ptr + rows, tl.where(counted, losses, 0.0), mask=exists)
    if counts_ptr is not None:
        if counts_ptr.dtype.element_ty.is_floating():
            tl.store(
                counts_ptr + rows, _gather(batch.weight, config, labels, counted, 1), mask=exists
            )
        else:
            tl.store(counts_ptr + rows, counted, mask=exists)


@triton.jit
def _load_statistics(batch: Batch, config: Config, tile: Tile, saved_ptr: tensor) -> tl.tuple:
    counted = tile.counted
    first = saved_ptr + tile.rows * config.statistics
    top = tl.load(first, mask=counted, other=0.0)
    rest = tl.load(first + 1, mask=counted, other=1.0)
    own = tl.load(first + 2, mask=counted, other=0.0)
    if config.statistics > 3:
        mass = tl.load(first + 3, mask=counted, other=0.0)
        kept = tl.load(first + 4, mask=counted, other=0.0)
        bias_top = tl.load(first + 5, mask=counted, other=0.0)
        bias_total = tl.load(first + 6, mask=counted, other=1.0)
    else:
        mass = _gather(batch.weight, config, tile.labels, counted, 1)
        kept, bias_top, bias_total = tl.zeros_like(top) + 1, top, top
    return top, rest, own, mass, kept, bias_top, bias_total


@triton.jit
def row_gradient_kernel(
    batch: Batch,
    config: Config,
    gradient: tl.tuple,
    saved_ptr: tensor,
    source: tl.tuple,
    label_smoothing: tl.float64,
    logit_scale: tl.float64,
) -> None:
    """A program writes one block of classes, so that a few long rows still fill the GPU."""
    class_blocks = tl.cdiv(batch.classes, config.block_classes)
    tile = _locate(batch, config, tl.program_id(0) // class_blocks)
    start = tl.program_id(0) % class_blocks * config.block_classes
    columns, inside = _columns(batch, config, start)
    rows, labels, counted = tile.rows, tile.labels, tile.counted
    smoothing = tl.full((), label_smoothing, config.dtype)
    scale = tl.full((), logit_scale, config.dtype)
    upstream = row_gradients(source, rows, counted, config.dtype) * scale
    upstream *= _gather(batch.sample_weight, config, rows, counted, 1)
    logits = _logits(batch, config, tile, columns, inside, scale)

    if config.is_binary:
        targets = _targets(batch, config, tile, columns, inside)
        values = tl.sigmoid(logits) - _debias(batch, config, tile, columns, inside, targets, ())
        values *= upstream[:, None]
    else:
        if config.statistics == 0:
            statistics = _measure(batch, config, tile, smoothing, scale)[1]
        else:
            statistics = _load_statistics(batch, config, tile, saved_ptr)
        top, rest, own, mass, kept, bias_top, bias_total = statistics
        # The gradient is softmax(z) times the targets' total mass, less each class's own.
        share = upstream / (own + rest)
        values = (share * mass)[:, None] * tl.exp(logits - top[:, None])
        weights = _gather(batch.weight, config, columns, inside, 1)
        if batch.labels is None:
            targets = _targets(batch, config, tile, columns, inside)
            targets = _debias(batch, config, tile, columns, inside, targets, (bias_top, bias_total))
            values -= (upstream * (1 - smoothing))[:, None] * (targets * weights)
        else:
            if config.is_smoothed:
                sharp = (1 - smoothing) * kept * _gather(batch.weight, config, labels, counted, 1)
                at_target = share * mass * own - upstream * sharp
            else:
                at_target = -share * mass * rest
            values = tl.where(columns == labels[:, None], at_target[:, None], values)
        if config.is_smoothed:
            values -= (upstream * smoothing / batch.classes * kept)[:, None] * weights
    _store(gradient, config, tile, columns, inside, values)


@triton.jit
def pseudo_labels_kernel(batch: Batch, config: Config, output: tl.tuple) -> None:
    tile = _locate(batch, config, tl.program_id(0))
    bias = _measure_bias(batch, config, tile)
    start = tl.zeros((), tl.int32)
    while start < batch.classes:
        columns, inside = _columns(batch, config, start)
        targets = _targets(batch, config, tile, columns, inside)
        labels = _debias(batch, config, tile, columns, inside, targets, bias)
        _store(output, config, tile, columns, inside, labels)
        start += config.block_classes
