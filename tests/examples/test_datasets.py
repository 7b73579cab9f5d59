import numpy as np
import pandas as pd
import pytest
import torch

from robustops.datasets import biased_mnist, color_by_label, long_tail_indices


@pytest.mark.parametrize(
    ("classes", "each", "imbalance", "total"),
    [(10, 5000, 100, 12406), (100, 500, 100, 10847), (10, 5000, 10, 20431), (3, 7, 1, 21)],
)
def test_the_sizes_of_long_tailed_cifar(classes, each, imbalance, total):
    labels = torch.randperm(classes * each) % classes
    kept = long_tail_indices(labels, imbalance)
    counts = labels[kept].bincount()
    assert (len(kept), counts[0], counts[-1]) == (total, each, each / imbalance)
    assert (kept.diff() > 0).all()


@pytest.mark.parametrize(
    "convert",
    [
        lambda labels: np.array(labels[::-1], np.uint8)[::-1],
        lambda labels: pd.Series(labels, range(len(labels), 0, -1), "Int64"),
        lambda labels: pd.Series(labels, dtype="category"),
        lambda labels: torch.tensor(labels, dtype=torch.float16),
    ],
)
def test_labels_as_users_hold_them(convert):
    assert long_tail_indices(convert([1, 0, 1, 0]), 2).tolist() == [0, 1, 3]
    assert color_by_label(np.ones((2, 1, 1)), convert([1, 0]), 0)[1].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("labels", "imbalance", "cause"),
    [
        ([0, 1], 0.01, "at least 1"),
        ([0, 1], float("nan"), "at least 1"),
        ([0, 1], 2, "empties a class"),
        ([0, 0, 0, 0, 1], 2, "class 1 has 1 rows"),
        ([], 1, "two or more"),
        ([0, 2], 1, "none missing"),
        ([-1, 1], 1, "from 0"),
        ([0, 0.5], 1, "whole numbers"),
        (["a", "b"], 1, "whole numbers"),
        ([0, None], 1, "whole numbers"),
        ([[0, 1]], 1, "shape"),
    ],
)
def test_long_tail_refuses(labels, imbalance, cause):
    with pytest.raises(ValueError, match=cause):
        long_tail_indices(labels, imbalance)


def test_colors():
    grey, labels = torch.randint(1, 256, (4000, 2, 3), dtype=torch.uint8), torch.arange(4000) % 2
    (images, groups), (_, again) = (
        color_by_label(grey, labels, 0.9, generator=torch.Generator().manual_seed(0))
        for _ in range(2)
    )
    rows, color = torch.arange(4000), groups % 2
    assert images.dtype == torch.uint8
    assert images[rows, color].equal(grey)
    assert not images[rows, 1 - color].any()
    assert (groups // 2).equal(labels)
    assert (color == labels).float().mean() == pytest.approx(0.9, abs=0.015)
    assert groups.equal(again)


@pytest.mark.parametrize(
    ("shape", "labels", "agreement", "cause"),
    [
        ((2, 3, 4, 4), [0, 1], 0.9, "images must be"),
        ((1, 4, 4), [0, 1], 0.9, "images must be"),
        ((2, 4, 4), [0, 2], 0.9, "from 0 to 1"),
        ((2, 4, 4), [0, 1], 90, "between 0 and 1"),
    ],
)
def test_coloring_refuses(shape, labels, agreement, cause):
    with pytest.raises(ValueError, match=cause):
        color_by_label(torch.ones(shape), labels, agreement)


def test_biased_mnist_is_white_on_the_groups_color():
    grey, labels = torch.rand(200, 3, 4).sub(0.5).relu(), torch.arange(200) % 10
    images, groups = biased_mnist(grey, labels, 0.1)
    pixels = images.permute(0, 2, 3, 1)
    assert (images.dtype, images.shape) == (torch.uint8, (200, 3, 3, 4))
    assert (pixels[grey > 0] == 255).all()
    assert (groups // 10).equal(labels)
    colors = (groups % 10)[:, None, None].expand_as(grey)
    pairs = torch.column_stack([colors[grey == 0], pixels[grey == 0]]).unique(dim=0)
    assert pairs[:, 0].tolist() == list(range(10))
    assert len(pairs[:, 1:].unique(dim=0)) == 10
    assert pairs[[0, 3, 9], 1:].tolist() == [[255, 0, 0], [225, 225, 0], [128, 128, 128]]


@pytest.mark.parametrize(
    ("agreement", "own"), [(0, 0), (0.1, 10), (0.29, 29), (0.955, 95), (1, 100)]
)
def test_biased_mnist_has_exact_shares(agreement, own):
    _, groups = biased_mnist(torch.zeros(1000, 1, 1), torch.arange(1000) % 10, agreement)
    counts = groups.bincount(minlength=100).view(10, 10)
    others = counts[~torch.eye(10, dtype=torch.bool)]
    assert (counts.diag() == own).all()
    assert others.max() - others.min() <= 1


def test_biased_mnist_follows_its_generator_for_any_input_type():
    grey, labels = torch.randint(3, (50, 2, 2)), torch.arange(50) % 5

    def build(images, labels, seed):
        return biased_mnist(images, labels, 0.5, generator=torch.Generator().manual_seed(seed))[0]

    expected = build(grey, labels, 0)
    for images in (grey.tolist(), grey.numpy().astype(np.uint8), grey[:, None] / 2, grey > 0):
        assert build(images, pd.Series(labels.tolist()), 0).equal(expected)
    assert not build(grey, labels, 1).equal(expected)


@pytest.mark.parametrize(
    ("pixel", "label", "cause"),
    [(-0.42, 0, "normalise"), (float("nan"), 0, "0 in the background"), (0, 10, "from 0 to 9")],
)
def test_biased_mnist_refuses(pixel, label, cause):
    with pytest.raises(ValueError, match=cause):
        biased_mnist([[[pixel]]], [label], 0.9)
