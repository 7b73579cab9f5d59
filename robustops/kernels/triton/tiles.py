# mypy: allow-untyped-decorators
"""Where a program finds its logits: a tile of rows, read one block of classes at a time.

A 128-bit access must be aligned, and rows of an odd size are not. Such a row is read as a body,
which starts at its first aligned class and holds whole vectors, and one small block of its edges.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# The matrices, in the order of their strides. Further biased models follow the first.
INPUT, SCORES, PRIOR, OUTPUT, BIAS = map(tl.constexpr, range(5))
# Room for the classes before a body and after it. Every block of a body is wider.
_EDGES = tl.constexpr(16)


class Logits(NamedTuple):
    """`Rows` as the kernels take it. (N, C) logits are one sample with N positions."""

    input: Any
    target: Any
    group: Any
    weight: Any
    sample_weight: Any
    logit_offset: Any
    target_margin: Any
    prior: Any
    curriculum: Any
    bias_logits: Any
    # For each matrix: between samples, between classes and between positions.
    strides: Any
    classes: Any
    positions: Any
    ignore_index: Any
    # Always None. Triton 3.6 loses the constants in a nested tuple unless a constant follows it.
    end: Any


class LogitsConfig(NamedTuple):
    """What a kernel on `Logits` is compiled for."""

    has_classes: constexpr
    dtype: constexpr
    # A running maximum starts finite, so that a block of -inf logits gives exp(-inf), not NaN.
    lowest: constexpr
    threads: constexpr
    block_rows: constexpr
    is_group_per_sample: constexpr
    counts_weights: constexpr
    block_classes: constexpr
    # A block is summed into this many running sums per row, so that threads need not meet.
    lanes: constexpr
    # Divides each body's length, and its place in the matrices whose bits are set in `aligned`.
    alignment: constexpr
    aligned: constexpr
    has_edges: constexpr
    statistics: constexpr
    is_soft: constexpr
    is_smoothed: constexpr
    is_scaled: constexpr
    is_debiased: constexpr
    has_curriculum: constexpr
    is_binary: constexpr


class Tile(NamedTuple):
    """Some rows of one sample, which therefore lie one stride apart."""

    rows: tensor
    exists: tensor
    counted: tensor
    # Where each row's group is in `group`.
    owners: tensor
    sample: tensor
    positions: tensor
    labels: tensor
    # The first class of each row's body, and the body's length.
    lead: tensor
    body: tensor
    smoothing: tensor
    scale: tensor
    curriculum: tensor


class Block(NamedTuple):
    """Some classes of a tile. `steps` counts them from the start of the body, if they are in it."""

    columns: tensor
    steps: tensor
    inside: tensor
    is_target: tensor


@triton.jit
def first_row(batch: Logits, config: LogitsConfig, index: tensor) -> tensor:
    per_sample = tl.cdiv(batch.positions, config.block_rows)
    sample = (index // per_sample).to(tl.int64)
    return sample * batch.positions + (index % per_sample).to(tl.int64) * config.block_rows


@triton.jit
def read_labels(batch: Logits, rows: tensor, exists: tensor) -> tl.tuple:
    """Each row's class, or -1, and whether the row counts."""
    ids = tl.load(batch.target + rows, mask=exists, other=0).to(tl.int64)
    is_wanted = exists & (ids != batch.ignore_index)
    counted = is_wanted & (ids >= 0) & (ids < batch.classes)
    tl.device_assert(counted == is_wanted, "target holds an id outside the valid range")
    return tl.where(counted, ids, -1).to(tl.int32), counted


