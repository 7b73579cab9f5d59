"""Greedy de-biasing on Biased-MNIST, where the background gives the digit away (arXiv 2112.10572).

DATA holds MNIST/raw (LeCun, Cortes and Burges), as torchvision's MNIST(DATA, download=True) leaves
it. A twelfth of the training images get unbiased colours, and choose the checkpoint.

A method is ERM, or GGD's scheme (gs or cr) and its biased models: 1x1 (a network that sees single
pixels), background (one that sees the colour alone), both, or twin (GGD_se).

--paper is the setting of the benchmark's authors (arXiv 1910.02806): no strides, and 80 epochs.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from common import Split, Table, in_memory, read_idx, report
from images import FromBytes, make_trainer, validation_interval
from settings import Setting, measure, read_setting, setting_options
from torch import Tensor, nn
from torch.optim import lr_scheduler
from torch.utils.data import RandomSampler

import robustops
from robustops.datasets import biased_mnist

CPU = {
    "rhos": [0.99, 0.995, 0.999],
    "strides": [2, 2, 2, 2],
    "pixel_stride": 7,
    "steps": 600,
    "batch_size": 256,
    "learning_rate": 4e-3,
    "l2": 1e-4,
    "linear_decay": True,
    "validations": 6,
}
PAPER = {
    "strides": [1, 1, 1, 1],
    "pixel_stride": 1,
    "steps": 18800,
    "learning_rate": 1e-3,
    "linear_decay": False,
    "validations": 80,
}
BIASED = {
    "1x1": ["1x1"],
    "background": ["background"],
    "both": ["background", "1x1"],
    "twin": ["twin"],
}
METHODS = ["ERM", *map("-".join, itertools.product(("gs", "cr"), BIASED))]


def load(setting: Setting, rho: float, seed: int) -> list[Split]:
    """Training and validation images, and the test images with unbiased and with biased colours."""
    generator = torch.Generator().manual_seed(seed)

    def colored(images: Tensor, digits: Tensor, agreement: float) -> Split:
        return biased_mnist(images, digits, agreement, generator=generator)[0], digits

    images, digits = read_idx(setting.data / "MNIST/raw", "train")
    test = read_idx(setting.data / "MNIST/raw", "t10k")
    held = torch.randperm(len(digits), generator=generator) < len(digits) // 12
    return [
        colored(images[~held], digits[~held], rho),
        colored(images[held], digits[held], 0.1),
        colored(*test, 0.1),
        colored(*test, rho),
    ]


def simple_net(kernel: int, strides: Sequence[int] = (1, 1, 1, 1)) -> nn.Module:
    widths = (3, 16, 32, 64, 128)
    layers: list[nn.Module] = [FromBytes()]
    for (before, after), stride in zip(itertools.pairwise(widths), strides, strict=True):
        convolution = nn.Conv2d(before, after, kernel, stride, padding=kernel // 2)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def fit(setting: Setting, method: str, train: Split, validation: Split) -> nn.Module:
    scheme, _, choice = method.partition("-")
    kinds = BIASED[choice] if choice else []
    model = simple_net(7, setting.strides)
    biased = [
        robustops.self_ensemble_twin(model) if kind == "twin" else simple_net(kernel=1)
        for kind in kinds
    ]
    criteria: dict[str, Callable[[], nn.Module]] = {
        "ERM": robustops.CrossEntropyLoss,
        "gs": robustops.GGDLoss,
        "cr": partial(robustops.GGDLoss, setting.steps, start=0.5),
    }

    def unpack(batch: Split) -> robustops.Batch:
        images, digits = batch
        views = {
            "1x1": images[..., :: setting.pixel_stride, :: setting.pixel_stride],
            "background": images.amin((2, 3), keepdim=True),  # The digit is white.
            "twin": images,
        }
        return robustops.Batch(images, digits, bias_inputs=[views[kind] for kind in kinds])

    parameters = nn.ModuleList([model, *biased]).parameters()
    optimizer = torch.optim.Adam(
        parameters, setting.learning_rate, weight_decay=setting.l2, fused=True
    )
    scheduler = (
        lr_scheduler.LinearLR(optimizer, 1.0, 0.0, setting.steps)
        if setting.linear_decay
        else lr_scheduler.StepLR(optimizer, max(1, setting.steps // 4))
    )
    order = RandomSampler(train[1], num_samples=setting.steps * setting.batch_size)
    history = make_trainer(
        setting,
        model,
        optimizer,
        criteria[scheme](),
        biased_models=biased,
        unpack=unpack,
        scheduler=scheduler,
        val_every=validation_interval(setting),
        progress=False,
    ).fit(in_memory(train, order, setting.batch_size), batches(validation), steps=setting.steps)
    curve = " ".join(f"{each.accuracy:.1%}" for each in history.validations)
    print(f"{method} validates at {curve}", file=sys.stderr)
    return model


def batches(split: Split) -> list[Split]:
    return list(zip(*(column.split(500) for column in split), strict=True))


def compare(setting: Setting, seed: int) -> Table:
    table: Table = {method: {} for method in setting.methods}
    for rho in setting.rhos:
        train, validation, *tests = load(setting, rho, seed)
        for method, row in table.items():
            torch.manual_seed(seed)
            model = fit(setting, method, train, validation)
            for name, test in zip(("unbiased", "in distribution"), tests, strict=True):
                row[f"{rho}, {name}"] = measure(setting, model, batches(test)).accuracy
        print(f"seed {seed}: {table}", file=sys.stderr)
    return table


def main() -> None:
    parser = setting_options(__doc__, CPU)
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=["ERM", "gs-1x1", "cr-1x1", "cr-twin"]
    )
    setting = read_setting(parser, lambda _: PAPER)
    report("Test accuracy by rho, %", [compare(setting, seed) for seed in setting.seeds])


if __name__ == "__main__":
    main()
