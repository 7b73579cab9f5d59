"""scripts/setup, in a folder with no project to install."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / ".python-version", tmp_path)
    return tmp_path


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def set_up(folder, python):
    environment = {**os.environ, "PYTHON": str(python)}
    command = [folder / "scripts/setup", "demo"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_python_that_is_too_old_is_named(folder):
    result = set_up(folder, program(folder / "old", '[ "$1" = -V ] && echo Python 3.11.7'))
    assert result.returncode == 1
    assert "needs Python 3.15 or later" in result.stderr
    assert "Python 3.11.7" in result.stderr
    assert not (folder / ".venv").exists()


def test_an_environment_that_another_python_made_is_rebuilt(folder):
    for name in ("python", "pip"):
        program(folder / ".venv/bin" / name, "echo 3.11.7 /usr")
    stamp = folder / ".venv/installed-demo"
    stamp.touch()
    assert "Rebuilding .venv" in set_up(folder, sys.executable).stderr
    assert not stamp.exists()
    assert "Rebuilding" not in set_up(folder, sys.executable).stderr
