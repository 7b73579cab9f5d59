import itertools
import json
from argparse import Namespace

import pytest
import torch

from tests.support.encoders import write_encoder

LABELS = ["contradiction", "entailment", "neutral"]
CUES = ["red", "green", "blue"]


@pytest.fixture
def encoder(tmp_path):
    return write_encoder(tmp_path / "encoder", "red green blue never always")


@pytest.fixture
def pairs():
    """The premise tells the label four times in five. Negation mostly means contradiction."""
    rows = []
    for label, negated in itertools.product(range(3), (False, True)):
        copies = 30 if negated == (label == 0) else 3
        for cue in ([label] * 8 + [label - 1, label - 2]) * copies:
            premise = f"{CUES[cue]} w{len(rows)}"  # The encoder knows no such second word.
            hypothesis = "never" if negated else "always"
            rows.append(
                {"sentence1": premise, "sentence2": hypothesis, "gold_label": LABELS[label]}
            )
    return rows


def write_tsv(folder, rows):
    lines = ["\t".join(row) for row in (("sentence1", "sentence2", "gold_label"), *rows)]
    (folder / "dev.tsv").write_text("\n".join(lines))


def test_groups_and_awkward_text(example, tmp_path):
    rows = [
        ('"An open quote', "No, it is.", "contradiction"),
        ("n/a", "I know nothingness is not noble", "entailment"),
        ("Disputed", "never", "-"),
        ("12", "It was NOBODY.", "neutral"),
    ]
    write_tsv(tmp_path, rows)
    pairs = example("mnli").read(tmp_path)
    assert list(pairs["sentence1"]) == ['"An open quote', "n/a", "12"]
    assert list(pairs["group"]) == [1, 2, 5]


def test_an_empty_folder_is_refused(example, tmp_path):
    with pytest.raises(FileNotFoundError, match="multinli"):
        example("mnli").read(tmp_path)


@pytest.mark.parametrize("setting", ["frozen", "fine_tuned"])
def test_the_biased_model_sees_only_the_hypothesis(example, tmp_path, encoder, setting):
    rows = [("red", "never"), ("blue green", "never"), ("red", "always")]
    write_tsv(tmp_path, [(*row, "neutral") for row in rows])
    script = example("mnli")
    args = Namespace(
        encoder=tmp_path / "encoder", device=torch.device("cpu"), precision=torch.float32
    )
    study, _, _ = getattr(script, setting)(script.read(tmp_path), args)
    (seen,) = study.batch(torch.arange(3)).bias_inputs
    seen = seen if setting == "frozen" else seen["input_ids"]
    assert seen[0].equal(seen[1])
    assert not seen[0].equal(seen[2])


def assert_the_methods_resist_the_shortcut(table):
    assert table["ERM"]["Average"] > 75
    for method in ("Group DRO", "GGD_gs", "GGD_cr"):
        assert table[method]["Worst group"] > 60


def test_cross_validation_on_a_frozen_encoder(run, tmp_path, encoder, pairs):
    write_tsv(tmp_path, [pair.values() for pair in pairs])
    options = "--seeds 0 --steps 60 --learning-rates 0.1 --l2s 0 --batch-size 256"
    table = run("mnli", tmp_path, encoder, *options.split())
    assert table["ERM"]["Worst group"] < 20
    assert table["ERM"]["Contradiction, negated"] > 80 > table["ERM"]["Contradiction"]
    assert_the_methods_resist_the_shortcut(table)


def test_fine_tuning_on_the_published_files(run, example, tmp_path, encoder, pairs):
    for n, split in enumerate(("train", "dev_matched", "dev_mismatched")):
        lines = [json.dumps({**pair, "genre": "fiction"}) + "\n" for pair in pairs[n::3]]
        (tmp_path / f"multinli_1.0_{split}.jsonl").write_text("".join(lines))
    assert len(example("mnli").read(tmp_path)) == len(pairs)
    options = "--paper --seeds 0 --steps 60 --learning-rates 0.01 --batch-size 64"
    table = run("mnli", tmp_path, encoder, *options.split())
    assert_the_methods_resist_the_shortcut(table)
