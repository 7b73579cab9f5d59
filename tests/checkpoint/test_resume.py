import dataclasses
import errno
import functools
import itertools
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from robustops.averaging import SWAD, WeightAverage
from robustops.checkpoint import CheckpointError, load_checkpoint
from robustops.data import BalancedSampler
from robustops.losses import CrossEntropyLoss, GGDLoss, GroupDROLoss, LogitAdjustedLoss
from robustops.training import Trainer
from tests.support.problems import GROUPS, make_data, make_model, parameters_of, split, whole

pytestmark = pytest.mark.filterwarnings("ignore:.*SWAD", "ignore:.*lr_scheduler.step")

DATA = make_data(40)


class Augmented(TensorDataset):
    def __getitem__(self, row):
        input, *labels = super().__getitem__(row)
        return input + 0.1 * (torch.randn(()) + random.gauss() + np.random.randn()), *labels


LOADERS = {
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "balanced": lambda: {"sampler": BalancedSampler(DATA[2])},
    "workers": lambda: {"shuffle": True, "num_workers": 1, "persistent_workers": True},
}


class Interrupted(Exception):
    pass


def train(
    checkpoint,
    interrupt_at=None,
    *,
    loader="shuffled",
    averager=SWAD,
    wrap=lambda model: model,
    epochs=3,
    batch_size=8,
    max_lr=0.1,
    total_steps=20,
    weight_decay=0.0,
    val_rows=30,
    device="cpu",
    **options,
):
    """Three steps an epoch, the last one short, with every kind of state and of randomness."""
    model = wrap(make_model(nn.BatchNorm1d(7), nn.Dropout(0.2)))
    biased = wrap(make_model(seed=1))
    # A resumed run must owe nothing to the seed.
    seed = 1 if checkpoint.exists() else 0
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    for seeder in (torch.manual_seed, random.seed, np.random.seed):
        seeder(seed + 2 * rank)
    optimizer = torch.optim.Adam(parameters_of(model, biased), weight_decay=weight_decay)

    steps = itertools.count(1)

    def interrupt(*_):
        if next(steps) == interrupt_at:
            raise Interrupted

    optimizer.register_step_post_hook(interrupt)
    trainer = Trainer(
        model,
        optimizer,
        GGDLoss(9, base=GroupDROLoss(GROUPS, step_size=0.5)),
        biased_models=biased,
        averager=averager and averager(model),
        scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr, total_steps),
        checkpoint=checkpoint,
        **{"accumulation_steps": 2, "checkpoint_every": 1, "val_every": 2, "log_every": 1}
        | options,
        device=device,
        progress=False,
    )
    train_loader = DataLoader(Augmented(*DATA), batch_size, **LOADERS[loader]())
    val_loader = DataLoader(TensorDataset(*make_data(val_rows, seed=1)), 16)
    history = trainer.fit(train_loader, val_loader, epochs=epochs)
    tensors = [*model.state_dict().values(), *biased.parameters()]
    return list(map(whole, tensors)), dataclasses.asdict(history)


def assert_identical(run, expected):
    assert_close(run[0], expected[0], rtol=0, atol=0)
    np.testing.assert_equal(run[1], expected[1])  # a figure that does not exist is NaN


