"""A planned step skips no check, and a gradient written early is the one written late."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import robustops as ro
from robustops.ops import plans
from tests.support.samples import FEATURES, Sample

assert_identical = partial(assert_close, rtol=0, atol=0)
SAMPLES = [
    *(Sample(shape, FEATURES[place]) for shape in ((900, 3), (70, 67)) for place in (1, 7, 9, 11)),
    *(Sample((70, 67), FEATURES[place]) for place in (3, 8)),
    Sample((3, 9001), "ignored"),
    Sample((2, 21, 300), "ignored"),
    Sample((2, 40, 300), "soft bias"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_a_guess_at_the_upstream_gradient_never_changes_a_bit(kernel_device, sample, dtype):
    inputs = sample.build(kernel_device, dtype)
    with torch.no_grad():
        expected_loss = inputs.loss("mean")
    for scale in (1.0, 0.3):
        upstream = torch.tensor(scale, device=kernel_device)
        # Under hooks no gradient is written early.
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            late = torch.autograd.grad(inputs.loss("mean"), inputs.logits, upstream)
        # The CPU guesses wrong, then not at all, and then right.
        for _ in range(1 if ro.backend_name() == "triton" else 3):
            loss = inputs.loss("mean")
            first = torch.autograd.grad(loss, inputs.logits, upstream, retain_graph=True)
            assert_identical((loss, first), (expected_loss, late))
        first[0].zero_()
        assert_identical(torch.autograd.grad(loss, inputs.logits, upstream), late)


@pytest.mark.parametrize("rows", [40, 3000])
@pytest.mark.parametrize(
    "make",
    [
        partial(ro.GroupDROLoss, 400, step_size=1),
        partial(ro.GroupDROLoss, 400, step_size=1, lagged=True),
        partial(ro.GroupCVaRLoss, [1] * 400, lagged=True),
        partial(ro.ImportanceWeightedLoss, range(1, 401)),
    ],
    ids=["dro", "lagged", "cvar", "importance"],
)
def test_every_head_gives_the_same_early_and_late(kernel_device, make, rows):
    early, late = make(), make()
    for _ in range(3):
        inputs = Sample((rows, 7), "ignored", num_groups=400).build(kernel_device, torch.float32)
        batch = inputs.logits, inputs.target, inputs.group
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            expected = late(*batch)
        results = [(x, torch.autograd.grad(x, inputs.logits)) for x in (early(*batch), expected)]
        assert_identical(*results)
    assert_identical(early.state_dict(), late.state_dict())


def test_a_known_signature_is_still_guarded_and_routed():
    logits, target = torch.randn(4, 3), torch.tensor([0, 1, 2, 0])
    expected = ro.cross_entropy(logits, target, torch.ones(3))
    learned = torch.ones(3, requires_grad=True)
    with torch.no_grad():
        ro.cross_entropy(logits, target, learned)
    assert ro.cross_entropy(logits, target, learned).requires_grad
    negated = torch.complex(logits, -logits).conj().imag
    ro.cross_entropy(torch.complex(logits, logits).imag, target, torch.ones(3))
    assert_close(ro.cross_entropy(negated, target, torch.ones(3)), expected)
    with pytest.raises(IndexError, match="target holds 3"):
        ro.cross_entropy(logits, target + 1, torch.ones(3))
    with pytest.raises(TypeError, match="ignore_index must be an integer"):
        ro.cross_entropy(logits, target, torch.ones(3), ignore_index=-100.0)
    logits.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        ro.cross_entropy(logits, target, torch.ones(3))


def test_plans_are_few_and_hold_no_tensor():
    for rows in range(1, 1500):
        ro.cross_entropy(torch.zeros(rows, 2), torch.zeros(rows, dtype=torch.long))
    assert 0 < len(plans.plans) <= 1024
    held = [value for plan in plans.plans.values() for value in vars(plan).values()]
    assert not any(isinstance(value, torch.Tensor) for value in held)
