import errno
import functools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

from robustops.averaging import SWAD, WeightAverage
from robustops.checkpoint import CheckpointError
from robustops.losses import CrossEntropyLoss, GGDLoss, LogitAdjustedLoss
from tests.support.problems import make_model, split
from tests.support.resumed_runs import (
    DATA,
    Interrupted,
    assert_identical,
    plain_trainer,
    saved_model,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*SWAD", "ignore:.*lr_scheduler.step")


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
from tests.support.resumed_runs import train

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
