"""GGD for visual question answering, with a prior, a question-only model and soft scores.

DATA holds the annotations of VQA-CP v2 (Agrawal et al.), whose answer priors change between
training and test, or of VQA v2 (Goyal et al.), and the bottom-up features (Anderson et al.):

  vqacp_v2_{train,test}_{questions,annotations}.json
  or v2_OpenEnded_mscoco_{train,val}2014_questions.json, v2_mscoco_{train,val}2014_annotations.json
  trainval_resnet101_faster_rcnn_genome_36.tsv, which takes 18 GB of memory

Nothing is tuned and the last checkpoint is kept, since held-out training images share the training
prior and would choose the most biased model. They give the in-distribution column.

  by default   a small attention model
  --paper      the widths, batch size and 25 epochs of the GGE authors' code, without GloVe
"""

import base64
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import Table, report
from settings import Setting, read_setting, setting_options
from text import Method, Study, folds
from torch import Tensor, nn

import robustops

FILES = {
    "vqacp": ("vqacp_v2_{}_questions.json", "vqacp_v2_{}_annotations.json", ("train", "test")),
    "vqa": (
        "v2_OpenEnded_mscoco_{}2014_questions.json",
        "v2_mscoco_{}2014_annotations.json",
        ("train", "val"),
    ),
}
FEATURES = "trainval_resnet101_faster_rcnn_genome_36.tsv"
MAX_WORDS, LEAST_ANSWER_COUNT = 14, 9
CPU = {"steps": 2000, "batch_size": 128, "learning_rate": 2e-3, "width": 128}
PAPER = {"steps": 17_000, "batch_size": 512, "learning_rate": 1e-3, "width": 1024}


def read_questions(folder: Path, dataset: str) -> pd.DataFrame:
    def records(name: str, key: str) -> list[dict[str, Any]]:
        content = json.loads((folder / name).read_bytes())
        # VQA-CP's files are bare lists.
        return list(content[key] if dataset == "vqa" else content)

    questions, annotations, splits = FILES[dataset]
    rows = []
    for split in splits:
        texts = {
            each["question_id"]: each["question"]
            for each in records(questions.format(split), "questions")
        }
        rows += [
            {
                "known": split == "train",
                "image": each["image_id"],
                "words": re.findall(r"\w+", texts[each["question_id"]].lower())[:MAX_WORDS],
                "type": each["question_type"],
                "commonest": each["multiple_choice_answer"],
                "answers": [answer["answer"] for answer in each["answers"]],
            }
            for each in records(annotations.format(split), "annotations")
        ]
    return pd.DataFrame(rows)


def read_regions(path: Path, images: set[int]) -> dict[int, Tensor]:
    """Each image's (regions, features). A line is id, width, height, regions, boxes, features."""
    regions = {}
    with path.open("rb") as lines:
        for line in lines:
            image, _, _, count, _, features = line.split(b"\t")
            if int(image) in images:
                values = np.frombuffer(base64.b64decode(features), np.float32)
                regions[int(image)] = torch.tensor(values).half().view(int(count), -1)
    if missing := images - regions.keys():
        raise ValueError(f"{path} lacks {len(missing)} of the images, such as {min(missing)}")
    return regions


class Questions:
    """The rows as tensors. The words, the answers and the prior come from the training rows."""

    def __init__(self, rows: pd.DataFrame, regions: dict[int, Tensor], train: Tensor) -> None:
        seen = rows.iloc[train]
        counts = seen["commonest"].value_counts()
        self.vocabulary = pd.Index(seen["words"].explode().unique())
        self.answers = counts.index[counts >= LEAST_ANSWER_COUNT]
        # Id 0 is for a word or an answer that is not listed, and pads a question at its front.
        padded = [[""] * (MAX_WORDS - len(words)) + words for words in rows["words"]]
        self.words = self.ids(self.vocabulary, padded)
        self.votes = self.ids(self.answers, list(rows["answers"]))
        self.regions = [regions[image] for image in rows["image"]]

        self.types = torch.tensor(pd.factorize(rows["type"])[0])
        self.priors = torch.zeros(rows["type"].nunique(), len(self.answers))
        for kind in self.types[train].unique():
            self.priors[kind] = self.scores(train[self.types[train] == kind]).mean(0)

    @staticmethod
    def ids(listed: pd.Index, rows: list[list[str]]) -> Tensor:
        found = listed.get_indexer([text for row in rows for text in row])
        return torch.tensor(found + 1).view(len(rows), -1)

    def scores(self, rows: Tensor) -> Tensor:
        """VQA's accuracy for each answer: 0.3 for each of the ten people who gave it, up to 1."""
        votes = self.votes[rows]
        scores = torch.zeros(len(rows), len(self.answers) + 1)
        return scores.scatter_add_(1, votes, torch.full(votes.shape, 0.3))[:, 1:].clamp(max=1)

    def batch(self, rows: Tensor) -> robustops.Batch:
        words = self.words[rows]
        inputs = {"words": words, "regions": torch.stack([self.regions[n] for n in rows.tolist()])}
        prior = self.priors[self.types[rows]]
        return robustops.Batch(inputs, self.scores(rows), bias_inputs=[words], prior=prior)


def layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU())


class QuestionEncoder(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary + 1, min(width, 300), padding_idx=0)
        self.gru = nn.GRU(self.embedding.embedding_dim, width, batch_first=True)

    def forward(self, words: Tensor) -> Tensor:
        last_state: Tensor = self.gru(self.embedding(words))[1]
        return last_state[0]


class UpDown(nn.Module):
    """The question attends to the image's regions (Anderson et al., arXiv 1707.07998)."""

    def __init__(self, vocabulary: int, features: int, width: int, answers: int) -> None:
        super().__init__()
        self.question = QuestionEncoder(vocabulary, width)
        self.query, self.key = layer(width, width), layer(features, width)
        self.attention = nn.Linear(width, 1)
        self.asked, self.seen = layer(width, width), layer(features, width)
        self.classifier = nn.Sequential(
            layer(width, 2 * width), nn.Dropout(0.5), nn.Linear(2 * width, answers)
        )

    def forward(self, words: Tensor, regions: Tensor) -> Tensor:
        question, regions = self.question(words), regions.float()
        weights = self.attention(self.key(regions) * self.query(question)[:, None]).softmax(1)
        logits: Tensor = self.classifier(
            self.asked(question) * self.seen((weights * regions).sum(1))
        )
        return logits


def compare(rows: pd.DataFrame, regions: dict[int, Tensor], setting: Setting, seed: int) -> Table:
    # The training file's rows come first.
    train, held, _ = next(folds(rows["image"][rows["known"]], seed, (4, 1, 0)))
    tests = {"Test": torch.tensor(rows.index[~rows["known"]]), "In distribution": held}
    questions = Questions(rows, regions, train)
    words, answers, width = len(questions.vocabulary), len(questions.answers), setting.width

    def alone() -> list[nn.Module]:
        return [UpDown(words, questions.regions[0].shape[1], width, answers)]

    def with_question_only() -> list[nn.Module]:
        models, encoder = alone(), QuestionEncoder(words, width)
        return [*models, nn.Sequential(encoder, layer(width, width), nn.Linear(width, answers))]

    # With no biased model and no prior, GGDLoss is binary cross-entropy summed over the answers.
    supervised = robustops.GGDLoss(activation="sigmoid")
    curriculum = robustops.GGDLoss(setting.steps, start=0.5, activation="sigmoid")
    methods = [
        Method("ERM", alone, supervised),
        Method("GGD_gs", with_question_only, supervised),
        Method("GGD_cr", with_question_only, curriculum),
    ]
    study, table = Study(setting, questions.batch, loss="vqa"), {}
    for method in methods:
        model = study.fit(method, seed, train, setting.learning_rate)
        table[method.name] = {
            name: study.evaluate(model, test).accuracy for name, test in tests.items()
        }
    return table


def main() -> None:
    parser = setting_options(__doc__, CPU)
    parser.add_argument("--dataset", choices=FILES, default="vqacp")
    setting = read_setting(parser, lambda _: PAPER)
    rows = read_questions(setting.data, setting.dataset)
    regions = read_regions(setting.data / FEATURES, set(rows["image"]))
    report("VQA accuracy, %", [compare(rows, regions, setting, seed) for seed in setting.seeds])


if __name__ == "__main__":
    main()
