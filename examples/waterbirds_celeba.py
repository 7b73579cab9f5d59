"""Group DRO on the two image benchmarks of its paper (arXiv 1911.08731).

--dataset waterbirds   Waterbirds (Sagawa, Koh, Hashimoto and Liang): bird x background.
                       DATA is waterbird_complete95_forest2water2, which holds metadata.csv.
--dataset celeba       CelebA (Liu, Luo, Wang and Tang): blond x male. DATA holds img_align_celeba,
                       list_attr_celeba.txt and list_eval_partition.txt.

The worst validation group chooses each method's checkpoint and its pair of learning rate and L2
strength, and Group DRO's adjustment. --paper fine-tunes ResNet-50 over the paper's grid.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import Table, best_on_grid, report
from images import (
    Rows,
    backbone,
    center_crop,
    make_trainer,
    plain_batches,
    take,
    training_batches,
    validation_interval,
)
from settings import Setting, measure, read_setting, setting_options
from torch import nn
from torchvision.transforms import v2

import robustops

CPU = {
    "backbone": "resnet18.a1_in1k",
    "pretrained": True,
    "size": 64,
    "steps": 300,
    "batch_size": 64,
    "learning_rates": [1e-2, 3e-3],
    "l2s": [1e-4, 1e-1],
    "adjustments": [0.0],
    "validations": 5,
    "workers": 0,
}
RESNET_50 = {
    "backbone": "resnet50.tv_in1k",
    "size": 224,
    "batch_size": 128,
    "adjustments": [0, 1, 2, 3, 4, 5],
    "workers": 8,
}
# 300 and 50 epochs, each validated.
PAPER = {
    "waterbirds": {
        "steps": 11400,
        "validations": 300,
        "learning_rates": [1e-3, 1e-4, 1e-5],
        "l2s": [1e-4, 1e-1, 1.0],
    },
    "celeba": {
        "steps": 63600,
        "validations": 50,
        "learning_rates": [1e-4, 1e-4, 1e-5],
        "l2s": [1e-4, 1e-2, 1e-1],
    },
}


def read_waterbirds(folder: Path) -> pd.DataFrame:
    names = {"img_filename": "file", "y": "label", "place": "attribute"}
    return pd.read_csv(folder / "metadata.csv").rename(columns=names)


def read_celeba(folder: Path) -> pd.DataFrame:
    # The first line counts the images, and the second names every column but the file's.
    marks = pd.read_csv(folder / "list_attr_celeba.txt", sep=r"\s+", skiprows=1) > 0
    table = pd.read_csv(folder / "list_eval_partition.txt", sep=r"\s+", names=["file", "split"])
    table[["label", "attribute"]] = marks.loc[table["file"], ["Blond_Hair", "Male"]].to_numpy(int)
    return table.assign(file="img_align_celeba/" + table["file"])


def load(dataset: str, folder: Path) -> tuple[list[str], list[Rows]]:
    """The groups' names, and the published training, validation and test rows."""
    table = read_waterbirds(folder) if dataset == "waterbirds" else read_celeba(folder)
    groups = robustops.make_groups(**table[["label", "attribute"]])
    files = np.array([str(folder / file) for file in table["file"]])
    rows = files, torch.tensor(table["label"].tolist()), groups.ids
    splits = torch.tensor(table["split"].tolist())
    return groups.names, [take(rows, splits == split) for split in range(3)]


def compare(setting: Setting, names: list[str], splits: list[Rows], seed: int) -> Table:
    crop = center_crop(setting.size)
    if setting.dataset == "celeba":
        crop = [v2.CenterCrop(178), v2.Resize(setting.size)]
    train, counts = splits[0], splits[0][2].bincount(minlength=len(names))
    validation, test = (plain_batches(setting, rows, crop) for rows in splits[1:])

    def fit(
        balanced: bool, rates: tuple[float, float], adjustment: float | None = None
    ) -> nn.Module:
        torch.manual_seed(seed)
        model, (learning_rate, l2) = backbone(setting, classes=2), rates
        optimizer = torch.optim.SGD(model.parameters(), learning_rate, 0.9, weight_decay=l2)
        criterion = (
            robustops.CrossEntropyLoss()
            if adjustment is None
            else robustops.GroupDROLoss(len(names), group_counts=counts, adjustment=adjustment)
        )
        make_trainer(
            setting,
            model,
            optimizer,
            criterion,
            val_every=validation_interval(setting),
            group_names=names,
        ).fit(training_batches(setting, train, crop, balanced=balanced), validation, epochs=1)
        return model

    def validate(model: nn.Module) -> float:
        return measure(setting, model, validation).worst_group_accuracy

    rates = list(zip(setting.learning_rates, setting.l2s, strict=True))
    methods = {
        "ERM": (False, {}),
        "Balanced sampling": (True, {}),
        "Group DRO": (True, {"adjustment": setting.adjustments}),
    }
    table = {}
    for name, (balanced, grid) in methods.items():
        method = partial(fit, balanced)
        model = best_on_grid(f"seed {seed}, {name}", method, validate, rates=rates, **grid)
        result = measure(setting, model, test, group_names=names, train_counts=counts)
        table[name] = {
            "Worst group": result.worst_group_accuracy,
            "Average": result.accuracy,
            "Average, as in training": result.weighted_accuracy,
        }
    return table


def main() -> None:
    parser = setting_options(__doc__, CPU)
    parser.add_argument("--dataset", choices=PAPER, required=True)
    setting = read_setting(parser, lambda given: RESNET_50 | PAPER[given.dataset])
    if len(setting.learning_rates) != len(setting.l2s):
        parser.error("--learning-rates and --l2s are tried in pairs, so give as many of each")
    names, splits = load(setting.dataset, setting.data)
    report("Test accuracy, %", [compare(setting, names, splits, seed) for seed in setting.seeds])


if __name__ == "__main__":
    main()
