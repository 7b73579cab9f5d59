"""What the recipes share: the command line, training, tuning on validation data, and the table."""

import argparse
import gzip
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import robustops

# (inputs, labels) or (inputs, labels, groups).
Split = tuple[Tensor, ...]
# For each method, its figure in each column.
Table = dict[str, dict[str, float]]
BATCH_SIZE = 128


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def command_line(description: str | None, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=user_path, help="the data folder")
    parser.add_argument("--device", help="by default a GPU if there is one")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=steps, help=f"of each run; default {steps}")
    return parser


def choose_device(name: str | None) -> torch.device:
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def read_idx(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    """Images (N, 1, 28, 28) in [0, 1] and their labels, from MNIST-style files, gzipped or not."""

    def read(name: str, header: int) -> Tensor:
        path = folder / f"{split}-{name}-ubyte"
        data = (
            path.read_bytes() if path.exists() else gzip.decompress(Path(f"{path}.gz").read_bytes())
        )
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def hold_out(strata: Tensor, seed: int) -> Tensor:
    """Mark a random fifth of each class or group, rounded down, for validation."""
    generator = torch.Generator().manual_seed(seed)
    held = torch.zeros(len(strata), dtype=torch.bool)
    for stratum in strata.unique():
        (rows,) = torch.where(strata == stratum)
        held[rows[torch.randperm(len(rows), generator=generator)[: len(rows) // 5]]] = True
    return held


def in_memory(split: Split, order: Iterable[int], batch_size: int) -> DataLoader[Any]:
    """Indexes the tensors once a batch, which is much faster than collating single rows."""
    return DataLoader(TensorDataset(*split), None, sampler=BatchSampler(order, batch_size, False))


def best_on_grid(
    name: str,
    fit: Callable[..., nn.Module],
    validate: Callable[[nn.Module], float],
    **grid: Sequence[Any],
) -> nn.Module:
    """Call `fit` at each point of the grid, and return the model that validates highest."""

    def trials() -> Iterator[tuple[float, dict[str, Any], nn.Module]]:
        for values in itertools.product(*grid.values()):
            setting = dict(zip(grid, values, strict=True))
            model = fit(**setting)
            yield validate(model), setting, model

    score, setting, model = max(trials(), key=lambda trial: trial[0])
    print(f"{name}: {setting} validates at {score:.1%}", file=sys.stderr)
    return model


@dataclass
class Experiment:
    """One seed's data and budget, which all the methods of a comparison share."""

    train: Split
    validation: Split
    seed: int
    steps: int
    device: str | None
    hidden: int  # The width of the hidden layer; 0 makes the model linear.

    def fit(
        self,
        criterion: nn.Module,
        *,
        learning_rate: float,
        l2: float = 0.0,
        balanced: bool = False,
        early_stopping: bool = True,
        head: type[nn.Linear] = nn.Linear,
    ) -> nn.Sequential:
        """Train a new network by Adam, with a learning rate that falls to zero.

        `balanced` draws the groups equally often. `early_stopping` keeps the best of 20 checkpoints
        on validation, and not the last.
        """
        torch.manual_seed(self.seed)
        features, classes = self.train[0][0].numel(), int(self.train[1].max()) + 1
        body = [nn.Linear(features, self.hidden), nn.ReLU()] if self.hidden else []
        model = nn.Sequential(nn.Flatten(), *body, head(self.hidden or features, classes))
        optimizer = torch.optim.Adam(model.parameters(), learning_rate, weight_decay=l2, fused=True)

        order = (
            robustops.BalancedSampler(self.train[2], seed=self.seed)
            if balanced
            else RandomSampler(self.train[1])
        )
        loader = in_memory(self.train, order, BATCH_SIZE)
        robustops.Trainer(
            model,
            optimizer,
            criterion,
            scheduler=torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, self.steps),
            device=self.device,
            val_every=math.ceil(self.steps / 20) if early_stopping else None,
            progress=False,
        ).fit(loader, [self.validation] if early_stopping else None, steps=self.steps)
        return model

    def tune(self, name: str, fit: Callable[..., nn.Module], **grid: Sequence[Any]) -> nn.Module:
        """The grid's best model by worst-group accuracy or, without groups, balanced accuracy."""
        figure = "worst_group_accuracy" if len(self.validation) == 3 else "balanced_accuracy"

        def validate(model: nn.Module) -> float:
            return float(getattr(robustops.evaluate(model, [self.validation]), figure))

        return best_on_grid(f"seed {self.seed}, {name}", fit, validate, **grid)


def errors_by_frequency(result: robustops.Evaluation, counts: Tensor) -> dict[str, float]:
    """The two accuracies, and the mean error of each third of the classes by training count."""
    figures = {"Balanced accuracy": result.balanced_accuracy, "Accuracy": result.accuracy}
    thirds = counts.argsort(descending=True, stable=True).tensor_split(3)
    for third, classes in zip(("common", "middle", "rare"), thirds, strict=True):
        figures[f"Error, {third}"] = 1 - result.class_accuracy[classes].nanmean().item()
    return figures


def report(title: str, tables: Sequence[Table]) -> None:
    """Print, in Markdown, the mean and the sample standard deviation of the seeds' percentages."""
    columns = list(next(iter(tables[0].values())))
    print(f"\n{title}\n\n| Method | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for method in tables[0]:
        cells = []
        for column in columns:
            values = np.array([100 * table[method][column] for table in tables])
            spread = f" ± {values.std(ddof=1):.1f}" if len(values) > 1 else ""
            cells.append(f"{values.mean():.1f}{spread}")
        print(f"| {method} | {' | '.join(cells)} |", flush=True)
