# mypy: allow-untyped-decorators
"""The groups' coefficients before any loss is known, so that one pass can write the gradient.

No program waits for another, so each one that needs the groups' counts reads all the ids itself.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from robustops.kernels.triton.heads import DRO, SHARE, TOTAL
from robustops.kernels.triton.robust_heads import coefficients, cvar_weights, dro_weights
from robustops.kernels.triton.sweeps import HeadConfig, read
from robustops.kernels.triton.tiles import Logits, LogitsConfig, gather, read_labels
from robustops.kernels.triton.totals import PER_THREAD, read_groups


@triton.jit
def _count_rows(batch: Logits, config: LogitsConfig, size: tensor) -> tensor:
    block: constexpr = PER_THREAD * config.threads
    counts = tl.full((block,), 0, tl.float64)
    start = tl.full((), 0, tl.int64)
    while start < size:
        rows = start + tl.arange(0, block)
        labels, counted = read_labels(batch, rows, rows < size)
        if config.counts_weights:
            counts += gather(batch.weight, labels, counted, config.dtype).to(tl.float64)
        else:
            counts += counted.to(tl.float64)
        start += block
    return tl.sum(counts, 0)


@triton.jit
def _count_groups(
    batch: Logits, config: LogitsConfig, size: tensor, groups: tensor, num_groups: tensor
) -> tensor:
    block: constexpr = PER_THREAD * config.threads
    counts = tl.full(groups.shape, 0, tl.int32)
    start = tl.full((), 0, tl.int32)
    while start < size:
        rows = start + tl.arange(0, block)
        counted = rows < size
        if not config.is_soft:
            counted = read_labels(batch, rows, counted)[1]
        owners = rows // batch.positions if config.is_group_per_sample else rows
        ids = read_groups(batch.group, owners, counted, num_groups)
        group = tl.full((), 0, tl.int32)
        while group < num_groups:
            counts += tl.where(groups == group, tl.sum((ids == group).to(tl.int32), 0), 0)
            group += 1
        start += block
    return counts.to(tl.float64)


@triton.jit
def foresee(
    batch: tl.tuple,
    config: tl.tuple,
    head: tl.tuple,
    head_config: HeadConfig,
    numbers: tl.tuple,
    size: tensor,
    num_groups: tensor,
    block_groups: constexpr,
    counts_first: constexpr,
) -> tl.tuple:
    """What a `Total` will divide by, and the coefficients of a lagged head.

    Unless a mean `counts_first`, it guesses that all `size` rows count.
    """
    divisor = tl.full((), 1, tl.float64)
    lagged = divisor
    if head_config.kind == TOTAL:
        if head_config.is_mean:
            divisor = _count_rows(batch, config, size) if counts_first else size.to(tl.float64)
    elif head_config.kind != SHARE:
        groups = tl.arange(0, block_groups)
        counts = _count_groups(batch, config, size, groups, num_groups)
        if head_config.kind == DRO:
            log_weights = read(head.log_weights, 0, groups, num_groups)
            weights = dro_weights(head, head_config, groups, num_groups, log_weights, counts)
        else:
            weights = cvar_weights(head, groups, num_groups, numbers[1])
        lagged = coefficients(weights, counts, numbers[0])
    return divisor, lagged


@triton.jit
def foreseen_coefficients(
    head: tl.tuple, config: HeadConfig, foreseen: tl.tuple, ids: tensor, num_groups: tensor
) -> tensor:
    """The coefficient of each row's group, in the bits that the head will give it."""
    divisor, lagged = foreseen
    if config.kind == SHARE:
        values = read(head.coefficient, 0, ids, num_groups)
    elif config.kind != TOTAL:
        is_member = ids[:, None] == tl.arange(0, lagged.shape[0])[None, :]
        values = tl.sum(tl.where(is_member, lagged[None, :], 0.0), 1)
    elif head.group_weights is None:
        values = tl.broadcast_to(1 / divisor, ids.shape)
    else:
        values = read(head.group_weights, 0, ids, num_groups) / divisor
    return values
