import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from packaging.version import Version
from transformers import DataCollatorWithFlattening, TrainerCallback

from robustops import CheckpointError, CrossEntropyLoss, GroupDROLoss
from robustops.integrations.transformers.checkpoints import CRITERION_FILE
from tests.support.transformers_runs import (
    BART,
    BERT,
    JETMOE,
    NAMES,
    NLLB,
    ROUTED,
    SMALL,
    VOCABULARY,
    assert_has,
    assert_same_run,
    build,
    examples,
    expected_metrics,
    gradients,
    make_trainer,
    named,
    pad,
    run,
    unsplit_run,
)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(examples(11))


def shifted_by_collator(rows):
    batch = pad(rows)
    return {**batch, "shift_labels": F.pad(batch["labels"][:, 1:], (0, 1), value=-100)}


@pytest.mark.parametrize(
    ("rows", "settings", "keywords"),
    [
        (examples(11), {}, {}),
        (named(examples(11)), {}, {"group_names": NAMES}),
        (named(examples(11)), {}, {"group_names": dict(enumerate(NAMES))}),
        (examples(11), {"remove_unused_columns": False}, {}),
        (examples(11), {"average_tokens_across_devices": False}, {}),
        (examples(11), {}, {"data_collator": shifted_by_collator}),
        (examples(11), {}, {"data_collator": DataCollatorWithFlattening()}),
        pytest.param(
            Stream(),
            {"max_steps": 2, "accelerator_config": {"dispatch_batches": False}},
            {},
            marks=pytest.mark.skipif(
                Version(transformers.__version__) < Version("5.27"),
                reason="Trainer itself takes no step on a stream's short last window",
            ),
        ),
    ],
    ids=[
        "ids",
        "names",
        "id2name",
        "all columns",
        "local tokens",
        "shift_labels",
        "flattened",
        "stream",
    ],
)
def test_a_split_step_equals_the_unsplit_step(tmp_path, rows, settings, keywords):
    trainer = make_trainer(tmp_path, build(), rows, settings, **keywords)
    assert_same_run(run(trainer), unsplit_run(build(), examples(11), 8))


@pytest.mark.parametrize("collator", [pad, DataCollatorWithFlattening()])
def test_a_token_is_in_the_group_of_its_label(tmp_path, collator):
    rows = [{**row, "group": [token % 3 for token in row["labels"]]} for row in examples(11)]
    trainer = make_trainer(tmp_path, build(), rows, data_collator=collator)
    assert_same_run(run(trainer), unsplit_run(build(), rows, 8))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LlamaForCausalLM", SMALL),
        ("BertForMaskedLM", BERT),
        ("BertForTokenClassification", {**BERT, "num_labels": VOCABULARY}),
        ("BertForSequenceClassification", {**BERT, "num_labels": VOCABULARY}),
        ("BartForConditionalGeneration", BART),
        ("BartForCausalLM", BART),
        ("MixtralForCausalLM", {**SMALL, **ROUTED, "router_aux_loss_coef": 0.5}),
        ("JetMoeForCausalLM", {**JETMOE, **ROUTED, "aux_loss_coef": 0.5}),
        ("NllbMoeForConditionalGeneration", {**NLLB, **ROUTED, "router_aux_loss_coef": 0.5}),
    ],
)
def test_one_group_gives_the_models_own_loss(tmp_path, name, settings):
    model = build(name, settings).float()
    rows = [{**row, "group": 0} for row in examples(2)]
    if "Sequence" in name:
        rows = [{**row, "labels": row["labels"][:1]} for row in rows]
    own, batch = copy.deepcopy(model), pad(rows)
    loss = own(input_ids=batch["input_ids"], labels=batch["labels"]).loss
    loss.backward()
    # Two equal micro-batches, so that a term that is not divided between them would show.
    steps, losses, _ = run(make_trainer(tmp_path, model, rows * 2, criterion=GroupDROLoss(1)))
    assert losses == pytest.approx([loss.item()], rel=1e-5)
    torch.testing.assert_close(steps, [gradients(own)])


