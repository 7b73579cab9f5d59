"""Loads the compiled module for this CPU."""

import functools
import importlib
from types import ModuleType

from robustops import kernels


def native() -> ModuleType:
    return _load(kernels.forced)


@functools.cache
def _load(forced: str | None) -> ModuleType:
    name = forced or kernels.backend_name()
    try:
        return importlib.import_module(f"robustops.kernels.cpu._{name}")
    except ImportError as error:
        raise ImportError(
            f"robustops cannot load its compiled {name} kernels ({error}). Build them with "
            "`pip install .` in the source folder, which needs a C++ compiler."
        ) from error
