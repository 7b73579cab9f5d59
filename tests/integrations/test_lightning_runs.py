"""What a Lightning run ends with: what is tested, which way is better, NaN and changed settings."""

import math
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from robustops import CheckpointError, GroupDROLoss
from robustops.integrations.lightning import SWADCallback
from tests.support.lightning_runs import (
    LOSSES,
    Module,
    fit,
    loader,
    make_trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Scored(Module):
    scale = 1

    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        self.log("val_acc", self.scale * (1 - LOSSES[self.current_epoch] / 4))

    def test_step(self, batch, index):
        self.tested = self.net[0].weight.detach().clone()


def trainer_with(checkpoints, callback, **options):
    trainer = make_trainer(checkpoints.dirpath, callback, **options)
    trainer.callbacks[-1] = checkpoints
    return trainer


@pytest.mark.parametrize("monitor", [None, "val_loss"])
@pytest.mark.parametrize("ckpt_path", [None, "best"])
def test_testing_after_fit_tests_the_average(tmp_path, monitor, ckpt_path):
    module, checkpoints = Scored(), ModelCheckpoint(tmp_path, monitor=monitor)
    trainer = trainer_with(checkpoints, SWADCallback(n_tolerance=2))
    trainer.fit(module, loader(), loader())
    trainer.test(dataloaders=loader(), ckpt_path=ckpt_path, verbose=False)
    torch.testing.assert_close(module.tested, module.mean_of_epochs(1, 2, 3))
    assert torch.equal(module.net[0].weight, module.tested)
    assert checkpoints.best_model_score is None


def test_fitting_on_deletes_no_earlier_average(tmp_path):
    module = Scored()
    trainer = trainer_with(ModelCheckpoint(tmp_path), SWADCallback(n_converge=1), max_epochs=2)
    trainer.fit(module, loader(), loader())
    trainer.fit_loop.max_epochs = 4
    trainer.fit(module, loader(), loader())
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"swad.ckpt", "swad-v1.ckpt", "epoch=3-step=20.ckpt"}


def test_an_accuracy_is_maximised():
    module = Scored()
    _, callback = fit(module, callback=SWADCallback("val_acc", n_tolerance=2))
    assert callback.swad.window[:2] == (1, 3)
    torch.testing.assert_close(module.net[0].weight, module.mean_of_epochs(1, 2, 3))
    module.scale = 100
    with pytest.raises(ValueError, match="score of at most 1, but is 50"):
        fit(module, callback=SWADCallback("val_acc"))


def test_the_monitors_name_gives_its_mode_or_an_error():
    losses = ["val/loss", "ValLoss", "val_dice_loss", "top1_error", "val_rmse", "cross_entropy"]
    scores = ["val/acc1", "valAcc", "val_F1", "val_mAP", "val_mIoU", "MulticlassAccuracy", "top5"]
    modes = [SWADCallback(name).mode for name in losses + scores]
    assert modes == ["min"] * len(losses) + ["max"] * len(scores)
    with pytest.raises(ValueError, match="'val_metric' does not say which way"):
        SWADCallback("val_metric")
    assert SWADCallback("val_metric", mode="max").mode == "max"
    with pytest.raises(ValueError, match="mode must be"):
        SWADCallback(mode="maximum")


class Poisoned(Scored):
    def __init__(self, step):
        super().__init__(batch_norm=True)
        self.step = step

    def training_step(self, batch, index):
        input, target = batch
        factor = math.nan if self.global_step == self.step else 1
        return super().training_step((input * factor, target), index)


@pytest.mark.parametrize(
    ("step", "every", "options"),
    [(17, None, {}), (17, 3, {}), (21, None, {"max_steps": 23, "val_check_interval": 5})],
    ids=["before a validation", "before a checkpoint", "after the last validation"],
)
def test_a_nan_step_is_named_and_reaches_no_file(tmp_path, step, every, options):
    checkpoints = ModelCheckpoint(tmp_path, every_n_train_steps=every)
    trainer = trainer_with(checkpoints, SWADCallback("val_acc"), **options)
    with pytest.raises(FloatingPointError, match=r"net.0.weight is not finite after step \d+"):
        trainer.fit(Poisoned(step), loader(), loader())
    (path,) = tmp_path.iterdir()
    module = Poisoned(None)
    _, callback = fit(module, tmp_path, path, SWADCallback("val_acc"), max_epochs=5)
    saved = torch.load(callback.checkpoint_path)["state_dict"]
    assert all(value.isfinite().all() for value in saved.values())


def test_a_nan_batch_that_training_passes_over_stays_out_of_the_statistics(tmp_path):
    class Careful(Module):
        def training_step(self, batch, index):
            return None if batch[0].isnan().any() else super().training_step(batch, index)

    batches = [*loader(), (torch.full((4, 3), math.nan), torch.zeros(4).long())]
    module = Careful(batch_norm=True)
    trainer = make_trainer(tmp_path, SWADCallback(n_tolerance=2))
    trainer.fit(module, DataLoader(batches, None), loader())
    assert module.net[1].running_var.isfinite().all()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"n_tolerance": 3}, "n_tolerance=2, not 3"),
        ({"monitor": "val_acc"}, "monitor='val_loss', not 'val_acc'"),
    ],
)
def test_a_changed_rule_is_named_on_resuming(tmp_path, changed, message):
    fit(Scored(), tmp_path, max_epochs=4)
    callback = SWADCallback(**{"n_tolerance": 2, **changed})
    with pytest.raises(CheckpointError, match=message):
        fit(Scored(), tmp_path, tmp_path / "epoch=1.ckpt", callback)


def test_resumes_from_what_0_2_0_stored():
    whole, resumed = Module(batch_norm=True), Module(batch_norm=True)
    for module in (whole, resumed):
        module.criterion = GroupDROLoss(2, step_size=0.5, absent="baseline")
    fit(whole)
    _, callback = fit(resumed, ckpt_path=Path(__file__).parent / "stored" / "lightning-0.2.0.ckpt")
    assert len(resumed.steps) == 15
    assert callback.swad.window[:2] == (1, 3)
    torch.testing.assert_close(resumed.net.state_dict(), whole.net.state_dict())


def test_trying_the_module_draws_no_random_number(tmp_path):
    class Noisy(Module):
        def forward(self, input):
            return self.net(input + torch.randn_like(input))

        def training_step(self, batch, index):
            return super().training_step((batch[0] + torch.randn(4, 3), batch[1]), index)

    fit(with_swad := Noisy(batch_norm=True), max_epochs=4)
    fit(without := Noisy(batch_norm=True), max_epochs=4, callback=pl.Callback())
    assert torch.equal(with_swad.steps[-1][1], without.steps[-1][1])


def test_gpu_bfloat16_run_ends_with_the_average(tmp_path):
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    module = Scored(batch_norm=True)
    trainer, callback = fit(module, tmp_path, accelerator=accelerator, precision="bf16-mixed")
    trainer.test(dataloaders=loader(), verbose=False)
    assert module.tested.device.type == accelerator
    torch.testing.assert_close(module.tested, module.mean_of_epochs(1, 2, 3))
    saved = torch.load(callback.checkpoint_path, "cpu")["state_dict"]
    state = {name: value.cpu() for name, value in module.state_dict().items()}
    torch.testing.assert_close(saved, state, rtol=0, atol=0)
