"""Checkpoints: the parts of a run in one file, restored all together or not at all."""

import math
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from robustops.checkpoint.file import CheckpointError, claimed, located, read, write
from robustops.checkpoint.health import check_no_worse
from robustops.checkpoint.meeting import meet_all_ranks
from robustops.checkpoint.settings import first_difference, undone_by_loading
from robustops.checkpoint.sharding import gather_states, meshes_of, restore_shards, sharded_as
from robustops.checkpoint.upgrade import without_data_parallel
from robustops.checkpoint.values import decoded, encoded, is_same, kind_of
from robustops.support import ranks
from robustops.support.parallel import unwrap
from robustops.support.randomness import RandomState
from robustops.support.roles import FollowsModel, is_criterion
from robustops.support.trees import on_host, snapshot

_RANDOM = "random state"


def save_checkpoint(path: str | os.PathLike[str], /, **parts: Any) -> None:
    """Save each part's `state_dict()`, or the part itself if it has none, and the random state.

    The file at `path` is replaced only once the new one is whole and on disk. Under
    `torch.distributed` every rank calls this, and rank 0 writes.

    Args:
        path: the file, whose folder is made if need be.
        parts: under any names, objects with a `state_dict`, `Groups`, tensors and plain values.

    Raises:
        CheckpointError: another run is using the file, weights that are finite in it no longer
            are, a part could not be read back, or a rank never came. The file is unchanged.

    >>> import tempfile
    >>> model = nn.Linear(2, 2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_checkpoint(f"{folder}/run.pt", model=model, step=7)
    ...     load_checkpoint(f"{folder}/run.pt", model=model)
    {'step': 7}
    """
    meet_all_ranks("save_checkpoint")
    with claimed(path := located(path)):
        write_parts(path, parts)


def load_checkpoint(
    path: str | os.PathLike[str], /, *, restore_random_state: bool | None = None, **parts: Any
) -> dict[str, Any]:
    """Restore the given parts, and return the plain values that were saved.

    Saved parts that are not given are left out. So `model=` alone loads, from a finished
    `Trainer`'s file, the weights that `fit` left. Every rank calls this. Weights load on any
    number of ranks; a run resumes on the number that saved it, or in one process.

    Args:
        path: a file that `save_checkpoint` or a `Trainer` wrote.
        restore_random_state: by default true if the call resumes a run, which is when it is given
            an optimiser, or else all that was saved, if that is more than models and averages.
        parts: by their saved names. A plain value must equal the saved one, which guards a
            run's settings.

    Returns:
        The saved parts that have no state dict, by name.

    Raises:
        CheckpointError: the file is damaged or does not fit, or loading would undo a new setting
            of an optimiser, a scheduler or a criterion. No part is changed.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_checkpoint(f"{folder}/run.pt", model=nn.Linear(2, 2), step=7, fold=3)
    ...     load_checkpoint(f"{folder}/run.pt", model=nn.Linear(2, 2), fold=3)["step"]
    7
    """
    meet_all_ranks("load_checkpoint")
    path = located(path)
    with ranks.failing_together():
        content = read(path)
        for name, part in parts.items():
            saved = content.get("settings", {}).get(name, {})
            if difference := first_difference(saved, undone_by_loading(part)):
                raise CheckpointError(
                    f"the {name} in {path} was saved with {difference}, and loading would undo "
                    "the change; build it as it was and change it after loading, or leave it out"
                )
    if restore_random_state is None:
        restore_random_state = _is_resuming(parts, content["kinds"])
    return restore_parts(path, content, parts, with_random_state=restore_random_state)


def write_parts(path: Path, parts: dict[str, Any]) -> None:
    """`save_checkpoint`, for a caller that has claimed the file."""
    stateful = _having("state_dict", parts) | {_RANDOM: RandomState()}
    with ranks.failing_together():
        state = {name: part.state_dict() for name, part in stateful.items()}
        state |= {name: encoded(part) for name, part in parts.items() if name not in stateful}
    states, shards = gather_states(state)
    with ranks.failing_together():
        if ranks.rank() == 0:
            check_no_worse(path, parts | stateful, states)
            kinds = {name: _kind(part) for name, part in stateful.items()}
            settings = {name: undone_by_loading(part) for name, part in stateful.items()}
            write(path, {"kinds": kinds, "settings": settings, "ranks": states, "shards": shards})


