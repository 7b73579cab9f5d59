"""Each back end agrees with the reference on random shapes, strides, options and special values.

`--hypothesis-profile thorough` runs many more cases.
"""

import math
from dataclasses import replace

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import robustops
from tests.losses.samples import FLOAT_TYPES, LAYOUTS, Sample
from tests.losses.test_samples import assert_matches

SIZES = st.one_of(st.integers(1, 20), st.sampled_from([31, 32, 33, 63, 64, 65, 129, 256, 257, 300]))
SHAPES = st.one_of(
    st.tuples(SIZES, SIZES),
    st.tuples(st.integers(1, 3), st.sampled_from([2047, 4095, 4097, 8200])),
    st.tuples(st.integers(1, 3), SIZES, SIZES).filter(lambda shape: math.prod(shape) < 20_000),
    st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 4), st.integers(1, 5)),
)
SOFTMAX_ONLY = {"weight", "logit_offset", "target_margin", "smoothing"}
OPTIONS = sorted(
    {"soft", "ignored", "sample_weight", "sample_groups", "binary", "curriculum"}
    | {"bias", "two_biases", "prior", "row_prior", *SOFTMAX_ONLY}
)


@st.composite
def samples(draw):
    features = draw(st.sets(st.sampled_from(OPTIONS)))
    if "binary" in features:
        features -= SOFTMAX_ONLY
    if "soft" in features:
        features -= {"target_margin"}
    if not features & {"bias", "two_biases", "prior", "row_prior"}:
        features -= {"curriculum"}
    layout = draw(st.sampled_from(list(LAYOUTS)))
    groups = draw(st.sampled_from([1, 2, 8, 9, 255, 256, 1025]))
    return Sample(draw(SHAPES), " ".join(sorted(features)), layout, groups)


def run(inputs, logits):
    rows = inputs.loss("none", logits)
    groups = inputs.group_loss(logits)
    upstream = torch.linspace(0.5, 2, inputs.num_groups, device=logits.device)
    return rows, groups.sum, torch.autograd.grad(groups.sum, logits, upstream.to(rows.dtype))[0]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    sample=samples(),
    dtype=st.sampled_from(FLOAT_TYPES),
    target_layout=st.sampled_from(list(LAYOUTS)),
    special=st.sampled_from([None, None, -math.inf, math.inf, math.nan, 200.0, -200.0]),
    seed=st.integers(0, 2**16),
)
def test_back_ends_agree_with_the_reference(device, sample, dtype, target_layout, special, seed):
    torch.manual_seed(seed)
    inputs = sample.build(device, dtype)
    if "soft" in sample.features:
        inputs = replace(inputs, target=LAYOUTS[target_layout](inputs.target))
    if special is not None:
        inputs.logits.detach()[tuple(int(torch.randint(size, ())) for size in sample.shape)] = (
            special
        )
    with robustops.use_backend("reference"):
        expected = run(inputs, inputs.logits.detach().double().requires_grad_())
    for actual, wanted in zip(run(inputs, inputs.logits), expected, strict=True):
        # Whether a non-finite result is inf or NaN depends on the order of the arithmetic.
        is_finite = wanted.isfinite()
        assert torch.equal(actual.isfinite(), is_finite)
        assert_matches(actual[is_finite], wanted[is_finite], device, least_scale=1)
