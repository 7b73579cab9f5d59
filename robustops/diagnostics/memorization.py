"""The random-label test."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from robustops.diagnostics.data import Data, as_data, as_dataset, targets_of, with_targets
from robustops.diagnostics.display import axes, progress_bar, table, train_and_test
from robustops.diagnostics.runs import Train, borrowed, fit_copy
from robustops.diagnostics.scores import Score, accuracy, measure
from robustops.diagnostics.seeds import make_generator

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw both scores against the share of labels redrawn."""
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
    score: Score | None = None,
    seed: int = 0,
    progress: bool = True,
) -> RandomLabels:
    """Train a copy of `model` for each share of the training labels redrawn at random.

    New labels are uniform over the classes in the training data, so some are right by chance.
    Rows labelled `ignore_index` are left alone, and out of the default `score`, accuracy.
    A larger share extends a smaller one's rows. A model that fits all-random labels can memorise
    its data: its size does not explain why it generalises.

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
    score = score or partial(accuracy, ignore_index=ignore_index)
    dataset, test_data = as_dataset(train_data), as_data(test_data)
    with borrowed(model, seed):
        targets = targets_of(dataset)
        if targets.is_floating_point():
            raise TypeError(f"random_labels needs class indices as targets, not {targets.dtype}")
        labelled = targets.long() != ignore_index
        labels = targets[labelled]
        classes = labels.unique()
        generator = make_generator(seed, "labels")
        drawn = classes[torch.randint(len(classes), labels.shape, generator=generator)]
        ranks = torch.randperm(len(labels), generator=generator).to(labels.device)
        for share in progress_bar("random labels", progress, result.shares):
            mixed = torch.where(ranks < round(share * len(labels)), drawn, labels)
            noisy = with_targets(dataset, targets.masked_scatter(labelled, mixed))
            trained = fit_copy(model, train, noisy, seed)
            result.train.append(measure(score, trained, noisy, seed))
            result.test.append(measure(score, trained, test_data, seed))
    return result
