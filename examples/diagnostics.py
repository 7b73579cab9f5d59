"""Run every diagnostic on MNIST, print the results and save the plots.

    python examples/diagnostics.py DATA [--only TOOL ...] [--plots FOLDER]

DATA holds MNIST/raw, as torchvision.datasets.MNIST(DATA, download=True) leaves it.
"""

import argparse
import copy
import functools
import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from common import read_idx, user_path
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from robustops import SWAD, GroupDROLoss, diagnostics
from robustops.evaluation import evaluate
from robustops.training import Trainer

Split = tuple[Tensor, Tensor]

GROUP_NAMES = ["digits 0-3", "digits 4-6", "digits 7-8", "digit 9"]
GROUP_OF_DIGIT = torch.tensor([0, 0, 0, 0, 1, 1, 1, 2, 2, 3])
SHARE_KEPT = torch.tensor([0.3, 0.05, 0.01, 0.004])


def read_mnist(folder: Path, split: str) -> Split:
    images, labels = read_idx(folder / "MNIST/raw", split)
    return images.flatten(1), labels


def rows(split: Split, start: int, stop: int) -> Split:
    return split[0][start:stop], split[1][start:stop]


def mlp(*hidden: int) -> nn.Sequential:
    network = nn.Sequential()
    for number, sizes in enumerate(itertools.pairwise((784, *hidden, 10)), 1):
        network.add_module(f"linear{number}", nn.Linear(*sizes))
        network.add_module(f"relu{number}", nn.ReLU())
    return network[:-1]


def train(model: nn.Module, data: TensorDataset, steps: int = 1500, rate: float = 5e-3) -> None:
    """Adam on batches of 128, with a learning rate that falls to zero."""
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for batch in torch.randint(len(data), (steps, 128)):
        images, labels, *_ = data[batch]
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()


def show(result: Any) -> Figure:
    print(result)
    figure: Figure = result.plot().figure
    return figure


def side_by_side() -> tuple[Figure, Any]:
    return plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")


def grouped(split: Split, thinned: bool = False) -> TensorDataset:
    groups = GROUP_OF_DIGIT[split[1]]
    kept = torch.rand(len(groups)) < (SHARE_KEPT[groups] if thinned else 1)
    return TensorDataset(split[0][kept], split[1][kept], groups[kept])


def gap(training: Split, test: Split) -> Figure:
    model, seen = mlp(200, 200), grouped(training, thinned=True)
    train(model, seen)
    return show(diagnostics.group_gap(model, seen, grouped(test), group_names=GROUP_NAMES))


def history(training: Split, test: Split) -> Figure:
    model, seen = mlp(200, 200), grouped(rows(training, 0, 55_000), thinned=True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=1e-3, fused=True)
    criterion = GroupDROLoss(len(GROUP_NAMES), absent="baseline")  # As in the manual's figure.
    trainer = Trainer(
        model, optimizer, criterion, averager=SWAD(model), val_every=50, group_names=GROUP_NAMES
    )
    validation = DataLoader(grouped(rows(training, 55_000, 57_000)), 500)
    record = trainer.fit(DataLoader(seen, 128, shuffle=True), validation, steps=1500)
    print(record)
    return diagnostics.plot_history(record)


