"""A checkpoint on disk: where it is, who may write it, and how it is written and read."""

import errno
import fcntl
import os
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from robustops.support import ranks

FORMAT_VERSION = 1
_VERSION_KEY = "robustops_checkpoint"
_TAKEN = (errno.EACCES, errno.EAGAIN)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)

# A POSIX lock does not keep out the process that holds it.
_in_this_process: dict[tuple[int, Path], threading.Lock] = {}


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, is in use, or does not fit the objects it is loaded into.

    >>> import robustops
    >>> robustops.load_checkpoint(robustops.__file__)  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    CheckpointError: ... is damaged or is not a checkpoint
    """


def located(path: str | os.PathLike[str]) -> Path:
    """The file itself, so that links keep pointing at it and a change of folder leaves it."""
    given, at_home = Path(path), Path(os.path.expanduser(path))
    # Version 0.2.0 made a folder named ~, and the runs in it must still resume.
    return (given if given.is_file() and not at_home.exists() else at_home).resolve()


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Keep other writers away from `path`. Every rank calls this, and rank 0 holds the lock."""
    with ExitStack() as stack:
        with ranks.failing_together():
            if ranks.rank() == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(path))
        yield


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """A POSIX lock ends with its process, where `flock` would live on in a loader's workers."""
    in_use = CheckpointError(f"{path} is in use by another run; give each run a file of its own")
    own = _in_this_process.setdefault((os.getpid(), path), threading.Lock())
    if not own.acquire(blocking=False):
        raise in_use
    with ExitStack() as stack:
        stack.callback(own.release)
        lock = path.with_name(f"{path.name}.lock")
        try:
            while True:
                file = stack.enter_context(lock.open("ab"))
                if not _try_lock(file.fileno()):
                    raise in_use
                # The last holder may have deleted the file between these two calls.
                if lock.exists() and os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                    break
            stack.callback(lock.unlink, missing_ok=True)
        except OSError as error:
            # A finished run gives its result from a read-only folder too.
            if error.errno not in _READ_ONLY or not path.exists():
                raise
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (*_TAKEN, *_NO_LOCKS):
            raise
        return error.errno in _NO_LOCKS  # some clusters mount their disks without locks
    return True


def write(path: Path, content: dict[str, Any]) -> None:
    partial = path.with_name(f"{path.name}.partial")
    checksums = torch.serialization.get_crc32_options()
    try:
        torch.serialization.set_crc32_options(True)
        with partial.open("wb") as file:
            torch.save({_VERSION_KEY: FORMAT_VERSION, **content}, file)
            file.flush()
            os.fsync(file.fileno())
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise CheckpointError(
                f"{path} was not written: the state holds {', '.join(sorted(unsafe))}, "
                "which torch.load(weights_only=True) could not read back"
            )
        partial.replace(path)
    finally:
        torch.serialization.set_crc32_options(checksums)
        partial.unlink(missing_ok=True)


def read(path: Path) -> dict[str, Any]:
    """The file's content. Its tensors map the file, and take no memory until they are copied."""
    with path.open("rb") as file:
        try:
            # torch.load does not check the archive's checksums, and would load flipped bits.
            if (record := zipfile.ZipFile(file).testzip()) is not None:
                raise zipfile.BadZipFile(f"{record} fails its checksum")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:
            raise CheckpointError(f"{path} is damaged or is not a checkpoint: {error}") from error
    if not isinstance(content, dict) or _VERSION_KEY not in content:
        raise CheckpointError(f"{path} is not a robustops checkpoint")
    if content[_VERSION_KEY] != FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {content[_VERSION_KEY]}, "
            f"and this robustops reads version {FORMAT_VERSION}"
        )
    return content
