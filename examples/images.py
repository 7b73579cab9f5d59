"""What the image recipes share: image loading, the backbone and the trainer."""

import math
from collections.abc import Sequence
from typing import Any

import timm
import torch
from PIL import Image
from settings import Setting
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

import robustops

# An array of file names or of pixels, then a tensor of labels, and perhaps one of groups.
Rows = Sequence[Any]


def take(rows: Rows, chosen: Tensor) -> Rows:
    return [column[chosen.numpy()] for column in rows]


class Images(Dataset[tuple[Tensor, ...]]):
    """Gives images as bytes, a quarter of what floats would cost to move."""

    def __init__(self, rows: Rows, transforms: Sequence[nn.Module]) -> None:
        self.sources, *self.labels = rows
        self.transform = v2.Compose([*transforms, v2.PILToTensor()])

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        source = self.sources[row]
        image = pil_loader(source) if isinstance(source, str) else Image.fromarray(source)
        return self.transform(image), *(column[row] for column in self.labels)


def training_batches(
    setting: Setting, rows: Rows, transforms: Sequence[nn.Module], *, balanced: bool = False
) -> DataLoader[Any]:
    """Every batch of a run. `balanced` draws the groups equally often. Torch's seed decides."""
    images, draws = Images(rows, transforms), setting.steps * setting.batch_size
    order = (
        robustops.BalancedSampler(rows[2], draws, seed=torch.initial_seed())
        if balanced
        else RandomSampler(images, num_samples=draws)
    )
    return DataLoader(images, setting.batch_size, sampler=order, num_workers=setting.workers)


def plain_batches(setting: Setting, rows: Rows, transforms: Sequence[nn.Module]) -> DataLoader[Any]:
    return DataLoader(Images(rows, transforms), 128, num_workers=setting.workers)


def center_crop(size: int) -> list[nn.Module]:
    return [v2.Resize(size * 8 // 7), v2.CenterCrop(size)]


class FromBytes(nn.Module):
    """Standardises a batch of images, in the memory layout that convolutions are fastest with."""

    def __init__(self, mean: Sequence[float] = (0.5,), std: Sequence[float] = (0.5,)) -> None:
        super().__init__()
        self.normalize = v2.Normalize(mean, std)

    def forward(self, images: Tensor) -> Tensor:
        scaled: Tensor = self.normalize(images.contiguous(memory_format=torch.channels_last) / 255)
        return scaled


def backbone(setting: Setting, classes: int) -> nn.Module:
    """Any of timm's models, with a new classifier."""
    model: Any = timm.create_model(setting.backbone, setting.pretrained, num_classes=classes)
    return nn.Sequential(
        FromBytes(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]), model
    )


def validation_interval(setting: Setting) -> int:
    return math.ceil(float(setting.steps / setting.validations))


def make_trainer(
    setting: Setting,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    criterion: nn.Module,
    **options: Any,
) -> robustops.Trainer:
    return robustops.Trainer(
        model.to(memory_format=torch.channels_last),
        optimizer,
        criterion,
        device=setting.device,
        precision=setting.precision,
        **options,
    )