def flatness(training: Split, test: Split) -> Figure:
    model = mlp(200, 200)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    swad, iterates = SWAD(model), {}
    for step, batch in enumerate(torch.randint(55_000, (4000, 64)), 1):
        optimizer.zero_grad()
        F.cross_entropy(model(training[0][batch]), training[1][batch]).backward()
        optimizer.step()
        swad.update()
        if step % 100 == 0:
            swad.observe(evaluate(model, [rows(training, 55_000, 60_000)]).loss)
            iterates[step] = copy.deepcopy(model)
            if swad.should_stop:
                break
    average = copy.deepcopy(model)
    swad.copy_to(average)

    def training_loss(network: nn.Module) -> Tensor:
        images, labels = rows(training, 0, 5000)
        return F.cross_entropy(network(images), labels)

    figure, (left, right) = side_by_side()
    for name, network in {"last iterate": model, "SWAD": average}.items():
        result = diagnostics.flatness(network, training_loss, [5, 10, 20, 30, 40])
        print(f"{name}: test accuracy {evaluate(network, [test]).accuracy:.4f}\n{result}")
        result.plot(left, label=name)
    checkpoints = {
        f"step {at}": iterates[at] for at in (step // 200 * 100, step // 400 * 300, step)
    }
    plane = diagnostics.loss_plane(model, training_loss, {**checkpoints, "SWAD": average})
    print(plane)
    plane.plot(right)
    return figure


def dimension(training: Split, test: Split) -> Figure:
    """Search for two thresholds: 90% of the full network's accuracy, and an accuracy of 90%."""
    search = functools.partial(
        diagnostics.intrinsic_dimension,
        mlp(200, 200),
        functools.partial(train, rate=1e-2),
        training,
        test,
        start=200,
    )
    figure, panels = side_by_side()
    for ax, result in zip(panels, (search(), search(baseline=1.0)), strict=True):
        print(result)
        result.plot(ax)
    return figure


def layers(training: Split, test: Split) -> Figure:
    gently = functools.partial(train, steps=3000, rate=1e-3)
    return show(diagnostics.layer_robustness(mlp(256, 256, 256), gently, training, test))


def lottery(training: Split, test: Split) -> Figure:
    return show(diagnostics.lottery_tickets(mlp(300, 100), train, training, test, rounds=15))


def random_labels(training: Split, test: Split) -> Figure:
    return show(diagnostics.random_labels(mlp(200, 200), train, rows(training, 0, 2000), test))


class FourierFeatures(nn.Module):
    """A linear readout of random features that approximate a Gaussian kernel of width 5."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.waves = nn.Linear(784, count).requires_grad_(False)
        nn.init.normal_(self.waves.weight, std=1 / 5)
        nn.init.uniform_(self.waves.bias, 0, 2 * math.pi)
        self.readout = nn.Parameter(torch.zeros(count, 10))

    def forward(self, images: Tensor) -> Tensor:
        return torch.cos(self.waves(images)) @ self.readout


@torch.no_grad()
def least_squares(model: FourierFeatures, data: TensorDataset) -> None:
    images, labels = data.tensors
    features, targets = model.waves(images).cos().double(), F.one_hot(labels, 10).double()
    model.readout.copy_(torch.linalg.lstsq(features, targets, driver="gels").solution)


def double_descent(training: Split, test: Split) -> Figure:
    counts = [30, 100, 200, 400, 600, 800, 900, 1000, 1100, 1300, 2000, 4000, 8000]
    return show(
        diagnostics.capacity_sweep(
            FourierFeatures, least_squares, rows(training, 0, 1000), test, capacities=counts
        )
    )


def description_length(training: Split, test: Split) -> Figure:
    def train_cautiously(model: nn.Module, data: TensorDataset) -> None:
        # An overconfident model pays dearly for each mistake, so small sets get few steps.
        train(model, data, steps=min(3000, 20 + len(data) // 10))

    convolutional = nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 16, 5, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 5, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(512, 10)),
    )
    figure, panels = side_by_side()
    for ax, model in zip(panels, (mlp(200, 200), convolutional), strict=True):
        result = diagnostics.description_length(model, train_cautiously, training)
        print(result)
        result.plot(ax)
    panels[0].set_title("784-200-200-10")
    panels[1].set_title("Two convolutions")
    return figure


def degrees_of_freedom(training: Split, test: Split) -> Figure:
    briefly = functools.partial(train, steps=300, rate=3e-3)
    return show(diagnostics.degrees_of_freedom(mlp(200, 200), briefly, rows(training, 0, 1000)))


TOOLS: dict[str, Callable[[Split, Split], Figure]] = {
    tool.__name__.replace("_", "-"): tool
    for tool in (
        gap,
        history,
        flatness,
        dimension,
        layers,
        lottery,
        random_labels,
        double_descent,
        description_length,
        degrees_of_freedom,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=user_path, help="the folder that holds MNIST/raw")
    parser.add_argument("--only", nargs="+", choices=TOOLS, default=TOOLS, help="tools to run")
    parser.add_argument(
        "--plots", type=user_path, default=Path("plots"), help="where plots are saved"
    )
    arguments = parser.parse_args()
    if not (arguments.data / "MNIST/raw").is_dir():
        parser.error(f"{arguments.data} has no folder MNIST/raw")
    training, test = (read_mnist(arguments.data, split) for split in ("train", "t10k"))
    arguments.plots.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        torch.manual_seed(0)
        started = time.process_time()
        figure = TOOLS[name](training, test)
        figure.savefig(arguments.plots / f"diagnostics-{name}.png", dpi=80)
        plt.close(figure)
        print(f"[{name}: {time.process_time() - started:.0f} s of CPU time]\n", flush=True)


if __name__ == "__main__":
    main()
