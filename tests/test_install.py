"""The committed tree installs outside the checkout by each route, and runs the demo.

Each route compiles the C++ for the Python that runs this, whose torch it borrows.
"""

import email
import os
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

import robustops
from robustops.kernels import supported_instruction_sets

pytestmark = pytest.mark.large

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


def tracked(clone, *paths):
    return set(run("git", "ls-files", *paths, cwd=clone).splitlines())


def build(clone, kind):
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", clone.parent / kind, cwd=clone)
    (archive,) = (clone.parent / kind).iterdir()
    return archive


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    return folder / "clone"


@pytest.fixture(scope="module")
def wheel(clone):
    return build(clone, "wheel")


@pytest.fixture(scope="module")
def sdist(clone):
    return build(clone, "sdist")


@pytest.fixture
def git(clone):
    return f"git+{clone.as_uri()}"


def test_the_wheel_holds_the_package_and_nothing_else(clone, wheel):
    information = f"robustops-{robustops.__version__}.dist-info/"
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if not name.startswith(information)}
        metadata = email.message_from_bytes(archive.read(f"{information}METADATA"))
    compiled = {name for name in files if name.endswith(".so")}
    assert files - compiled == tracked(clone, "robustops")
    assert "robustops/py.typed" in files
    assert {name.partition(".")[0] for name in compiled} >= {
        f"robustops/kernels/cpu/_{name}" for name in supported_instruction_sets()
    }
    assert f"## {metadata['Version']}\n" in (clone / "CHANGELOG.md").read_text(encoding="utf-8")


def test_the_sdist_holds_what_a_build_needs_and_nothing_else(clone, sdist):
    with tarfile.open(sdist) as archive:
        files = {member.name.partition("/")[2] for member in archive if member.isfile()}
    sources = {name for name in files if not name.startswith("robustops.egg-info/")}
    assert sources - {"PKG-INFO", "setup.cfg"} == tracked(clone, "robustops", "csrc") | {
        *("CHANGELOG.md", "CMakeLists.txt", "MANIFEST.in"),
        *("README.md", "pyproject.toml", "setup.py"),
    }


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs_the_demo(route, request, tmp_path):
    source = request.getfixturevalue(route)
    venv.create(tmp_path, with_pip=True)
    python = tmp_path / "bin/python"
    run(python, "-m", "pip", "install", "--no-deps", source, cwd=tmp_path)
    # Only now, so that the build is seen to need no torch.
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    borrowed = [path for path in sys.path if not ROOT.is_relative_to(Path(path).resolve())]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))

    origin = run(python, "-c", "import robustops; print(robustops.__file__)", cwd=tmp_path)
    assert Path(origin.strip()).samefile(packages / "robustops/__init__.py")
    output = run(python, "-m", "robustops.demo", cwd=tmp_path)
    print(output)
    assert "Back end: " in output
    assert all(method in output for method in ("Group DRO", "GGD", "Logit adjustment", "SWAD"))
