"""The cost in bits of sending the labels with a model's help."""

import itertools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
lazy from matplotlib.axes import Axes

from robustops.data.batches import Unpack
from robustops.diagnostics.helpers.data import Data, as_dataset, select
from robustops.diagnostics.helpers.display import axes, progress_bar, table
from robustops.diagnostics.helpers.runs import Train, borrowed, fit_copy
from robustops.diagnostics.helpers.scores import Evaluator
from robustops.diagnostics.helpers.seeds import make_generator
from robustops.evaluation.scoring import RowLoss, plain_loss

_FIRST_BLOCK = 64


@dataclass(frozen=True, repr=False)
class DescriptionLength:
    """Block k ends at sample `ends[k]`, and its `block_labels[k]` labels cost `block_bits[k]`."""

    ends: list[int]
    block_labels: list[int]
    block_bits: list[float]
    num_classes: int

    @property
    def bits(self) -> float:
        """The length of the whole code."""
        return sum(self.block_bits)

    @property
    def uniform_bits(self) -> float:
        """The cost of the labels without a model: log2 C each."""
        return sum(self.block_labels) * math.log2(self.num_classes)

    def _rates(self) -> list[float]:
        blocks = zip(self.block_bits, self.block_labels, strict=True)
        return [bits / labels for bits, labels in blocks]

    def __repr__(self) -> str:
        rows = zip(self.ends, self.block_bits, self._rates(), strict=True)
        return table(
            f"Description length: {self.bits:,.0f} bits, against {self.uniform_bits:,.0f} uncoded",
            ("block ends at", "bits", "bits per label"),
            ((str(end), f"{bits:,.0f}", f"{rate:.3f}") for end, bits, rate in rows),
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each block's cost per label, on `ax` or a new figure."""
        ax = axes(ax, "Description length", "samples sent", "bits per label")
        edges = [self.ends[0] / 2, *self.ends]  # A log axis has no 0.
        ax.stairs(self._rates(), edges, baseline=None, lw=2, label=f"coded: {self.bits:,.0f} bits")
        uncoded = f"uncoded: {self.uniform_bits:,.0f} bits"
        ax.axhline(math.log2(self.num_classes), color="grey", linestyle="--", label=uncoded)
        ax.set(xscale="log", ylim=(0, None))
        ax.legend(loc="center right")
        return ax


def description_length(
    model: nn.Module,
    train: Train,
    data: Data,
    *,
    boundaries: Iterable[int] | None = None,
    loss: RowLoss | None = None,
    unpack: Unpack | None = None,
    ignore_index: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> DescriptionLength:
    """Measure the prequential code length of the labels, given the inputs.

    The samples are shuffled and cut into blocks. The first costs log2 C bits a label. Each later
    one costs the sum of -log2 p(y | x) under a copy of `model` trained on all the samples before
    it. The total bounds the labels' Kolmogorov complexity, up to the length of the program.

    Args:
        model: holds the initial weights. Only copies of it are trained.
        train: `train(model, data)` builds its own optimiser and trains the model that it is given.
        data: a dataset of `(input, target[, group])`, or a tuple of such columns.
        boundaries: where the blocks end; by default 64, 128, 256 and so on.
        loss: as in `evaluate`. It must be -log p; under `"sigmoid"` each label is coded on its own.
        unpack, ignore_index: as in `evaluate`.
        seed: decides every random draw.
        progress: whether to show a bar.

    Returns:
        The `bits` of the whole code and of each block.

    >>> def train(model, data):
    ...     torch.nn.init.zeros_(model.weight)
    >>> model, data = torch.nn.Linear(3, 4, bias=False), (torch.ones(200, 3), [0, 1, 2, 3] * 50)
    >>> round(description_length(model, train, data).bits)
    400

    Blier and Ollivier, "The Description Length of Deep Learning Models", 2018, arXiv 1802.07044.
    """
    dataset = as_dataset(data)
    size = len(dataset)
    if boundaries is None:
        first = max(1, min(_FIRST_BLOCK, size // 2))
        boundaries = [first << power for power in range(((size - 1) // first).bit_length())]
    cuts = [operator.index(boundary) for boundary in boundaries]
    ends = cuts if cuts[-1:] == [size] else [*cuts, size]
    if len(ends) < 2 or any(low >= high for low, high in itertools.pairwise([0, *ends])):
        raise ValueError(f"boundaries must rise, from above 0 to the {size} samples, not {cuts}")
    # Sorted data would leave each block with classes that the model has never seen.
    order = torch.randperm(size, generator=make_generator(seed, "order"))
    measure = Evaluator(loss, ignore_index, unpack)
    with borrowed(model, seed):
        # This only counts labels, and an untrained model's logits may look like probabilities.
        count = Evaluator("softmax" if loss is None else loss, ignore_index, unpack)
        opening = count(model, select(dataset, order[: ends[0]]))
        if plain_loss(loss) in ("sigmoid", "vqa") and not opening.num_labels:
            raise ValueError(
                f'{loss!r} gives no code for these targets; "sigmoid" needs a 0 or 1 for each logit'
            )
        num_classes = 2 if opening.num_labels else len(opening.class_counts)
        if num_classes < 2:
            raise ValueError("description_length codes class labels, and this task has no classes")
        labels, bits = [opening.count], [opening.count * math.log2(num_classes)]
        blocks = list(itertools.pairwise(ends))
        for sent, end in progress_bar("description length", progress, blocks):
            trained = fit_copy(model, train, select(dataset, order[:sent]), seed)
            block = measure(trained, select(dataset, order[sent:end]))
            labels.append(block.count)
            bits.append(block.count * block.loss / math.log(2))
    return DescriptionLength(ends, labels, bits, num_classes)
