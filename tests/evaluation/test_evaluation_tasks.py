"""Binary, multi-label and regression tasks, and losses that the user brings."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn

from robustops.evaluation import GroupMetrics, evaluate

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def measure(*columns, **options):
    batches = zip(*(column.split(7) for column in columns), strict=True)
    return evaluate(nn.Identity(), batches, **options)


@pytest.mark.parametrize("loss", ["sigmoid", nn.BCEWithLogitsLoss()], ids=["name", "module"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("shape", [(50, 1), (50, 3), (50, 1, 2, 4), (50, 3, 4)])
def test_labels_agree_with_scikit_learn(shape, dtype, loss):
    logits, group = torch.randn(shape), torch.arange(50) % 3
    target = logits + torch.randn(shape) > 0.7
    result = measure(logits, target.to(dtype), group, loss=loss)

    by_label = [(target[:, k].flatten(), logits[:, k].flatten() > 0) for k in range(shape[1])]
    balanced = [metrics.balanced_accuracy_score(*pair) for pair in by_label]
    recalls = [r for pair in by_label for r in metrics.recall_score(*pair, average=None)]
    by_group = [
        metrics.accuracy_score(target[group == g].flatten(), logits[group == g].flatten() > 0)
        for g in range(3)
    ]
    assert result.count == target.numel()
    assert result.loss == pytest.approx(nn.BCEWithLogitsLoss()(logits, target.float()).item())
    assert result.accuracy == metrics.accuracy_score(target.flatten(), logits.flatten() > 0)
    assert result.balanced_accuracy == pytest.approx(sum(balanced) / len(balanced))
    assert result.class_accuracy.tolist() == pytest.approx(recalls)
    assert result.group_accuracy.tolist() == pytest.approx(by_group)


def test_a_constant_model_is_not_perfect_because_one_label_is_always_on():
    logits = torch.tensor([5.0, -5, -5]).expand(4, 3)
    target = torch.tensor([[1, 1, 0], [1, 0, 1], [1, 1, 1], [1, 0, 0]])
    group = torch.tensor([0, 0, 1, 2])
    result = measure(logits, target, group, loss="sigmoid", class_names=["a", "b", "c"])
    assert (result.accuracy, result.worst_group_accuracy) == (8 / 12, 1 / 3)
    assert result.balanced_accuracy == pytest.approx((1 + 0.5 + 0.5) / 3)
    assert result.class_names[:3] == ["a: no", "a: yes", "b: no"]
    assert measure(logits, target, group, loss="vqa").accuracy == 1
    by_sample = measure(logits, target, group, loss=lambda z, y: (z - y).abs().sum(1))
    assert math.isnan(by_sample.accuracy)  # the output could as well be a regression's
    assert by_sample.loss == (logits - target).abs().sum(1).mean()


@pytest.mark.parametrize("loss", ["sigmoid", F.binary_cross_entropy_with_logits])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_ignored_labels_are_left_out(dtype, loss):
    logits, target = torch.randn(30, 4), torch.randint(2, (30, 4)).to(dtype)
    kept = torch.rand(30, 4) < 0.7
    kept[:, 3] = False
    result = measure(
        logits.where(kept, torch.nan), target.where(kept, 255), loss=loss, ignore_index=255
    )
    expected = F.binary_cross_entropy_with_logits(logits[kept], target[kept].float())
    assert (result.count, result.loss) == (kept.sum(), pytest.approx(expected.item()))
    scores = [
        metrics.balanced_accuracy_score(target[kept[:, k], k], logits[kept[:, k], k] > 0)
        for k in range(3)
    ]
    assert result.balanced_accuracy == pytest.approx(sum(scores) / 3)


def test_smoothed_labels_are_rounded_and_nan_is_never_right():
    logits, target = torch.tensor([2.0, -2, 0, 1]), torch.tensor([0.9, 0.1, 0.1, 0.1])
    assert measure(logits, target, loss="sigmoid").accuracy == 0.75
    assert measure(logits * torch.nan, target, loss="sigmoid").accuracy == 0


def test_class_indices_under_a_sigmoid_keep_their_top_class():
    logits, target = torch.randn(20, 3), torch.arange(20) % 3
    result = measure(logits, target, loss="sigmoid")
    assert result.accuracy == measure(logits, target).accuracy
    expected = F.binary_cross_entropy_with_logits(logits, F.one_hot(target).float())
    assert result.loss == pytest.approx(expected.item())


def test_probabilities_are_decided_at_one_half():
    logits, target = torch.randn(20, 3), torch.randint(2, (20, 3))
    result = measure(logits.sigmoid(), target, loss=nn.BCELoss())
    assert str(result) == str(measure(logits, target, loss="sigmoid"))


@pytest.mark.parametrize("loss", ["sigmoid", "squared"])
@pytest.mark.parametrize("labels", [1, 3])
def test_groups_by_sample_position_or_row(loss, labels):
    output, target = torch.randn(10, labels, 4), torch.rand(10, labels, 4)
    function = F.mse_loss if loss == "squared" else F.binary_cross_entropy_with_logits
    losses = function(output, target, reduction="none")
    for shape in [(10, 1, 1), (10, 1, 4), (10, labels, 4)]:
        group = torch.randint(2, shape)
        expected = [losses[group.expand_as(losses) == g].mean().item() for g in range(2)]
        result = measure(output, target, group.squeeze(), loss=loss)
        assert result.group_loss.tolist() == pytest.approx(expected)


SQUARED_ERRORS = {
    "name": "squared",
    "module": nn.MSELoss(),
    "summing module": nn.MSELoss(reduction="sum"),
    "torch function": F.mse_loss,
    "difference": lambda output, target: (output - target) ** 2,
    "wrapped": lambda output, target: F.mse_loss(output, target, reduction="none"),
    "flattening": lambda output, target: (output.flatten() - target.flatten()) ** 2,
    "squeezing": lambda output, target: (output.squeeze(-1) - target) ** 2,
}


@pytest.mark.parametrize("loss", SQUARED_ERRORS.values(), ids=SQUARED_ERRORS)
@pytest.mark.parametrize("shapes", [((64, 1), (64,)), ((64,), (64, 1)), ((64,), (64,))])
def test_a_column_never_broadcasts_against_a_vector(shapes, loss):
    output, target = torch.randn(64), torch.rand(64)
    result = measure(output.view(shapes[0]), target.view(shapes[1]), loss=loss)
    assert result.count == 64
    assert result.loss == pytest.approx(metrics.mean_squared_error(target, output))
    assert math.isnan(result.accuracy)
    assert math.isnan(result.balanced_accuracy)


def test_a_function_cannot_hide_a_broadcast_or_refuse_a_column():
    values = torch.rand(64)
    assert measure(values[:, None], values, loss=lambda z, y: (z - y).abs().mean(1)).loss == 0
    binary = partial(F.binary_cross_entropy_with_logits, reduction="none")
    for loss in (lambda z, y: binary(z, y), lambda z, y: binary(z[:, 0], y)):
        result = measure(values[:, None], values, loss=loss)
        assert result.loss == pytest.approx(binary(values, values).mean().item())


@pytest.mark.parametrize("loss", ["squared", nn.MSELoss()])
def test_a_regression_takes_integers_and_ignores_no_value(loss):
    output, target = torch.randn(9, 2).half(), torch.tensor([[-100, 700]]).expand(9, 2)
    expected = metrics.mean_squared_error(target, output.double())
    assert measure(output, target, loss=loss).loss == pytest.approx(expected)


def test_a_regression_table_shows_the_worst_loss():
    target, group = torch.tensor([1.0, 3, 0.001]), torch.tensor([0, 0, 1])
    assert str(measure(torch.zeros(3, 1), target, group, loss="squared")).splitlines() == [
        "group        rows       loss",
        "-----------  ----  ---------",
        "0               2     5.0000",
        "1               1  1.000e-06",
        "-----------  ----  ---------",
        "average         3     3.3333",
        "worst group           5.0000",
    ]


@pytest.mark.parametrize(
    ("output", "target", "message"),
    [
        (torch.zeros(2, 3), [[1.0, 1, 0], [1, 0, 0]], '"sigmoid" for several labels'),
        (torch.zeros(2, 3), [[0, 0, 0], [1, 0, 0]], '"sigmoid" for several labels'),
        (torch.zeros(2, 2), [[0.2, 0.3], [0.9, 0.4]], '"squared" for a regression'),
        (torch.zeros(2, 1), [0.2, 0.7], '"squared" for a regression'),
        (torch.zeros(2), [3, 1], '"squared" for a regression'),
    ],
)
def test_the_default_refuses_other_tasks(output, target, message):
    with pytest.raises(ValueError, match=message):
        measure(output, torch.tensor(target))


def test_a_torch_loss_brings_its_ignore_index_and_is_left_unchanged():
    logits, target = torch.randn(20, 3), torch.arange(20) % 3
    loss = nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1)
    result = measure(logits, target, loss=loss)
    assert (result.count, result.loss) == (13, pytest.approx(loss(logits, target).item()))
    assert loss.reduction == "mean"
    with pytest.raises(ValueError, match="the loss's own is 0"):
        GroupMetrics(loss=loss, ignore_index=1)


def test_a_last_batch_of_one_that_the_model_squeezed():
    logits, target = torch.randn(8), torch.arange(8) % 2
    batches = [(logits[:7], target[:7]), (logits[7], target[7:])]
    assert str(evaluate(nn.Identity(), batches)) == str(measure(logits, target))


def test_small_batches_may_reuse_their_memory():
    logits, target, group = torch.randn(600, 2, 3), *torch.randint(3, (2, 600, 2))

    def reusing():
        buffers = [column[0].clone() for column in (logits, target, group)]
        for batch in zip(logits, target, group, strict=True):
            yield tuple(map(torch.Tensor.copy_, buffers, batch))

    whole = [(logits.flatten(0, 1), target.flatten(), group.flatten())]
    assert str(evaluate(nn.Identity(), reusing())) == str(evaluate(nn.Identity(), whole))


def test_wrong_lengths_in_later_batches_do_not_cancel_out():
    batches = [(torch.zeros(2, 2), [0] * size) for size in (2, 2, 1, 3)]
    with pytest.raises(ValueError, match=r"target .* shape \(1,\)"):
        evaluate(nn.Identity(), batches)


@pytest.mark.parametrize("classes", [20, 70])
def test_few_rows_of_many_classes_with_ties_and_nan(classes):
    logits, target = torch.randint(3, (600, classes)).float(), torch.randint(4, (600,))
    target[::5], logits[1, 7] = -100, torch.nan
    streamed = GroupMetrics()
    for batch in zip(logits.split(2), target.split(2), strict=True):
        streamed.update(*batch)
    result = streamed.compute()
    right = (logits.argmax(1) == target) & ~logits.isnan().any(1)
    expected = [right[target == each].double().mean().item() for each in range(4)]
    assert result.class_accuracy[:4].tolist() == pytest.approx(expected)
    assert str(result) == str(streamed.compute()) == str(measure(logits, target))


@pytest.mark.parametrize("loss", ["sigmoid", "squared"])
def test_large_and_small_updates_add_up(loss):
    columns = torch.randn(30_000, 2), torch.rand(30_000, 2), torch.arange(30_000) // 9000
    streamed = GroupMetrics(loss=loss)
    for batch in zip(*(each.split([5, 9995, *[4000] * 5]) for each in columns), strict=True):
        streamed.update(*batch)
    assert str(streamed.compute()) == str(evaluate(nn.Identity(), [columns], loss=loss))
