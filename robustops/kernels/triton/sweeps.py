# mypy: allow-untyped-decorators
"""Reductions over all groups, of which a head is a short sequence.

One program runs a head's sweeps one after another. Very many groups are shared among programs,
with one launch for each *stage*: a launch runs the sweeps of its own stage, leaves each program's
results in a table, and merges from there the results of earlier stages.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from robustops.kernels.triton.arithmetic import INFINITY

EVERY_STAGE = tl.constexpr(-1)
# It only writes single numbers, such as the loss.
LAST_STAGE = tl.constexpr(4)
# The table has a line for each result of each sweep.
TABLE_LINES = 12


class HeadConfig(NamedTuple):
    """What a head is compiled for."""

    kind: constexpr
    is_mean: constexpr
    is_training: constexpr
    lagged: constexpr
    normalize: constexpr
    absent_at_level: constexpr
    # Groups that are read at a time. No launch of a stage has more programs than this.
    block: constexpr
    stage: constexpr


class GroupRange(NamedTuple):
    """The groups from `first` to `end` are this program's."""

    totals: tensor
    size: tensor
    first: tensor
    end: tensor
    table: tensor


@triton.jit
def read(matrix: tensor, line: constexpr, groups: tensor, size: tensor) -> tensor:
    """Past the last group this reads as a group that is absent and has no training example."""
    return tl.load(matrix + line * size + groups, mask=groups < size, other=0.0)


@triton.jit
def _publish(config: HeadConfig, span: GroupRange, line: constexpr, results: tl.tuple) -> None:
    if config.stage == EVERY_STAGE:
        tl.debug_barrier()
    else:
        for index in tl.static_range(len(results)):
            tl.store(span.table + (line + index) * config.block + tl.program_id(0), results[index])


@triton.jit
def _published(config: HeadConfig, span: GroupRange, line: constexpr, missing: constexpr) -> tensor:
    programs = tl.arange(0, config.block)
    exists = programs < tl.num_programs(0)
    return tl.load(span.table + line * config.block + programs, mask=exists, other=missing)


@triton.jit
def add_up(
    terms_of: constexpr,
    count: constexpr,
    stage: constexpr,
    line: constexpr,
    head: tl.tuple,
    config: HeadConfig,
    span: GroupRange,
    known: tl.tuple,
) -> tl.tuple:
    """The sums of the `count` terms that `terms_of(head, config, span, groups, known)` gives.

    They take as many lines of the table, from `line` on. Before `stage` they mean nothing.
    """
    results: tl.tuple = ()
    if config.stage == EVERY_STAGE or config.stage == stage:
        sums: tl.tuple = ()
        for _ in tl.static_range(count):
            sums += (tl.full((config.block,), 0, tl.float64),)
        start = span.first
        while start < span.end:
            terms = terms_of(head, config, span, start + tl.arange(0, config.block), known)
            added: tl.tuple = ()
            for index in tl.static_range(count):
                added += (sums[index] + terms[index],)
            sums = added
            start += config.block
        for index in tl.static_range(count):
            results += (tl.sum(sums[index], 0),)
        _publish(config, span, line, results)
    else:
        for index in tl.static_range(count):
            if config.stage > stage:
                results += (tl.sum(_published(config, span, line + index, 0.0), 0),)
            else:
                results += (tl.full((), 0, tl.float64),)
    return results


@triton.jit
def _below(values: tensor, top: tensor) -> tensor:
    return tl.where(values == -INFINITY, 0.0, tl.exp(values - top))


@triton.jit
def add_up_exponentials(
    terms_of: constexpr,
    count: constexpr,
    stage: constexpr,
    line: constexpr,
    head: tl.tuple,
    config: HeadConfig,
    span: GroupRange,
    known: tl.tuple,
) -> tl.tuple:
    """As `add_up`, where `terms_of` gives x and then the terms.

    Returns the largest x, and then the sums of exp(x - it) times each term.
    """
    results: tl.tuple = (tl.full((), -INFINITY, tl.float64),)
    for _ in tl.static_range(count):
        results += (tl.full((), 0, tl.float64),)
    if config.stage == EVERY_STAGE or config.stage == stage:
        start = span.first
        while start < span.end:
            terms = terms_of(head, config, span, start + tl.arange(0, config.block), known)
            top = tl.maximum(results[0], tl.max(terms[0], 0))
            shares, rescale = _below(terms[0], top), _below(results[0], top)
            added: tl.tuple = (top,)
            for index in tl.static_range(1, count + 1):
                added += (results[index] * rescale + tl.sum(shares * terms[index], 0),)
            results = added
            start += config.block
        _publish(config, span, line, results)
    elif config.stage > stage:
        tops = _published(config, span, line, -INFINITY)
        results = (tl.max(tops, 0),)
        for index in tl.static_range(1, count + 1):
            sums = _published(config, span, line + index, 0.0)
            results += (tl.sum(sums * _below(tops, results[0]), 0),)
    return results