@pytest.mark.parametrize("collator", [pad, DataCollatorWithFlattening()])
def test_evaluation_reports_each_group_and_leaves_the_weights(tmp_path, collator):
    trainer = make_trainer(tmp_path, build(), None, group_names=NAMES, data_collator=collator)
    assert_has(trainer.evaluate(examples(7)), expected_metrics(trainer.model, examples(7)))
    assert torch.equal(trainer.criterion.log_weights, GroupDROLoss(3).log_weights)


def test_prediction_needs_neither_labels_nor_groups(tmp_path):
    trainer = make_trainer(tmp_path, build(), None)
    trainer.evaluate(examples(2))  # The model's own loss is examined once.
    seen = set()
    trainer.model.register_forward_pre_hook(lambda _, __, keys: seen.update(keys), with_kwargs=True)
    full = trainer.predict(examples(2))
    assert "test_worst_group_loss" in full.metrics
    for missing in ("labels", "group"):
        rows = [{key: row[key] for key in row.keys() - {missing}} for row in examples(2)]
        output = trainer.predict(rows)
        assert (output.predictions == full.predictions).all()
        assert "test_worst_group_loss" not in output.metrics
    assert output.metrics["test_loss"] == full.metrics["test_loss"]
    # For the loss alone, Trainer would tell Liger's models not to make their logits.
    trainer.args.use_liger_kernel = True
    trainer.evaluate(examples(2))
    assert seen == {"input_ids"}


def test_resumes_to_the_same_bits(tmp_path):
    def start(**keywords):
        settings = {
            "save_strategy": "steps",
            "save_steps": 1,
            "eval_strategy": "steps",
            "metric_for_best_model": "worst_group_loss",
        }
        model = build().float()
        keywords |= {"eval_dataset": examples(5), "group_names": NAMES}
        return make_trainer(tmp_path, model, examples(20), settings, **keywords)

    whole = start()
    whole.train()
    logged = [entry for entry in whole.state.log_history if "loss" in entry][-1]
    assert [logged[f"group_weight/{n}"] for n in NAMES] == whole.criterion.group_weights.tolist()
    for checkpoint in (str(tmp_path / "checkpoint-1"), True):
        resumed = start()
        resumed.train(resume_from_checkpoint=checkpoint)
        for part in ("model", "criterion"):
            states = (getattr(trainer, part).state_dict() for trainer in (resumed, whole))
            torch.testing.assert_close(*states, rtol=0, atol=0)

    file = tmp_path / "checkpoint-3" / CRITERION_FILE
    with pytest.raises(CheckpointError, match="other empty groups"):
        start(criterion=GroupDROLoss(3, group_counts=[1, 1, 0])).train(True)
    for damage in (lambda: file.write_bytes(b"damaged"), file.unlink):
        damage()
        with pytest.raises(CheckpointError, match=CRITERION_FILE):
            start().train(True)


def test_each_run_of_model_init_starts_with_the_first_weights(tmp_path):
    trainer = make_trainer(tmp_path, None, examples(11), model_init=lambda: build())
    expected = unsplit_run(build(), examples(11), 8)
    trainer.train()
    assert_same_run(run(trainer), expected)


@pytest.mark.parametrize("interruption", ["stop", "error"])
def test_a_window_that_is_cut_short_moves_nothing(tmp_path, interruption):
    class Interrupt(TrainerCallback):
        def on_substep_end(self, args, state, control, **keywords):
            if interruption == "error":
                raise KeyboardInterrupt
            control.should_training_stop = True

    trainer = make_trainer(tmp_path, build(), examples(11), callbacks=[Interrupt()])
    if interruption == "error":
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
    else:
        trainer.train()
    again = make_trainer(tmp_path, build(), examples(11), criterion=trainer.criterion)
    assert_same_run(run(again), unsplit_run(build(), examples(11), 8))


