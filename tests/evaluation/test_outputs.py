"""What an output is taken to mean: logits, probabilities or amounts, and tokens or labels."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustops
from robustops.evaluation import GroupMetrics, evaluate

GENERATOR = torch.Generator().manual_seed(0)
LOGITS = 3 * torch.randn(201, 3, generator=GENERATOR)
LABELS = (LOGITS + torch.randn(201, 3, generator=GENERATOR) > 0).long()
GROUP = torch.arange(201) % 2


def measure(*columns, **options):
    batches = zip(*(column.split(20) for column in columns), strict=True)
    return evaluate(nn.Identity(), batches, **options)


def on_logits(output, target):
    return F.binary_cross_entropy_with_logits(output, target.to(output), reduction="none")


def on_probabilities(output, target):
    return F.binary_cross_entropy(output, target.to(output), reduction="none")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("are_logits", [True, False])
@pytest.mark.parametrize("form", ["one", "each", "mean"])
def test_a_functions_values_show_how_to_read_the_output(form, are_logits, dtype):
    bce = on_logits if are_logits else on_probabilities
    output, target = (LOGITS if are_logits else LOGITS.sigmoid()).to(dtype), LABELS
    loss = {
        "one": lambda o, t: bce(o[:, 0], t),
        "each": bce,
        "mean": lambda o, t: bce(o, t).mean(1),
    }
    if form == "one":
        output, target = output[:, :1], target[:, 0]
    result = measure(output, target, GROUP, loss=loss[form])
    expected = measure(output, target, GROUP, loss="sigmoid" if are_logits else nn.BCELoss())
    assert result.accuracy == expected.accuracy > 0.85
    assert torch.equal(result.class_accuracy, expected.class_accuracy)
    assert torch.equal(result.group_accuracy, expected.group_accuracy)


def test_a_function_has_an_accuracy_beside_ignored_rows():
    target = LABELS.where(LOGITS.abs() < 4, -100)
    result = measure(LOGITS, target, loss=on_logits)
    assert str(result) == str(measure(LOGITS, target, loss="sigmoid"))


@pytest.mark.parametrize("target", [LABELS[:, 0], LABELS.sum(1), LABELS.sum(1).sort().values])
def test_a_function_regression_on_integers_has_no_accuracy(target):
    result = measure(LOGITS[:, :1], target, GROUP, loss=lambda o, t: (o[:, 0] - t) ** 2)
    assert str(result) == str(measure(LOGITS[:, :1], target, GROUP, loss="squared"))
    assert math.isnan(result.accuracy)
    assert math.isnan(result.worst_group_accuracy)
    assert (result.class_names, result.num_labels) == ([], 0)


def test_one_batch_that_looks_binary_settles_nothing():
    metrics = GroupMetrics(loss=lambda o, t: (o - t) ** 2)
    metrics.update(torch.tensor([0.0, 1]), [0, 1], [0, 0])
    metrics.update(torch.tensor([0.3, 1]), [2, 1], [1, 1])
    assert metrics.compute().group_accuracy.isnan().all()


def test_the_default_refuses_probabilities_and_believes_a_named_loss():
    output, target = LOGITS[:, :1].sigmoid(), LABELS[:, 0]
    with pytest.raises(ValueError, match=r"all 201 rows.*loss=nn.BCELoss\(\).*loss=\"sigmoid\""):
        measure(output, target)
    assert measure(output, target, loss=nn.BCELoss()).accuracy > 0.85
    assert measure(output, target, loss="sigmoid").accuracy == target.double().mean()
    assert measure(output[:5], target[:5]).count == 5
    assert measure(output * 0, target).loss == pytest.approx(math.log(2))
    output[150] = -0.1
    assert measure(output, target).count == 201


def tokens(outputs, lengths=(5, 6, 1, 4)):
    torch.manual_seed(0)
    return [
        (torch.randn(8, n, outputs), torch.rand(8, n, outputs).round(), torch.randint(2, (8, n)))
        for n in lengths
    ]


def as_samples(batches):
    return [tuple(column.flatten(0, 1) for column in batch) for batch in batches]


@pytest.mark.parametrize("loss", ["sigmoid", "squared", nn.BCEWithLogitsLoss(), nn.L1Loss()])
@pytest.mark.parametrize("lengths", [(5, 5), (5, 6, 1, 4)])
@pytest.mark.parametrize("outputs", [1, 3])
def test_tokens_with_groups_are_scored_as_samples_would_be(outputs, lengths, loss):
    batches = tokens(outputs, lengths)
    result, expected = (
        evaluate(nn.Identity(), b, loss=loss) for b in (batches, as_samples(batches))
    )
    assert (str(result), result.table("class")) == (str(expected), expected.table("class"))


@pytest.mark.parametrize("outputs", [1, 3])
def test_tokens_without_groups_are_pooled_unless_their_labels_have_names(outputs):
    batches = [batch[:2] for batch in tokens(outputs)]
    flat = [tuple(column.flatten() for column in batch) for batch in batches]
    expected = str(evaluate(nn.Identity(), flat, loss="sigmoid"))
    assert str(evaluate(nn.Identity(), batches, loss="sigmoid")) == expected
    rows = [tuple(column.flatten(1) for column in batch) for batch in batches]
    assert str(evaluate(nn.Identity(), rows, loss="sigmoid")) == expected
    options = {"loss": "sigmoid", "class_names": "abc"[:outputs]}
    named = evaluate(nn.Identity(), batches, **options)
    assert str(named) == str(evaluate(nn.Identity(), as_samples(batches), **options))


def test_a_change_in_the_number_of_classes_is_refused():
    with pytest.raises(ValueError, match="has 3 classes, but had 2"):
        evaluate(nn.Identity(), [(torch.eye(2), [0, 1]), (torch.eye(3), [0, 1, 2])])


@pytest.mark.parametrize("loss", ["softmax", "sigmoid", "squared", nn.L1Loss()])
def test_a_criterion_stands_for_its_task(loss):
    columns = LOGITS, LABELS[:, 0] if loss == "softmax" else LABELS, GROUP
    criterion = robustops.GroupDROLoss(2, loss=loss)
    assert str(measure(*columns, loss=criterion)) == str(measure(*columns, loss=loss))


def test_a_criterion_brings_its_ignore_index_and_any_losses_by_row():
    target = LABELS[:, 0]
    result = measure(LOGITS, target, loss=robustops.GroupDROLoss(2, ignore_index=0))
    assert result.count == target.sum()
    by_row = robustops.CrossEntropyLoss(reduction="none", label_smoothing=0.2)
    expected = by_row(LOGITS, target).mean().item()
    assert measure(LOGITS, target, loss=by_row).loss == pytest.approx(expected)


def test_a_pickled_metric_goes_on():
    metrics = GroupMetrics()
    metrics.update(LOGITS[:100, 0], LABELS[:100, 0], GROUP[:100])
    metrics = pickle.loads(pickle.dumps(metrics))
    metrics.update(LOGITS[100:, 0], LABELS[100:, 0], GROUP[100:])
    assert str(metrics.compute()) == str(measure(LOGITS[:, 0], LABELS[:, 0], GROUP))


@pytest.mark.parametrize("loss", ["sigmoid", "squared"])
def test_as_many_tokens_as_outputs(loss):
    batches = tokens(3, (3, 5, 3))
    expected = evaluate(nn.Identity(), as_samples(batches), loss=loss)
    for axis, lay in ((2, lambda x: x), (1, lambda x: x.transpose(1, 2))):
        laid = [(lay(output), lay(y), group.unsqueeze(axis)) for output, y, group in batches]
        result = evaluate(nn.Identity(), laid, loss=loss)
        assert (str(result), result.table("class")) == (str(expected), expected.table("class"))
    with pytest.raises(ValueError, match="unsqueeze"):
        evaluate(nn.Identity(), batches, loss=loss)
