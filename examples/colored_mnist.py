"""Group DRO needs regularisation once a network can fit its training set (arXiv 1911.08731).

DATA holds MNIST/raw (LeCun, Cortes and Burges), as torchvision's MNIST(DATA, download=True) leaves
it. The task is 0-4 against 5-9, and the colour gives the label away in 98% of the training rows.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from common import Experiment, Split, Table, command_line, read_idx, report, user_path
from matplotlib.figure import Figure
from torch import nn

import robustops
from robustops.datasets import color_by_label
from robustops.diagnostics import GroupGap, group_gap

GROUP_NAMES = ("0-4 red", "0-4 green", "5-9 red", "5-9 green")
# The L2 strengths to try, and whether to keep the best checkpoint on validation.
REGIMES = {
    "weak L2": ((1e-5,), False),
    "strong L2": ((1e-3, 3e-3, 1e-2, 3e-2), False),
    "early stopping": ((1e-5,), True),
}


def load(folder: Path, seed: int) -> list[Split]:
    """A sixth of MNIST to train on. As in Waterbirds, colour says nothing in the other two sets."""
    generator = torch.Generator().manual_seed(seed)

    def colored(images: torch.Tensor, digits: torch.Tensor, agreement: float) -> Split:
        labels, small = (digits >= 5).long(), F.avg_pool2d(images, 2)
        inputs, groups = color_by_label(small, labels, agreement, generator=generator)
        return inputs, labels, groups

    images, digits = read_idx(folder / "MNIST/raw", "train")
    train, rest = torch.randperm(len(digits), generator=generator).chunk(6)[:2]
    validation = rest[: len(rest) // 5]
    return [
        colored(images[train], digits[train], 0.98),
        colored(images[validation], digits[validation], 0.5),
        colored(*read_idx(folder / "MNIST/raw", "t10k"), 0.5),
    ]


def compare(folder: Path, seed: int, **budget: Any) -> dict[str, GroupGap]:
    train, validation, test = load(folder, seed)
    experiment = Experiment(train, validation, seed, hidden=128, **budget)

    def fit(robust: bool, **options: Any) -> nn.Module:
        dro = robustops.GroupDROLoss(4, absent="baseline")  # As in docs/results.md.
        criterion = dro if robust else robustops.CrossEntropyLoss()
        return experiment.fit(criterion, learning_rate=0.005, balanced=robust, **options)

    gaps = {}
    for method, robust in (("ERM", False), ("Group DRO", True)):
        for regime, (strengths, early_stopping) in REGIMES.items():
            name, run = f"{method}, {regime}", partial(fit, robust, early_stopping=early_stopping)
            model = experiment.tune(name, run, l2=strengths)
            gaps[name] = group_gap(model, train, test, group_names=GROUP_NAMES)
    return gaps


def figures(gaps: dict[str, GroupGap]) -> Table:
    return {
        name: {
            "Worst group, training": gap.train.accuracy.min().item(),
            "Worst group, test": gap.test.accuracy.min().item(),
            "Mean of groups, test": gap.test.accuracy.mean().item(),
            "Largest gap": -gap.accuracy_gap.min().item(),
        }
        for name, gap in gaps.items()
    }


def plot(gaps: dict[str, GroupGap], path: Path) -> None:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    grid = figure.subplots(2, len(REGIMES), sharex=True, sharey=True)
    for (name, gap), ax in zip(gaps.items(), grid.flat, strict=True):
        gap.plot(ax).set_title(name)
        ax.label_outer()
        ax.get_legend().set_visible(ax is grid[0, -1])
    figure.savefig(path)


def main() -> None:
    parser = command_line(__doc__, steps=3000)
    parser.add_argument(
        "--plot", type=user_path, help="save the first seed's group gaps to this image"
    )
    args = parser.parse_args()
    runs = [compare(args.data, seed, steps=args.steps, device=args.device) for seed in args.seeds]
    report("Accuracy, %", [figures(gaps) for gaps in runs])
    if args.plot:
        plot(runs[0], args.plot)


if __name__ == "__main__":
    main()
