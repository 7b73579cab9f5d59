"""Builders that turn an ordinary data set into one with rare classes or with a shortcut."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robustops.support.numbers import as_float_tensor

__all__ = ["biased_mnist", "color_by_label", "long_tail_indices"]

_BACKGROUNDS = (
    (255, 0, 0),
    (0, 255, 0),
    (0, 0, 255),
    (225, 225, 0),
    (225, 0, 225),
    (0, 255, 255),
    (255, 128, 0),
    (255, 0, 128),
    (128, 0, 255),
    (128, 128, 128),
)
# Keeps rounding from taking a row off a whole number.
_SLACK = 1e-6


def long_tail_indices(labels: Any, imbalance: float) -> Tensor:
    """The rows to keep, in order, so that class 0 has `imbalance` times as many as the last class.

    Of C classes, class k keeps its first floor(n_0 imbalance^(-k / (C - 1))) rows, where n_0 is
    all of class 0. Shuffle the data first for another draw. A class that has too few rows, or
    would keep none, is an error.

    Args:
        labels: `(N,)` class ids, from 0 with none missing.
        imbalance: the first class's rows over the last's, so at least 1.

    Returns:
        The int64 indices of the rows that are kept.

    >>> long_tail_indices([0, 1, 2] * 4, imbalance=4).tolist()
    [0, 1, 2, 3, 4, 6, 9]

    This is the profile of CIFAR-10-LT: Cui et al., "Class-Balanced Loss Based on Effective Number
    of Samples", 2019, arXiv 1901.05555.
    """
    ids = _class_ids(labels).cpu()
    if not imbalance >= 1:
        raise ValueError(f"imbalance is most rows over fewest, so at least 1; got {imbalance}")
    classes, counts = ids.unique(return_counts=True)
    if len(classes) < 2 or classes[0] != 0 or classes[-1] != len(classes) - 1:
        raise ValueError("labels must hold two or more classes, numbered from 0 with none missing")
    wanted = (counts[0] / imbalance ** (classes.double() / classes[-1]) + _SLACK).long()
    if wanted[-1] == 0:
        raise ValueError(f"imbalance {imbalance} empties a class: class 0 has {counts[0]} rows")
    if short := classes[counts < wanted].tolist():
        k = short[0]
        raise ValueError(f"class {k} has {counts[k]} rows, but this imbalance needs {wanted[k]}")
    by_class = ids.argsort(stable=True).split(counts.tolist())
    kept = [rows[:size] for rows, size in zip(by_class, wanted.tolist(), strict=True)]
    return torch.cat(kept).sort().values


def color_by_label(
    images: Any, labels: Any, agreement: float, *, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Colour grey images so that the colour equals the 0 or 1 label with probability `agreement`.

    Args:
        images: `(N, H, W)` or `(N, 1, H, W)`.
        labels: `(N,)`, each 0 or 1.
        agreement: from 0 to 1.
        generator: a CPU generator; by default the global one.

    Returns:
        `(N, 2, H, W)` images of the same type, each in the channel of its colour and zero in the
        other, and the `(N,)` groups 2 label + colour.

    >>> images, groups = color_by_label(torch.ones(2, 1, 1), [0, 1], agreement=1.0)
    >>> images.flatten(1).tolist(), groups.tolist()
    ([[1.0, 0.0], [0.0, 1.0]], [0, 3])

    After Colored MNIST, without its label noise: Arjovsky et al., "Invariant Risk Minimization",
    2019, arXiv 1907.02893.
    """
    grey, ids = _to_color(images, labels, agreement, colors=2)
    agrees = torch.rand(len(ids), generator=generator, device="cpu") < agreement
    color = torch.where(agrees.to(ids.device), ids, 1 - ids)
    return grey * F.one_hot(color, 2).to(grey)[:, :, None, None], 2 * ids + color


def biased_mnist(
    images: Any, labels: Any, agreement: float, *, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Paint digits white, on one of ten colours that gives the label away.

    Of a digit's n images, floor(agreement n) get that digit's colour, and the rest are spread
    evenly over the other nine.

    Args:
        images: `(N, H, W)` or `(N, 1, H, W)`, with 0 for the background.
        labels: `(N,)` digits.
        agreement: the papers' rho; 0.1 makes an unbiased set.
        generator: a CPU generator; by default the global one.

    Returns:
        `(N, 3, H, W)` uint8 images, and the `(N,)` groups 10 label + colour.

    >>> images, groups = biased_mnist([[[0.0, 0.3]]], [2], agreement=1.0)
    >>> images[0, :, 0].T.tolist(), groups.tolist()
    ([[0, 0, 255], [255, 255, 255]], [22])

    Bahng et al., "Learning De-biased Representations with Biased Representations", ICML 2020,
    arXiv 1910.02806.
    """
    grey, ids = _to_color(images, labels, agreement, colors=10)
    if not (grey >= 0).all():
        raise ValueError(
            "images must be 0 in the background and above it elsewhere; do not normalise"
        )
    digits = ids.cpu()
    color = digits.clone()
    for digit in range(10):
        (rows,) = torch.where(digits == digit)
        shuffled, others = (
            torch.randperm(size, generator=generator, device="cpu") for size in (len(rows), 9)
        )
        rest = rows[shuffled[int(agreement * len(rows) + _SLACK) :]]
        color[rest] = (digit + 1 + others.repeat(len(rest) // 9 + 1)[: len(rest)]) % 10
    backgrounds = grey.new_tensor(_BACKGROUNDS, dtype=torch.uint8)[color]
    return backgrounds[:, :, None, None].where(grey == 0, 255), 10 * ids + color.to(ids.device)


def _to_color(images: Any, labels: Any, agreement: float, colors: int) -> tuple[Tensor, Tensor]:
    """Checked `(N, 1, H, W)` images and `(N,)` labels."""
    grey = images if isinstance(images, Tensor) else torch.from_numpy(np.array(images))
    ids = _class_ids(labels)
    if grey.ndim == 3:
        grey = grey.unsqueeze(1)
    if grey.ndim != 4 or grey.shape[:2] != (len(ids), 1):
        raise ValueError(
            f"images must be (N, H, W) or (N, 1, H, W) for N = {len(ids)} labels, "
            f"got {tuple(np.shape(images))}"
        )
    if ((ids < 0) | (ids >= colors)).any():
        raise ValueError(f"labels must be from 0 to {colors - 1}")
    if not 0 <= agreement <= 1:
        raise ValueError(f"agreement must be between 0 and 1, got {agreement}")
    return grey, ids


def _class_ids(labels: Any) -> Tensor:
    try:
        values = labels if isinstance(labels, Tensor) else as_float_tensor(labels)
    except (TypeError, ValueError) as error:
        raise ValueError(f"labels must be whole numbers: {error}") from None
    if values.ndim != 1:
        raise ValueError(f"labels must have shape (N,), got {tuple(values.shape)}")
    if (values != values.long()).any():
        raise ValueError("labels must be whole numbers")
    return values.long()
