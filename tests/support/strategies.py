"""What the property tests draw."""

import math

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SIZES = st.one_of(st.integers(1, 20), st.sampled_from([31, 32, 33, 63, 64, 65, 129, 256, 257, 300]))
SPECIALS = st.sampled_from([None, None, -math.inf, math.inf, math.nan, 200.0, -200.0])
SEEDS = st.integers(0, 2**16)
lenient = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
)


def plant(tensor, special):
    if special is not None and tensor.numel():
        tensor.detach()[tuple(int(torch.randint(size, ())) for size in tensor.shape)] = special
