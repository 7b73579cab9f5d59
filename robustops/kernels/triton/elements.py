# mypy: allow-untyped-decorators
"""The loss and the gradient of a tile of single elements.

robustops/kernels/reference/elements.py defines the formulas.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from robustops.kernels.reference.elements import STRAY_TARGET
from robustops.kernels.triton.arithmetic import exp, log_of_sum, times_unless_zero

_STRAY_TARGET = tl.constexpr(STRAY_TARGET)


class Values(NamedTuple):
    """`Elements` as the kernels take it."""

    input: Any
    group: Any
    mask: Any
    target: Any
    sample_weight: Any
    pos_weight: Any
    logit_offset: Any
    size: Any
    rows_per_id: Any
    ignore_index: Any
    # A length is None if the vector is not repeated.
    sample_weight_repeat: Any
    sample_weight_length: Any
    pos_weight_repeat: Any
    pos_weight_length: Any
    logit_offset_repeat: Any
    logit_offset_length: Any


class ValuesConfig(NamedTuple):
    """What a kernel on `Values` is compiled for."""

    has_classes: constexpr
    dtype: constexpr
    threads: constexpr
    block_rows: constexpr
    counts_weights: constexpr
    # 32 bits where they suffice, since a GPU divides 64 slowly.
    index_type: constexpr
    is_sigmoid: constexpr


class ElementTile(NamedTuple):
    rows: tensor
    exists: tensor
    counted: tensor
    # Where each row's group is in `group`.
    owners: tensor
    input: tensor
    target: tensor


@triton.jit
def _cycle(
    vector: tensor, repeat: tensor, length: tensor, rows: tensor, mask: tensor, dtype: constexpr
) -> tensor:
    places = rows // repeat
    if length is not None:
        places %= length
    return tl.load(vector + places, mask=mask, other=0.0).to(dtype)


@triton.jit
def read_elements(batch: Values, config: ValuesConfig, index: tensor) -> ElementTile:
    rows = index.to(config.index_type) * config.block_rows + tl.arange(0, config.block_rows)
    exists = rows < batch.size
    counted = exists
    if batch.mask is not None:
        counted &= tl.load(batch.mask + rows, mask=exists, other=0) != 0
    input = tl.load(batch.input + rows, mask=exists, other=0.0).to(config.dtype)
    if batch.logit_offset is not None:
        input += _cycle(
            batch.logit_offset, batch.logit_offset_repeat, batch.logit_offset_length,
            rows, exists, config.dtype,
        )  # fmt: skip
    target = input
    if batch.target is not None:
        target = tl.load(batch.target + rows, mask=exists, other=0).to(config.dtype)
        if config.is_sigmoid:
            counted &= target != batch.ignore_index
            tl.device_assert(~(((target < 0) | (target > 1)) & counted), _STRAY_TARGET)
    return ElementTile(rows, exists, counted, rows // batch.rows_per_id, input, target)


@triton.jit
def _positive(batch: Values, config: ValuesConfig, tile: ElementTile) -> tensor:
    weight = tile.target
    if batch.pos_weight is not None:
        weight *= _cycle(
            batch.pos_weight, batch.pos_weight_repeat, batch.pos_weight_length,
            tile.rows, tile.exists, config.dtype,
        )  # fmt: skip
    return weight


@triton.jit
def _scale(batch: Values, config: ValuesConfig, tile: ElementTile, values: tensor) -> tensor:
    if batch.sample_weight is not None:
        values *= _cycle(
            batch.sample_weight, batch.sample_weight_repeat, batch.sample_weight_length,
            tile.rows, tile.exists, config.dtype,
        )  # fmt: skip
    return tl.where(tile.counted, values, 0.0)


@triton.jit
def element_losses(batch: Values, config: ValuesConfig, tile: ElementTile) -> tensor:
    input = tile.input
    if batch.target is None:
        losses = input
    elif config.is_sigmoid:
        positive, negative = _positive(batch, config, tile), 1 - tile.target
        losses = times_unless_zero(tl.where(input < 0, -positive, negative), input)
        losses += (positive + negative) * log_of_sum(1.0, exp(-tl.abs(input)))
    else:
        losses = (input - tile.target) * (input - tile.target)
    return _scale(batch, config, tile, losses)


@triton.jit
def write_element_gradient(
    batch: Values, config: ValuesConfig, tile: ElementTile, upstream: tensor, gradient: tensor
) -> None:
    if batch.target is None:
        values = upstream
    elif config.is_sigmoid:
        # sigmoid(x) and sigmoid(-x) are 1 and exp(-|x|) over their sum, in some order.
        small, is_below = exp(-tl.abs(tile.input)), tile.input < 0
        values = (1 - tile.target) * tl.where(is_below, small, 1.0)
        values -= _positive(batch, config, tile) * tl.where(is_below, 1.0, small)
        values *= upstream / (1 + small)
    else:
        values = upstream * 2 * (tile.input - tile.target)
    values = _scale(batch, config, tile, values).to(gradient.dtype.element_ty)
    tl.store(gradient + tile.rows, values, mask=tile.exists)
