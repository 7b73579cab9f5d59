"""A Lightning module with scripted validation losses, and its runs."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from robustops import GroupDROLoss
from robustops.integrations.lightning import SWADCallback

# The valley is epochs 1 to 3, and the run ends with epoch 5.
LOSSES = [2.0, 0.5, 0.52, 0.55, 0.9, 0.9, 0.1, 0.1]


class Module(pl.LightningModule):
    """Logs scripted validation losses, and records its weights after each step that was taken."""

    def __init__(self, batch_norm=False, overflow_at=None):
        super().__init__()
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(4) if batch_norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(3, 4), norm, nn.Linear(4, 2))
        self.criterion = GroupDROLoss(2, step_size=0.5)
        self.overflow_at = overflow_at
        self.steps = []

    def forward(self, input):
        return self.net(input)

    def training_step(self, batch, index):
        input, target = batch
        loss = self.criterion(self.net(input), target, (input[:, 0] > 0).long())
        return loss * torch.inf if self.global_step == self.overflow_at else loss

    def validation_step(self, batch, index):
        # A sanity check that was observed would open the valley at once.
        self.log("val_loss", 0.0 if self.trainer.sanity_checking else LOSSES[self.current_epoch])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        optimizer.register_step_post_hook(self.record)
        return optimizer

    def record(self, *arguments):
        self.steps.append((self.current_epoch, self.net[0].weight.detach().clone()))

    def mean_of_epochs(self, *epochs):
        return torch.stack([weight for epoch, weight in self.steps if epoch in epochs]).mean(0)


def loader():
    input = torch.randn(20, 3, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(input, (input[:, 1] > 0).long()), batch_size=4)


def make_trainer(folder, callback, max_epochs=8, **options):
    every_epoch = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    return pl.Trainer(
        callbacks=[callback, every_epoch] if folder else [callback],
        enable_checkpointing=folder is not None,
        max_epochs=max_epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"accelerator": "cpu", "devices": 1, **options},
    )


def fit(module, folder=None, ckpt_path=None, callback=None, **options):
    callback = callback or SWADCallback(n_tolerance=2)
    trainer = make_trainer(folder, callback, **options)
    trainer.fit(module, loader(), loader(), ckpt_path=ckpt_path)
    return trainer, callback
