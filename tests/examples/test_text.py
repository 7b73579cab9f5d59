from argparse import Namespace

import pandas as pd
import pytest
import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

import robustops
from tests.support.encoders import write_encoder

CPU = {"device": torch.device("cpu"), "precision": torch.float32, "paper": False}


def test_folds_keep_a_unit_together_and_test_each_row_once(example):
    units = pd.Series([f"premise {n % 20}" for n in range(60)])
    folds = list(example("text").folds(units, seed=0))
    for fold in folds:
        assert [units.iloc[rows].nunique() for rows in fold] == [12, 4, 4]
        assert sorted(torch.cat(fold).tolist()) == list(range(60))
    assert sorted(torch.cat([test for _, _, test in folds]).tolist()) == list(range(60))
    assert not next(example("text").folds(units, seed=1))[0].equal(folds[0][0])


def test_too_few_units_are_refused(example):
    with pytest.raises(ValueError, match="5 values of article, got 2"):
        next(example("text").folds(pd.Series([1, 2, 2], name="article"), seed=0))


def test_frozen_states_equal_each_text_encoded_alone(example, tmp_path):
    write_encoder(tmp_path, "red blue")
    tokenizer, encoder = (each.from_pretrained(tmp_path) for each in (AutoTokenizer, AutoModel))
    texts = ["red blue blue red", "blue", "red red"]
    states = example("text").frozen_states(encoder, tokenizer, tokenizer(texts), Namespace(**CPU))
    for text, state in zip(texts, states, strict=True):
        alone = encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        torch.testing.assert_close(state, alone)


def test_tuning_follows_the_validation_rows(example):
    """Training pulls a model from class 0 to class 1, so only a tiny learning rate keeps row 0."""
    text, labels = example("text"), torch.tensor([0, 1, 1])

    def build():
        model = nn.Linear(1, 2)
        model.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([0.5, 0.0])})
        return [model]

    def batch(rows):
        return robustops.Batch({"input": torch.zeros(len(rows), 1)}, labels[rows])

    study = text.Study(Namespace(**CPU, steps=2, batch_size=1), batch)
    method = text.Method("ERM", build, robustops.CrossEntropyLoss())
    for row in torch.tensor([[0], [1]]):
        model = study.tune(method, 0, torch.tensor([2]), row, learning_rate=[1, 1e-3])
        assert study.predict(model, row).argmax() == labels[row]
