import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from robustops.evaluation import GroupMetrics, evaluate
from tests.support.problems import make_data, make_model, split


def means(values, ids, size):
    return torch.stack([values[ids == each].double().mean() for each in range(size)])


def measure(*batch, **options):
    return evaluate(nn.Identity(), [batch], **options)


@pytest.mark.parametrize("dense", [(), (2, 3)])
@pytest.mark.parametrize("num_groups", [None, 5])
def test_figures_match_their_definitions(dense, num_groups):
    torch.manual_seed(0)
    logits = torch.randn(60, 4, *dense, dtype=torch.float64)
    target = torch.randint(3, (60, *dense), dtype=torch.uint8)  # class 3 is empty
    group = torch.tensor([0, 1, 4]).repeat_interleave(20)  # so are groups 2 and 3
    target.view(-1)[::7] = 255
    target[0], group[0], logits[0] = 255, 99, torch.nan
    batches = split((logits, target, group), [1, 0, 25, 34])
    result = evaluate(nn.Identity(), batches, num_groups, ignore_index=255)

    kept = target != 255
    losses = F.cross_entropy(logits, target.long(), ignore_index=255, reduction="none")[kept]
    right = (logits.argmax(1) == target)[kept]
    groups, labels = group.view(-1, *[1] * len(dense)).expand_as(target)[kept], target[kept]
    assert result.count == kept.sum()
    assert_close(
        [result.loss, result.accuracy], [losses.mean().item(), right.double().mean().item()]
    )
    for kind, ids, size in (("group", groups, 5), ("class", labels, 4)):
        assert_close(getattr(result, f"{kind}_loss"), means(losses, ids, size), equal_nan=True)
        assert_close(getattr(result, f"{kind}_accuracy"), means(right, ids, size), equal_nan=True)
        assert_close(getattr(result, f"{kind}_counts"), torch.bincount(ids, minlength=size))
    assert result.worst_group_accuracy == means(right, groups, 5)[[0, 1, 4]].min()
    assert_close(result.worst_group_loss, means(losses, groups, 5)[[0, 1, 4]].max().item())
    assert_close(result.balanced_accuracy, means(right, labels, 3).mean().item())


def test_table():
    result = measure(
        torch.eye(2)[[0, 0, 1, 1]],
        np.array([0, 1, 1, 1]),
        [0, 0, 2, 2],
        group_names=["陸の鳥", "empty", "two\nlines"],
        train_counts=[30, 60, 10],
    )
    assert result.weighted_accuracy == 0.625
    assert str(result).splitlines() == [
        "group              rows    loss  accuracy",
        "-----------------  ----  ------  --------",
        "陸の鳥                2  0.8133    50.00%",
        "empty                 0       -         -",
        "two\\nlines            2  0.3133   100.00%",
        "-----------------  ----  ------  --------",
        "average               4  0.5633    75.00%",
        "training-weighted                  62.50%",
        "balanced                           83.33%",
        "worst group                        50.00%",
    ]
    assert result.table("class").splitlines()[3].split() == ["1", "3", "0.6466", "66.67%"]


def test_names_from_a_tensor_or_a_mapping():
    names = {"group_names": torch.tensor([2019, 2020]), "class_names": {1: "dog", 0: "cat"}}
    result = measure(torch.eye(2), [0, 1], [0, 1], **names)
    assert (result.group_names, result.class_names) == (["2019", "2020"], ["cat", "dog"])


def test_soft_scores_give_the_score_of_the_prediction():
    logits = torch.tensor([[2.0, 0, 0], [0, 0, 1], [0, 1, 0]])
    scores = torch.tensor([[0.6, 1, 0], [0, 0, 0.3], [0, 0, 0]])
    result = measure(logits, scores, loss="vqa")
    assert result.accuracy == pytest.approx(0.3)
    assert result.class_counts.tolist() == [0, 1, 1]
    bce = F.binary_cross_entropy_with_logits(logits, scores, reduction="sum") / 3
    assert result.loss == pytest.approx(bce.item())
    softmax = F.cross_entropy(logits, scores).item()
    assert measure(logits, scores, loss="softmax").loss == pytest.approx(softmax)
    assert math.isnan(result.worst_group_accuracy)


