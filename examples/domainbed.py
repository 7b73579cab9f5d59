"""SWAD against SWA and single checkpoints, on a domain that training never saw (arXiv 2102.08604).

DATA holds DOMAIN/CLASS/IMAGE files, as DomainBed leaves PACS (Li, Yang, Song and Hospedales), VLCS,
OfficeHome, TerraIncognita and DomainNet. Each domain is held out in turn, and a fifth of the others
validates. All five methods take their weights from the same run.

--paper is the authors' setting for PACS. They use --validations 100 --tolerance-ratio 0.2 for VLCS,
and --steps 15000 --validations 30 for DomainNet.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from common import Table, hold_out, report
from images import (
    Rows,
    backbone,
    make_trainer,
    plain_batches,
    take,
    training_batches,
    validation_interval,
)
from settings import Setting, measure, read_setting, setting_options
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import robustops

CPU = {
    "backbone": "resnet18.a1_in1k",
    "pretrained": True,
    "size": 64,
    "steps": 480,
    "batch_size": 48,
    "learning_rate": 3e-4,
    "validations": 16,
    "tolerance_ratio": 0.3,
    "workers": 0,
}
PAPER = {
    "backbone": "resnet50.tv_in1k",
    "size": 224,
    "steps": 5000,
    "batch_size": 96,
    "learning_rate": 5e-5,
    "validations": 50,
    "workers": 8,
}


def load(folder: Path) -> tuple[list[str], Rows]:
    """The domains' names, and each image's file, class and domain."""
    found = ImageFolder(folder)
    files = [file for file, _ in found.samples]
    # By name, so that a domain which lacks a class does not renumber the rest.
    classes = robustops.make_groups(name=[Path(f).relative_to(folder).parts[1] for f in files])
    return found.classes, (np.array(files), classes.ids, torch.tensor(found.targets))


def compare(setting: Setting, rows: Rows, domain: int, seed: int) -> dict[str, float]:
    """Train without this domain, and give each method's accuracy on it."""
    _, labels, domains = rows
    classes, unseen = int(labels.max()) + 1, domains == domain
    held = hold_out(domains * classes + labels, seed)
    resize = [v2.Resize((setting.size, setting.size))]
    validation, test = (
        plain_batches(setting, take(rows, chosen), resize) for chosen in (held & ~unseen, unseen)
    )
    augment = [
        v2.RandomResizedCrop(setting.size, scale=(0.7, 1.0)),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(0.3, 0.3, 0.3, 0.3),
        v2.RandomGrayscale(),
    ]
    torch.manual_seed(seed)
    train = training_batches(setting, take(rows, ~held & ~unseen), augment, balanced=True)
    model = backbone(setting, classes)
    robustops.freeze_batch_norm(model)
    optimizer = torch.optim.Adam(model.parameters(), setting.learning_rate, fused=True)
    trainer = make_trainer(setting, model, optimizer, robustops.CrossEntropyLoss())

    # For one method, give Trainer the averager and call fit. This loop feeds three at once.
    swa = robustops.WeightAverage(model)
    swads = {
        name: robustops.SWAD(model, tolerance_ratio=setting.tolerance_ratio, restart=restart)
        for name, restart in (("SWAD", True), ("SWAD, `restart=False`", False))
    }
    best_accuracy = -1.0
    for step, batch in enumerate(train, 1):
        trainer.step([batch])
        if step > setting.steps // 2:
            swa.update()
        for swad in swads.values():
            swad.update()
        if step % validation_interval(setting) == 0 or step == setting.steps:
            result = measure(setting, model, validation)
            print(f"step {step}: loss {result.loss:.3f}, {result.accuracy:.1%}", file=sys.stderr)
            for swad in swads.values():
                swad.observe(result.loss)
            if result.accuracy > best_accuracy:
                best_accuracy, best = result.accuracy, copy.deepcopy(model.state_dict())

    accuracies = {"Last checkpoint": measure(setting, model, test).accuracy}
    model.load_state_dict(best)
    accuracies["Best on validation"] = measure(setting, model, test).accuracy
    for name, averager in {"SWA, second half": swa, **swads}.items():
        averager.copy_to(model)
        accuracies[name] = measure(setting, model, test).accuracy
    windows = {name: swad.window for name, swad in swads.items()}
    print(f"seed {seed}, domain {domain}: {accuracies}, {windows}", file=sys.stderr)
    return accuracies


def hold_out_each(setting: Setting, names: list[str], rows: Rows, seed: int) -> Table:
    runs = {name: compare(setting, rows, domain, seed) for domain, name in enumerate(names)}
    table = {method: {name: runs[name][method] for name in names} for method in runs[names[0]]}
    return {method: {**row, "Mean": sum(row.values()) / len(row)} for method, row in table.items()}


def main() -> None:
    setting = read_setting(setting_options(__doc__, CPU), lambda _: PAPER)
    names, rows = load(setting.data)
    tables = [hold_out_each(setting, names, rows, seed) for seed in setting.seeds]
    report("Accuracy on the held-out domain, %", tables)


if __name__ == "__main__":
    main()
