"""Bad input is refused with a message that names the cause."""

import sys
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.testing import assert_close

import robustops as ro
from robustops.kernels.cpu import native
from robustops.ops.plans import plans
from tests.support.every_loss import GROUPED, LOSSES, Batch, each
from tests.support.samples import row_arguments

Z, Y = torch.zeros(4, 3), torch.tensor([0, 1, 2, 0])


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


CALLS = {
    "input must be float64": lambda: ro.cross_entropy(Y.view(2, 2), Y[:2]),
    "input must be a dense": lambda: ro.cross_entropy(Z.to_sparse(), Y),
    "input must have a class dimension": lambda: ro.cross_entropy(Z[0, 0], Y[0]),
    "input must have 1 to": lambda: ro.cross_entropy(Z[:, :0], Y),
    "target must be a tensor": lambda: ro.cross_entropy(Z, Y.tolist()),
    "target is on meta": lambda: ro.cross_entropy(Z, Y.to("meta")),
    r"target must be .* got torch.float32": lambda: ro.cross_entropy(Z, Y.float()),
    "storage of input has been freed": lambda: ro.cross_entropy(freed(Z), Y),
    "reduction must be": lambda: ro.cross_entropy(Z, Y, reduction="avg"),
    "label_smoothing must be": lambda: ro.cross_entropy(Z, Y, label_smoothing=-0.1),
    "weight must have one value for each": lambda: ro.cross_entropy(Z, Y, torch.ones(4)),
    "sample_weight must have": lambda: ro.cross_entropy(Z, Y, sample_weight=torch.ones(3)),
    "target_margin needs class ids": lambda: ro.cross_entropy(Z, Z, target_margin=Z[0]),
    "group must be a tensor": lambda: ro.GroupDROLoss(3)(Z, Y, None),
    "mask must have": lambda: ro.group_reduce(Z[:, 0], Y, 3, mask=Z > 0),
    r"num_groups must be in \[1, 16777216\]": lambda: ro.GroupDROLoss(2**40),
    "num_groups must be an integer": lambda: ro.group_reduce(Z, Y, 2.5),
    "adjustment needs group_counts": lambda: ro.GroupDROLoss(2, adjustment=1),
    "group_counts must be a vector of length 2": lambda: ro.GroupDROLoss(2, group_counts=[1]),
    "absent must be": lambda: ro.GroupDROLoss(2, absent="last"),
    "step_size must be": lambda: ro.GroupDROLoss(2, step_size=-1),
    "smoothing must be": lambda: ro.GroupDROLoss(2, smoothing=2),
    "alpha must be": lambda: ro.GroupCVaRLoss([1, 2], alpha=0),
    "class_counts must not be negative": lambda: ro.LogitAdjustedLoss([1, -1, 3]),
    "class_counts must not be all zero": lambda: ro.adjust_logits(Z, [0, 0, 0]),
    "class_counts must be finite": lambda: ro.LogitAdjustedLoss([1, float("nan")]),
    "class_counts has length 2": lambda: ro.LogitAdjustedLoss([1, 2])(Z, Y),
    "class_counts has length 1": lambda: ro.adjust_logits(Z, [1]),
    "margin vector has length 2": lambda: ro.PairwiseMarginLoss.ldam([1, 2])(Z, Y),
    "not keyed by id": lambda: ro.LogitAdjustedLoss({"dog": 3, "cat": 1}),
    "delta must be positive": lambda: ro.PairwiseMarginLoss.consistent([1, 2], [1, 0]),
    "bias_logits must have the shape": lambda: ro.debiased_cross_entropy(Z, Y, Z[:, :2]),
    "bias_logits must be a tensor": lambda: ro.GGDLoss()(Z, Y, [Z, None]),
    "prior must have shape": lambda: ro.debiased_cross_entropy(Z, Y, prior=torch.ones(4)),
    r"curriculum must be in \[0, 1\], got 1.5": lambda: ro.pseudo_labels(Y, Z, curriculum=1.5),
    "curriculum must be in": lambda: ro.pseudo_labels(Y, Z, curriculum=torch.tensor(-0.5)),
    "activation must be": lambda: ro.GGDLoss(activation="relu"),
    "must give the number of classes": lambda: ro.pseudo_labels(Y),
    "total_steps must be": lambda: ro.GGDLoss(0),
    "the binary loss takes no": lambda: ro.GGDLoss(activation="sigmoid", weight=[1] * 3)(Z, Z),
    "ignore_index must be an integer": lambda: ro.cross_entropy(Z, Y, ignore_index=None),
    "weight has no value for id 1": lambda: ro.CrossEntropyLoss({0: 1.0, 2: 3.0}),
    "prior must hold probabilities": lambda: ro.debiased_cross_entropy(Z, Y, prior=Z[0] - 1),
    r"for one per row pass \(N, 1\)": lambda: ro.debiased_binary_cross_entropy(Z[0], Z[0]),
    "scale requires grad": lambda: ro.PairwiseMarginLoss(scale=torch.ones((), requires_grad=True)),
    "group needs a base": lambda: ro.GGDLoss()(Z, Y, Z, group=Y),
    "label_smoothing to the base": lambda: ro.GGDLoss(base=ro.GroupDROLoss(2), label_smoothing=0.1),
    "needs the group ids": lambda: torch.ops.robustops.cross_entropy(
        *row_arguments(Z, Y)[:10], 3, *row_arguments(Z, Y)[11:], False
    ),
    "saved must be": lambda: torch.ops.robustops.cross_entropy_backward(
        *row_arguments(Z, Y), Z, Z[:, 0]
    ),
    "upstream must have": lambda: torch.ops.robustops.cross_entropy_backward(
        *row_arguments(Z, Y), None, Z
    ),
    "at most one dimension": lambda: torch.ops.robustops.group_reduce(
        Z.view(4, 3, 1), Y, None, 3, False
    ),
    "group is on meta": lambda: torch.ops.robustops.group_reduce(Z, Y.to("meta"), None, 3, False),
    "constants must be": lambda: torch.ops.robustops.cvar_step(
        torch.zeros(1, 2, 3).double(), Z, Z, Z, torch.float32, True, False, 1.0, 0.5
    ),
}


