"""Chooses the back end that does an op's arithmetic.

Each back end is a package with the modules `steps` (see `interface`) and `average`, which offer the
same functions in all of them. `reference` defines those.
"""

import functools
import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
BACKENDS = ("reference", "triton", *INSTRUCTION_SETS)

# Set by `use_backend`.
forced: str | None = None


def backend_name(device: torch.device | str = "cpu") -> str:
    """Name the back end that runs on `device`: an instruction set, "triton" or "reference"."""
    return forced or _default_backend(torch.device(device).type)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run all ops on one back end, in every thread. Keep each backward pass inside the block."""
    global forced
    if name not in BACKENDS:
        raise ValueError(f"the back end must be one of {BACKENDS}, got {name!r}")
    if name in INSTRUCTION_SETS and name not in supported_instruction_sets():
        raise ValueError(f"this CPU runs {supported_instruction_sets()}, not {name!r}")
    previous, forced = forced, name
    try:
        yield
    finally:
        forced = previous


def load(family: str, tensor: torch.Tensor) -> Any:
    """Return the module that holds a family's kernels for the device of `tensor`."""
    return _load(family, "cpu" if tensor.is_cpu else tensor.device.type, forced)


def supported_instruction_sets() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: INSTRUCTION_SETS.index(_default_backend("cpu")) + 1]


@functools.cache
def _default_backend(device_type: str) -> str:
    if device_type == "cpu":
        capability = torch.backends.cpu.get_cpu_capability().lower()
        return capability if capability in INSTRUCTION_SETS else "portable"
    return "triton" if device_type == "cuda" else "reference"


@functools.cache
def _load(family: str, device_type: str, name: str | None) -> Any:
    name = name or _default_backend(device_type)
    if name in INSTRUCTION_SETS and device_type != "cpu":
        raise ValueError(f"the {name} back end cannot read {device_type} tensors")
    if name == "triton" and importlib.util.find_spec("triton") is None:
        raise ImportError(
            "robustops runs on GPUs through Triton, which is not installed. Install the version "
            'that your torch requires, or run plain PyTorch inside use_backend("reference").'
        )
    package = "cpu" if name in INSTRUCTION_SETS else name
    return importlib.import_module(f"robustops.kernels.{package}.{family}")
