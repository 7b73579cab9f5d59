"""Inputs that have broken other fused losses, given to every op and criterion on every back end."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import robustops
from tests.support.comparisons import assert_as_oracle, assert_same
from tests.support.every_loss import LOSSES, Batch, each, value_and_gradient
from tests.support.samples import LAYOUTS

DIFFERENTIABLE = each(but=["pseudo_labels"])


def laid_out(layout, shape=(12, 6)):
    def make(device):
        b = Batch.random(device, shape)
        logits, bias = (layout(x.detach()) for x in (b.logits, b.bias))
        target, group = (x.repeat_interleave(2, 0)[::2] for x in (b.target, b.group))
        return Batch(logits.requires_grad_(), target, group, bias)

    return make


def nan_in_rows_ignored_as_255(device):
    b = replace(Batch.random(device, (12, 3)), ignore_index=255)
    b.target[::4] = 255
    b.logits.detach()[::4] = b.bias[::4] = math.nan
    return b


def every_row_ignored(device):
    b = Batch.random(device)
    return replace(b, target=torch.full_like(b.target, -100))


def first_tile_masked(device):
    b = Batch.random(device, (2, 9000))
    b.logits.detach()[:, :8990] = b.bias[:, :8990] = -math.inf
    return replace(b, target=8990 + b.target % 10)


def zero_scores_on_masked_logits(device):
    b = Batch.random(device)
    b.logits.detach()[:, :2] = -math.inf
    return replace(b, target=torch.rand_like(b.bias) * b.logits.isfinite())


INPUTS = {
    **{name: laid_out(LAYOUTS[name]) for name in ("every_other", "transposed", "odd_offset")},
    "expanded": laid_out(lambda x: x[:1].expand_as(x)),
    "channels_last": laid_out(LAYOUTS["classes_last"], (3, 6, 2, 2)),
    "no_rows": lambda device: Batch.random(device, (0, 6)),
    "nan_in_rows_ignored_as_255": nan_in_rows_ignored_as_255,
    "every_row_ignored": every_row_ignored,
    "first_tile_masked": first_tile_masked,
    "zero_scores_on_masked_logits": zero_scores_on_masked_logits,
}
NEEDS_CLASS_IDS = ("PairwiseMarginLoss", "zero_scores_on_masked_logits")


@pytest.mark.parametrize(
    ("name", "input"),
    [(name, input) for name in LOSSES for input in INPUTS if (name, input) != NEEDS_CLASS_IDS],
)
def test_layouts_and_special_values(device, name, input):
    """The gradient is that of a sum, so its stride is 0."""
    assert_as_oracle(LOSSES[name], INPUTS[input](device))


@pytest.mark.parametrize("name", sorted({*LOSSES} - {"debiased_binary_cross_entropy"}))
def test_a_softmax_over_one_class_is_torchs_zero_or_refused(device, name):
    batch = Batch.random(device, (12, 1))
    if name in ("cross_entropy", "CrossEntropyLoss", "group_reduce"):
        return assert_as_oracle(LOSSES[name], batch)
    for target in (batch.target, torch.rand_like(batch.logits)):
        with pytest.raises(ValueError, match=r"one class is constant; .*(sigmoid|binary)"):
            LOSSES[name].make(batch)(replace(batch, target=target))


def assert_within_the_logits_rounding(loss, batch):
    """Relative to the largest result. Adding an offset rounds the logits in torch too."""
    rounding = torch.finfo().eps * batch.logits.max().item()
    actual = value_and_gradient(loss.make(batch), batch)
    for mine, right in zip(actual, value_and_gradient(loss.expected, batch.exact()), strict=True):
        if right is not None:
            assert_close(mine.double(), right, rtol=0, atol=rounding * right.abs().max().item())


@each()
def test_logits_near_10_000(device, loss):
    batch = Batch.random(device)
    batch.logits.detach().add_(1e4)
    assert_within_the_logits_rounding(loss, batch)


@DIFFERENTIABLE
def test_a_loss_near_1e_7_keeps_its_digits(kernel_device, loss):
    """The reference has torch's own arithmetic, which keeps none."""
    batch = Batch.random(kernel_device)
    batch.logits.detach().add_(F.one_hot(batch.target, 6), alpha=18)
    assert_within_the_logits_rounding(loss, batch)


