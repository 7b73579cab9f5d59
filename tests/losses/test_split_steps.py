"""A step split over micro-batches, ranks or both equals the unsplit step."""

import pytest
import torch
from torch.testing import assert_close

import robustops as ro
from tests.support.every_loss import Batch, call_criterion
from tests.support.processes import run_on_ranks

COUNTS = [9, 4, 1]
CRITERIA = {
    "weighted": lambda **_: ro.CrossEntropyLoss([1.0, 2, 5], label_smoothing=0.1),
    "summed": lambda **_: ro.LogitAdjustedLoss(COUNTS, reduction="sum"),
    "balanced": lambda **_: ro.PairwiseMarginLoss.balanced(COUNTS),
    "importance": lambda **_: ro.ImportanceWeightedLoss(COUNTS),
    "ggd": lambda **_: ro.GGDLoss(4, weight=[1.0, 2, 5]),
    "dro": lambda **o: ro.GroupDROLoss(3, step_size=0.5, group_counts=COUNTS, adjustment=1, **o),
    "cvar": lambda **o: ro.GroupCVaRLoss(COUNTS, alpha=0.5, **o),
    "ggd_dro": lambda **o: ro.GGDLoss(4, base=ro.GroupDROLoss(3, step_size=0.5, **o)),
}
TARGET = torch.tensor([-100, -100, 2, 1, 0, -100, 1, 2])
GROUP = torch.tensor([0, 0, 2, 1, 1, 0, 1, 0])


def call(criterion, logits, target, group):
    return call_criterion(criterion, Batch(logits[0], target, group, logits[1]))


def train(criterion, parts, accumulate, device="cpu"):
    """Three steps on the given slices of one batch. Returns the losses, gradients and state."""
    generator = torch.Generator().manual_seed(0)
    target, group, losses, gradients = TARGET.to(device), GROUP.to(device), [], []

    def backward(logits, part):
        loss = call(criterion, logits[:, part], target[part], group[part])
        loss.backward()
        return loss.detach()

    for _ in range(3):
        logits = torch.randn(2, 8, 3, dtype=torch.float64, generator=generator)
        logits = logits.to(device).requires_grad_()
        if accumulate:
            with criterion.accumulate([target[p] for p in parts], [group[p] for p in parts]):
                losses.append(sum(backward(logits, part) for part in parts))
        else:
            losses.append(backward(logits, *parts))
        gradients.append(logits.grad)
    return torch.stack(losses), torch.stack(gradients), dict(criterion.state_dict())


@pytest.mark.parametrize("name", CRITERIA)
def test_micro_batches(device, name):
    split = train(CRITERIA[name](), [slice(1), slice(1, 8)], True, device)
    assert_close(split, train(CRITERIA[name](lagged=True), [slice(8)], False, device))


def train_on_rank(rank):
    # The first rank has no counted row in one case, and lacks groups in the other.
    whole, halves = (
        ([slice(2)], [slice(2), slice(2, 3)]),
        ([slice(2, 8)], [slice(3, 4), slice(4, 8)]),
    )
    single, several = (whole, halves)[rank]
    if rank == 0:
        with torch.no_grad():
            for make in CRITERIA.values():
                criterion = make()
                call(criterion, torch.randn(2, 8, 3), TARGET, GROUP)
                assert_close(criterion.state_dict(), make().state_dict(), rtol=0, atol=0)
        ro.GroupDROLoss(3, synchronize=False).reduce(torch.ones(8), GROUP)
    results = {(name, True): train(make(), several, True) for name, make in CRITERIA.items()}
    for name in ("dro", "cvar", "ggd_dro"):
        results[name, False] = train(CRITERIA[name](), single, False)
    return results


def test_two_ranks(tmp_path):
    first, second = run_on_ranks(train_on_rank, tmp_path)
    for (name, accumulated), mine in first.items():
        theirs = second[name, accumulated]
        expected = train(CRITERIA[name](lagged=accumulated), [slice(8)], False)
        averaged = [(a + b) / 2 for a, b in zip(mine[:2], theirs[:2], strict=True)]
        assert_close((*averaged, mine[2]), expected)
        assert_close(mine[2], theirs[2], rtol=0, atol=0)


def test_masks_stand_in_for_targets():
    losses, mask = torch.rand(8, 5), torch.rand(8, 5) < 0.6
    split, whole = ro.GroupDROLoss(3), ro.GroupDROLoss(3, lagged=True)
    with split.accumulate(None, GROUP.split(3), masks=mask.split(3)):
        shares = map(split.reduce, losses.split(3), GROUP.split(3), mask.split(3))
        assert_close(sum(shares), whole.reduce(losses, GROUP, mask))
        with torch.no_grad():
            split.reduce(losses, GROUP)
    assert_close(split.state_dict(), whole.state_dict())


@pytest.mark.parametrize("error", [KeyError, ValueError])
def test_an_unfinished_step_moves_nothing(error):
    criterion = ro.GroupDROLoss(3)

    def stop_halfway():
        with criterion.accumulate([TARGET] * 2, [GROUP] * 2):
            criterion(torch.randn(8, 3), TARGET, GROUP)
            if error is KeyError:
                raise KeyError("did not see the rows")

    with pytest.raises(error, match="did not see the rows"):
        stop_halfway()
    assert_close(criterion.state_dict(), ro.GroupDROLoss(3).state_dict())
    criterion(torch.randn(8, 3), TARGET, GROUP)
    assert criterion.level.all()


@pytest.mark.parametrize(
    ("criterion", "target", "options", "message"),
    [
        (ro.GGDLoss(), torch.ones(8, 3, dtype=torch.long), {}, "pass one-hot targets as floats"),
        (ro.CrossEntropyLoss(), TARGET, {"weight": [1, 2, 3]}, "give weight to"),
        (ro.CrossEntropyLoss(), TARGET, {"ignore_index": 0}, "give ignore_index to"),
    ],
)
def test_a_miscounted_call_is_refused_before_its_gradient(criterion, target, options, message):
    with pytest.raises(ValueError, match=message), criterion.accumulate([target]):
        criterion(torch.randn(8, 3), target, **options)