def restore_parts(
    path: Path,
    content: dict[str, Any],
    parts: dict[str, Any],
    *,
    with_random_state: bool = True,
    check: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Load the parts from the content of `path`. If that fails, or then `check` does, undo it."""
    stateful = _having("load_state_dict", parts)
    stateful |= {_RANDOM: RandomState()} if with_random_state else {}
    with ranks.failing_together():
        state, kinds = _own_state(content, path, stateful), content["kinds"]
        state, kinds = without_data_parallel(state, kinds, stateful)
        for name, part in (parts | stateful).items():
            if name not in state:
                raise CheckpointError(f"{path} holds no {name}, only {', '.join(state)}")
            saved = kinds.get(name, state[name])
            if not is_same(saved, _kind(part) if name in stateful else encoded(part)):
                given = _kind(part) if name in stateful else part
                raise CheckpointError(f"{path} was saved with {name} {decoded(saved)}, not {given}")

    meshes = meshes_of([_live_tensors(part) for part in stateful.values()])
    # An optimiser keeps the copy that it is given, so the others' come and go before that is made.
    in_order = sorted(stateful.items(), key=lambda item: isinstance(item[1], Optimizer))
    with ExitStack() as undo, ranks.failing_together():
        for name, part in in_order:
            undo.enter_context(_undone_on_error(part))
            with _not_fitting(f"the {name} in {path}"):
                if isinstance(part, nn.Module):
                    part.load_state_dict(sharded_as(state[name], part.state_dict()))
                else:
                    # An averager makes its own copy, on whichever device it keeps each mean.
                    to_host = isinstance(part, FollowsModel)
                    part.load_state_dict(
                        restore_shards(state[name], content["shards"], meshes, to_host=to_host)
                    )
        with _not_fitting(str(path)):
            check()
    return {name: decoded(snapshot(state[name])) for name in state if name not in kinds}


def replace_part(path: Path, name: str, part: Any, *, keep_as: str) -> None:
    """Save `part` as `name` in a claimed file, and move the state that was there to `keep_as`."""
    states, shards = gather_states({name: part.state_dict()})
    with ranks.failing_together():
        if ranks.rank() == 0:
            check_no_worse(path, {name: part}, states)
            content = read(path)
            for rank, state in enumerate(states):
                saved, kinds = content["ranks"][rank], content["kinds"]
                saved, upgraded_kinds = without_data_parallel(saved, kinds, {name: part})
                content["ranks"][rank] = saved | {keep_as: saved[name]} | state
            write(path, content | {"kinds": upgraded_kinds, "shards": content["shards"] + shards})


def _having(method: str, parts: dict[str, Any]) -> dict[str, Any]:
    """The parts with this method, free of the wrappers that would prefix their keys."""
    return {
        name: unwrap(part) if isinstance(part, nn.Module) else part
        for name, part in parts.items()
        if hasattr(part, method)
    }


def _is_resuming(parts: dict[str, Any], kinds: dict[str, str]) -> bool:
    stateful = _having("load_state_dict", parts)
    progress = [p for p in stateful.values() if is_criterion(p) or not _holds_weights(p)]
    is_whole = kinds.keys() - {_RANDOM} <= stateful.keys()
    return any(is_whole or isinstance(part, Optimizer) for part in progress)


def _holds_weights(part: Any) -> bool:
    return isinstance(part, nn.Module | FollowsModel)


def _kind(part: Any) -> str:
    """What must match beyond the checks of the part's own `load_state_dict`.

    It is stored and compared as text, so its wording is part of the format.
    """
    kind = kind_of(part)
    if isinstance(part, Optimizer):
        # An optimiser takes any state of the right length, and fails at its next step.
        shapes = [[tuple(p.shape) for p in group["params"]] for group in part.param_groups]
        size = sum(math.prod(shape) for group in shapes for shape in group)
        checksum = zlib.crc32(repr(shapes).encode())
        return f"{kind} over {size:,} weights (parameter shapes {checksum:08x})"
    return kind


def _own_state(content: dict[str, Any], path: Path, stateful: dict[str, Any]) -> dict[str, Any]:
    states: list[dict[str, Any]] = content["ranks"]
    if ranks.world_size() == len(states):
        return states[ranks.rank()]
    if ranks.world_size() > 1 and not all(map(_holds_weights, stateful.values())):
        raise CheckpointError(
            f"{path} was saved with world size {len(states)}, not {ranks.world_size()}; "
            "only the weights can be loaded on another number of ranks"
        )
    return states[0]


def _live_tensors(part: Any) -> Any:
    if isinstance(part, Optimizer):
        return part.param_groups
    return (part.model if isinstance(part, FollowsModel) else part).state_dict()


@contextmanager
def _undone_on_error(part: Any) -> Iterator[None]:
    # An optimiser and an averager load into new tensors, so their old ones need no copy.
    if isinstance(part, FollowsModel):
        undo = part._prepare_undo()
    elif type(part).__module__.startswith("torch.optim.") and isinstance(part, Optimizer):
        undo = partial(part.load_state_dict, part.state_dict())
    else:
        undo = partial(part.load_state_dict, on_host(part.state_dict()))
    try:
        yield
    except BaseException:
        undo()
        raise


@contextmanager
def _not_fitting(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{subject} does not fit: {error}") from error
