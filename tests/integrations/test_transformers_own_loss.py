"""GroupDROTrainer against the loss that the model computes itself."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from robustops import GroupDROLoss
from tests.support.transformers_runs import (
    BAMBA,
    BERT,
    GPT2,
    NAMES,
    SMALL,
    VOCABULARY,
    Classifier,
    assert_has,
    assert_same_run,
    assert_trains_on_own_loss,
    build,
    examples,
    expected_metrics,
    feature_rows,
    gradients,
    make_trainer,
    pad,
    run,
    unsplit_run,
)


def next_token_loss(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], **options)


class Custom(transformers.PreTrainedModel):
    """A causal model without GenerationMixin, whose own loss is `loss(self, logits, labels)`."""

    config_class = transformers.PreTrainedConfig

    def __init__(self, loss=lambda _, *rows: next_token_loss(*rows)):
        super().__init__(transformers.PreTrainedConfig())
        self.inner, self.own_loss = build(), loss

    def forward(self, input_ids, labels=None):
        outputs = {"logits": self.inner(input_ids).logits}
        if labels is not None and self.own_loss is not None:
            outputs["loss"] = self.own_loss(self, outputs["logits"], labels)
        return outputs


def test_a_causal_model_that_cannot_generate_is_shifted(tmp_path):
    trainer = make_trainer(tmp_path, Custom(), examples(11), group_names=NAMES)
    assert_has(trainer.evaluate(examples(7)), expected_metrics(build(), examples(7)))
    assert run(trainer)[1] == pytest.approx(unsplit_run(build(), examples(11), 8)[1], rel=1e-6)


def test_the_shift_is_found_where_both_give_the_same_loss(tmp_path):
    model = Custom()
    nn.init.zeros_(model.inner.lm_head.weight)
    model.inner.transformer.ln_f.bias.data.normal_()
    assert_trains_on_own_loss(tmp_path, model, examples(2))


def test_labels_that_repeat_the_input_are_not_guessed_to_be_aligned(tmp_path):
    with pytest.raises(ValueError, match="shift_labels=True"):
        make_trainer(tmp_path, Custom(None), examples(4)).train()


def test_a_first_batch_without_a_counted_label(tmp_path):
    rows = examples(8)
    for row in rows[:2]:
        row["labels"] = [-100] * len(row["labels"])
    penalised = Custom(lambda _, z, y: next_token_loss(z, y) + 0 * z.square().mean() + 1)
    losses = run(make_trainer(tmp_path, penalised, rows))[1]
    # Three of the four micro-batches have a loss, and so a further term.
    assert losses == pytest.approx([unsplit_run(build(), rows[2:], 8)[1][0] + 3 / 4], rel=1e-6)


def test_bambas_z_loss_is_kept(tmp_path):
    assert_trains_on_own_loss(tmp_path, build("BambaForCausalLM", BAMBA).float(), examples(2))


def distance_from_the_start(model):
    weight = model.inner.lm_head.weight
    return (weight - build().lm_head.weight.detach()).square().sum()


@pytest.mark.parametrize(
    "term",
    [
        lambda model, logits, labels: logits.square().mean(),
        lambda model, logits, labels: model.inner.lm_head.weight[labels.clamp(min=0)].sum(),
        lambda model, logits, labels: distance_from_the_start(model),
    ],
    ids=["of the logits", "of the labels", "zero at first"],
)
def test_a_further_term_is_kept(tmp_path, term):
    model = Custom(lambda model, *rows: next_token_loss(*rows) + term(model, *rows))
    assert_trains_on_own_loss(tmp_path, model, examples(2), steps=2)


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 0.1},
        {"reduction": "sum"},
        {"weight": torch.arange(VOCABULARY).double()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_another_loss_is_refused_unless_it_is_to_be_ignored(tmp_path, options):
    model = Custom(lambda _, *rows: next_token_loss(*rows, **options))
    with pytest.raises(ValueError, match=r"loss that Custom computes.*ignore_model_loss=True"):
        make_trainer(tmp_path, model, examples(11)).train()
    trainer = make_trainer(tmp_path, model, examples(11), ignore_model_loss=True, shift_labels=True)
    assert run(trainer)[1] == pytest.approx(unsplit_run(build(), examples(11), 8)[1], rel=1e-6)


def test_class_weights_are_noticed_on_a_batch_of_one_class(tmp_path):
    with pytest.raises(ValueError, match="class weights"):
        make_trainer(tmp_path, Classifier(torch.tensor([1.0, 9.0])), feature_rows(4)).train()


def test_logits_that_depend_on_the_labels_get_them(tmp_path):
    assert_trains_on_own_loss(tmp_path, Classifier(margin=0.5), feature_rows(2))


def test_the_check_leaves_no_trace_in_buffers_or_attributes(tmp_path):
    model, expected = Classifier(), Classifier()
    make_trainer(tmp_path, model, feature_rows(8)).train()
    for start in range(0, 8, 2):
        expected(pad(feature_rows(8)[start : start + 2])["features"])
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()))
    assert model.calls == 4


def test_the_check_draws_no_random_number(tmp_path):
    settings = {**GPT2, "resid_pdrop": 0.5}
    model, states = build(settings=settings), []
    trainer = make_trainer(tmp_path, model, examples(2), {"gradient_accumulation_steps": 1})
    model.register_forward_pre_hook(lambda *_: states.append(torch.get_rng_state()))
    trainer.train()
    assert len(states) > 1
    assert all(torch.equal(state, states[0]) for state in states)


def test_a_model_is_spared_its_own_loss_after_the_check(tmp_path):
    calls = []
    model = Custom(lambda _, *rows: calls.append(len(rows[0])) or next_token_loss(*rows))
    make_trainer(tmp_path, model, examples(20)).train()
    assert calls == [1, 1]  # One sequence, at the first step and at the last.


def changing_at(step, later):
    """A model whose own loss is `later` from that step on, and the callback that tells it."""

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **keywords):
            model.is_late = state.global_step + 1 >= step

    model = Custom(lambda model, *rows: (later if model.is_late else next_token_loss)(*rows))
    model.is_late = False
    return model, [Clock()]


@pytest.mark.parametrize(("start", "noticed", "accumulation"), [(5, 9, 1), (9, 9, 2), (10, 11, 1)])
def test_a_term_that_starts_late_is_found_and_named(tmp_path, start, noticed, accumulation):
    def penalised(logits, labels):
        return next_token_loss(logits, labels) + logits.square().mean()

    model, callbacks = changing_at(start, penalised)
    settings = {"max_steps": 11, "learning_rate": 0.0, "gradient_accumulation_steps": accumulation}
    rows = [{**row, "group": 0} for row in examples(2)]
    trainer = make_trainer(
        tmp_path, model, rows * 2, settings, criterion=GroupDROLoss(1), callbacks=callbacks
    )
    with pytest.warns(RuntimeWarning, match=f"own loss has changed.*noticed at step {noticed};"):
        steps, losses, _ = run(trainer)
    batch = pad(rows)
    logits = model(batch["input_ids"])["logits"]
    early, late = (loss(logits, batch["labels"]) for loss in (next_token_loss, penalised))
    expected = [(early if step < noticed else late).item() for step in range(1, 12)]
    assert losses == pytest.approx(expected, rel=1e-6)
    model.zero_grad()
    late.backward()
    torch.testing.assert_close(steps[-1], gradients(model))


def test_a_loss_that_turns_into_another_is_refused(tmp_path):
    model, callbacks = changing_at(3, lambda *rows: next_token_loss(*rows, label_smoothing=0.1))
    trainer = make_trainer(tmp_path, model, examples(2), {"max_steps": 30}, callbacks=callbacks)
    with (
        pytest.warns(RuntimeWarning, match="at step 9 is no longer of a known form"),
        pytest.raises(ValueError, match="ignore_model_loss=True"),
    ):
        trainer.train()
    assert trainer.state.global_step == 16


def test_a_later_check_that_runs_out_of_memory_does_not_end_the_run(tmp_path):
    def too_large(logits, labels):
        raise torch.OutOfMemoryError

    model, callbacks = changing_at(2, too_large)
    trainer = make_trainer(tmp_path, model, examples(11), callbacks=callbacks)
    with pytest.warns(RuntimeWarning, match="too little memory"):
        assert run(trainer)[1] == pytest.approx(unsplit_run(build(), examples(11), 8)[1], rel=1e-6)


def test_the_criterions_ignore_index_need_not_be_the_models(tmp_path):
    def collate(rows):
        batch = pad(rows)
        return {**batch, "labels": batch["labels"].masked_fill(batch["labels"] < 0, 255)}

    criterion = GroupDROLoss(3, step_size=0.5, absent="zero", ignore_index=255)
    trainer = make_trainer(
        tmp_path, build(), examples(11), criterion=criterion, data_collator=collate
    )
    assert_same_run(run(trainer), unsplit_run(build(), examples(11), 8))


def test_evaluating_a_frozen_model_in_inference_mode(tmp_path):
    trainer = make_trainer(tmp_path, Custom().requires_grad_(False), None, group_names=NAMES)
    with torch.inference_mode():
        metrics = trainer.evaluate(examples(7))
    assert_has(metrics, expected_metrics(build(), examples(7)))


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.LoraConfig(task_type="CAUSAL_LM", r=2),
    ],
    ids=["prompt", "prefix", "lora"],
)
def test_peft(tmp_path, config):
    model = peft.get_peft_model(build("LlamaForCausalLM", SMALL).float(), config)
    trainer = assert_trains_on_own_loss(tmp_path, model, examples(2))
    rows = [{**row, "group": [0] * len(row["labels"])} for row in examples(2)]
    batch = pad(rows)
    own = model(input_ids=batch["input_ids"], labels=batch["labels"]).loss.item()
    assert trainer.evaluate(rows)["eval_group_0_loss"] == pytest.approx(own, rel=1e-5)


def test_prompt_tuning_a_token_classifier_whose_own_loss_cannot_run(tmp_path):
    base = build("BertForTokenClassification", {**BERT, "num_labels": VOCABULARY}).float()
    config = peft.PromptTuningConfig(task_type="TOKEN_CLS", num_virtual_tokens=3)
    model, batch = peft.get_peft_model(base, config), pad(examples(2))
    logits = model(input_ids=batch["input_ids"]).logits[:, 3:]
    expected = F.cross_entropy(logits.transpose(1, 2), batch["labels"]).item()
    trainer = make_trainer(tmp_path, model, None, shift_labels=False)
    assert trainer.evaluate(examples(2))["eval_loss"] == pytest.approx(expected, rel=1e-5)
