import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from robustops.training import ImportanceWeightedLoss


def test_over_the_training_set_it_is_the_mean_of_the_group_means():
    logits = torch.randn(10, 3, dtype=torch.float64, requires_grad=True)
    target, group = torch.arange(10) % 3, torch.tensor([0] * 8 + [2] * 2)
    loss = ImportanceWeightedLoss([8, 0, 2])(logits, target, group)
    expected = (
        F.cross_entropy(logits[:8], target[:8]) + F.cross_entropy(logits[8:], target[8:])
    ) / 2
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize("target", [torch.tensor([[0, -100], [1, 2]]), torch.rand(2, 3, 2)])
def test_dense_targets_with_a_group_and_a_weight_per_sample(target):
    logits, criterion = torch.randn(2, 3, 2), ImportanceWeightedLoss([1, 3], reduction="none")
    group, sample_weight = torch.tensor([True, False]), torch.tensor([3.0, 0.5])
    expected = F.cross_entropy(logits, target, reduction="none") * torch.tensor([[2.0], [1.0]])
    assert_close(criterion(logits, target, group, sample_weight=sample_weight), expected)


@pytest.mark.parametrize(
    ("stray", "message"), [(-1, "group holds -1"), (3, "holds 3"), (1, "no training example")]
)
def test_a_stray_group_is_an_error_unless_its_row_is_ignored(stray, message):
    criterion, group = ImportanceWeightedLoss([1, 0, 1]), torch.tensor([0, stray])
    assert criterion(torch.eye(2), torch.tensor([0, -100]), group).isfinite()
    with pytest.raises((IndexError, ValueError), match=message):
        criterion(torch.eye(2), torch.tensor([0, 1]), group)
