"""Greedy de-biasing: worked values, the chain of models, and the schedule."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import robustops
from robustops import GGDLoss
from tests.support import oracle


def test_worked_values(device):
    z = torch.tensor([[1, 0, -1], [0.5, 0.2, -0.3]], device=device)
    y = torch.tensor([[1, 0, 0], [0, 0.9, 0.3]], device=device)
    h = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], device=device).log()
    losses = [
        robustops.debiased_cross_entropy(z, y, h),
        robustops.debiased_cross_entropy(z, y, h, curriculum=0.5),
        robustops.debiased_binary_cross_entropy(z, y, h),
        robustops.debiased_binary_cross_entropy(z, y, h, prior=[0.2, 0.1, 0.05]),
    ]
    assert [x.item() for x in losses] == pytest.approx(
        [0.386331, 0.713407, 1.96208, 2.07208], abs=1e-6
    )


def test_one_hot_targets_equal_their_ids(device):
    z, h = torch.randn(2, 6, 5, device=device)
    ids, options = (
        torch.randint(5, (6,), device=device),
        {"label_smoothing": 0.2, "weight": z[0].abs()},
    )
    expected = robustops.debiased_cross_entropy(z, ids, h, **options)
    assert_close(robustops.debiased_cross_entropy(z, F.one_hot(ids, 5), h, **options), expected)
    prior = h[0].softmax(0)
    assert_close(robustops.pseudo_labels(ids, prior=prior), F.one_hot(ids, 5) * (1 - prior))


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("is_soft", [False, True])
def test_each_model_fits_what_the_chain_before_it_leaves(device, activation, is_soft):
    logits = torch.randn(3, 6, 5, dtype=torch.float64, device=device).requires_grad_()
    base, first, second = logits
    prior = torch.rand_like(base[0]) / 5
    target = torch.rand_like(base) if is_soft else torch.randint(5, (6,), device=device)
    shared = {"prior": prior, "is_binary": activation == "sigmoid"}
    terms = [
        oracle.row_losses(base, target, bias_logits=[first, second], curriculum=0.5, **shared),
        oracle.row_losses(first, target, **shared),
        oracle.row_losses(second, target, bias_logits=[first], **shared),
    ]
    criterion = GGDLoss(10, start=0.5, activation=activation)
    with torch.no_grad():
        assert_close(criterion(base, target, [first, second], prior=prior), terms[0].mean())
    loss, expected = criterion(base, target, [first, second], prior=prior), sum(terms).mean()
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(x, logits, retain_graph=True) for x in (loss, expected)))


def test_the_schedule_counts_training_steps_and_resumes():
    z, ids, criterion = torch.randn(4, 3), torch.tensor([0, 1, 2, 0]), GGDLoss(4)
    for t in range(7):
        share = math.sin(math.pi * min(t, 4) / 8)
        assert_close(
            criterion(z, ids, -z), robustops.debiased_cross_entropy(z, ids, -z, curriculum=share)
        )
        criterion(z * math.nan, ids, z)
        with torch.no_grad():
            criterion(z, ids, z)
        criterion.eval()(z, ids, z)
        state, criterion = criterion.state_dict(), GGDLoss(4)
        criterion.load_state_dict(state)


def test_it_composes_with_group_dro_and_logit_adjustment(device):
    logits = torch.randn(2, 8, 3, device=device).requires_grad_()
    base, biased = logits
    ids, group = torch.randint(3, (2, 8), device=device)
    offset = robustops.prior_offset([5, 2, 1]).to(device)
    rows = robustops.debiased_cross_entropy(
        base, ids, biased, logit_offset=offset, reduction="none"
    )
    expected = robustops.GroupDROLoss(3).reduce(rows, group) + F.cross_entropy(biased, ids)
    criterion = GGDLoss(base=robustops.GroupDROLoss(3, logit_offset=offset))
    loss = criterion(base, ids, biased, group=group)
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(x, logits, retain_graph=True) for x in (loss, expected)))
    adjusted = GGDLoss(base=robustops.LogitAdjustedLoss([5, 2, 1], reduction="none"))
    assert_close(adjusted(base, ids, biased.detach()), rows)


def test_the_twin_is_fresh_and_shares_nothing():
    model = torch.nn.TransformerEncoderLayer(8, 2, 16)
    model.token = torch.nn.Parameter(torch.randn(50) + 10)
    model.linear2.requires_grad_(False)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    twin = robustops.self_ensemble_twin(model).state_dict()
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    for name in ("token", "linear1.weight", "self_attn.in_proj_weight"):
        assert (twin[name] != before[name]).all()
    assert twin["token"].mean().item() == pytest.approx(10, abs=1)
    assert torch.equal(twin["linear2.weight"], before["linear2.weight"])
