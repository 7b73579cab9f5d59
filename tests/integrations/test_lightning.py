import copy

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.precision import MixedPrecision
from torch.utils.data import DataLoader

from robustops.integrations.lightning import SWADCallback
from tests.support.lightning_runs import Module, fit, loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def assert_same_state(left, right):
    torch.testing.assert_close(left.state_dict(), right.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("accumulation", "steps_per_epoch"), [(1, 5), (2, 3)])
def test_averages_each_step_of_the_valley_and_stops(tmp_path, accumulation, steps_per_epoch):
    module = Module()
    trainer, callback = fit(module, tmp_path, accumulate_grad_batches=accumulation)
    assert callback.swad.num_updates == trainer.global_step == 6 * steps_per_epoch
    assert callback.swad.window[:2] == (1, 3)
    torch.testing.assert_close(module.net[0].weight, module.mean_of_epochs(1, 2, 3))
    assert callback.checkpoint_path == str(tmp_path / "swad.ckpt")
    assert_same_state(Module.load_from_checkpoint(callback.checkpoint_path), module)


@pytest.mark.parametrize(("max_epochs", "epoch"), [(8, 0), (8, 2), (8, 4), (8, 5), (4, 3)])
def test_resumes_to_the_same_bits_and_overwrites_no_average(tmp_path, max_epochs, epoch):
    whole, resumed = Module(batch_norm=True), Module(batch_norm=True)
    fit(whole, tmp_path, max_epochs=max_epochs)
    path = tmp_path / f"epoch={epoch}.ckpt"
    torch.load(path, weights_only=True)
    _, callback = fit(resumed, tmp_path, ckpt_path=path, max_epochs=max_epochs)
    assert len(resumed.steps) == len(whole.steps) - 5 * (epoch + 1)
    assert_same_state(resumed, whole)
    assert resumed.criterion.group_weights[0] != 0.5
    assert callback.checkpoint_path == str(tmp_path / "swad-v1.ckpt")


def test_a_step_that_the_loss_scaler_skips_is_not_averaged():
    module = Module(overflow_at=7)
    scaling = MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=4.0))
    trainer, callback = fit(module, plugins=[scaling])
    assert callback.swad.num_updates == len(module.steps) == trainer.global_step - 1
    torch.testing.assert_close(module.net[0].weight, module.mean_of_epochs(1, 2, 3))
    assert callback.checkpoint_path is None


@pytest.mark.parametrize("owner", ["module", "data module"])
def test_batch_norm_is_estimated_on_the_batches_that_training_sees(owner):
    class Shift:
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 1, batch[1]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * 2, batch[1]

    class ShiftedModule(Shift, Module):
        pass

    class ShiftedData(Shift, pl.LightningDataModule):
        train_dataloader = val_dataloader = lambda self: loader()

    if owner == "module":
        fit(module := ShiftedModule(batch_norm=True))
    else:
        module = Module(batch_norm=True)
        make_trainer(None, SWADCallback(n_tolerance=2)).fit(module, ShiftedData())
    expected = copy.deepcopy(module.net)
    torch.optim.swa_utils.update_bn([(input + 1) * 2 for input, _ in loader()], expected)
    torch.testing.assert_close(module.net.state_dict(), expected.state_dict())


def test_batches_that_training_leaves_out_count_for_nothing():
    module, callback = Module(batch_norm=True), SWADCallback(n_tolerance=2)
    first, second, *unused = loader()
    batches = DataLoader([None, first, None, second, *unused], None, collate_fn=lambda batch: batch)
    make_trainer(None, callback, limit_train_batches=4).fit(module, batches, loader())
    assert callback.swad.num_updates == len(module.steps) == 12
    expected = copy.deepcopy(module.net)
    torch.optim.swa_utils.update_bn([first, second], expected)
    torch.testing.assert_close(module.net.state_dict(), expected.state_dict())


def test_a_one_pass_iterator_among_the_loaders_keeps_the_averaged_statistics():
    class Named(Module):
        def training_step(self, batch, index):
            return super().training_step(batch["only"], index)

    module, callback = Named(batch_norm=True), SWADCallback(n_converge=1)
    make_trainer(None, callback, max_epochs=1).fit(module, {"only": iter(loader())}, loader())
    with callback.swad.applied():
        expected = copy.deepcopy(module.net)
    assert_same_state(module.net, expected)


def test_a_last_checkpoint_that_is_first_written_at_the_end_is_not_averaged(tmp_path):
    module = Module()
    trainer = make_trainer(tmp_path, SWADCallback(), max_epochs=4)
    trainer.callbacks[-1] = ModelCheckpoint(tmp_path, save_last=True, every_n_train_steps=1000)
    trainer.fit(module, loader(), loader())
    saved = torch.load(tmp_path / "last.ckpt")["state_dict"]
    assert torch.equal(saved["net.0.weight"], module.steps[-1][1])


def test_batch_norm_in_eval_mode_keeps_its_statistics():
    module = Module(batch_norm=True)
    norm = module.net[1].eval()
    fit(module)
    assert torch.equal(norm.running_var, torch.ones(4))
    assert norm.track_running_stats
    assert not norm.training


def test_training_is_not_disturbed(tmp_path):
    fit(Module(batch_norm=True), tmp_path / "with", max_epochs=4)
    fit(Module(batch_norm=True), tmp_path / "without", max_epochs=4, callback=pl.Callback())
    states = [torch.load(tmp_path / name / "epoch=3.ckpt") for name in ("with", "without")]
    torch.testing.assert_close(*(state["state_dict"] for state in states), rtol=0, atol=0)


def test_a_module_that_cannot_be_called_fails_before_its_first_step():
    class NoForward(Module):
        forward = pl.LightningModule.forward

    module = NoForward(batch_norm=True)
    with pytest.raises(ValueError, match="batch_norm_forward"):
        fit(module)
    assert module.steps == []
    callback = SWADCallback(n_tolerance=2, batch_norm_forward=lambda m, batch: m.net(batch[0]))
    fit(module, callback=callback)
    assert module.net[1].num_batches_tracked == 5


def test_validating_outside_fit_leaves_the_average_alone(tmp_path):
    module = Module()
    trainer, callback = fit(module, tmp_path, max_epochs=4)
    window = callback.swad.window
    for each in (trainer, make_trainer(tmp_path, SWADCallback())):
        each.validate(module, loader(), ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    assert callback.swad.window == window


def test_manual_optimisation():
    class Manual(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(F.cross_entropy(self(batch[0]), batch[1]))
            if index % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    module = Manual()
    fit(module)
    torch.testing.assert_close(module.net[0].weight, module.mean_of_epochs(1, 2, 3))


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"monitors 'loss', but the module logged \['val_loss'\]"):
        fit(Module(), callback=SWADCallback("loss"))
    with pytest.raises(ValueError, match="needs a validation_step and a validation loader"):
        make_trainer(None, SWADCallback()).fit(Module(), loader())
    with pytest.raises(ValueError, match="batch_norm_batches"):
        SWADCallback(batch_norm_batches=-1)
    sharded = make_trainer(None, SWADCallback(), strategy=pl.strategies.ModelParallelStrategy())
    with pytest.raises(ValueError, match="cannot run under ModelParallelStrategy"):
        SWADCallback().setup(sharded, Module(), "fit")
