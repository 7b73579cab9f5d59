"""The group criteria on binary, multi-label and regression tasks, from the loader to the result."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from robustops.data import BalancedSampler
from robustops.losses import GroupCVaRLoss, GroupDROLoss, LogitAdjustedLoss
from robustops.training import ImportanceWeightedLoss
from tests.support.problems import FEATURES, GROUP_COUNTS, GROUPS, make_data, split
from tests.support.processes import run_on_ranks
from tests.support.trainers import build, weights_of

INPUT, _, GROUP = make_data(32, dtype=torch.float64)
STEPS = 3
# The loss, the model's outputs and the targets.
TASKS = {
    "binary": ("sigmoid", 1, (INPUT[:, 0] > 1).long()),
    "multi-label": ("sigmoid", 3, INPUT[:, :3] > 1),
    "regression": ("squared", 1, INPUT[:, 0].sigmoid()),
    "two outputs": ("squared", 2, 3 * INPUT[:, :2]),
    "function": (nn.L1Loss(), 1, INPUT[:, 0]),
}
CRITERIA = {
    "dro": lambda loss, lagged: GroupDROLoss(GROUPS, loss=loss, step_size=0.5, lagged=lagged),
    "cvar": lambda loss, lagged: GroupCVaRLoss(GROUP_COUNTS, loss=loss, alpha=0.5, lagged=lagged),
    "importance": lambda loss, lagged: ImportanceWeightedLoss(GROUP_COUNTS, loss=loss),
}
PLAIN = {"sigmoid": F.binary_cross_entropy_with_logits, "squared": F.mse_loss}
CASES = [(task, name) for task in TASKS for name in CRITERIA]


def linear(outputs):
    torch.manual_seed(0)
    return nn.Linear(FEATURES, outputs).double()


def by_hand(task, name, lagged):
    """The weights after plain steps, and the plain loss of each group under them."""
    loss, outputs, target = TASKS[task]
    model, criterion = linear(outputs), CRITERIA[name](loss, lagged)
    target = target.double().view(len(target), outputs)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for _ in range(STEPS):
        optimizer.zero_grad()
        criterion(model(INPUT), target, GROUP).backward()
        optimizer.step()
    plain = PLAIN.get(loss, loss)
    worst = max(plain(model(INPUT[g == GROUP]), target[g == GROUP]).item() for g in range(GROUPS))
    return nn.utils.parameters_to_vector(model.parameters()).detach(), worst


def trained(task, name, sizes, own=slice(None), **options):
    loss, outputs, target = TASKS[task]
    batches = split((INPUT, target, GROUP), sizes)[own]
    criterion = CRITERIA[name](loss, False)
    options |= {"accumulation_steps": len(batches), "select_by": "last"}
    trainer = build(linear(outputs), criterion, lr=0.02, **options)
    result = trainer.fit(batches, batches, epochs=STEPS).result
    assert math.isnan(result.worst_group_accuracy) == (loss != "sigmoid")
    return weights_of(trainer), result.worst_group_loss


@pytest.mark.parametrize(("task", "name"), CASES)
@pytest.mark.parametrize("sizes", [[32], [1, 20, 11]])
def test_a_step_split_or_not_equals_the_plain_loop(task, name, sizes):
    expected = by_hand(task, name, lagged=len(sizes) > 1)
    assert not torch.equal(expected[0], weights_of(build(linear(TASKS[task][1]))))
    assert_close(trained(task, name, sizes), expected)


@pytest.mark.parametrize("task", ["binary", "multi-label", "regression"])
def test_a_compiled_model(task):
    torch.compiler.reset()  # other tests' graphs count towards the limit on recompiling
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert_close(trained(task, "dro", [16, 16], compile=True), by_hand(task, "dro", True))


def work(rank):
    cuts = {False: ([5, 27], slice(rank, rank + 1)), True: ([1, 9, 15, 7], slice(rank, None, 2))}
    return {(*case, lagged): trained(*case, *cuts[lagged]) for case in CASES for lagged in cuts}


def test_two_ranks_equal_one_process(tmp_path):
    for results in run_on_ranks(work, tmp_path):
        assert_close(results, {case: by_hand(*case) for case in results})


@pytest.mark.parametrize("is_balanced_by_label", [True, False])
def test_sigmoid_logit_adjustment_beside_a_balanced_sampler(is_balanced_by_label):
    input, _, group = make_data(400, dtype=torch.float64)
    label = (torch.arange(400) % 10 == 0).long()
    sampler = BalancedSampler(label if is_balanced_by_label else group)
    loader = DataLoader(TensorDataset(input, label), 100, sampler=sampler)
    trainer = build(linear(1), LogitAdjustedLoss([360, 40], loss="sigmoid"))
    if is_balanced_by_label:
        with pytest.raises(ValueError, match="a second time"):
            trainer.fit(loader, epochs=1)
    else:
        assert trainer.fit(loader, epochs=1).steps == 4
