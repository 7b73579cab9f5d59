import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from packaging.version import Version
from transformers import DataCollatorWithFlattening, TrainerCallback, TrainingArguments

from robustops import CheckpointError, CrossEntropyLoss, GroupDROLoss
from robustops.integrations.transformers import GroupDROTrainer
from robustops.integrations.transformers_checkpoints import CRITERION_FILE

NAMES = ["web", "code", "rare"]
VOCABULARY, STEP_SIZE, RATE = 11, 0.5, 0.1
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
    "pad_token_id": 0,
}
BERT = {**SMALL, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BART = {
    "vocab_size": VOCABULARY,
    "d_model": 8,
    "dropout": 0.0,
    "init_std": 0.5,
    **{f"{half}_layers": 1 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 8 for half in ("encoder", "decoder")},
}
GPT2 = {"vocab_size": VOCABULARY, "n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
ROUTED = {"output_router_logits": True}
JETMOE = {key: SMALL[key] for key in SMALL.keys() - {"num_attention_heads"}} | {"kv_channels": 4}
NLLB = {**BART, "num_experts": 2, "attention_dropout": 0.0, "moe_token_dropout": 0.0}
NLLB |= {f"{half}_layers": 2 for half in ("encoder", "decoder")}
NLLB |= {f"{half}_sparse_step": 2 for half in ("encoder", "decoder")}
NLLB |= {f"{half}_layerdrop": 0.0 for half in ("encoder", "decoder")}


def build(name="GPT2LMHeadModel", settings=GPT2):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**settings)).double()


def examples(count):
    """Sequences of unequal lengths. Only one is in the last group, so most batches lack it."""
    generator = torch.Generator().manual_seed(1)
    rows = []
    for index in range(count):
        tokens = torch.randint(3, VOCABULARY, (2 + index * 3 % 5,), generator=generator).tolist()
        group = 2 if index == 3 else int(index % 3 == 0)
        rows.append({"input_ids": tokens, "labels": tokens, "group": group, "text": "unused"})
    return rows


def pad(rows):
    batch = {}
    for key in rows[0].keys() - {"text"}:
        values = [torch.as_tensor(row[key]) for row in rows]
        filler = -100 if key == "labels" else 0
        is_sequence = values[0].ndim > 0
        batch[key] = (
            torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=filler)
            if is_sequence
            else torch.stack(values)
        )
    return batch


class InOrder(GroupDROTrainer):
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **keywords):
        self.steps.append(gradients(model))


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def make_trainer(folder, model, rows, settings=(), **keywords):
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    args = TrainingArguments(str(folder), **defaults | dict(settings))
    criterion = GroupDROLoss(3, step_size=STEP_SIZE, absent="zero")
    keywords = {"criterion": criterion, "data_collator": pad, **keywords}
    return InOrder(model, args, train_dataset=rows, **keywords)


def token_figures(model, rows):
    """Each predicted token's loss, whether it was right and its group, in plain torch."""
    losses, hits, groups = [], [], []
    for row in rows:
        tokens = torch.tensor(row["input_ids"])
        logits = model(input_ids=tokens[None]).logits[0, :-1]
        losses.append(F.cross_entropy(logits, tokens[1:], reduction="none"))
        hits.append((logits.argmax(1) == tokens[1:]).double())
        groups.append(torch.tensor(row["group"]).expand(len(tokens))[1:])
    return torch.cat(losses), torch.cat(hits), torch.cat(groups)


def unsplit_run(model, rows, step_rows, lagged=True):
    """The gradients and losses of each step, and the last weights, by the paper's formulas."""
    weights, steps, step_losses = torch.full((3,), 1 / 3, dtype=torch.float64), [], []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for start in range(0, len(rows), step_rows):
        losses, _, groups = token_figures(model, rows[start : start + step_rows])
        members = F.one_hot(groups, 3).double()
        means = losses @ members / members.sum(0).clamp(min=1)
        moved = torch.softmax(weights.log() + STEP_SIZE * means.detach(), 0)
        loss, weights = (weights if lagged else moved) @ means, moved
        optimizer.zero_grad()
        loss.backward()
        steps.append(gradients(model))
        step_losses.append(loss.item())
        optimizer.step()
    return steps, step_losses, weights


def run(trainer):
    trainer.add_callback(recorded := Gradients())
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return recorded.steps, losses, trainer.criterion.log_weights.exp()


def assert_same_run(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-9, atol=1e-12)
    assert actual[1] == pytest.approx(expected[1], rel=1e-6)  # Trainer adds losses in float32.
    torch.testing.assert_close(actual[2], expected[2], rtol=1e-9, atol=0)


def expected_metrics(model, rows):
    with torch.no_grad():
        losses, hits, groups = token_figures(model, rows)
    expected = {}
    for kind, values, worst in (("loss", losses, max), ("accuracy", hits, min)):
        means = {name: values[groups == place].mean().item() for place, name in enumerate(NAMES)}
        expected |= {f"eval_group_{name}_{kind}": mean for name, mean in means.items()}
        expected[f"eval_worst_group_{kind}"] = worst(means.values())
        expected[f"eval_{kind}"] = values.mean().item()
    return expected


def assert_has(metrics, expected):
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-9)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(examples(11))


def named(rows):
    return [{**row, "group": NAMES[row["group"]]} for row in rows]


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
