"""Group DRO's rules for a group that a batch lacks, in small batches and in undeclared splits.

A split step divides each micro-batch's loss by 16, and does not tell the criterion. The model is
linear and the rows are plainly shuffled. DATA is the folder of the script named here:

  --dataset adult   adult.py, with 8 groups of label x sex x white
  --dataset mnist   colored_mnist.py
  --dataset mnli    mnli.py, on its frozen encoder's features
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass

import adult
import colored_mnist
import mnli
import torch
from common import Split, Table, choose_device, command_line, report
from text import folds
from torch import nn
from torch.utils.data import RandomSampler

import robustops

RULES = ("zero", "baseline", "compensated")


@dataclass(frozen=True)
class Regime:
    micro_batches: int
    rows: int  # Of each micro-batch.
    length: int = 1  # In multiples of --steps.
    constant_sgd: bool = False  # Otherwise Adam, with a learning rate that falls to zero.


REGIMES = {
    "Batch 64": Regime(1, 64),
    "16 x 4": Regime(16, 4),
    "Batch 16": Regime(1, 16),
    "16 x 1": Regime(16, 1),
    "Batch 8, constant SGD": Regime(1, 8, length=8, constant_sgd=True),
}


@dataclass(frozen=True)
class Task:
    splits: Callable[[int], list[Split]]  # From a seed: training, validation and test rows.
    learning_rate: float
    l2: float


def adult_task(args: Namespace) -> Task:
    return Task(lambda seed: adult.load(args.data, ["sex", "white"], seed), 0.01, 1e-4)


def mnist_task(args: Namespace) -> Task:
    return Task(lambda seed: colored_mnist.load(args.data, seed), 0.01, 1e-3)


def mnli_task(args: Namespace) -> Task:
    pairs = mnli.read(args.data)
    setting = Namespace(encoder=args.encoder, device=args.device, precision=torch.float32)
    features = mnli.frozen_features(pairs, setting)
    labels, groups = torch.tensor(pairs[["label", "group"]].to_numpy()).T

    def splits(seed: int) -> list[Split]:
        # Nothing is tuned, so the rare groups' few spare rows all go to the test.
        fold = next(folds(pairs["sentence1"], seed, (3, 0, 2)))
        spread, mean = torch.std_mean(features[fold[0]], 0)
        inputs = (features - mean) / spread.clamp(min=1e-3)
        return [(inputs[rows], labels[rows], groups[rows]) for rows in fold]

    return Task(splits, 3e-4, 0.1)


def fit(
    task: Task, train: Split, absent: str, regime: Regime, seed: int, args: Namespace
) -> nn.Module:
    inputs, labels, groups = (each.to(args.device) for each in train)
    steps = args.steps * regime.length
    torch.manual_seed(seed)
    linear = nn.Linear(inputs[0].numel(), int(labels.max()) + 1)
    model = nn.Sequential(nn.Flatten(), linear).to(args.device)
    criterion = robustops.GroupDROLoss(int(groups.max()) + 1, absent=absent)
    optimizer = (
        torch.optim.SGD(model.parameters(), task.learning_rate, 0.9, weight_decay=task.l2)
        if regime.constant_sgd
        else torch.optim.Adam(model.parameters(), task.learning_rate, weight_decay=task.l2)
    )
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, float(regime.constant_sgd), steps)
    order = RandomSampler(range(len(labels)), False, steps * regime.micro_batches * regime.rows)
    for step in torch.tensor(list(order)).view(steps, regime.micro_batches, regime.rows):
        optimizer.zero_grad()
        for rows in step:
            loss = criterion(model(inputs[rows]), labels[rows], groups[rows])
            (loss / regime.micro_batches).backward()
        optimizer.step()
        scheduler.step()
    return model


def compare(task: Task, seed: int, args: Namespace) -> Table:
    train, _, test = task.splits(seed)

    def worst_group(absent: str, regime: Regime) -> float:
        model = fit(task, train, absent, regime, seed, args)
        return robustops.evaluate(model, [test]).worst_group_accuracy

    return {
        f'`"{absent}"`': {name: worst_group(absent, regime) for name, regime in REGIMES.items()}
        for absent in RULES
    }


def main() -> None:
    tasks = {"adult": adult_task, "mnist": mnist_task, "mnli": mnli_task}
    parser = command_line(__doc__, steps=300)
    parser.add_argument("--dataset", choices=tasks, default="adult")
    parser.add_argument("--encoder", default=mnli.CPU["encoder"], help="for mnli")
    args = parser.parse_args()
    args.device = choose_device(args.device)
    task = tasks[args.dataset](args)
    report("Worst-group test accuracy, %", [compare(task, seed, args) for seed in args.seeds])


if __name__ == "__main__":
    main()
