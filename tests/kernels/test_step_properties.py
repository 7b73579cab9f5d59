"""Group DRO and CVaR agree with the reference over random options and runs of batches.

`--hypothesis-profile thorough` runs many more cases.
"""

import math
from functools import partial

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import robustops

# Sums of these are exact in any order, so that CVaR's ties fall alike on every back end.
ORDINARY = st.integers(-8, 64).map(lambda eighths: eighths / 8)
SPECIAL = st.sampled_from([0.0, 2.0**7, 2.0**14, math.inf, -math.inf, math.nan])


@st.composite
def runs(draw):
    """A maker of criteria, and steps of (is_training, rows of (loss, group, is_counted))."""
    size = draw(st.sampled_from([1, 2, 3, 4, 7, 8, 9, 17, 100, 1025]))

    def per_group(values):
        return (draw(st.lists(values, min_size=1, max_size=5)) * size)[:size]

    counts = per_group(st.sampled_from([0, 1, 4, 16, 2**20]))
    counts[draw(st.integers(0, size - 1))] = 4
    options = {"adjustment": per_group(st.sampled_from([0, 1, 5])), "lagged": draw(st.booleans())}
    if draw(st.booleans()):
        alpha = draw(st.sampled_from([1e-9, 0.25, 0.3, 1.0]))
        make = partial(robustops.GroupCVaRLoss, counts, alpha=alpha, **options)
    else:
        make = partial(
            robustops.GroupDROLoss,
            size,
            group_counts=counts,
            step_size=draw(st.sampled_from([0.0, 0.01, 1.0, 30.0])),
            normalize=draw(st.booleans()),
            absent=draw(st.sampled_from(["compensated", "baseline", "zero"])),
            relative=draw(st.booleans()),
            reference_loss=per_group(ORDINARY),
            smoothing=draw(st.sampled_from([0.0, 0.0, 0.1, 1.0])),
            **options,
        )
    groups = st.sampled_from([group for group, count in enumerate(counts) if count])
    mostly = st.sampled_from([True, True, True, False])
    losses = mostly.flatmap(lambda is_ordinary: ORDINARY if is_ordinary else SPECIAL)
    rows = st.lists(st.tuples(losses, groups, mostly), max_size=6)
    return make, draw(st.lists(st.tuples(mostly, rows), min_size=1, max_size=4))


def step(criterion, rows, dtype, device):
    losses, group, mask = torch.tensor(rows, device=device).view(-1, 3).T
    losses = losses.to(dtype).requires_grad_()
    loss = criterion.reduce(losses, group.long(), mask)
    return loss, torch.autograd.grad(loss, losses)[0]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(run=runs(), dtype=st.sampled_from([torch.float32, torch.float64]))
def test_back_ends_agree_with_the_reference(kernel_device, run, dtype):
    make, steps = run
    criterion, reference = make(), make()
    for is_training, rows in steps:
        before = {name: value.cpu().clone() for name, value in criterion.state_dict().items()}
        actual = step(criterion.train(is_training), rows, dtype, kernel_device)
        with robustops.use_backend("reference"):
            expected = step(reference.train(is_training), rows, dtype, kernel_device)
        assert_close(actual, expected, equal_nan=True)
        assert_close(criterion.state_dict(), reference.state_dict())
        assert_close(criterion.group_weights.sum().cpu(), torch.tensor(1.0))
        counted = [loss for loss, _, is_counted in rows if is_counted]
        if not (is_training and counted and all(map(math.isfinite, counted))):
            assert_close(dict(criterion.state_dict()), before, rtol=0, atol=0, check_device=False)
