"""Random draws that repeat, and that leave the global generators as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from robustops.support.randomness import RandomState


def _derive_seed(seed: int, purpose: str) -> int:
    """Return a seed for one purpose.

    Used as it stands, seed 0 would replay the draws behind a model or labels that the user made
    after `torch.manual_seed(0)`, and a "fresh" initialisation would be the old one.
    """
    return random.Random(f"{purpose} {seed}").getrandbits(32)


def make_generator(seed: int, purpose: str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(_derive_seed(seed, purpose))


@contextmanager
def seeded(seed: int, purpose: str) -> Iterator[None]:
    """Seed torch, numpy and `random`, and put their states back on exit."""
    accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
    devices = range(torch.accelerator.device_count())  # manual_seed reaches every one of them.
    with RandomState().preserved(), torch.random.fork_rng(devices, device_type=accelerator.type):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(_derive_seed(seed, purpose))
        yield
