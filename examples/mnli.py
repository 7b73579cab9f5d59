"""Group DRO and GGD on MultiNLI (Williams, Nangia and Bowman), where negation is a shortcut.

DATA holds multinli_1.0_*.jsonl, or else .tsv files with the columns sentence1, sentence2 and
gold_label. The files are pooled and split by premise. The six groups are label x whether the
hypothesis has a negation word. GGD's biased model sees only the hypothesis.

  by default   a linear model on a frozen encoder, cross-validated in five folds
  --paper      the Group DRO paper's setting: BERT, fine-tuned for three epochs, split 50/20/30
"""

import csv
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from common import Table, report
from settings import Setting, read_setting, setting_options
from text import Method, Study, folds, frozen_states, pad
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import robustops

LABELS = ["contradiction", "entailment", "neutral"]
GROUPS = [f"{label.title()}{negated}" for label in LABELS for negated in ("", ", negated")]
COLUMNS = ["sentence1", "sentence2", "gold_label"]
TRUNCATION: dict[str, Any] = {"truncation": True, "max_length": 128}
CPU = {
    "encoder": "sentence-transformers/all-MiniLM-L6-v2",
    "steps": 300,
    "batch_size": 128,
    "learning_rates": [1e-3],
    "l2s": [0.03, 0.1, 0.3],
    "step_size": 0.1,  # Group DRO's. In so few steps, 0.01 would hardly move the weights.
}
PAPER = {
    "encoder": "google-bert/bert-base-uncased",
    "steps": 19_330,
    "batch_size": 32,
    "learning_rates": [2e-5],
    "l2s": [0.0],
    "step_size": 0.01,
}
Build = Callable[[], nn.Module]


def read(folder: Path) -> pd.DataFrame:
    files = [
        pd.read_json(path, lines=True, dtype=False)[COLUMNS]
        for path in sorted(folder.glob("multinli_1.0_*.jsonl"))
    ] or [
        pd.read_table(path, quoting=csv.QUOTE_NONE, dtype=str, na_filter=False, usecols=COLUMNS)
        for path in sorted(folder.glob("*.tsv"))
    ]
    if not files:
        raise FileNotFoundError(f"{folder} has no multinli_1.0_*.jsonl and no .tsv file")
    pairs = pd.concat(files)
    pairs = pairs[pairs["gold_label"] != "-"].reset_index(drop=True)  # The annotators disagreed.
    words = pairs["sentence2"].str.lower().str.replace(r"[^\w\s]", "", regex=True)
    pairs["label"] = pairs["gold_label"].map(LABELS.index)
    pairs["group"] = 2 * pairs["label"] + words.str.contains(r"\b(?:no|never|nobody|nothing)\b")
    return pairs


def pair_features(premise: Tensor, hypothesis: Tensor) -> Tensor:
    """Six vectors from two sentences' token states. The first depends on the hypothesis alone."""
    likeness = F.normalize(hypothesis) @ F.normalize(premise).T
    # What each sentence says that the nearest token of the other does not.
    added = (hypothesis - premise[likeness.argmax(1)]).amax(0)
    dropped = (premise - hypothesis[likeness.argmax(0)]).amax(0)
    u, v = hypothesis.mean(0), premise.mean(0)
    return torch.cat([u, v, (u - v).abs(), u * v, added, dropped])


def frozen_features(pairs: pd.DataFrame, setting: Setting) -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(setting.encoder)
    ids, sentences = pd.factorize(pairs[["sentence1", "sentence2"]].to_numpy().ravel())
    tokens = tokenizer(list(sentences), **TRUNCATION)
    states = frozen_states(AutoModel.from_pretrained(setting.encoder), tokenizer, tokens, setting)
    return torch.stack([pair_features(states[p], states[h]) for p, h in ids.reshape(-1, 2)])


def frozen(pairs: pd.DataFrame, setting: Setting) -> tuple[Study, Build, Build]:
    """The study, and the builders of the model and of the hypothesis-only model."""
    features = frozen_features(pairs, setting)
    labels, groups = torch.tensor(pairs[["label", "group"]].to_numpy()).T
    width = features.shape[1] // 6  # Of one of the six vectors.

    def batch(rows: Tensor) -> robustops.Batch:
        inputs = features[rows]
        return robustops.Batch({"input": inputs}, labels[rows], groups[rows], [inputs[:, :width]])

    def linear(inputs: int) -> nn.Module:
        return nn.Sequential(nn.BatchNorm1d(inputs, affine=False), nn.Linear(inputs, len(LABELS)))

    return (
        Study(setting, batch, "worst_group_accuracy"),
        partial(linear, features.shape[1]),
        partial(linear, width),
    )


def fine_tuned(pairs: pd.DataFrame, setting: Setting) -> tuple[Study, Build, Build]:
    """As `frozen`. The hypothesis-only model is a second encoder."""
    tokenizer = AutoTokenizer.from_pretrained(setting.encoder)
    both = tokenizer(list(pairs["sentence1"]), list(pairs["sentence2"]), **TRUNCATION)
    alone = tokenizer(list(pairs["sentence2"]), **TRUNCATION)
    labels, groups = torch.tensor(pairs[["label", "group"]].to_numpy()).T

    def batch(rows: Tensor) -> robustops.Batch:
        inputs, hypotheses = pad(tokenizer, both, rows), pad(tokenizer, alone, rows)
        return robustops.Batch(inputs, labels[rows], groups[rows], [hypotheses])

    def build() -> nn.Module:
        model: nn.Module = AutoModelForSequenceClassification.from_pretrained(
            setting.encoder, num_labels=3
        )
        return model

    return Study(setting, batch, "worst_group_accuracy"), build, build


def compare(pairs: pd.DataFrame, study: Study, model: Build, biased: Build, seed: int) -> Table:
    labels, groups = torch.tensor(pairs[["label", "group"]].to_numpy()).T
    setting, premises = study.setting, pairs["sentence1"]
    dro = robustops.GroupDROLoss(len(GROUPS), step_size=setting.step_size)
    methods = [
        Method("ERM", lambda: [model()], robustops.CrossEntropyLoss()),
        Method("Group DRO", lambda: [model()], dro, balance=groups),
        Method("GGD_gs", lambda: [model(), biased()], robustops.GGDLoss()),
        Method("GGD_cr", lambda: [model(), biased()], robustops.GGDLoss(setting.steps, start=0.5)),
    ]
    grid = {"learning_rate": setting.learning_rates, "l2": setting.l2s}
    splits = [next(folds(premises, seed, (5, 2, 3)))] if setting.paper else folds(premises, seed)
    # The folds are pooled before the worst group is taken: one fold has few rows of it.
    metrics = {method.name: robustops.GroupMetrics(len(GROUPS)) for method in methods}
    for train, validation, test in splits:
        for method in methods:
            logits = study.predict(study.tune(method, seed, train, validation, **grid), test)
            metrics[method.name].update(logits, labels[test], groups[test])
    return {name: figures(each.compute()) for name, each in metrics.items()}


def figures(result: robustops.Evaluation) -> dict[str, float]:
    by_group = dict(zip(GROUPS, result.group_accuracy.tolist(), strict=True))
    return {"Worst group": result.worst_group_accuracy, "Average": result.accuracy, **by_group}


def main() -> None:
    setting = read_setting(setting_options(__doc__, CPU), lambda _: PAPER)
    pairs = read(setting.data)
    prepared = (fine_tuned if setting.paper else frozen)(pairs, setting)
    report("Test accuracy, %", [compare(pairs, *prepared, seed) for seed in setting.seeds])


if __name__ == "__main__":
    main()
