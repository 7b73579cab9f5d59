"""Binary, multi-label and regression tasks through the trainer."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from robustops.evaluation.metrics import GroupMetrics
from robustops.losses import accumulate
from robustops.training.selection import Selection
from tests.support.problems import FEATURES, make_data, make_model, split
from tests.support.trainers import BATCHES, build, weights_of

INPUT, CLASS, GROUP = make_data(24)
SCORES = INPUT[:, 0].sigmoid()


def linear(outputs=1):
    torch.manual_seed(0)
    return nn.Linear(FEATURES, outputs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("parts", [[24], [1, 14, 9]])
@pytest.mark.parametrize(
    ("criterion", "target", "has_accuracy"),
    [
        (nn.MSELoss(), SCORES, False),
        (nn.MSELoss(reduction="sum"), SCORES, False),
        (F.l1_loss, CLASS.clamp(max=1), False),
        (nn.HuberLoss(), CLASS - 100, False),
        (nn.BCEWithLogitsLoss(), CLASS == 0, True),
        (F.binary_cross_entropy_with_logits, SCORES, True),
    ],
)
def test_one_output_against_flat_targets(criterion, target, has_accuracy, parts):
    trainer = build(linear(), criterion, lr=0.01, accumulation_steps=len(parts))
    history = trainer.fit(split((INPUT, target), parts), [(INPUT, target)], epochs=1)
    model = linear()
    criterion(model(INPUT).squeeze(1), target.float()).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert_close(trainer.model.state_dict(), model.state_dict())
    loss = criterion(model(INPUT).squeeze(1), target.float()).item()
    rows = 24 if getattr(criterion, "reduction", None) == "sum" else 1
    assert history.result.loss == pytest.approx(loss / rows, rel=1e-5)
    assert math.isnan(history.result.accuracy) != has_accuracy


def test_accumulate_does_not_broadcast():
    with accumulate(nn.MSELoss(), [SCORES]) as share:
        assert share(SCORES.unsqueeze(1), SCORES) == 0


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("parts", [[24], [1, 23]])
@pytest.mark.parametrize(
    "criterion", [lambda z, y: (z - y).abs().mean(), lambda z, y: F.mse_loss(z, y)]
)
def test_a_function_that_broadcasts_is_refused(criterion, parts):
    trainer = build(linear(), criterion, accumulation_steps=len(parts))
    with pytest.raises(ValueError, match=r"broadcasts an output|not a plain mean"):
        trainer.fit(split((INPUT, SCORES), parts), epochs=1)
    assert_close(trainer.model.state_dict(), linear().state_dict())


@pytest.mark.parametrize(
    "criterion",
    [
        lambda z, y: F.mse_loss(z.squeeze(1), y),
        lambda z, y: F.mse_loss(z, y.unsqueeze(1)),
        lambda z, y: ((z - z.squeeze(1)) - (y.unsqueeze(1) - y)).square().mean(),
    ],
)
def test_a_function_may_fit_the_shapes_itself(criterion):
    history = build(linear(), criterion).fit([(INPUT, SCORES)], [(INPUT, SCORES)], epochs=1)
    assert history.train_loss.values == [criterion(linear()(INPUT), SCORES).item()]


@pytest.mark.parametrize(
    ("last", "criterion", "threshold"),
    [
        (nn.Sigmoid(), lambda o, t: F.binary_cross_entropy(o[:, 0], t.float()), 0.5),
        (nn.Identity(), lambda o, t: F.binary_cross_entropy_with_logits(o[:, 0], t.float()), 0),
    ],
)
def test_a_function_that_is_binary_cross_entropy_has_its_accuracy(last, criterion, threshold):
    data = [(INPUT, target := (INPUT[:, 0] > 0).long())]
    trainer = build(nn.Sequential(linear(), last), criterion, lr=1)
    result = trainer.fit(data, data, epochs=20).result
    output = trainer.model(INPUT)
    assert result.accuracy == ((output[:, 0] > threshold) == target).double().mean() > 0.9
    assert result.loss == pytest.approx(criterion(output, target).item(), rel=1e-5)


def test_a_function_may_mask_its_ignored_labels():
    def criterion(output, target):
        kept = target != -100
        return F.binary_cross_entropy_with_logits(output[kept, 0], target[kept].float())

    target = (INPUT[:, 0] > 0).long().masked_fill(CLASS == 0, -100)
    trainer = build(linear(), criterion)
    result = trainer.fit([(INPUT, target)], [(INPUT, target)], epochs=2).result
    output = trainer.model(INPUT)
    assert result.accuracy == ((output[:, 0] > 0) == target)[CLASS != 0].double().mean()
    assert result.loss == pytest.approx(criterion(output, target).item())


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("most", [1, 9])
def test_another_function_of_whole_numbers_is_selected_by_its_loss(outputs, most):
    def criterion(output, target):
        return (output.squeeze(1) - target).square().mean()

    data = [(INPUT, target := (4 * INPUT[:, :outputs].squeeze(1)).long().clamp(0, most))]
    trainer = build(linear(outputs), criterion)
    history = trainer.fit(data, data, epochs=5)
    assert math.isnan(history.result.accuracy)
    assert history.result.loss == min(each.loss for each in history.validations)
    assert history.result.loss == pytest.approx(criterion(trainer.model(INPUT), target).item())


def test_cross_entropy_on_one_logit_is_refused():
    with pytest.raises(ValueError, match="always 0"):
        build(linear(), nn.CrossEntropyLoss()).fit([(INPUT, SCORES.unsqueeze(1))], epochs=1)


def test_targets_of_another_size_are_refused():
    with pytest.raises(ValueError, match="one value for each"):
        build(linear(3), nn.MSELoss()).fit([(INPUT, SCORES.unsqueeze(1))], epochs=1)


@pytest.mark.parametrize("criterion", [nn.BCEWithLogitsLoss(), nn.MultiLabelSoftMarginLoss()])
def test_each_label_is_a_decision(criterion):
    target = (INPUT[:, :3] > 0).float()
    trainer = build(linear(3), criterion)
    result = trainer.fit([(INPUT, target)], [(INPUT, target)], epochs=2).result
    assert result.accuracy == pytest.approx(((trainer.model(INPUT) > 0) == target).double().mean())
    assert result.loss == pytest.approx(criterion(trainer.model(INPUT), target).item())


@pytest.mark.parametrize("select_by", [None, "worst_group_loss"])
def test_a_regression_with_groups_is_selected_by_its_worst_group(select_by):
    # The fit of the large group costs the small one.
    group = (torch.arange(24) < 3).long()
    data = [(torch.ones(24, FEATURES), 1 - 2.0 * group, group)]
    trainer = build(linear(), nn.MSELoss(), lr=0.01, select_by=select_by)
    history = trainer.fit(data, data, epochs=20)
    assert history.result == min(history.validations, key=lambda each: each.worst_group_loss)
    assert history.result.loss > history.validations[-1].loss


def test_a_run_that_was_selected_by_its_loss_goes_on_so():
    metrics = GroupMetrics(2, loss="squared")
    metrics.update(torch.tensor([0.0, 0, 0, 2]), torch.zeros(4), torch.tensor([0, 0, 0, 1]))
    selection = Selection(None, None, None)
    selection.load_state_dict({"best": (-1.5, -1.5), "since_best": 0, "weights": None})
    assert selection.offer(metrics.compute())


class Segmenter(nn.Sequential):
    def forward(self, input):
        return {"out": (logits := super().forward(input)), "aux": 2 * logits}


def test_an_output_named_out():
    plain, keyed = build(), build(Segmenter(*make_model()))
    assert keyed.fit(BATCHES, BATCHES, epochs=1) == plain.fit(BATCHES, BATCHES, epochs=1)
    for criterion in (
        lambda z, y: F.cross_entropy(z["aux"] / 2, y),
        lambda z, y: F.cross_entropy(z, y),
    ):
        own = build(Segmenter(*make_model()), criterion)
        own.fit(BATCHES, BATCHES, epochs=1)
        assert torch.equal(weights_of(own), weights_of(plain))