@DIFFERENTIABLE
def test_a_weight_per_result_on_logits_that_other_nodes_need(device, loss):
    def gradients(make, batch):
        shared = replace(batch, logits=batch.logits.tanh())
        before = shared.logits.detach().clone()
        value = make(batch)(shared)
        weights = 2.0 + torch.arange(value.numel(), device=device).view_as(value)
        total = (value * weights).sum() + F.cross_entropy(shared.logits, batch.target)
        found = [torch.autograd.grad(total, batch.logits, retain_graph=True)[0] for _ in range(2)]
        assert torch.equal(shared.logits, before)
        return found

    batch = Batch.random(device)
    assert_same(gradients(loss.make, batch), gradients(lambda _: loss.expected, batch.exact()))


@DIFFERENTIABLE
@pytest.mark.parametrize("is_squared", [True, False])
def test_a_gradient_penalty(device, loss, is_squared):
    def penalty_gradient(call, batch):
        value = call(batch)
        value = value.square().sum() if is_squared else value.abs().sum()
        (gradient,) = torch.autograd.grad(value, batch.logits, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), batch.logits)

    batch = Batch.random(device, dtype=torch.float64)
    expected = penalty_gradient(loss.expected, batch.exact())
    assert_same(penalty_gradient(loss.make(batch), batch), expected)


@DIFFERENTIABLE
def test_the_loss_scale_is_applied_before_rounding_to_float16(device, loss):
    def scaled_gradient(call, batch):
        return torch.autograd.grad(call(batch).mean() * 65536, batch.logits)

    is_interpreted = robustops.backend_name() == "triton" and device.type == "cpu"
    batch = Batch.random(device, (256 if is_interpreted else 8192, 8), torch.float16)
    batch.logits.detach().mul_(4)
    actual = scaled_gradient(loss.make(batch), batch)[0].double()
    assert_close(actual, scaled_gradient(loss.expected, batch.exact())[0], rtol=1e-3, atol=1e-5)


@each()
def test_autocast_with_float32_class_vectors(device, loss):
    batch = Batch.random(device, dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        actual = value_and_gradient(loss.make(batch), batch)
    assert actual[0].dtype == torch.float32
    assert_same(actual, value_and_gradient(loss.expected, batch.exact()))


@pytest.mark.large
def test_more_than_two_billion_logits():
    """One test for all, so that parallel workers do not each hold 13 GB."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows, last = 42800, Batch.random(device, (3, 50257), torch.bfloat16)
    last.bias = last.logits.detach()
    logits = F.pad(last.bias, (0, 0, rows - 3, 0))
    target, group = (F.pad(x, (rows - 3, 0), value=-100) for x in (last.target, last.group))
    batch = Batch(logits.detach().requires_grad_(), target, group, logits)

    def of_last_rows(loss):
        results = value_and_gradient(loss.make(batch), batch)
        return [x if x is None or x.ndim == 0 else x[-3:].clone() for x in results]

    for loss in LOSSES.values():
        assert_same(of_last_rows(loss), value_and_gradient(loss.expected, last.exact()))


@pytest.mark.large
def test_more_than_two_billion_rows():
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        values = torch.ones(2**31 + 5, dtype=torch.bfloat16)
        group = torch.zeros_like(values, dtype=torch.uint8)
    values[-1], group[-1] = 3, 1
    result = robustops.group_reduce(values.requires_grad_(), group, 2)
    assert (result.count.tolist(), result.mean.tolist()) == ([2**31 + 4, 1], [1, 3])
    assert torch.autograd.grad(result.sum[1], values)[0][-2:].tolist() == [0, 1]
