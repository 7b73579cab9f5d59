"""`average_` agrees with the reference on random shapes, strides, types and special values.

`--hypothesis-profile thorough` runs many more cases.
"""

import math
from typing import NamedTuple

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import robustops
from robustops.support.dtypes import FLOAT_TYPES
from tests.support.averaged_models import assert_identical

COMPLEX_TYPES = (torch.complex64, torch.complex128)
SHAPES = st.one_of(
    st.lists(st.integers(0, 9), max_size=4),
    # Either side of a vector, a Triton block and a thread's task.
    st.sampled_from([[size + more] for size in (16, 64, 4096, 32768) for more in (-1, 0, 1)]),
)
TYPES = st.one_of(
    *[st.tuples(st.sampled_from(FLOAT_TYPES), st.sampled_from(FLOAT_TYPES))] * 2,
    st.tuples(st.sampled_from(COMPLEX_TYPES), st.sampled_from(COMPLEX_TYPES)),
    st.sampled_from([(dtype, dtype) for dtype in (torch.int64, torch.int16, torch.bool)]),
)
SPECIAL = st.sampled_from([math.inf, -math.inf, math.nan, 0.0, -0.0, 1e-42, 6e4, -6e4])
WEIGHTS = st.one_of(st.sampled_from([0.0, 1.0, 0.5, 1e-3, 1e-9]), st.floats(0, 1))


class Layout(NamedTuple):
    order: list
    offset: int
    step: int

    def view(self, memory, shape):
        strides, stride = [0] * len(shape), self.step
        for dimension in self.order:
            strides[dimension], stride = stride, stride * shape[dimension]
        return memory.as_strided(shape, strides, self.offset)


class Operand(NamedTuple):
    shape: list
    dtype: torch.dtype
    layout: Layout
    special: list

    def memory(self, device):
        """With room before, between and after the elements. Special values fall on like places."""
        size = self.layout.offset + self.layout.step * math.prod(self.shape) + 20
        wide = torch.promote_types(self.dtype, torch.float64)
        memory = 3 * torch.randn(size, dtype=wide)
        if self.dtype in FLOAT_TYPES:
            for place, value in enumerate(self.special):
                memory[self.layout.offset + place * self.layout.step] = value
        return (memory > 0 if self.dtype == torch.bool else memory).to(device, self.dtype)

    def view(self, memory):
        return self.layout.view(memory, self.shape)


@st.composite
def pairs(draw):
    """Most pairs share a dense order, since only those reach a kernel."""
    shape = draw(SHAPES)
    orders = st.permutations(range(len(shape)))
    order = draw(orders)

    def operand(dtype, steps):
        layout = Layout(
            draw(st.one_of(st.just(order), orders)),
            draw(st.integers(0, 17)),
            draw(st.sampled_from([1] * 6 + steps)),
        )
        return Operand(shape, dtype, layout, draw(st.lists(SPECIAL, max_size=4)))

    average_type, value_type = draw(TYPES)
    return operand(average_type, [2]), operand(value_type, [2, 0])


def assert_within_rounding(actual, expected, terms):
    """The arithmetic errs relative to its `terms`, and storing the result relative to that."""
    stored = torch.finfo(actual.dtype)
    computed = min(stored.eps, torch.finfo(torch.float32).eps)
    is_finite = expected.isfinite()
    assert_identical(actual[~is_finite], expected[~is_finite])
    largest = sum(term.abs().double() for term in terms).nan_to_num(0, 0)
    bound = 2 * computed * largest + stored.eps * (expected.abs().double() + stored.tiny)
    assert ((actual - expected).abs() <= bound)[is_finite].all()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    pairs=st.lists(pairs(), min_size=1, max_size=4),
    weight=WEIGHTS,
    is_tensor=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_back_ends_agree_with_the_reference(kernel_device, pairs, weight, is_tensor, seed):
    torch.manual_seed(seed)
    if is_tensor:
        weight = torch.tensor(weight, dtype=torch.float64, device=kernel_device)
    operands = [operand for pair in pairs for operand in pair]
    before = [operand.memory(kernel_device) for operand in operands]
    after = [memory.clone() for memory in before]
    old, new = (list(map(Operand.view, operands, memories)) for memories in (before, after))
    expected = [average.clone() for average in old[::2]]
    with robustops.use_backend("reference"):
        robustops.average_(expected, old[1::2], weight)
    robustops.average_(new[::2], new[1::2], weight)

    for actual, wanted, average, value in zip(new[::2], expected, old[::2], old[1::2], strict=True):
        if actual.is_floating_point() or actual.is_complex():
            assert_within_rounding(actual, wanted, (average, value))
        else:
            assert_identical(actual, value)
        average.copy_(actual)
    # Neither the values nor anything beside an average was written.
    assert_identical(after, before)