@pytest.mark.parametrize("loss", [None, "softmax", "vqa"])
def test_one_hot_targets_equal_indices(loss):
    logits, target = torch.randn(20, 3), torch.arange(20) % 3
    assert str(measure(logits, F.one_hot(target), loss=loss)) == str(
        measure(logits, target, loss=loss)
    )


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32])
def test_one_logit_is_two_classes(shape, dtype):
    logit, target = torch.tensor([-1.0, 2, 3, -4]), torch.tensor([0.0, 0, 1, 0])
    result = measure(logit.view(shape), target.to(dtype))
    assert result.class_accuracy.tolist() == [2 / 3, 1]
    assert result.loss == pytest.approx(F.binary_cross_entropy_with_logits(logit, target).item())


def test_regression_has_losses_and_no_accuracy():
    loss = nn.MSELoss(reduction="none")
    result = measure(torch.zeros(3), torch.tensor([1.0, 3, 2]), [0, 0, 1], loss=loss)
    assert result.group_loss.tolist() == [5, 4]
    assert math.isnan(result.accuracy)
    assert "%" not in str(result)


def test_nan_logits_are_never_right():
    assert measure(torch.full((2, 2), torch.nan), torch.tensor([0, 1])).accuracy == 0


def test_counts_stay_exact_past_float32():
    metrics, rows = GroupMetrics(), 2**20 + 1
    batch = torch.tensor([[1.0, 0]]).bfloat16().repeat(rows, 1), torch.zeros(rows, dtype=torch.long)
    for _ in range(17):
        metrics.update(*batch)
    assert (metrics.compute().count, metrics.compute().accuracy) == (17 * rows, 1)


def test_leaves_the_model_and_the_random_state_alone():
    model = make_model(nn.BatchNorm1d(7), nn.Dropout())
    model[2].eval()
    loader = DataLoader(TensorDataset(*make_data(20)), 8, shuffle=True)
    random_state = torch.get_rng_state()
    evaluate(model, loader)
    with pytest.raises(TypeError, match="unpack="):
        evaluate(model, [{"x": 1}])
    assert [module.training for module in model] == [True, True, False, True, True]
    assert model[1].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), random_state)


def test_unpack_and_models_of_several_inputs():
    class Output(dict):
        logits = property(lambda self: self["logits"])

    class Sum(nn.Module):
        def forward(self, left, right):
            return Output(logits=left + right)

    batches = [{"a": torch.eye(2), "b": torch.tensor([[0.0, 2], [0, 0]]), "y": [0, 1]}]
    for pack in (lambda a, b: (a, b), lambda a, b: {"right": b, "left": a}):
        result = evaluate(
            Sum(), batches, unpack=lambda b, pack=pack: (pack(b["a"], b["b"]), b["y"])
        )
        assert result.accuracy == 0.5


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (([0, 1], [0, 2]), {"num_groups": 2}, "group"),
        (([0, 1], [0, -1]), {}, "group"),
        (([0, 1], [0.0, 1.0]), {}, "group"),
        (([0, 1], [0]), {}, "group"),
        (([0, 1], ["a", "b"]), {}, "make_groups"),
        (([0, 2],), {}, "target"),
        (([[0], [1]],), {}, "target"),
        (([[0.0, 2.0], [0.0, 1.0]],), {}, '"squared" for a regression'),
        (([-100, -100],), {}, "no row"),
        (([0, 1],), {"num_groups": 2, "group_names": ["a"]}, "one positive number of groups"),
        (([0, 1],), {"class_names": ["a"]}, "class_names"),
        (([0, 1],), {"class_names": {"cat": 0, "dog": 1}}, "ids 0 to 1 as keys"),
        (([0, 1],), {"train_counts": [1, 2]}, "batches with a group"),
        (([0, 1], [0, 1]), {"train_counts": [1, -2]}, "not be negative"),
        (([0, 1],), {"loss": lambda *pair: F.cross_entropy(*pair)}, "one value per row"),
    ],
)
def test_bad_input(labels, options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        measure(torch.eye(2), *labels, **options)


def test_a_refused_batch_is_not_half_counted():
    metrics = GroupMetrics(2)
    metrics.update(torch.eye(2), [0, 1], [0, 1])
    for group in ([0, 2], None):
        with pytest.raises((ValueError, IndexError), match="group"):
            metrics.update(torch.eye(2), [0, 1], group)
    assert metrics.compute().count == 2
