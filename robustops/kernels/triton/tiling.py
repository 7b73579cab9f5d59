"""Cuts a batch into tiles, and describes it to the kernels."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from robustops.kernels.interface import Elements, Rows, rows_per_id
from robustops.kernels.triton.elements import Values, ValuesConfig
from robustops.kernels.triton.launch import (
    divide_up,
    integer_kinds,
    power_of_two_at_least,
)
from robustops.kernels.triton.tiles import Logits, LogitsConfig
from robustops.kernels.triton.totals import MOST_COMPARED_GROUPS

# Up to this many classes: elements in a tile, and warps. Few classes share a tile with many rows.
# bench/sweep.py finds the best for a GPU.
TILES = (
    (8, 2048, 8),
    (128, 2048, 4),
    (2048, 2048, 4),
    (16384, 4096, 4),
    (math.inf, 8192, 8),
)
_MOST_ROWS = 1024
# A program compares its rows with every group, so many groups get more programs.
_MOST_COMPARISONS = 2**17
# In channel-first images, the elements that lie together are neighbouring rows.
_CHANNEL_FIRST_CLASSES = 32
# Narrower rows would spend more on their edges than wide accesses save.
_LEAST_CLASSES_WITH_EDGES = 128
_ELEMENT_WARPS = 4
_SINGLE = tl.float32, torch.finfo(torch.float32).min
_DOUBLE = tl.float64, torch.finfo(torch.float64).min


class Tiling(NamedTuple):
    """A kernel's batch is its tensors and then `integers`."""

    # The named tuples of the batch and of `config`.
    kinds: tuple[type, type]
    integers: tuple[Any, ...]
    config: tuple[Any, ...]
    integer_kinds: tuple[Any, ...]
    warps: int
    tiles: int
    block_rows: int
    classes: int
    block_classes: int
    # What one pass reads of a row.
    row_bytes: int


def tile_elements(batch: Elements) -> Tiling:
    size = batch.input.numel()
    block_rows = _most_rows(batch.num_groups)
    integers: list[Any] = [size, rows_per_id(batch.group, batch.input.shape), batch.ignore_index]
    for vector, repeat in zip(batch[4:7], batch[10:13], strict=True):
        length = size if vector is None else len(vector)
        integers += repeat, length if repeat * length < size else None
    dtype = tl.float64 if batch.input.dtype is torch.float64 else tl.float32
    index_type = tl.int64 if size + block_rows >= 2**31 else tl.int32
    return Tiling(
        kinds=(Values, ValuesConfig),
        integers=tuple(integers),
        config=(False, dtype, 32 * _ELEMENT_WARPS, block_rows, False, index_type, batch.is_sigmoid),
        integer_kinds=integer_kinds(integers),
        warps=_ELEMENT_WARPS,
        tiles=divide_up(size, block_rows),
        block_rows=block_rows,
        classes=1,
        block_classes=1,
        row_bytes=batch.input.itemsize,
    )


def tile_rows(rows: Rows, output: tuple[int, ...], may_vectorise: bool) -> Tiling:
    """`output` is the strides of the matrix that is written."""
    input, is_soft = rows.input, rows.is_soft()
    shape, itemsize = input.shape, input.itemsize
    samples, classes, positions = shape if len(shape) == 3 else (1, shape[1], shape[0])
    others: list[Tensor | None] = [rows.target if is_soft else None, rows.prior]
    matrices = [
        _strides(input.stride()),
        *[(0, 0, 0) if other is None else _strides(other.stride()) for other in others],
        _strides(output),
        *[_strides(logits.stride()) for logits in rows.bias_logits],
    ]
    between_samples, between_classes, between_rows = matrices[0]
    alignment = math.gcd(8, classes, between_samples, between_rows)
    may_vectorise = may_vectorise and between_classes == 1
    has_edges = may_vectorise and alignment * itemsize < 16 and classes >= _LEAST_CLASSES_WITH_EDGES
    if has_edges:
        alignment = 8
    aligned = 0
    for place, (sample, step, row) in enumerate(matrices):
        is_alike = (sample - between_samples) % alignment == (row - between_rows) % alignment == 0
        # Only along dense classes does the logits' lead bring another matrix to a boundary.
        if is_alike and (step == 1 or not has_edges):
            aligned |= 1 << place

    _, elements, warps = next(tile for tile in TILES if classes <= tile[0])
    inputs = 1 + is_soft + (rows.prior is not None) + len(rows.bias_logits)
    # Each further operand, and float64, takes its share of the registers.
    has_vectors = rows.label_smoothing > 0 or rows.logit_offset is not None
    load = (inputs + has_vectors) * (2 if itemsize == 8 else 1)
    # A thread keeps enough for one 128-bit load, unless that would spill.
    per_load = 16 // itemsize if load <= 4 else 1
    elements = max(elements // power_of_two_at_least(load), 32 * warps * per_load)
    block_classes = min(power_of_two_at_least(classes), elements)
    if between_classes != 1 and between_rows == 1 and positions > 1:
        block_classes = min(block_classes, _CHANNEL_FIRST_CLASSES)
    block_rows = min(elements // block_classes, _most_rows(rows.num_groups))
    if samples > 1:
        block_rows = min(block_rows, power_of_two_at_least(positions))
    has_lanes = may_vectorise and classes > block_classes
    lanes = block_classes // min(16 // itemsize, elements // (32 * warps)) if has_lanes else 1

    dtype, lowest = _DOUBLE if input.dtype is torch.float64 else _SINGLE
    config = LogitsConfig(
        has_classes=True,
        dtype=dtype,
        lowest=lowest,
        threads=32 * warps,
        block_rows=block_rows,
        is_group_per_sample=rows.group is not None and rows.group.ndim < len(shape) - 1,
        counts_weights=rows.sums_class_weights(),
        block_classes=block_classes,
        lanes=lanes,
        alignment=alignment,
        aligned=aligned,
        has_edges=has_edges,
        statistics=rows.statistics(),
        is_soft=is_soft,
        is_smoothed=rows.label_smoothing > 0,
        is_scaled=rows.logit_scale != 1,
        is_debiased=rows.is_debiased(),
        has_curriculum=rows.curriculum is not None or rows.host_curriculum is not None,
        is_binary=rows.is_binary,
    )
    strides = sum(matrices, ())
    sizes = classes, max(positions, 1), rows.ignore_index
    return Tiling(
        kinds=(Logits, LogitsConfig),
        integers=(strides, *sizes, None),
        config=tuple(config),
        integer_kinds=integer_kinds(strides + sizes),
        warps=warps,
        tiles=samples * divide_up(positions, block_rows),
        block_rows=block_rows,
        classes=classes,
        block_classes=block_classes,
        row_bytes=classes * itemsize * inputs,
    )


def _strides(strides: tuple[int, ...]) -> tuple[int, ...]:
    return strides if len(strides) == 3 else (0, strides[1], strides[0])


def _most_rows(num_groups: int) -> int:
    if num_groups > MOST_COMPARED_GROUPS:
        return _MOST_ROWS
    return min(_MOST_ROWS, _MOST_COMPARISONS // power_of_two_at_least(num_groups))
