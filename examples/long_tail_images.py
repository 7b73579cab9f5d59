"""Logit adjustment on the image benchmarks of its paper (arXiv 2007.07314), or on your own folder.

--dataset cifar10, cifar100   CIFAR (Krizhevsky), cut to --imbalance. DATA holds cifar-10-batches-py
                              or cifar-100-python, as torchvision leaves them.
--dataset imagenet            ImageNet-LT (Liu et al.). DATA holds ImageNet_LT_train.txt and
                              ImageNet_LT_test.txt, and the train and val folders that they name.
--dataset inaturalist         iNaturalist 2018 (Van Horn et al.). DATA holds train2018.json,
                              val2018.json and train_val2018.
--dataset folder              DATA holds train/CLASS/IMAGE and test/CLASS/IMAGE.

As in the paper, every training image is used, tau is 1, and the last weights are tested. CIFAR gets
ResNet-32. For the others --paper trains ResNet-50 from scratch, a folder as it does ImageNet-LT.
"""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Table, errors_by_frequency, report
from images import (
    FromBytes,
    Rows,
    backbone,
    center_crop,
    make_trainer,
    plain_batches,
    take,
    training_batches,
)
from settings import Setting, measure, read_setting, setting_options
from torch import nn
from torchvision.datasets import CIFAR10, CIFAR100, ImageFolder
from torchvision.models.resnet import BasicBlock
from torchvision.transforms import v2

import robustops
from robustops.datasets import long_tail_indices

CPU = {
    "backbone": "resnet18.a1_in1k",
    "pretrained": True,
    "size": 64,
    "imbalance": 100.0,
    "steps": 1000,
    "batch_size": 64,
    "learning_rate": 0.05,
    "l2": 1e-4,
    "cosine": True,
    "workers": 0,
}
CIFAR = {"steps": 120000, "batch_size": 128, "learning_rate": 0.1, "cosine": False, "workers": 8}
RESNET_50 = {
    "backbone": "resnet50",
    "pretrained": False,
    "size": 224,
    "learning_rate": 0.4,
    "workers": 8,
}
# Both for 90 epochs.
IMAGENET = RESNET_50 | {"steps": 20400, "batch_size": 512, "l2": 5e-4}
INATURALIST = RESNET_50 | {"steps": 38500, "batch_size": 1024}
PAPER: dict[str, Any] = {
    "cifar10": CIFAR,
    "cifar100": CIFAR,
    "imagenet": IMAGENET,
    "inaturalist": INATURALIST,
    "folder": IMAGENET,
}
CIFARS = {"cifar10": CIFAR10, "cifar100": CIFAR100}

# Each image's file and class, in the training set and in the test set.
Listing = list[list[tuple[Any, int]]]


def list_imagenet(folder: Path) -> Listing:
    texts = ((folder / f"ImageNet_LT_{split}.txt").read_text() for split in ("train", "test"))
    splits = ([line.split() for line in text.splitlines() if line.strip()] for text in texts)
    return [[(folder / file, int(label)) for file, label in lines] for lines in splits]


def list_inaturalist(folder: Path) -> Listing:
    splits = []
    for split in ("train", "val"):  # The test set's labels are not public.
        index = json.loads((folder / f"{split}2018.json").read_bytes())
        files = {image["id"]: folder / image["file_name"] for image in index["images"]}
        splits.append(
            [(files[row["image_id"]], row["category_id"]) for row in index["annotations"]]
        )
    return splits


def list_folder(folder: Path) -> Listing:
    train, test = ImageFolder(folder / "train"), ImageFolder(folder / "test")
    if unknown := sorted(set(test.classes) - set(train.classes)):
        raise ValueError(f"these test classes have no training images: {unknown}")
    # A test set that lacks a class numbers the others differently.
    ids = [train.class_to_idx[name] for name in test.classes]
    return [train.samples, [(file, ids[label]) for file, label in test.samples]]


LISTINGS = {"imagenet": list_imagenet, "inaturalist": list_inaturalist, "folder": list_folder}


def load(setting: Setting) -> list[Rows]:
    if setting.dataset in CIFARS:
        sets = (CIFARS[setting.dataset](setting.data, train) for train in (True, False))
        train, test = ((each.data, torch.tensor(each.targets)) for each in sets)
        return [take(train, long_tail_indices(train[1], setting.imbalance)), test]
    return [
        (np.array([str(file) for file, _ in pairs]), torch.tensor([label for _, label in pairs]))
        for pairs in LISTINGS[setting.dataset](setting.data)
    ]


def resnet_32(classes: int) -> nn.Module:
    """He et al.'s network for CIFAR, which neither torchvision nor timm has."""
    stem = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    blocks = [BasicBlock(16, 16) for _ in range(5)]
    for width in (32, 64):
        halve = nn.Conv2d(width // 2, width, 1, stride=2, bias=False)
        blocks.append(BasicBlock(width // 2, width, 2, nn.Sequential(halve, nn.BatchNorm2d(width))))
        blocks += [BasicBlock(width, width) for _ in range(4)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)]
    return nn.Sequential(FromBytes(), *stem, *blocks, *head)


def schedule(setting: Setting, step: int) -> float:
    """A short warm-up, then a cosine or the three tenfold drops of the authors' CIFAR code."""
    done = step / setting.steps
    drops = sum(done >= at for at in (0.49, 0.75, 0.91))
    decay = (1 + math.cos(math.pi * done)) / 2 if setting.cosine else 0.1**drops
    return decay * min(1, (step + 1) / (setting.steps / 60))


def compare(setting: Setting, train: Rows, test: Rows, seed: int) -> Table:
    is_cifar = setting.dataset in CIFARS
    crop = v2.RandomCrop(32, padding=4) if is_cifar else v2.RandomResizedCrop(setting.size)
    counts = train[1].bincount()

    def fit(criterion: nn.Module) -> nn.Module:
        torch.manual_seed(seed)
        model = resnet_32(len(counts)) if is_cifar else backbone(setting, len(counts))
        optimizer = torch.optim.SGD(
            model.parameters(), setting.learning_rate, 0.9, weight_decay=setting.l2, nesterov=True
        )
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: schedule(setting, at))
        batches = training_batches(setting, train, [crop, v2.RandomHorizontalFlip()])
        make_trainer(setting, model, optimizer, criterion, scheduler=scheduler).fit(
            batches, epochs=1
        )
        return model

    erm = fit(robustops.CrossEntropyLoss())
    models = {
        "ERM": erm,
        "Post-hoc adjustment": robustops.AdjustedModel(erm, counts),
        "Logit-adjusted loss": fit(robustops.LogitAdjustedLoss(counts)),
    }
    batches = plain_batches(setting, test, [] if is_cifar else center_crop(setting.size))
    return {
        name: errors_by_frequency(measure(setting, model, batches), counts)
        for name, model in models.items()
    }


def main() -> None:
    parser = setting_options(__doc__, CPU)
    parser.add_argument("--dataset", choices=PAPER, required=True)
    setting = read_setting(parser, lambda given: PAPER[given.dataset])
    train, test = load(setting)
    tables = [compare(setting, train, test, seed) for seed in setting.seeds]
    report("Test figures, %; errors by thirds of the classes", tables)


if __name__ == "__main__":
    main()