@triton.jit
def locate(batch: Logits, config: LogitsConfig, index: tensor, numbers: tl.tuple) -> Tile:
    """`numbers` is the label smoothing, the logits' scale and the curriculum."""
    per_sample = tl.cdiv(batch.positions, config.block_rows)
    sample = (index // per_sample).to(tl.int64)
    first = (index % per_sample).to(tl.int64) * config.block_rows
    positions = first + tl.arange(0, config.block_rows)
    rows = sample * batch.positions + positions
    exists = positions < batch.positions
    owners = tl.broadcast_to(sample, rows.shape) if config.is_group_per_sample else rows
    if config.is_soft:
        labels, counted = tl.full(rows.shape, -1, tl.int32), exists
    else:
        labels, counted = read_labels(batch, rows, exists)
    lead = tl.full(rows.shape, 0, tl.int32)
    if config.has_edges:
        starts = sample * batch.strides[0] + positions * batch.strides[2]
        lead = (-starts).to(tl.int32) & (config.alignment - 1)
    # Spelling out the alignment lets the compiler use wide accesses.
    body = (batch.classes - lead) // config.alignment * config.alignment
    smoothing, scale, curriculum = numbers
    if batch.curriculum is not None:
        curriculum = tl.load(batch.curriculum).to(config.dtype)
        tl.device_assert((curriculum >= 0) & (curriculum <= 1), "curriculum must be in [0, 1]")
    return Tile(
        rows, exists, counted, owners, sample, positions, labels, lead, body,
        smoothing, scale, curriculum,
    )  # fmt: skip


@triton.jit
def body_block(batch: Logits, config: LogitsConfig, tile: Tile, start: tensor) -> Block:
    """`start` is a multiple of the block's width."""
    places = tl.arange(0, config.block_classes)[None, :]
    steps = start // config.block_classes * config.block_classes + places
    if config.has_edges:
        columns, inside = tile.lead[:, None] + steps, steps < tile.body[:, None]
    else:
        columns, inside = steps, steps < batch.classes // config.alignment * config.alignment
    # Within eight classes it compares with constants, and needs no register for each place.
    ahead = (tile.labels - tile.lead - start)[:, None] - (places & -8)
    return Block(columns, steps, inside, ahead == (places & 7))


@triton.jit
def edge_block(batch: Logits, tile: Tile) -> Block:
    places = tl.arange(0, _EDGES)[None, :]
    columns = tl.where(places < tile.lead[:, None], places, places + tile.body[:, None])
    return Block(columns, columns, columns < batch.classes, columns == tile.labels[:, None])


@triton.jit
def target_block(tile: Tile) -> Block:
    columns, counted = tile.labels[:, None], tile.counted[:, None]
    return Block(columns, columns, counted, counted)


@triton.jit
def _offsets(
    batch: Logits, config: LogitsConfig, tile: Tile, block: Block, matrix: constexpr
) -> tensor:
    starts = tile.sample * batch.strides[3 * matrix]
    starts += tile.positions * batch.strides[3 * matrix + 2]
    if not config.has_edges or block.steps.shape[1] > _EDGES:
        starts += tile.lead.to(tl.int64) * batch.strides[3 * matrix + 1]
        if (config.aligned >> matrix) & 1:
            starts = starts // config.alignment * config.alignment
    return starts[:, None] + block.steps.to(tl.int64) * batch.strides[3 * matrix + 1]


@triton.jit
def load(
    batch: Logits,
    config: LogitsConfig,
    tile: Tile,
    block: Block,
    pointer: tensor,
    matrix: constexpr,
) -> tensor:
    """Ignored rows are never read."""
    pointers = pointer + _offsets(batch, config, tile, block, matrix)
    return tl.load(pointers, mask=tile.counted[:, None] & block.inside, other=0.0).to(config.dtype)


@triton.jit
def store(
    batch: Logits, config: LogitsConfig, tile: Tile, block: Block, output: tensor, values: tensor
) -> None:
    values = tl.where(tile.counted[:, None], values, 0.0).to(output.dtype.element_ty)
    if values.numel < 8 * config.threads:
        # Several threads may read each logit of a small block, and `output` may be the logits.
        tl.debug_barrier()
    pointers = output + _offsets(batch, config, tile, block, OUTPUT)
    tl.store(pointers, values, mask=tile.exists[:, None] & block.inside)


@triton.jit
def gather(vector: tensor, index: tensor, mask: tensor, dtype: constexpr) -> tensor:
    """Read optional weights, which are 1 throughout if they are None."""
    if vector is None:
        values = tl.full(index.shape, 1, dtype)
    else:
        values = tl.load(vector + index, mask=mask, other=0.0).to(dtype)
    return values
