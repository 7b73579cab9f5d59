"""Launches the row kernels."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from robustops.kernels.batches import Rows, empty_like_rows
from robustops.kernels.dtypes import compute_type
from robustops.kernels.triton.group_reduce import (
    ASSERTIONS,
    gradient_source,
    guard_group,
    sum_by_group,
)
from robustops.kernels.triton.launch import divide_up, guard, launch, power_of_two_at_least
from robustops.kernels.triton.row_kernel import (
    Batch,
    Config,
    pseudo_labels_kernel,
    row_gradient_kernel,
    row_losses_kernel,
)

# Up to this many classes: elements in a tile, and warps. Few classes share a tile with many rows.
# bench/sweep.py finds the best for a GPU.
TILES = (
    (8, 2048, 8),
    (128, 2048, 4),
    (2048, 2048, 4),
    (16384, 4096, 8),
    (math.inf, 8192, 16),
)
_MOST_ROWS = 1024
# In channel-first images, the elements that lie together are neighbouring rows.
_CHANNEL_FIRST_CLASSES = 32


class _Plan(NamedTuple):
    batch: Batch
    config: Config
    row_blocks: int
    class_blocks: int
    warps: int


def forward(rows: Rows, statistics: int) -> tuple[Tensor, Tensor | None]:
    dtype = compute_type(rows.input.dtype)
    losses = empty_like_rows(rows, dtype)
    saved = empty_like_rows(rows, dtype, statistics) if statistics else None
    counts = None
    if rows.num_groups and not rows.is_soft():
        counts = empty_like_rows(rows, dtype if rows.counts_weights else torch.bool)
    plan = _plan(rows, statistics)
    arguments = (losses, counts, saved, *_numbers(rows))
    _launch(row_losses_kernel, plan, plan.row_blocks, *arguments, **ASSERTIONS)
    if rows.num_groups == 0:
        return losses, saved
    return sum_by_group(losses, counts, rows.group, rows.num_groups), saved


def backward(
    rows: Rows, saved: Tensor | None, upstream: Tensor, coefficient: Tensor | None
) -> Tensor:
    statistics = 0 if saved is None else rows.statistics()
    guard(saved, "saved", rows.input.device, statistics * math.prod(rows.row_shape()))
    # Without statistics, some threads would still be measuring a row while others wrote it.
    gradient = rows.new_gradient() if statistics or rows.is_binary else torch.empty_like(rows.input)
    plan = _plan(rows, statistics, gradient)
    _launch(
        row_gradient_kernel,
        plan,
        plan.row_blocks * plan.class_blocks,
        _matrix(gradient),
        saved,
        gradient_source(rows, upstream, coefficient),
        *_numbers(rows),
    )
    return gradient


def pseudo_labels(rows: Rows) -> Tensor:
    labels = torch.empty_like(rows.input, dtype=compute_type(rows.input.dtype))
    plan = _plan(rows, 0, labels)
    _launch(pseudo_labels_kernel, plan, plan.row_blocks, _matrix(labels), **ASSERTIONS)
    return labels


def _launch(kernel: Any, plan: _Plan, programs: int, *arguments: Any, **options: Any) -> None:
    if programs:
        device, leading = plan.batch.input[0].device, (plan.batch, plan.config)
        launch(kernel, (programs,), device, *leading, *arguments, num_warps=plan.warps, **options)


def _numbers(rows: Rows) -> tuple[float, float]:
    return rows.label_smoothing, rows.logit_scale


def _matrix(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    strides = tensor.stride()
    return (tensor, *strides) if len(strides) == 3 else (tensor, 0, strides[1], strides[0])


def _class_vector(vector: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Every row reads it, and GPUs convert from float64 slowly."""
    return vector.to(dtype) if vector is not None and vector.dtype == torch.float64 else vector


def _guard(rows: Rows) -> None:
    shape, device, count = rows.input.shape, rows.input.device, math.prod(rows.row_shape())
    guard(rows.input, "input", device, shape[:3])
    guard(rows.target, "target", device, shape if rows.is_soft() else count)
    guard(rows.prior, "prior", device, shape)
    for logits in rows.bias_logits:
        guard(logits, "bias_logits", device, shape)
    for name in ("weight", "logit_offset", "target_margin"):
        guard(getattr(rows, name), name, device, shape[1])
    guard(rows.sample_weight, "sample_weight", device, count)
    guard(rows.curriculum, "curriculum", device, 1)
    guard_group(rows)


def _plan(rows: Rows, statistics: int, output: Tensor | None = None) -> _Plan:
    _guard(rows)
    shape, is_soft = rows.input.shape, rows.is_soft()
    samples, classes, positions = shape if len(shape) == 3 else (1, shape[1], shape[0])
    dtype = compute_type(rows.input.dtype)
    batch = Batch(
        _matrix(rows.input),
        tuple(map(_matrix, rows.bias_logits)),
        _matrix(rows.prior),
        _matrix(rows.target) if is_soft else None,
        None if is_soft else rows.target,
        _class_vector(rows.weight, dtype),
        rows.sample_weight,
        _class_vector(rows.logit_offset, dtype),
        _class_vector(rows.target_margin, dtype),
        rows.curriculum,
        classes,
        positions,
        rows.ignore_index,
    )
    inputs = [m for m in (batch.input, batch.scores, batch.prior, *batch.bias_logits) if m]
    matrices = inputs if output is None else [*inputs, _matrix(output)]
    alignment = math.gcd(8, classes, *(stride for matrix in matrices for stride in matrix[1::2]))

    elements, warps = next(tile[1:] for tile in TILES if classes <= tile[0])
    # Each further operand, and float64, takes its share of the registers.
    has_vectors = rows.label_smoothing or rows.logit_offset is not None
    load = (len(inputs) + bool(has_vectors)) * (2 if dtype == torch.float64 else 1)
    # A thread keeps enough for one 128-bit load, unless that would spill.
    least_per_thread = 16 // rows.input.itemsize if load <= 4 else 1
    elements = max(elements // power_of_two_at_least(load), 32 * warps * least_per_thread)
    block_classes = min(power_of_two_at_least(classes), elements)
    if batch.input[2] != 1 and batch.input[3] == 1 and positions > 1:
        block_classes = min(block_classes, _CHANNEL_FIRST_CLASSES)
    block_rows = min(elements // block_classes, _MOST_ROWS)
    if samples > 1:
        block_rows = min(block_rows, power_of_two_at_least(positions))
    config = _config(
        block_rows,
        block_classes,
        alignment,
        tl.float64 if dtype == torch.float64 else tl.float32,
        torch.finfo(dtype).min,
        statistics,
        rows.label_smoothing > 0,
        rows.logit_scale != 1,
        rows.is_debiased(),
        rows.is_binary,
    )
    row_blocks = samples * divide_up(positions, block_rows)
    return _Plan(batch, config, row_blocks, divide_up(classes, block_classes), warps)


@functools.cache
def _config(*values: Any) -> Config:
    return Config(*map(tl.constexpr, values))
