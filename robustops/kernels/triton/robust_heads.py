# mypy: allow-untyped-decorators
"""The heads that hold state: Group DRO and group CVaR."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from robustops.kernels.reference import heads as reference
from robustops.kernels.triton.arithmetic import INFINITY
from robustops.kernels.triton.sweeps import (
    EVERY_STAGE,
    LAST_STAGE,
    GroupRange,
    HeadConfig,
    add_up,
    add_up_exponentials,
    read,
)

_MEMORY = tl.constexpr(reference.MEMORY)
_ABSENCE_MEMORY = tl.constexpr(reference.ABSENCE_MEMORY)
# The lines of `constants`.
_SIZES, _ADJUSTMENT, _REFERENCE_LOSS = map(tl.constexpr, range(3))


class DroHead(NamedTuple):
    loss: Any
    coefficient: Any
    constants: Any
    log_weights: Any
    level: Any
    absence: Any
    scale: Any


class CvarHead(NamedTuple):
    loss: Any
    coefficient: Any
    constants: Any
    running_loss: Any
    seen: Any


class _Update(NamedTuple):
    """What is known of a step of Group DRO before its weights move."""

    absent_score: tensor
    unit: tensor
    rate: tensor


@triton.jit
def require_trained(counts: tensor, sizes: tensor) -> None:
    tl.device_assert(
        (counts == 0) | (sizes != 0),
        "group holds an id, but group_counts gives that group no training example",
    )


@triton.jit
def coefficients(weights: tensor, counts: tensor, gradient_scale: tensor) -> tensor:
    return tl.where(counts > 0, gradient_scale * weights / counts, 0.0)


@triton.jit
def _exact(number: constexpr) -> tensor:
    return tl.full((), number, tl.float64)


@triton.jit
def _means_and_counts(span: GroupRange, groups: tensor) -> tl.tuple:
    counts = read(span.totals, 1, groups, span.size)
    return read(span.totals, 0, groups, span.size) / tl.maximum(counts, 1.0), counts


@triton.jit
def _plain_totals(
    head: tl.tuple, config: HeadConfig, span: GroupRange, groups: tensor, known: tl.tuple
) -> tl.tuple:
    counts = read(span.totals, 1, groups, span.size)
    sizes = read(head.constants, _SIZES, groups, span.size)
    if config.is_training:
        require_trained(counts, sizes)
    return read(span.totals, 0, groups, span.size), counts, (sizes > 0).to(tl.float64)


@triton.jit
def _survey(head: tl.tuple, config: HeadConfig, span: GroupRange) -> tl.tuple:
    """The plain sum, whether the state may move, and the number of groups that are trained."""
    plain_loss, rows, trained = add_up(_plain_totals, 3, 0, 0, head, config, span, ())
    return plain_loss, (tl.abs(plain_loss) < INFINITY) & (rows > 0), trained


@triton.jit
def _ratio(numerator: tensor, denominator: tensor) -> tensor:
    return tl.where(denominator > 0, numerator / denominator, 0.0)


@triton.jit
def _next_absence(head: DroHead, groups: tensor, size: tensor, counts: tensor) -> tensor:
    memory = _exact(_ABSENCE_MEMORY)
    return memory * read(head.absence, 0, groups, size) + tl.where(counts > 0, 0.0, 1 - memory)


@triton.jit
def _present_groups(
    head: DroHead, config: HeadConfig, span: GroupRange, groups: tensor, known: tl.tuple
) -> tl.tuple:
    """Their log weights, and the four things that those weigh."""
    means, counts = _means_and_counts(span, groups)
    factor = tl.full(groups.shape, 1, tl.float64)
    if head.absence is not None:
        factor = tl.where(counts > 0, 1 / (1 - _next_absence(head, groups, span.size, counts)), 0.0)
    return (
        tl.where(counts > 0, read(head.log_weights, 0, groups, span.size), -INFINITY),
        factor,
        factor * tl.abs(means),
        factor * (means - read(head.constants, _REFERENCE_LOSS, groups, span.size)),
        factor * read(head.constants, _ADJUSTMENT, groups, span.size),
    )


@triton.jit
def _next_levels(head: DroHead, config: HeadConfig, span: GroupRange) -> tl.tuple:
    """The running level, its mass, the running scale, and the unit of the scores."""
    top, present, size, score, adjustment = add_up_exponentials(
        _present_groups, 4, 0, 3, head, config, span, ()
    )
    memory = _exact(_MEMORY)
    share = 1 / present if head.absence is None else tl.exp(top)
    mass = memory * tl.load(head.level + 1) + (1.0 if head.absence is None else share * present)
    scale, unit = mass, _exact(1)
    if head.scale is not None:
        scale = memory * tl.load(head.scale) + share * size
        unit = _ratio(scale, mass)
    return memory * tl.load(head.level) + share * (score + unit * adjustment), mass, scale, unit


@triton.jit
def _scores(
    head: DroHead, config: HeadConfig, span: GroupRange, groups: tensor, update: _Update
) -> tensor:
    means, counts = _means_and_counts(span, groups)
    scores = means + update.unit * read(head.constants, _ADJUSTMENT, groups, span.size)
    scores -= read(head.constants, _REFERENCE_LOSS, groups, span.size)
    if config.absent_at_level:
        scores = tl.where(counts > 0, scores, update.absent_score)
    return tl.where(read(head.constants, _SIZES, groups, span.size) > 0, scores, 0.0)


@triton.jit
def _magnitudes(
    head: DroHead, config: HeadConfig, span: GroupRange, groups: tensor, update: _Update
) -> tl.tuple:
    return (tl.abs(_scores(head, config, span, groups, update)),)


@triton.jit
def _unnormalised(
    head: DroHead, config: HeadConfig, span: GroupRange, groups: tensor, update: _Update
) -> tl.tuple:
    moved = read(head.log_weights, 0, groups, span.size)
    moved += update.rate * _scores(head, config, span, groups, update)
    is_trained = read(head.constants, _SIZES, groups, span.size) > 0
    return tl.where(is_trained, moved, -INFINITY), _exact(1)


@triton.jit
def dro_weights(
    head: DroHead,
    config: HeadConfig,
    groups: tensor,
    size: tensor,
    log_weights: tensor,
    counts: tensor,
) -> tensor:
    weights = tl.where(groups < size, tl.exp(log_weights), 0.0)
    if config.is_training and head.absence is not None:
        presence = 1 - _next_absence(head, groups, size, counts)
        weights = tl.where(counts > 0, weights / presence, 0.0)
    return weights


@triton.jit
def _move_weights(
    head: DroHead, config: HeadConfig, span: GroupRange, groups: tensor, known: tl.tuple
) -> tl.tuple:
    update, is_usable, top, log_mass, smoothing, floor, gradient_scale, unit = known
    means, counts = _means_and_counts(span, groups)
    log_weights = read(head.log_weights, 0, groups, span.size)
    if config.is_training:
        moved = (_unnormalised(head, config, span, groups, update)[0] - top) - log_mass
        if smoothing > 0:
            moved = tl.log((1 - smoothing) * tl.exp(moved) + floor)
        moving = tl.where(is_usable, groups, span.size)
        moves = read(head.constants, _SIZES, moving, span.size) > 0
        if not config.lagged:
            log_weights = tl.where(moves, moved, log_weights)
    weights = dro_weights(head, config, groups, span.size, log_weights, counts)
    if config.is_training:
        if head.absence is not None:
            absence = _next_absence(head, groups, span.size, counts)
        # If several threads hold one group, all must have read it.
        tl.debug_barrier()
        tl.store(head.log_weights + groups, moved, mask=moves)
        if head.absence is not None:
            tl.store(head.absence + groups, absence, mask=moving < span.size)
    exists = groups < span.size
    tl.store(head.coefficient + groups, coefficients(weights, counts, gradient_scale), mask=exists)
    return (weights * (means + unit * read(head.constants, _ADJUSTMENT, groups, span.size)),)


@triton.jit
def dro(head: DroHead, config: HeadConfig, span: GroupRange, numbers: tl.tuple) -> None:
    gradient_scale, rate, smoothing = numbers
    has_levels: constexpr = config.is_training and (
        config.absent_at_level or head.scale is not None
    )
    plain_loss, is_usable, trained = _survey(head, config, span)
    level, mass, unit, top, total = _exact(0), _exact(1), _exact(1), _exact(0), _exact(1)
    if has_levels:
        level, mass, scale, unit = _next_levels(head, config, span)
    update = _Update(_ratio(level, mass), unit, _ratio(rate, unit))
    if config.is_training:
        if config.normalize:
            norm = add_up(_magnitudes, 1, 1, 8, head, config, span, update)[0]
            update = _Update(update.absent_score, unit, _ratio(rate, norm))
        top, total = add_up_exponentials(_unnormalised, 1, 2, 9, head, config, span, update)
    if head.scale is not None and (config.lagged or not config.is_training):
        unit = _ratio(tl.load(head.scale), tl.load(head.level + 1))
    floor = smoothing / trained
    known = update, is_usable, top, tl.log(total), smoothing, floor, gradient_scale, unit
    loss = add_up(_move_weights, 1, 3, 11, head, config, span, known)[0]
    if config.stage == EVERY_STAGE or config.stage == LAST_STAGE:
        tl.store(head.loss, tl.where(is_usable, loss, plain_loss).to(head.loss.dtype.element_ty))
        if has_levels:
            # Every thread has read these before one overwrites them.
            tl.debug_barrier()
            tl.store(head.level, level, mask=is_usable)
            tl.store(head.level + 1, mass, mask=is_usable)
            if head.scale is not None:
                tl.store(head.scale, scale, mask=is_usable)


@triton.jit
def _ranked_losses(head: CvarHead, groups: tensor, size: tensor) -> tensor:
    running = read(head.running_loss, 0, groups, size)
    return running + read(head.constants, _ADJUSTMENT, groups, size)


@triton.jit
def cvar_weights(head: CvarHead, groups: tensor, size: tensor, alpha: tensor) -> tensor:
    """Each group counts the examples that rank ahead of it."""
    depth: constexpr = 4
    own = _ranked_losses(head, groups, size)[None, :]
    ahead = tl.full((depth, groups.shape[0]), 0, tl.float64)
    examples = tl.full((depth, 1), 0, tl.float64)
    start = tl.full((), 0, tl.int32)
    while start < size:
        others = (start + tl.arange(0, depth))[:, None]
        theirs, sizes = (
            _ranked_losses(head, others, size),
            read(head.constants, _SIZES, others, size),
        )
        is_ahead = (theirs > own) | ((theirs == own) & (others < groups[None, :]))
        ahead += tl.where(is_ahead, sizes, 0.0)
        examples += sizes
        start += depth
    budget = alpha * tl.sum(examples, 0)
    left = tl.maximum(budget - tl.sum(ahead, 0), 0.0)
    return tl.minimum(read(head.constants, _SIZES, groups, size), left) / budget


@triton.jit
def _move_losses(
    head: CvarHead, config: HeadConfig, span: GroupRange, groups: tensor, known: tl.tuple
) -> tl.tuple:
    means, counts = _means_and_counts(span, groups)
    running, memory = read(head.running_loss, 0, groups, span.size), _exact(_MEMORY)
    is_seen = read(head.seen, 0, groups, span.size) > 0
    moved = tl.where(is_seen, memory * running + (1 - memory) * means, means)
    moves = tl.where(known[0], counts, 0.0) > 0
    tl.debug_barrier()
    tl.store(head.running_loss + groups, moved, mask=moves)
    tl.store(head.seen + groups, 1.0, mask=moves)
    return (groups,)


@triton.jit
def _weigh_worst(
    head: CvarHead, config: HeadConfig, span: GroupRange, groups: tensor, numbers: tl.tuple
) -> tl.tuple:
    means, counts = _means_and_counts(span, groups)
    weights = cvar_weights(head, groups, span.size, numbers[1])
    exists = groups < span.size
    tl.store(head.coefficient + groups, coefficients(weights, counts, numbers[0]), mask=exists)
    return (weights * means,)


@triton.jit
def cvar(head: CvarHead, config: HeadConfig, span: GroupRange, numbers: tl.tuple) -> None:
    """Only ever in one program, since it compares every pair of groups."""
    plain_loss, is_usable, _ = _survey(head, config, span)
    if config.is_training and not config.lagged:
        add_up(_move_losses, 0, 0, 0, head, config, span, (is_usable,))
    loss = add_up(_weigh_worst, 1, 0, 0, head, config, span, numbers)[0]
    if config.is_training and config.lagged:
        add_up(_move_losses, 0, 0, 0, head, config, span, (is_usable,))
    tl.store(head.loss, tl.where(is_usable, loss, plain_loss).to(head.loss.dtype.element_ty))
