"""Self-ensemble de-biasing, GGD_se, for extractive question answering.

DATA holds files in the JSON of SQuAD 1.1 (Rajpurkar et al.). The biased model is a twin of the
model, so no shortcut has to be named. "Hard" questions are those whose answer lies outside the
sentence that shares the most words with them.

  by default   a small head on a frozen encoder, cross-validated by article in five folds
  --paper      the GGD paper's data, with fine-tuned BERT in place of its BiDAF: train on
               train-v1.1.json, with a fifth of its articles for validation, and test on each other
               file, such as dev-v1.1.json and Adversarial SQuAD's
"""

import copy
import json
import math
import re
import string
from collections import Counter, defaultdict
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from common import Table, report
from settings import Setting, read_setting, setting_options
from text import Fold, Method, Study, folds, frozen_states, pad
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoTokenizer

import robustops

WINDOW, OVERLAP, LONGEST_ANSWER = 384, 128, 30  # In tokens.
TRAINING_FILE = "train-v1.1"
CPU = {
    "encoder": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "steps": 200,
    "batch_size": 16,
    "learning_rates": [3e-3, 1e-2, 3e-2],
}
PAPER = {"encoder": "google-bert/bert-base-uncased", "steps": 9000, "learning_rates": [3e-5]}


def words(text: str) -> list[str]:
    """What SQuAD's metrics compare: lower case, with no punctuation and no articles."""
    text = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def f1(guess: str, answer: str) -> float:
    guessed, right = Counter(words(guess)), Counter(words(answer))
    return 2 * (guessed & right).total() / max(guessed.total() + right.total(), 1)


def is_hard(question: str, context: str, answer_start: int) -> bool:
    asked = set(words(question))
    sentences = re.finditer(r".+?(?:[.!?]\s+(?=[A-Z])|$)", context, re.DOTALL)
    likeliest = max(sentences, key=lambda sentence: len(asked.intersection(words(sentence[0]))))
    return not likeliest.start() <= answer_start < likeliest.end()


def read(folder: Path) -> pd.DataFrame:
    rows = []
    for path in sorted(folder.glob("*.json")):
        for article in json.loads(path.read_bytes())["data"]:
            for paragraph in article["paragraphs"]:
                for qa in paragraph["qas"]:
                    if not qa["answers"]:
                        raise ValueError(f"{path}: {qa['question']!r} has no answer, as in SQuAD 2")
                    asked = qa["question"], paragraph["context"], qa["answers"][0]["answer_start"]
                    answers = [answer["text"] for answer in qa["answers"]]
                    rows.append((path.stem, article["title"], *asked, answers, is_hard(*asked)))
    if not rows:
        raise FileNotFoundError(f"{folder} has no .json file with questions")
    columns = ["file", "article", "question", "context", "start", "answers", "hard"]
    return pd.DataFrame(rows, columns=columns)


class SpanHead(nn.Module):
    """Logits (batch, WINDOW, 2) of the answer's first and last token: positions are the classes."""

    def __init__(self, width: int, hidden: int = 64) -> None:
        super().__init__()
        self.tokens = nn.Sequential(nn.Linear(width, hidden), nn.ReLU())
        self.neighbours = nn.Conv1d(hidden, 2, 7, padding="same")

    def forward(self, states: Tensor, allowed: Tensor) -> Tensor:
        hidden = self.tokens(states) * allowed[..., None]
        logits = self.neighbours(hidden.mT).mT.masked_fill(~allowed[..., None], -math.inf)
        # Validation needs the same number of classes in every batch.
        return F.pad(logits, (0, 0, 0, WINDOW - logits.shape[1]), value=-math.inf)


class Reader(nn.Module):
    def __init__(self, encoder: nn.Module, head: SpanHead) -> None:
        super().__init__()
        self.encoder, self.head = copy.deepcopy(encoder), head

    def forward(self, allowed: Tensor, **tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encoder(**tokens).last_hidden_state, allowed)
        return logits


