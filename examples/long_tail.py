"""Logit adjustment, the margin losses and the post-hoc corrections, on long-tailed classes.

--dataset r52       Reuters R52 (Lewis; Cardoso-Cachopo), a linear model on TF-IDF.
                    DATA holds r52-train-all-terms.txt and r52-test-all-terms.txt.
--dataset fashion   Fashion-MNIST (Xiao, Rasul and Vollgraf) at imbalance 100, an MLP.
                    DATA holds its four idx files, gzipped or not.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from common import (
    Experiment,
    Split,
    Table,
    command_line,
    errors_by_frequency,
    hold_out,
    read_idx,
    report,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor, nn

import robustops
from robustops import PairwiseMarginLoss
from robustops.datasets import long_tail_indices


def load_r52(folder: Path, seed: int) -> list[Split]:
    def read(split: str) -> tuple[list[str], list[str]]:
        lines = (folder / f"r52-{split}-all-terms.txt").read_text(encoding="utf-8").splitlines()
        fields = [line.partition("\t") for line in lines]
        return [topic for topic, _, _ in fields], [text for _, _, text in fields]

    (topics, texts), (test_topics, test_texts) = read("train"), read("test")
    classes = robustops.make_groups(topic=topics)
    held = hold_out(classes.ids, seed)
    words = TfidfVectorizer(max_features=4000, stop_words="english", sublinear_tf=True)
    words.fit(text for text, is_held in zip(texts, held, strict=True) if not is_held)
    inputs, test_inputs = (
        torch.from_numpy(words.transform(each).astype("float32").toarray())
        for each in (texts, test_texts)
    )
    known = [(inputs[rows], classes.ids[rows]) for rows in (~held, held)]
    return [*known, (test_inputs, classes.encode(topic=test_topics))]


def load_fashion(folder: Path, seed: int) -> list[Split]:
    images, labels = read_idx(folder, "train")
    # Validation comes out of the long tail, since a user has no spare rows of the rare classes.
    kept = long_tail_indices(labels, imbalance=100)
    held = hold_out(labels[kept], seed)
    known = [(images[rows], labels[rows]) for rows in (kept[~held], kept[held])]
    return [*known, read_idx(folder, "t10k")]


# The loader, the hidden width, the learning rate and the L2 strengths to try.
DATASETS = {
    "r52": (load_r52, 0, 0.1, (1e-6, 1e-5, 1e-4)),
    "fashion": (load_fashion, 128, 0.003, (1e-4, 1e-3, 1e-2)),
}


class CosineLinear(nn.Linear):
    """The classifier that LDAM's margins are made for."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(F.normalize(input), F.normalize(self.weight))


def compare(dataset: str, folder: Path, seed: int, **budget: Any) -> Table:
    load, hidden, learning_rate, strengths = DATASETS[dataset]
    train, validation, test = load(folder, seed)
    experiment = Experiment(train, validation, seed, hidden=hidden, **budget)
    fit, counts = partial(experiment.fit, learning_rate=learning_rate), train[1].bincount()
    erm = cache(partial(fit, robustops.CrossEntropyLoss()))

    def post_hoc(adjust: Callable[..., Tensor], l2: float, **search: Any) -> nn.Module:
        model = erm(l2=l2)
        weight = model.get_parameter(f"{len(model) - 1}.weight")
        classes = weight if adjust is robustops.normalize_logits else counts
        inputs, labels = (each.to(weight.device) for each in validation)
        tau = robustops.choose_tau(model(inputs), labels, classes, adjust=adjust, **search).tau
        return robustops.AdjustedModel(model, classes, tau, adjust=adjust)

    methods: dict[str, Callable[..., nn.Module]] = {
        "ERM": erm,
        "Weight normalisation, tuned tau": partial(post_hoc, robustops.normalize_logits),
        "Post-hoc adjustment, tau 1": partial(post_hoc, robustops.adjust_logits, taus=[1]),
        "Post-hoc adjustment, tuned tau": partial(post_hoc, robustops.adjust_logits),
        "Logit-adjusted loss": partial(fit, robustops.LogitAdjustedLoss(counts)),
        "Balanced loss": partial(fit, PairwiseMarginLoss.balanced(counts)),
        "Adaptive margin": partial(fit, PairwiseMarginLoss.adaptive(counts)),
        "LDAM": partial(fit, PairwiseMarginLoss.ldam(counts), head=CosineLinear),
        "Equalised margin": partial(fit, PairwiseMarginLoss.equalized(counts)),
        "Combined margin": partial(fit, PairwiseMarginLoss.combined(counts)),
    }
    table = {}
    for name, method in methods.items():
        result = robustops.evaluate(experiment.tune(name, method, l2=strengths), [test])
        table[name] = errors_by_frequency(result, counts)
    return table


def main() -> None:
    parser = command_line(__doc__, steps=1500)
    parser.add_argument("--dataset", choices=DATASETS, required=True)
    args = parser.parse_args()
    run = partial(compare, args.dataset, args.data, steps=args.steps, device=args.device)
    report("Test figures, %; errors by thirds of the classes", [run(seed) for seed in args.seeds])


if __name__ == "__main__":
    main()
