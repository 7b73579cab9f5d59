import json
from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F

from tests.support.encoders import write_encoder


@pytest.fixture
def encoder(tmp_path):
    return write_encoder(tmp_path / "encoder", "where new york rain fell in . ?")


def write_squad(path, lengths, answer="New York"):
    """An article for each length: that many sentences, the one with the answer, and a last one."""
    articles = []
    for length in lengths:
        before = "Rain fell. " * length + "In "
        answers = [{"answer_start": len(before), "text": answer}] if answer else []
        qas = [{"question": "Where rain fell?", "answers": answers}]
        paragraph = {"context": f"{before}New York. Rain fell.", "qas": qas}
        articles.append({"title": f"Article {length}", "paragraphs": [paragraph]})
    path.write_text(json.dumps({"data": articles}))


def test_metrics_follow_squad(example):
    script = example("question_answering")
    assert script.words("The theatre, an U.S. one!") == ["theatre", "us", "one"]
    assert script.f1("the New York York", "new york city hall") == pytest.approx(4 / 7)
    assert script.f1("", "York") == 0
    context = "Rain fell in York. Snow lay in Leeds."
    assert not script.is_hard("Where did snow lie?", context, context.index("Leeds"))
    assert script.is_hard("Where did snow lie?", context, context.index("York"))


def test_spans_survive_windows_of_a_long_context(example, tmp_path, encoder):
    script = example("question_answering")
    write_squad(tmp_path / "dev.json", [1, 200])
    args = Namespace(encoder=tmp_path / "encoder", paper=True)
    windows = script.Windows(script.read(tmp_path), args)
    assert windows.question.tolist() == [0, 1, 1]
    assert windows.spans[1].tolist() == [0, 0]

    rows = torch.arange(3)
    logits = F.one_hot(windows.spans, script.WINDOW).mT.float()
    logits[1] += 100  # A window's logits mean nothing until they are set against its token 0.
    logits[:, 2] += 1000  # This word is in the question.
    allowed = windows.batch(rows).input["allowed"]
    logits[~allowed] = -torch.inf
    assert windows.answers(rows, logits) == {0: "New York", 1: "New York"}

    model, twin = windows.models(with_twin=True)
    torch.testing.assert_close(twin.encoder.state_dict(), model.encoder.state_dict())
    assert twin.encoder is not model.encoder
    assert not twin.head.neighbours.weight.equal(model.head.neighbours.weight)


def test_cross_validation_on_a_frozen_encoder(run, tmp_path, encoder):
    write_squad(tmp_path / "small.json", range(10))
    table = run(
        "question_answering", tmp_path, encoder, "--seeds=0", "--steps=8", "--learning-rates=0.03"
    )
    assert table.keys() == {"ERM on small", "GGD_se on small"}
    for row in table.values():
        assert list(row.values()) == [100] * 3


def test_fine_tuning_tests_each_other_file(run, tmp_path, encoder):
    write_squad(tmp_path / "train-v1.1.json", range(10))
    write_squad(tmp_path / "dev-v1.1.json", [12, 13])
    write_squad(tmp_path / "shorter.json", [12, 13], answer="New")
    options = "--paper --seeds 0 --steps 10 --learning-rates 0.02"
    table = run("question_answering", tmp_path, encoder, *options.split())
    assert len(table) == 4
    for method in ("ERM", "GGD_se"):
        assert table[f"{method} on dev-v1.1"]["Exact match"] == 100
        assert table[f"{method} on shorter"]["Exact match"] == 0
        assert table[f"{method} on shorter"]["F1"] == 66.7


def test_unusable_folders_are_refused(run, tmp_path, encoder):
    with pytest.raises(FileNotFoundError, match="questions"):
        run("question_answering", tmp_path, encoder)
    write_squad(tmp_path / "dev.json", [1])
    with pytest.raises(FileNotFoundError, match="--paper needs train-v1"):
        run("question_answering", tmp_path, encoder, "--paper")
    write_squad(tmp_path / "dev.json", [1], answer="")
    with pytest.raises(ValueError, match="has no answer"):
        run("question_answering", tmp_path, encoder)