class Windows:
    """Each question with overlapping stretches of its context. Token 0 stands for "not here"."""

    def __init__(self, questions: pd.DataFrame, setting: Setting) -> None:
        self.questions = questions
        self.tokenizer = AutoTokenizer.from_pretrained(setting.encoder)
        self.encoder = AutoModel.from_pretrained(setting.encoder)
        self.tokens = self.tokenizer(
            list(questions["question"]),
            list(questions["context"]),
            truncation="only_second",
            max_length=WINDOW,
            stride=OVERLAP,
            return_overflowing_tokens=True,
        )
        self.question = torch.tensor(self.tokens["overflow_to_sample_mapping"])
        self.allowed, spans = [], []
        for row, asked in enumerate(questions.iloc[self.question].itertuples()):
            in_context = [sentence == 1 for sentence in self.tokens.sequence_ids(row)]
            self.allowed.append(torch.tensor([True, *in_context[1:]]))
            ends = asked.start, asked.start + len(asked.answers[0].rstrip()) - 1
            span = [self.tokens.char_to_token(row, end, sequence_index=1) for end in ends]
            spans.append([0, 0] if None in span else span)
        self.spans = torch.tensor(spans)
        self.states = (
            None
            if setting.paper
            else frozen_states(self.encoder, self.tokenizer, self.tokens, setting)
        )

    def of(self, questions: Tensor) -> Tensor:
        return torch.where(torch.isin(self.question, questions))[0]

    def batch(self, rows: Tensor) -> robustops.Batch:
        def stack(tensors: list[Tensor]) -> Tensor:
            return pad_sequence([tensors[row] for row in rows.tolist()], batch_first=True)

        if self.states is None:
            inputs = pad(self.tokenizer, self.tokens, rows)
        else:
            inputs = {"states": stack(self.states)}
        return robustops.Batch({**inputs, "allowed": stack(self.allowed)}, self.spans[rows])

    def models(self, with_twin: bool) -> list[nn.Module]:
        head = SpanHead(self.encoder.config.hidden_size)
        # Only the head is drawn afresh: a twin of the encoder would lose its pretraining.
        heads = [head, robustops.self_ensemble_twin(head)] if with_twin else [head]
        return [Reader(self.encoder, each) if self.states is None else each for each in heads]

    def answers(self, rows: Tensor, logits: Tensor) -> dict[int, str]:
        """For each question, the span of its windows that beats "not here" by the most."""
        legal = torch.ones(WINDOW - 1, WINDOW - 1, dtype=torch.bool).triu().tril(LONGEST_ANSWER - 1)
        candidates = defaultdict(list)
        for row, window in zip(rows.tolist(), logits, strict=True):
            starts, ends = (window[1:] - window[0]).T
            scores = torch.where(legal, starts[:, None] + ends, -math.inf)
            first, last = divmod(int(scores.argmax()), WINDOW - 1)
            begin = self.tokens.token_to_chars(row, first + 1).start
            end = self.tokens.token_to_chars(row, last + 1).end
            number = int(self.question[row])
            text = self.questions["context"][number][begin:end]
            candidates[number].append((float(scores[first, last]), text))
        return {number: max(spans)[1] for number, spans in candidates.items()}


def splits(questions: pd.DataFrame, seed: int, paper: bool) -> list[Fold]:
    if not paper:
        return list(folds(questions["article"], seed))
    known = torch.tensor((questions["file"] == TRAINING_FILE).to_numpy())
    if known.all() or not known.any():
        raise FileNotFoundError(f"--paper needs {TRAINING_FILE}.json and another file to test on")
    (rows,), (test,) = torch.where(known), torch.where(~known)
    train, validation, _ = next(folds(questions["article"].iloc[rows], seed, (4, 1, 0)))
    return [(rows[train], rows[validation], test)]


def figures(questions: pd.DataFrame, guesses: dict[int, str]) -> dict[str, dict[str, float]]:
    """For each tested file, the metrics, each against a question's most favourable answer."""
    tested = questions.loc[list(guesses)]
    pairs = list(zip(guesses.values(), tested["answers"], strict=True))
    scores = pd.DataFrame(index=tested.index)
    scores["Exact match"] = [words(guess) in map(words, answers) for guess, answers in pairs]
    scores["F1"] = [max(f1(guess, answer) for answer in answers) for guess, answers in pairs]
    scores["F1, hard questions"] = scores["F1"].where(tested["hard"])
    return dict(scores.groupby(tested["file"]).mean().to_dict("index"))


def compare(windows: Windows, study: Study, seed: int) -> Table:
    methods = [
        Method("ERM", lambda: windows.models(with_twin=False), robustops.CrossEntropyLoss()),
        Method("GGD_se", lambda: windows.models(with_twin=True), robustops.GGDLoss()),
    ]
    table, rates = {}, study.setting.learning_rates
    for method in methods:
        guesses = {}
        for fold in splits(windows.questions, seed, study.setting.paper):
            train, validation, test = map(windows.of, fold)
            model = study.tune(method, seed, train, validation, learning_rate=rates)
            guesses.update(windows.answers(test, study.predict(model, test)))
        for file, row in figures(windows.questions, guesses).items():
            table[f"{method.name} on {file}"] = row
    return table


def main() -> None:
    setting = read_setting(setting_options(__doc__, CPU), lambda _: PAPER)
    windows = Windows(read(setting.data), setting)
    study = Study(setting, windows.batch)
    report("Test figures, %", [compare(windows, study, seed) for seed in setting.seeds])


if __name__ == "__main__":
    main()
