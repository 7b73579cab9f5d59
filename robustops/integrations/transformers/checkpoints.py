"""The file that holds a criterion's state in a Transformers checkpoint."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from robustops.checkpoint.file import CheckpointError

CRITERION_FILE = "criterion.safetensors"


def save_criterion(criterion: nn.Module, names: Sequence[str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    state = {name: tensor.contiguous() for name, tensor in criterion.state_dict().items()}
    save_file(state, folder / CRITERION_FILE, metadata={"group_names": json.dumps(list(names))})


def load_criterion(criterion: nn.Module, names: Sequence[str], folder: Path) -> None:
    """Restores what training has moved. The criterion's settings stay as the user gave them."""
    path = folder / CRITERION_FILE
    try:
        with safe_open(path, "pt") as file:
            saved_names = json.loads((file.metadata() or {}).get("group_names", "[]"))
        places = {name: place for place, name in enumerate(saved_names)}
        if any(places.get(name, place) != place for place, name in enumerate(names)):
            raise ValueError(f"its groups are in the order {saved_names}, not {list(names)}")
        state, own = load_file(path), criterion.state_dict()
        state.pop("weight", None)
        criterion.load_state_dict(state | ({"weight": own["weight"]} if "weight" in own else {}))
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        raise CheckpointError(f"cannot resume the criterion from {path}: {error}") from error
