"""Group DRO on a regression, in two units of the target: the age of abalone (Nash et al., UCI).

DATA holds abalone.data. The groups are female, infant and male, and the model is linear.
"""

from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from common import Split, Table, choose_device, command_line, hold_out, report
from torch import Tensor, nn

import robustops

UNITS = {"rings": 1.0, "hundreds of rings": 0.01}
BATCH_SIZE = 64
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def load(folder: Path, seed: int) -> list[Split]:
    """Training and test rows. Nothing is tuned, so none validate."""
    rows = pd.read_csv(folder / "abalone.data", header=None)
    rings = torch.tensor(rows.pop(8).to_numpy("float32"))
    groups = robustops.make_groups(sex=rows[0]).ids
    inputs = torch.tensor(pd.get_dummies(rows).to_numpy("float32"))
    held = hold_out(groups, seed)
    inputs = (inputs - inputs[~held].mean(0)) / inputs[~held].std(0)
    return [(inputs[kept], rings[kept], groups[kept]) for kept in (~held, held)]


def worst_group_error(
    loss: Loss, splits: list[Split], unit: float, seed: int, steps: int, device: torch.device
) -> float:
    """The worst group's test MSE, as a share of the target's variance, after training in `unit`."""
    (inputs, targets, groups), (test_inputs, test_targets, test_groups) = (
        (x.to(device), unit * y.to(device), g.to(device)) for x, y, g in splits
    )
    torch.manual_seed(seed)
    linear = nn.Linear(inputs.shape[1], 1).to(device)
    spread, mean = torch.std_mean(targets)

    # With this and Adam, only the loss could tell one unit from another.
    def predict(rows: Tensor) -> Tensor:
        standardised: Tensor = linear(rows).squeeze(1)
        return mean + spread * standardised

    optimizer = torch.optim.Adam(linear.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for rows in torch.randint(len(targets), (steps, BATCH_SIZE)):
        optimizer.zero_grad()
        loss(predict(inputs[rows]), targets[rows], groups[rows]).backward()
        optimizer.step()
        scheduler.step()
    errors = ((predict(test_inputs) - test_targets) / spread).square()
    return robustops.group_reduce(errors, test_groups, 3).mean.max().item()


def compare(folder: Path, seed: int, steps: int, device: torch.device) -> Table:
    splits = load(folder, seed)

    def erm(unit: float) -> tuple[float, float]:
        error = worst_group_error(
            lambda z, y, _: F.mse_loss(z, y), splits, unit, seed, steps, device
        )
        groups = splits[0][2]
        return error, groups.bincount().max().item() / len(groups)

    def dro(unit: float) -> tuple[float, float]:
        criterion = robustops.GroupDROLoss(3, loss="squared")
        error = worst_group_error(criterion, splits, unit, seed, steps, device)
        return error, criterion.group_weights.max().item()

    return {
        method: {
            f"{figure}, in {name}": value
            for name, unit in UNITS.items()
            for figure, value in zip(("Worst MSE", "Largest weight"), run(unit), strict=True)
        }
        for method, run in {"ERM": erm, "Group DRO": dro}.items()
    }


def main() -> None:
    args = command_line(__doc__, steps=3000).parse_args()
    device = choose_device(args.device)
    tables = [compare(args.data, seed, args.steps, device) for seed in args.seeds]
    report("Test MSE as a share of the target's variance, and a group's weight, %", tables)


if __name__ == "__main__":
    main()