@pytest.mark.parametrize(
    ("options", "interruptions"),
    [
        ({}, range(1, 10)),
        ({"loader": "own generator", "averager": None}, [3, 4, 9]),
        ({"loader": "balanced", "averager": WeightAverage}, [3, 4, 6]),
        ({"loader": "workers"}, [6]),
        ({"checkpoint_every": None, "val_every": None}, [2, 5, 9]),
        ({"precision": torch.float16, "log_every": 4}, [3, 6]),
    ],
)
def test_an_interrupted_run_ends_with_the_same_bits(tmp_path, options, interruptions):
    expected = train(tmp_path / "whole.pt", **options)
    for step in interruptions:
        with pytest.raises(Interrupted):
            train(tmp_path / f"{step}.pt", step, **options)
        assert_identical(train(tmp_path / f"{step}.pt", **options), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("options", [{}, {"averager": None, "precision": torch.float16}])
def test_an_interrupted_run_resumes_on_cuda(tmp_path, options):
    run = functools.partial(train, device="cuda", **options)
    with pytest.raises(Interrupted):
        run(tmp_path / "cut.pt", 5)
    assert_close(run(tmp_path / "cut.pt")[0], run(tmp_path / "whole.pt")[0])


def test_a_finished_run_gives_its_result_again_or_goes_further(tmp_path):
    path = tmp_path / "run.pt"
    short = train(path, epochs=1)
    assert_identical(train(path, epochs=1), short)
    assert_identical(train(path), train(tmp_path / "whole.pt"))


def saved_model(path):
    model = make_model(nn.BatchNorm1d(7), nn.Dropout(0.2), seed=2)
    load_checkpoint(path, model=model)
    return list(model.state_dict().values())


@pytest.mark.parametrize("averager", [SWAD, None])
def test_a_finished_runs_file_gives_the_model_that_fit_left(tmp_path, averager):
    options = {"averager": averager, "select_by": lambda result: result.loss}  # not the last
    for epochs in (1, 1, 2):
        tensors, _ = train(tmp_path / "run.pt", epochs=epochs, **options)
        saved = saved_model(tmp_path / "run.pt")
        assert_close(saved, tensors[: len(saved)], rtol=0, atol=0)
    assert_close(tensors, train(tmp_path / "whole.pt", epochs=2, **options)[0], rtol=0, atol=0)


KILLED_MID_WRITE = """
import os, pathlib, signal, sys, torch
from tests.checkpoint.test_resume import train

def save(content, file, real_save=torch.save):
    real_save(content, file)
    if content["ranks"][0]["history"]["steps"] == 5:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save
train(pathlib.Path(sys.argv[1]))
"""


def test_a_process_killed_while_it_writes(tmp_path, pytestconfig):
    path = tmp_path / "run.pt"
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_MID_WRITE, path], cwd=pytestconfig.rootpath
    )
    assert killed.returncode == -signal.SIGKILL
    assert {file.name for file in tmp_path.iterdir()} == {"run.pt", "run.pt.partial", "run.pt.lock"}
    assert_identical(train(path), train(tmp_path / "whole.pt"))
    assert {file.name for file in tmp_path.iterdir()} == {"run.pt", "whole.pt"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"averager": None}, "averager SWAD, not None"),
        ({"averager": WeightAverage}, "averager SWAD, not WeightAverage"),
        ({"batch_size": 9}, "batch_size 8, not 9"),
        ({"accumulation_steps": 1}, "accumulation_steps 2, not 1"),
        ({"loader": "balanced"}, "sampler RandomSampler, not BalancedSampler"),
        ({"precision": torch.bfloat16}, "precision"),
        ({"select_by": "loss"}, "select_by"),
        ({"max_lr": 0.2}, "lr 0.1, not 0.2"),
        ({"weight_decay": 0.5}, "weight_decay 0.0, not 0.5"),
        ({"total_steps": 40}, "total_steps 20, not 40"),
        ({"averager": functools.partial(SWAD, n_tolerance=2)}, "n_tolerance 6, not 2"),
        ({"val_rows": 31}, "validation set of length 30, not 31"),
        ({}, "damaged"),
    ],
)
def test_an_unfit_checkpoint_is_refused_and_kept(tmp_path, options, message):
    path = tmp_path / "run.pt"
    train(path, epochs=1)
    if not options:
        path.write_bytes(path.read_bytes()[:-100])
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match=message):
        train(path, **options)
    assert path.read_bytes() == before


def plain_trainer(path, criterion=None):
    model = make_model()
    optimizer, criterion = torch.optim.SGD(model.parameters(), 0.1), criterion or GGDLoss()
    return Trainer(model, optimizer, criterion, checkpoint=path, device="cpu", progress=False)


def test_a_second_fit_does_not_silently_undo_a_change(tmp_path):
    path, batches = tmp_path / "run.pt", split(DATA, 20)
    trainer = plain_trainer(path, GGDLoss(base=CrossEntropyLoss()))
    trainer.fit(batches, batches, epochs=1)
    with pytest.raises(CheckpointError, match="validation on, not None"):
        trainer.fit(batches, epochs=2)  # it would end on the first epoch's best weights
    other = GGDLoss(base=LogitAdjustedLoss([3, 2, 1]))
    with pytest.raises(CheckpointError, match="CrossEntropyLoss, not LogitAdjustedLoss"):
        plain_trainer(path, other).fit(batches, batches, epochs=2)
    trainer.optimizer.param_groups[0]["lr"] = 0.01
    with pytest.raises(CheckpointError, match=r"lr 0\.1, not 0\.01"):
        trainer.fit(batches, batches, epochs=2)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9),
        lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 1, 2),
        lambda optimizer: lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 1)], [3]
        ),
    ],
)
def test_a_rate_that_a_scheduler_moved_is_no_change(tmp_path, schedule):
    def scheduled():
        trainer = plain_trainer(tmp_path / "run.pt")
        trainer.scheduler = schedule(trainer.optimizer)
        return trainer

    batches, first = split(DATA, 20), scheduled()
    for trainer, epochs in ((first, 2), (first, 3), (scheduled(), 4)):
        assert trainer.fit(batches, batches, epochs=epochs).epochs == epochs
        assert trainer.optimizer.param_groups[0]["lr"] < 0.1


def forbid_writing(monkeypatch):
    """Permissions would not do, since root may write anywhere."""

    def open_to_read(path, mode="r", *arguments, real_open=Path.open, **options):
        if "r" not in mode:
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_to_read)


def test_a_finished_run_gives_its_result_from_a_read_only_folder(tmp_path, monkeypatch):
    expected = train(tmp_path / "run.pt", epochs=1)
    forbid_writing(monkeypatch)
    assert_identical(train(tmp_path / "run.pt", epochs=1), expected)


def test_an_unwritable_folder_is_refused_before_training(tmp_path, monkeypatch):
    forbid_writing(monkeypatch)
    trainer = plain_trainer(tmp_path / "run.pt")
    with pytest.raises(PermissionError):
        trainer.fit([DATA], epochs=1)
    assert_close(trainer.model.state_dict(), make_model().state_dict(), rtol=0, atol=0)
