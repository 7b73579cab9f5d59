"""Each back end agrees with the reference on random shapes, strides, options and special values.

`--hypothesis-profile thorough` runs many more cases.
"""

import math
from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

import robustops
from tests.support.comparisons import assert_agree
from tests.support.samples import FLOAT_TYPES, LAYOUTS, Sample
from tests.support.strategies import SEEDS, SIZES, SPECIALS, lenient, plant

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
    return Sample(
        draw(SHAPES.filter(lambda shape: shape[1] > 1)), " ".join(sorted(features)), layout, groups
    )


ID_TYPES = st.sampled_from([torch.int64, torch.int32, torch.int16])


def with_gradient(result, wrt):
    upstream = torch.linspace(0.5, 2, result.numel(), device=wrt.device).view_as(result)
    return result, torch.autograd.grad(result, wrt, upstream.to(result.dtype))[0]


@lenient
@given(
    sample=samples(),
    dtype=st.sampled_from(FLOAT_TYPES),
    id_type=ID_TYPES,
    other_layout=st.sampled_from(list(LAYOUTS)),
    special=SPECIALS,
    call=st.sampled_from(["rows", "groups", "overwrite", "pseudo_labels"]),
    seed=SEEDS,
)
def test_the_row_kernel(device, sample, dtype, id_type, other_layout, special, call, seed):
    torch.manual_seed(seed)
    inputs, relay = sample.build(device, dtype), LAYOUTS[other_layout]
    target = relay(inputs.target) if "soft" in sample.features else inputs.target.to(id_type)
    inputs = replace(inputs, target=target, group=inputs.group.to(id_type))
    options = inputs.options
    if "bias_logits" in options:
        options["bias_logits"][0] = relay(options["bias_logits"][0])
    if call == "overwrite":
        options["overwrite_logits"] = True
    plant(inputs.logits, special)

    def run(logits):
        if call == "pseudo_labels":
            chain = [logits, *options.get("bias_logits", ())]
            settings = {name: options.get(name) for name in ("prior", "curriculum")}
            activation = "sigmoid" if inputs.is_binary else "softmax"
            return [robustops.pseudo_labels(target, chain, activation=activation, **settings)]
        result = inputs.loss("none", logits) if call == "rows" else inputs.group_loss(logits).sum
        return with_gradient(result, logits)

    assert_agree(run, inputs.logits, device)


@lenient
@given(
    shape=st.one_of(st.tuples(st.integers(0, 20_000)), st.tuples(st.integers(0, 40), SIZES)),
    groups=st.sampled_from([1, 2, 8, 9, 255, 256, 1025]),
    dtype=st.sampled_from(FLOAT_TYPES),
    id_type=ID_TYPES,
    step=st.integers(1, 3),
    is_per_sample=st.booleans(),
    kept=st.sampled_from([None, 0.0, 0.05, 0.9]),
    special=SPECIALS,
    seed=SEEDS,
)
def test_group_reduce(
    device, shape, groups, dtype, id_type, step, is_per_sample, kept, special, seed
):
    torch.manual_seed(seed)
    with device:
        values = torch.rand(step * shape[0] + 1, *shape[1:], dtype=dtype)[1::step].requires_grad_()
        group = torch.randint(groups, shape[:1] if is_per_sample else shape, dtype=id_type)
        mask = None if kept is None else torch.rand(shape) < kept
    if mask is not None and mask.numel():
        # The id of an ignored row may be anything.
        group[~(mask if mask.shape == group.shape else mask.any(1))] = -7
    plant(values, special)

    def run(values):
        result = robustops.group_reduce(values, group, groups, mask=mask)
        return result.count.double(), result.sum, *with_gradient(result.mean, values)

    assert_agree(run, values, device)
