"""Binary, multi-label and regression heads in GroupDROTrainer."""

import pytest
import torch
import torch.nn.functional as F

from robustops import GroupDROLoss
from tests.support.transformers_runs import (
    BERT,
    NAMES,
    assert_trains_on_own_loss,
    build,
    examples,
    make_trainer,
    pad,
    run,
)

ROW_LOSSES = {"sigmoid": F.binary_cross_entropy_with_logits, "squared": F.mse_loss}


def head(width, name="BertForSequenceClassification", **settings):
    return build(name, {**BERT, "num_labels": width, **settings}).float()


def rows_with(label, count=7):
    return [{**row, "labels": label(at)} for at, row in enumerate(examples(count))]


def padded_to_six(rows):
    return [{**row, "input_ids": (row["input_ids"] * 3)[:6]} for row in rows]


@pytest.mark.parametrize(
    ("loss", "model", "label"),
    [
        ("squared", lambda: head(1), lambda at: 3.0 * at - 1),
        ("squared", lambda: head(2, problem_type="regression"), lambda at: [at - 0.5, 2.0]),
        ("sigmoid", lambda: head(3), lambda at: [1.0, float(at), 0.0]),
        (torch.nn.MSELoss(), lambda: head(1), lambda at: 3.0 * at - 1),
    ],
    ids=["regression", "two values", "multi-label", "a torch loss"],
)
def test_one_group_gives_the_models_own_loss(tmp_path, loss, model, label):
    assert_trains_on_own_loss(tmp_path, model(), rows_with(label, 2), GroupDROLoss(1, loss=loss))


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize(
    ("loss", "model", "label"),
    [
        ("sigmoid", lambda: head(1), lambda at: at % 2),
        ("sigmoid", lambda: head(1), lambda at: [float(at % 2)]),
        ("sigmoid", lambda: head(3), lambda at: [1, at % 2, 0]),
        ("sigmoid", lambda: head(2, "BertForTokenClassification"), lambda at: [[1.0, at % 2]] * 6),
        ("squared", lambda: head(1), lambda at: at / 7),
    ],
    ids=["one logit", "a column", "multi-hot integers", "labels of tokens", "regression"],
)
def test_a_step_and_an_evaluation_are_those_of_the_task(tmp_path, loss, model, label, accumulation):
    model, rows = model(), padded_to_six(rows_with(label))
    batch = pad(rows)
    logits = model(input_ids=batch["input_ids"]).logits.flatten(1)
    labels = batch["labels"].float().view_as(logits)
    losses = ROW_LOSSES[loss](logits, labels, reduction="none")
    means = torch.stack([losses[batch["group"] == group].mean() for group in range(3)])
    gradient = torch.autograd.grad(means.mean(), model.classifier.weight)[0]

    settings = {
        "gradient_accumulation_steps": accumulation,
        "per_device_train_batch_size": 8 // accumulation,
    }
    criterion = GroupDROLoss(3, loss=loss, step_size=0)
    trainer = make_trainer(tmp_path, model, rows, settings, criterion=criterion, group_names=NAMES)
    metrics = trainer.evaluate(rows)
    assert metrics["eval_loss"] == pytest.approx(losses.mean().item(), rel=1e-5)
    assert metrics["eval_worst_group_loss"] == pytest.approx(means.max().item(), rel=1e-5)
    if loss == "sigmoid":
        accuracy = ((logits > 0) == labels).double().mean().item()
        assert metrics["eval_accuracy"] == pytest.approx(accuracy)
    else:
        assert not any(name.endswith("accuracy") for name in metrics)
    steps, logged, _ = run(trainer)
    assert logged == pytest.approx([means.mean().item()], rel=1e-5)
    torch.testing.assert_close(steps[0]["classifier.weight"], gradient)
    # Given labels, a one-logit model would take itself for a regression from then on.
    assert model.config.problem_type is None


@pytest.mark.parametrize("width", [2, 6], ids=["few labels", "as many labels as tokens"])
def test_a_tokens_labels_are_in_its_group(tmp_path, width):
    model = head(width, "BertForTokenClassification")
    rows = padded_to_six(rows_with(lambda _: torch.randint(2, (6, width)).float().tolist(), 4))
    rows = [{**row, "group": [0, 0, 0, 1, 1, 2]} for row in rows]
    batch = pad(rows)
    logits = model(input_ids=batch["input_ids"]).logits
    losses = ROW_LOSSES["sigmoid"](logits, batch["labels"], reduction="none")
    means = [losses[batch["group"] == group].mean().item() for group in range(3)]
    trainer = make_trainer(tmp_path, model, rows, criterion=GroupDROLoss(3, loss="sigmoid"))
    metrics = trainer.evaluate(rows)
    assert [metrics[f"eval_group_{at}_loss"] for at in range(3)] == pytest.approx(means, rel=1e-5)
    assert run(trainer)[1] == pytest.approx([sum(means) / 3], rel=1e-5)


@pytest.mark.parametrize("label", [lambda at: at % 2, lambda at: 0, lambda at: at % 2 * 1.0])
def test_one_logit_under_a_softmax_is_refused(tmp_path, label):
    with pytest.raises((TypeError, ValueError), match='loss="sigmoid"'):
        make_trainer(tmp_path, head(1), rows_with(label)).train()
