# mypy: allow-untyped-decorators
"""Finds the last of several programs to finish, with a counter that nobody has to zero.

A counter lies in the launch's own uninitialised memory, so streams, threads and CUDA graphs share
nothing, and a launch that fails leaves nothing for the next. Its upper 51 bits are the launch's
tag. Whoever finds other bits there first starts the count, and the last program wipes the tag, so
that a graph can replay the launch. Read as a float64, a tag is a signalling NaN, which no
arithmetic leaves in memory.
"""

import itertools

import triton
import triton.language as tl
from triton.language import tensor

_COUNT_BITS = tl.constexpr(13)
MOST_ARRIVALS = 2 ** (_COUNT_BITS.value - 1)

new_tag = itertools.count(0x7FF1_9E37_79B9_0000, 2**_COUNT_BITS.value).__next__


@triton.jit
def is_last(counter: tensor, tag: tensor, expected: tensor) -> tensor:
    """True in one of `expected` programs, which then sees what all of them have written."""
    tl.debug_barrier()
    arrived = tl.full((), 1, tl.int32)
    if expected > 1:
        found = tl.atomic_add(counter, 0, sem="relaxed")
        if found >> _COUNT_BITS != tag >> _COUNT_BITS:
            # This fails only if another program has just done it.
            tl.atomic_cas(counter, found, tag, sem="relaxed")
        arrived += (tl.atomic_add(counter, 1, sem="acq_rel") - tag).to(tl.int32)
        tl.debug_barrier()
        if arrived == expected:
            tl.store(counter, 0)
    return arrived == expected
