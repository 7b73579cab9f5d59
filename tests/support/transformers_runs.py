"""Tiny Transformers models, their runs, and the same runs in plain torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import TrainerCallback, TrainingArguments

from robustops import GroupDROLoss
from robustops.integrations.transformers import GroupDROTrainer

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
BAMBA = {**SMALL, "attn_layer_indices": [0], "mamba_n_heads": 2, "z_loss_coefficient": 1e-4}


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


def named(rows):
    return [{**row, "group": NAMES[row["group"]]} for row in rows]


def assert_trains_on_own_loss(folder, model, rows, criterion=None, steps=1, **keywords):
    """With one group and two equal micro-batches, each step is the model's own."""
    rows = [{**row, "group": 0} for row in rows]
    own, batch = copy.deepcopy(model).train(), pad(rows)
    del batch["group"]
    optimizer, expected = torch.optim.SGD(own.parameters(), 0.1), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := own(**batch)["loss"]).backward()
        expected.append((gradients(own), loss.item()))
        optimizer.step()
    criterion, settings = criterion or GroupDROLoss(1), {"num_train_epochs": steps}
    trainer = make_trainer(folder, model, rows * 2, settings, criterion=criterion, **keywords)
    taken, losses, _ = run(trainer)
    assert losses == pytest.approx([loss for _, loss in expected], rel=1e-5)
    torch.testing.assert_close(taken, [each for each, _ in expected], rtol=1e-5, atol=1e-6)
    return trainer


class Classifier(nn.Module):
    def __init__(self, weight=None, margin=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(3, 2)
        self.weight, self.margin, self.calls = weight, margin, 0

    def forward(self, features, labels=None):
        self.calls += 1
        logits = self.head(self.norm(features))
        if labels is None:
            return {"logits": logits}
        logits = logits - self.margin * F.one_hot(labels, 2)
        return {"logits": logits, "loss": F.cross_entropy(logits, labels, self.weight)}


def feature_rows(count):
    features = torch.randn(count, 3, generator=torch.Generator().manual_seed(2)).tolist()
    return [{"features": row, "labels": 0, "group": at % 3} for at, row in enumerate(features)]
