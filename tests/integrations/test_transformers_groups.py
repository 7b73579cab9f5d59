"""How GroupDROTrainer names and numbers the groups of each data set."""

import pytest

from robustops import GroupDROLoss, make_groups
from tests.support.transformers_runs import (
    NAMES,
    assert_has,
    assert_same_run,
    build,
    examples,
    expected_metrics,
    make_trainer,
    named,
    run,
    unsplit_run,
)


def table(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


def labelled(rows, order):
    """The rows, with a ClassLabel column that numbers the groups in this order."""
    rows = [{**row, "group": order.index(NAMES[row["group"]])} for row in rows]
    return table(rows).cast_column("group", pytest.importorskip("datasets").ClassLabel(names=order))


@pytest.mark.parametrize("given", [None, NAMES, sorted(NAMES)])
def test_a_class_label_names_its_groups(tmp_path, given):
    trainer = make_trainer(tmp_path, build(), labelled(examples(11), NAMES), group_names=given)
    for order in (NAMES, NAMES[::-1]):
        metrics = trainer.evaluate(labelled(examples(7), order))
        assert_has(metrics, expected_metrics(build(), examples(7)))
    expected = unsplit_run(build(), examples(11), 8)
    assert_same_run(run(trainer), expected)
    logged = [entry for entry in trainer.state.log_history if "loss" in entry][-1]
    assert [logged[f"group_weight/{name}"] for name in NAMES] == pytest.approx(expected[2].tolist())


def test_other_names_stand_for_a_class_labels_in_its_order(tmp_path):
    rows = labelled(examples(7), NAMES)
    metrics = make_trainer(tmp_path, build(), rows, group_names=["a", "b", "c"]).evaluate(rows)
    expected = expected_metrics(build(), examples(7))["eval_group_code_loss"]
    assert metrics["eval_group_b_loss"] == pytest.approx(expected)


def test_two_orders_are_refused_where_the_criterion_depends_on_the_order(tmp_path):
    criterion = GroupDROLoss(3, reference_loss=[1, 2, 3])
    rows = labelled(examples(7), NAMES)
    with pytest.raises(ValueError, match=r"ClassLabel 'group' numbers its groups \['web'"):
        make_trainer(tmp_path, build(), rows, group_names=sorted(NAMES), criterion=criterion)


@pytest.mark.parametrize("form", ["names", "table", "class label", "listed stream"])
def test_evaluation_reports_a_domain_that_training_lacks(tmp_path, form):
    class Stream:
        def __len__(self):
            return 7

        def __getitem__(self, index):
            return named(examples(7))[index]

    make = {
        "names": lambda: named(examples(7)),
        "table": lambda: table(named(examples(7))),
        "class label": lambda: labelled(examples(7), ["web", "rare", "code"]),
        "listed stream": Stream,
    }[form]
    names = NAMES if form == "listed stream" else NAMES[:2]
    trainer = make_trainer(tmp_path, build(), make(), group_names=names, criterion=GroupDROLoss(2))
    assert_has(trainer.evaluate(make()), expected_metrics(build(), examples(7)))
    with pytest.raises(ValueError, match="holds 'rare'"):
        trainer.train()


def test_an_id_that_training_lacks_is_reported_under_its_number(tmp_path):
    metrics = make_trainer(tmp_path, build(), None, criterion=GroupDROLoss(2)).evaluate(examples(7))
    expected = expected_metrics(build(), examples(7))["eval_group_rare_loss"]
    assert metrics["eval_group_2_loss"] == pytest.approx(expected)


@pytest.mark.parametrize("holds", ["values", "ids"])
@pytest.mark.parametrize("given", [lambda groups: groups, lambda groups: groups.names])
def test_the_names_from_make_groups(tmp_path, holds, given):
    rows = named(examples(7))
    groups = make_groups(domain=[row["group"] for row in rows])
    if holds == "ids":
        rows = [{**row, "group": id} for row, id in zip(rows, groups.ids.tolist(), strict=True)]
    trainer = make_trainer(tmp_path, build(), rows, group_names=given(groups))
    metrics, expected = trainer.evaluate(rows), expected_metrics(build(), examples(7))
    for name in NAMES:
        loss = metrics[f"eval_group_domain={name}_loss"]
        assert loss == pytest.approx(expected[f"eval_group_{name}_loss"])
    assert run(trainer)[1] == pytest.approx(unsplit_run(build(), examples(7), 8)[1], rel=1e-6)
