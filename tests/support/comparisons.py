"""Compares a back end's values and gradients with the oracle's or the reference's."""

import torch

import robustops
from tests.support import oracle
from tests.support.every_loss import value_and_gradient

# Relative to the largest value compared. A half-precision gradient adds its one rounding.
ARITHMETIC_ERROR = {torch.float64: 1e-13, torch.float32: 4e-6}


def assert_matches(actual, expected, device, least_scale=0):
    """`least_scale` is for results that may all be small differences of larger terms."""
    computed_in = torch.promote_types(actual.dtype, torch.float32)
    limits = torch.finfo(actual.dtype)
    # Triton's interpreter truncates to bfloat16, where hardware rounds.
    truncates = robustops.backend_name() == "triton" and device.type == "cpu"
    rounding = 0 if actual.dtype == computed_in else limits.eps * (1 if truncates else 0.5)
    finite = expected.detach()[expected.isfinite()].abs()
    atol = ARITHMETIC_ERROR[computed_in] * max(
        least_scale, finite.max().item() if finite.numel() else 0
    )
    torch.testing.assert_close(
        actual.double(), expected, rtol=rounding, atol=atol + limits.tiny * limits.eps
    )


def assert_same_value_and_gradient(inputs, actual, exact, expected):
    assert actual.dtype == torch.promote_types(inputs.logits.dtype, torch.float32)
    assert_matches(actual, expected, actual.device)
    upstream = torch.rand_like(actual) + 0.5
    (gradient,) = torch.autograd.grad(actual, inputs.logits, upstream)
    assert gradient.dtype == inputs.logits.dtype
    (wanted,) = torch.autograd.grad(expected, exact, upstream.double(), retain_graph=True)
    assert_matches(gradient, wanted, actual.device)


def check_against_oracle(inputs, reductions=("none", "mean")):
    before = inputs.logits.detach().clone()
    exact = before.double().requires_grad_()
    rows = inputs.expected_rows(exact)
    expected = {"none": rows, "sum": rows.sum(), "mean": rows.sum() / inputs.expected_divisor()}
    for reduction in reductions:
        assert_same_value_and_gradient(inputs, inputs.loss(reduction), exact, expected[reduction])
    sums, counts = oracle.group_totals(rows, inputs.counted(), inputs.group, inputs.num_groups)
    groups = inputs.group_loss()
    assert torch.equal(groups.count, counts)
    assert_matches(groups.sum, sums, sums.device)
    assert_same_value_and_gradient(inputs, groups.mean, exact, sums / counts.clamp(min=1))
    assert torch.equal(inputs.logits, before)


def assert_same(actual, expected):
    """Results and gradients, of which only those that are None or NaN in the oracle may be so."""
    for mine, right in zip(actual, expected, strict=True):
        assert (mine is None) == (right is None)
        if right is not None:
            assert torch.equal(mine.isnan(), right.isnan())
            assert_matches(mine.nan_to_num(), right.nan_to_num(), mine.device)


def assert_as_oracle(loss, batch):
    value, gradient = value_and_gradient(loss.make(batch), batch)
    assert_same((value, gradient), value_and_gradient(loss.expected, batch.exact()))
    assert gradient is None or not gradient[~batch.logits.isfinite()].any()


def assert_agree(run, tensor, device):
    with robustops.use_backend("reference"):
        expected = run(tensor.detach().to(torch.float64, copy=True).requires_grad_())
    for actual, wanted in zip(run(tensor), expected, strict=True):
        # Whether a non-finite result is inf or NaN depends on the order of the arithmetic.
        is_finite = wanted.isfinite()
        assert torch.equal(actual.isfinite(), is_finite)
        assert_matches(actual[is_finite], wanted[is_finite].double(), device, least_scale=1)
