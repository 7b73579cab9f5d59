"""The state of the global random number generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class RandomState:
    """The generators of Python, numpy, torch and the current GPU, and any others given."""

    checkpoint_kind = "RandomState"

    def __init__(self, *generators: torch.Generator) -> None:
        self._generators = (torch.default_generator, *generators)

    def state_dict(self) -> dict[str, Any]:
        numpy_name, numpy_keys, *numpy_rest = np.random.get_state()
        return {
            "python": random.getstate(),
            "numpy": (numpy_name, np.asarray(numpy_keys).tolist(), *numpy_rest),
            "torch": [generator.get_state() for generator in self._generators],
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["torch"]) != len(self._generators):
            raise ValueError("the loader has gained or lost a generator since it was saved")
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        for generator, saved in zip(self._generators, state["torch"], strict=True):
            generator.set_state(saved)
        if state["cuda"] is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])

    @contextmanager
    def preserved(self) -> Iterator[None]:
        state = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(state)