@pytest.mark.parametrize(("optim", "accumulation"), [("sgd", 4), ("adamw_torch_fused", 1)])
def test_a_step_that_the_loss_scaler_skips_moves_nothing(tmp_path, optim, accumulation):
    settings = {"optim": optim, "gradient_accumulation_steps": accumulation, "max_steps": 1}
    for overflows in (True, False):
        trainer = make_trainer(tmp_path, build().float(), examples(8), settings)
        # Accelerate makes a scaler only on a GPU.
        trainer.accelerator.scaler = torch.GradScaler("cpu")
        if overflows:
            trainer.model.lm_head.weight.register_hook(lambda gradient: gradient * torch.inf)
        trainer.train()
        assert torch.equal(trainer.criterion.log_weights, GroupDROLoss(3).log_weights) == overflows


def without_group(rows):
    return {key: value for key, value in pad(rows).items() if key != "group"}


@pytest.mark.parametrize(
    ("change", "keywords", "error", "message"),
    [
        ({}, {"group_column": "domain"}, ValueError, "no 'domain' column"),
        ({}, {"data_collator": without_group}, ValueError, "collator dropped 'group'"),
        ({}, {"group_names": ["a", "a", "b"]}, ValueError, "3 distinct names"),
        ({}, {"group_names": {"b": 1, "a": 0, "c": 2}}, ValueError, "ids 0 to 2 as keys"),
        ({}, {"criterion": CrossEntropyLoss()}, TypeError, "not CrossEntropyLoss"),
        ({}, {"compute_loss_func": F.cross_entropy}, ValueError, "leave out compute_loss_func"),
        ({}, {"settings": {"label_smoothing_factor": 0.1}}, ValueError, "label_smoothing"),
        ({"group": "news"}, {"group_names": NAMES}, ValueError, "'news', which is not in"),
        ({"group": None}, {}, ValueError, "no value for 'group'"),
        ({"group": 3}, {}, (ValueError, IndexError), "group.*3"),
        ({"labels": 0.5}, {}, TypeError, "regression"),
    ],
)
def test_errors_name_the_cause(tmp_path, change, keywords, error, message):
    rows = [{**row, **change} for row in examples(4)]
    with pytest.raises(error, match=message):
        make_trainer(tmp_path, build(), rows, **keywords).train()


class Plain(torch.nn.Module):
    def __init__(self, **outputs):
        super().__init__()
        self.inner, self.outputs = build(), outputs

    def forward(self, input_ids):
        return {"logits": self.inner(input_ids).logits, **self.outputs}


def test_a_router_loss_needs_its_weight(tmp_path):
    model = Plain(aux_loss=torch.ones(()))
    with pytest.raises(ValueError, match=r"returns aux_loss.*router_aux_loss_coef"):
        make_trainer(tmp_path, model, examples(2), shift_labels=True).train()


def test_a_plain_module_must_say_whether_it_shifts(tmp_path):
    with pytest.raises(ValueError, match="shift_labels=True"):
        make_trainer(tmp_path, Plain(), examples(11)).train()
    trainer = make_trainer(tmp_path, Plain(), examples(11), shift_labels=True, group_names=NAMES)
    assert_has(trainer.evaluate(examples(7)), expected_metrics(build(), examples(7)))
    assert run(trainer)[1] == pytest.approx(unsplit_run(build(), examples(11), 8)[1], rel=1e-6)


def test_a_model_that_was_sharded_as_it_was_loaded_is_refused(tmp_path, monkeypatch):
    model = build()
    monkeypatch.setattr(type(model), "is_distributed_loading_by_transformers", True, raising=False)
    with pytest.raises(ValueError, match="FSDP, DeepSpeed"):
        make_trainer(tmp_path, model, examples(4))


@pytest.mark.parametrize("flag", ["is_fsdp_enabled", "is_deepspeed_enabled"])
def test_sharded_training_is_refused(tmp_path, monkeypatch, flag):
    def with_flag(trainer):
        create(trainer)
        assert getattr(trainer, flag) is False
        setattr(trainer, flag, True)  # Accelerate starts neither without a GPU.

    create = transformers.Trainer.create_accelerator_and_postprocess
    monkeypatch.setattr(transformers.Trainer, "create_accelerator_and_postprocess", with_flag)
    with pytest.raises(ValueError, match="FSDP, DeepSpeed"):
        make_trainer(tmp_path, build(), examples(4))
