"""The criteria under Lightning's accumulate_grad_batches, which they are not told about."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from robustops import GGDLoss, GroupDROLoss, evaluate
from tests.support.lightning_runs import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")

STEPS, STEP_ROWS = 200, 64


def shortcut_rows(count, agreement):
    """A weak feature that tells the label, and a strong one that mostly agrees with it."""
    label = torch.randint(2, (count,))
    shortcut = torch.where(torch.rand(count) < agreement, label, 1 - label)
    signs = 2.0 * torch.stack([label, shortcut], 1) - 1
    input = signs + torch.randn(count, 2) * torch.tensor([1.0, 0.3])
    return TensorDataset(input, label, 2 * label + shortcut)


class Linear(pl.LightningModule):
    def __init__(self, criterion):
        super().__init__()
        self.net, self.criterion = nn.Linear(2, 2), criterion

    def training_step(self, batch, index):
        return self.criterion(self.net(batch[0]), *batch[1:])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def train(module, rows, parts):
    trainer = make_trainer(None, pl.Callback(), max_epochs=1, accumulate_grad_batches=parts)
    trainer.fit(module, DataLoader(rows, STEP_ROWS // parts))


def test_group_dro_keeps_its_worst_group_in_sixteen_micro_batches():
    rows, held_out = shortcut_rows(STEPS * STEP_ROWS, 0.95), shortcut_rows(20_000, 0.5)
    worst = {}
    for parts in (1, 16):
        torch.manual_seed(0)
        train(module := Linear(GroupDROLoss(4)), rows, parts)
        worst[parts] = evaluate(module.net, DataLoader(held_out, 5000)).worst_group_accuracy
    assert worst[1] > 0.78
    assert worst[16] > worst[1] - 0.03


def test_ggds_curriculum_counts_optimiser_steps():
    class Debiased(Linear):
        def training_step(self, batch, index):
            self.curricula.append(float(self.criterion.curriculum))
            return self.criterion(self.net(batch[0]), batch[1], batch[0].flip(1))

    rows, modules = shortcut_rows(4 * STEP_ROWS, 0.95), {}
    for parts in (1, 16):
        torch.manual_seed(0)
        module = modules[parts] = Debiased(GGDLoss(total_steps=8))
        module.curricula = []
        train(module, rows, parts)
    assert modules[1].curricula == pytest.approx((torch.arange(4) * torch.pi / 16).sin().tolist())
    # The criterion learns how many calls a step takes from the first one.
    assert modules[16].curricula[16:] == [
        each for each in modules[1].curricula[1:] for _ in range(16)
    ]
    assert modules[16].criterion.state_dict()["step"] == 4
