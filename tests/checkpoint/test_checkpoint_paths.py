"""Where a checkpoint goes, and that one run at a time writes it."""

import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from robustops.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from tests.support.resumed_runs import DATA, plain_trainer


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def test_a_tilde_is_the_home_folder(home):
    save_checkpoint("~/runs/own.pt", step=1)
    assert load_checkpoint("~/runs/own.pt") == {"step": 1}
    plain_trainer("~/runs/a.pt").fit([DATA], epochs=2)
    assert plain_trainer("~/runs/a.pt").fit([DATA], epochs=1).epochs == 2
    assert sorted(os.listdir(home / "runs")) == ["a.pt", "own.pt"]
    assert os.listdir() == ["home"]


def test_a_run_in_a_folder_named_tilde_still_resumes(home):
    plain_trainer(home.with_name("~") / "a.pt").fit([DATA], epochs=2)
    assert plain_trainer("~/a.pt").fit([DATA], epochs=1).epochs == 2


def test_a_second_writer_in_the_same_process_is_refused(tmp_path):
    path, link, refused = tmp_path / "run.pt", tmp_path / "link.pt", []
    link.symlink_to(path)

    def intrude(*_):
        for attempt in (
            lambda: plain_trainer(link).fit([DATA], epochs=1),
            lambda: save_checkpoint(path, step=1),
        ):
            with pytest.raises(CheckpointError, match="in use by another run") as error:
                attempt()
            refused.append(error)

    trainer = plain_trainer(path)
    trainer.optimizer.register_step_post_hook(intrude)
    trainer.fit([DATA], epochs=2)
    assert len(refused) == 4
    assert plain_trainer(link).fit([DATA], epochs=3).epochs == 3


# The child stands for a loader's worker, which outlives a killed run for a while.
RUN_THAT_WAITS = """
import os, sys
from tests.support.resumed_runs import DATA, plain_trainer

def wait(*_):
    if os.path.exists(sys.argv[1]):
        if os.fork():
            print("training", flush=True)
        sys.stdin.read()
        os._exit(0)

trainer = plain_trainer(sys.argv[1])
trainer.optimizer.register_step_post_hook(wait)
trainer.fit([DATA], epochs=2)
"""


def test_the_lock_keeps_another_process_out_and_dies_with_its_own(tmp_path, pytestconfig):
    path = tmp_path / "run.pt"
    command = [sys.executable, "-c", RUN_THAT_WAITS, path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, **pipes) as first:
        assert first.stdout.readline() == b"training\n"
        for _ in range(2):  # a refusal leaves the lock in place
            with pytest.raises(CheckpointError, match="in use by another run"):
                plain_trainer(path).fit([DATA], epochs=2)
        load_checkpoint(path, model=plain_trainer(None).model)
        first.kill()
        assert first.wait() == -signal.SIGKILL
        assert plain_trainer(path).fit([DATA], epochs=2).epochs == 2
    assert list(tmp_path.iterdir()) == [path]


def test_a_disk_without_locks_is_still_written(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    save_checkpoint(tmp_path / "run.pt", step=1)
    assert load_checkpoint(tmp_path / "run.pt") == {"step": 1}
