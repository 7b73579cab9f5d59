"""Values and derivatives of every row loss, on every back end, against float64."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import robustops
from tests.support import oracle
from tests.support.comparisons import (
    check_against_oracle,
)
from tests.support.samples import FLOAT_TYPES, SAMPLES, SMALL_SAMPLES, Sample, row_arguments


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_values_and_gradients(device, sample, dtype):
    check_against_oracle(sample.build(device, dtype))


@pytest.mark.parametrize("sample", SAMPLES[1::4], ids=str)
@pytest.mark.parametrize("dtype", FLOAT_TYPES[2:], ids=str)
def test_half_precision(device, sample, dtype):
    check_against_oracle(sample.build(device, dtype), reductions=("none", "sum"))


@pytest.mark.parametrize("sample", [s for s in SAMPLES if "bias" in s.features], ids=str)
def test_pseudo_labels(device, sample):
    inputs = sample.build(device, torch.float32)
    options = {
        k: v for k, v in inputs.options.items() if k in ("bias_logits", "prior", "curriculum")
    }
    activation = "sigmoid" if inputs.is_binary else "softmax"
    labels = robustops.pseudo_labels(inputs.target, activation=activation, **options)
    expected = oracle.pseudo_labels(
        inputs.logits, inputs.target, is_binary=inputs.is_binary, **options
    )
    assert not labels.requires_grad
    torch.testing.assert_close(labels, expected.float(), rtol=0, atol=3e-7)


@pytest.mark.parametrize("sample", SMALL_SAMPLES, ids=str)
def test_first_and_second_derivatives(device, sample):
    inputs = sample.build(device, torch.float64)

    def losses(logits):
        groups = inputs.group_loss(logits)
        return inputs.loss("mean", logits), groups.mean + 2 * groups.sum

    assert gradcheck(losses, inputs.logits, fast_mode=True)
    assert gradgradcheck(losses, inputs.logits, fast_mode=True)


@pytest.mark.parametrize(
    "sample", [*SMALL_SAMPLES[2::5], SMALL_SAMPLES[9], SMALL_SAMPLES[-1]], ids=str
)
def test_registered_row_ops(device, sample):
    inputs = sample.build(device, torch.float32)
    options = {**inputs.options, "is_binary": inputs.is_binary}
    grouping = (inputs.group, inputs.num_groups) if "ignored" in sample.features else ()
    rows = row_arguments(inputs.logits, inputs.target, *grouping, **options)
    ops = torch.ops.robustops
    torch.library.opcheck(ops.cross_entropy, (*rows, True))
    rows[0] = rows[0].detach()
    output, saved = ops.cross_entropy(*rows, True)
    upstream = torch.rand_like(output[0, 0] if grouping else output)
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(ops.cross_entropy_backward, (*rows, saved, upstream), test_utils=checks)
    torch.library.opcheck(ops.pseudo_labels, tuple(rows), test_utils=checks)


def test_registered_group_ops(device):
    inputs = Sample((4, 2, 3), "ignored sample_groups").build(device, torch.float32)
    values = inputs.loss("none").detach().requires_grad_()
    batch = values, inputs.group, inputs.counted(), 3
    ops = torch.ops.robustops
    torch.library.opcheck(ops.group_reduce, (*batch, True))
    totals = ops.group_reduce(*batch, False)[0].detach()
    constants, state = totals.new_ones(3, 3), totals.new_zeros
    common = (torch.float32, True, False, 1.0)
    dro_settings = (0.1, 0.0, False, True, state(3), state(1))
    torch.library.opcheck(
        ops.dro_step, (totals, constants, state(3), state(2), *common, *dro_settings)
    )
    torch.library.opcheck(ops.cvar_step, (totals, constants, state(3), state(3), *common, 0.5))
