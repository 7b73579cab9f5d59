"""Group DRO on the Adult census data (Becker and Kohavi, UCI repository).

DATA holds adult.data and adult.test. The task is to tell whether an income is above $50,000.
It compares ERM, importance weighting and Group DRO, on 4 groups of label x sex.
"""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from common import Experiment, Split, Table, command_line, hold_out, report
from torch import nn

import robustops

COLUMNS = (
    "age workclass fnlwgt education education_num marital_status occupation relationship race sex "
    "capital_gain capital_loss hours_per_week native_country income"
)


def read(path: Path) -> pd.DataFrame:
    # adult.test starts with a "|" line, and its labels end in a full stop.
    rows = pd.read_csv(path, names=COLUMNS.split(), skipinitialspace=True, comment="|")
    rows["label"] = rows.pop("income").str.startswith(">").astype(int)
    rows["white"] = (rows["race"] == "White").astype(int)
    # The amounts take few values, and income does not rise steadily with them.
    rows["capital"] = (rows["capital_gain"] - rows["capital_loss"]).astype(str)
    return rows.drop(columns="fnlwgt")  # The census's sampling weight.


def load(folder: Path, attributes: list[str], seed: int) -> list[Split]:
    """Training, validation and test rows, grouped by the label and these attributes."""
    known, test = read(folder / "adult.data"), read(folder / "adult.test")
    groups = robustops.make_groups(**known[["label", *attributes]])
    held = hold_out(groups.ids, seed).numpy()
    train = known[~held]
    features = train.drop(columns=["label", "white"])
    numbers, columns = features.select_dtypes("number"), pd.get_dummies(features).columns

    def encode(rows: pd.DataFrame) -> Split:
        inputs = pd.get_dummies(rows).reindex(columns=columns, fill_value=0)
        inputs[numbers.columns] = (rows[numbers.columns] - numbers.mean()) / numbers.std()
        return (
            torch.tensor(inputs.to_numpy("float32")).contiguous(),
            torch.tensor(rows["label"].to_numpy()),
            groups.encode(**rows[["label", *attributes]]),
        )

    return [encode(rows) for rows in (train, known[held], test)]


def compare(folder: Path, seed: int, **budget: Any) -> Table:
    train, validation, test = load(folder, ["sex"], seed)
    experiment = Experiment(train, validation, seed, hidden=64, **budget)
    fit, counts = partial(experiment.fit, learning_rate=0.003), train[2].bincount()

    def dro(l2: float, adjustment: float = 0.0) -> nn.Module:
        criterion = robustops.GroupDROLoss(4, group_counts=counts, adjustment=adjustment)
        return fit(criterion, l2=l2, balanced=True)

    methods: dict[str, tuple[Any, dict[str, Any]]] = {
        "ERM": (partial(fit, robustops.CrossEntropyLoss()), {}),
        "Importance weighting": (partial(fit, robustops.ImportanceWeightedLoss(counts)), {}),
        "Group DRO": (dro, {}),
        "Group DRO, adjusted": (dro, {"adjustment": (1, 3)}),
    }
    return {
        name: figures(experiment.tune(name, method, l2=(1e-4, 1e-3, 1e-2), **grid), test)
        for name, (method, grid) in methods.items()
    }


def figures(model: nn.Module, test: Split) -> dict[str, float]:
    result = robustops.evaluate(model, [test])
    return {"Worst group": result.worst_group_accuracy, "Average": result.accuracy}


def main() -> None:
    args = command_line(__doc__, steps=4000).parse_args()
    tables = [compare(args.data, seed, steps=args.steps, device=args.device) for seed in args.seeds]
    report("Test accuracy, %", tables)


if __name__ == "__main__":
    main()