@pytest.mark.parametrize("message", CALLS)
def test_bad_arguments(message):
    with pytest.raises((TypeError, ValueError), match=message):
        CALLS[message]()


def assert_refused(loss, batch, error, message):
    call = loss.make(batch)
    with pytest.raises(error, match=message):
        call(batch)
    if isinstance(call, torch.nn.Module):
        assert_close(call.state_dict(), loss.make(batch).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "labels"),
    [*product(GROUPED, ["group"]), *product(sorted({*LOSSES} - {"group_reduce"}), ["target"])],
)
def test_ids_out_of_range(device, name, labels):
    if ro.backend_name() == "triton":
        pytest.skip("a device-side assertion; see test_gpu.py")
    batch = Batch.random(device, (4, 3))
    for stray in (3, -1, 2**32, -(2**40)):
        getattr(batch, labels)[2] = stray
        message = rf"{labels} holds {stray}, .* range \[0, 2\]"
        assert_refused(LOSSES[name], batch, IndexError, message)


@each(GROUPED)
def test_groups_of_the_wrong_type_or_length(loss):
    batch = Batch.random("cpu")
    floats, short = (replace(batch, group=x) for x in (batch.group.float(), batch.group[1:]))
    assert_refused(loss, floats, TypeError, "group must hold integer")
    assert_refused(loss, short, ValueError, "group must have one value per row")


@each(but=["group_reduce"])
def test_targets_in_a_column(loss):
    batch = Batch.random("cpu")
    column = replace(batch, target=batch.target[:, None])
    assert_refused(loss, column, ValueError, r"target must be .* shape \(12, 1\)")


def test_an_error_in_a_worker_thread_reaches_the_caller():
    target = torch.zeros(200_000, dtype=torch.long)
    target[-5] = 2
    with pytest.raises(IndexError, match="target holds 2"):
        ro.cross_entropy(torch.zeros(200_000, 2), target)


@each()
def test_a_missing_build_says_how_to_make_one(loss, monkeypatch):
    monkeypatch.setitem(sys.modules, f"robustops.kernels.cpu._{ro.backend_name()}", None)
    native._load.cache_clear()
    plans.clear()
    assert_refused(loss, Batch.random("cpu"), ImportError, r"pip install \.")
