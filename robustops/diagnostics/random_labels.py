"""The random-label test."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
lazy from matplotlib.axes import Axes

from robustops.diagnostics.helpers.data import Data, as_data, as_dataset, targets_of, with_targets
from robustops.diagnostics.helpers.display import axes, progress_bar, table, train_and_test
from robustops.diagnostics.helpers.runs import Train, borrowed, fit_copy
from robustops.diagnostics.helpers.scores import Score, choose_score, measure
from robustops.diagnostics.helpers.seeds import make_generator
from robustops.evaluation.scoring import RowLoss, plain_loss


@dataclass(frozen=True, repr=False)
class RandomLabels:
    """For each share redrawn, the score on those `train` labels and on the true `test` labels."""

    shares: list[float]
    train: list[float]
    test: list[float]

    def __repr__(self) -> str:
        rows = zip(self.shares, self.train, self.test, strict=True)
        return table(
            "Random labels",
            ("redrawn", "train", "test"),
            ((f"{share:.1%}", f"{train:.4f}", f"{test:.4f}") for share, train, test in rows),
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw both scores against the share of labels redrawn, on `ax` or a new figure."""
        ax = axes(ax, "Random labels", "share of training labels redrawn", "score")
        train_and_test(ax, self.shares, self.train, self.test)
        return ax


def random_labels(
    model: nn.Module,
    train: Train,
    train_data: Data,
    test_data: Data,
    *,
    shares: Iterable[float] = (0.0, 0.25, 0.5, 0.75, 1.0),
    ignore_index: int = -100,
    loss: RowLoss | None = None,
    score: Score | None = None,
    seed: int = 0,
    progress: bool = True,
) -> RandomLabels:
    """Train a copy of `model` for each share of the training labels redrawn at random.

    New labels are uniform over the classes in the training data, so some are right by chance. With
    `"sigmoid"` each label is drawn on its own, and with `"squared"` the new targets are those of
    other samples. A model that fits all-random labels can memorise its data: its size does not
    explain why it generalises.

    Args:
        model: holds the initial weights. Only copies of it are trained.
        train: `train(model, data)` builds its own optimiser and trains the model that it is given.
        train_data: a dataset of `(input, target[, group])`, or a tuple of such columns.
        test_data: the same, or a loader.
        shares: numbers from 0 to 1. A larger share extends a smaller one's rows.
        ignore_index: rows with this label are left alone, and out of the default score.
        loss: the task, as in `evaluate`. The default score is its accuracy, or R squared for
            `"squared"`.
        score: `score(model, data)` judges a trained copy, in place of that default.
        seed: decides every random draw.
        progress: whether to show a bar.

    Returns:
        For each share, the scores on the redrawn labels and on the true test labels.

    >>> def train(model, data):
    ...     torch.nn.functional.cross_entropy(model(data[:][0]), data[:][1]).backward()
    ...     torch.optim.SGD(model.parameters(), 100.0).step()
    >>> data = torch.eye(8), torch.arange(8) % 2
    >>> random_labels(torch.nn.Linear(8, 2, bias=False), train, data, data, shares=[0, 1]).train
    [1.0, 1.0]

    Zhang et al., "Understanding Deep Learning Requires Rethinking Generalization", 2017,
    arXiv 1611.03530.
    """
    result = RandomLabels(sorted(map(float, shares)), [], [])
    if not result.shares or not all(0 <= share <= 1 for share in result.shares):
        raise ValueError(f"shares must be one or more numbers from 0 to 1, not {result.shares}")
    score = choose_score(score, None if score else loss, ignore_index)
    dataset, test_data = as_dataset(train_data), as_data(test_data)
    with borrowed(model, seed):
        targets = targets_of(dataset)
        generator = make_generator(seed, "labels")
        if plain_loss(loss) == "squared":
            labelled = torch.ones(len(targets), dtype=torch.bool, device=targets.device)
            labels, drawn = targets, targets[torch.randperm(len(targets), generator=generator)]
        else:
            labelled = targets.long() != ignore_index
            labels = targets[labelled]
            classes = _classes(labels, plain_loss(loss) == "sigmoid" or targets[0].numel() == 1)
            drawn = classes[torch.randint(len(classes), labels.shape, generator=generator)]
        ranks = torch.randperm(len(labels), generator=generator).to(labels.device)
        for share in progress_bar("random labels", progress, result.shares):
            is_redrawn = ranks < round(share * len(labels))
            mixed = torch.where(is_redrawn.view(-1, *[1] * (labels.ndim - 1)), drawn, labels)
            noisy = with_targets(dataset, targets.index_put((labelled,), mixed))
            trained = fit_copy(model, train, noisy, seed)
            result.train.append(measure(score, trained, noisy, seed))
            result.test.append(measure(score, trained, test_data, seed))
    return result


def _classes(labels: Tensor, may_be_binary: bool) -> Tensor:
    classes: Tensor = labels.unique()
    if labels.is_floating_point() and not (may_be_binary and set(classes.tolist()) <= {0, 1}):
        raise TypeError(
            f"random_labels needs class indices as targets, not {labels.dtype}; "
            'pass loss="sigmoid" for several labels of 0 and 1, or "squared" for a regression'
        )
    return classes
