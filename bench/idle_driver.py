"""A CUDA driver that does nothing but count launches, for machines without a GPU.

Triton compiles for an H100 and goes through its real launcher, so a step takes the host as long as
it would there, less the driver's own share. Results are garbage.
"""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import torch
from triton.backends.nvidia import driver as nvidia
from triton.runtime import driver

# Functions that answer through their first argument. `query` is their second, as in cuda.h.
_ANSWERS = {
    "cuCtxGetCurrent": ("long", "1"),
    "cuModuleLoadData": ("long", "1"),
    "cuModuleGetFunction": ("long", "1"),
    "cuCtxGetDevice": ("int", "0"),
    "cuDeviceGet": ("int", "0"),
    "cuDriverGetVersion": ("int", "13000"),
    # Only the limit of threads is not 0.
    "cuFuncGetAttribute": ("int", "query ? 0 : 1024"),
    # The warp's size, and otherwise a limit that no kernel reaches.
    "cuDeviceGetAttribute": ("int", "query == 10 ? 32 : 200000"),
}


class _Driver(nvidia.CudaDriver):
    def __init__(self) -> None:
        super().__init__()
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0
        self.get_device_capability = lambda device: (9, 0)


def install(folder: Path) -> ctypes.c_long:
    """Build the driver in `folder` and make it Triton's. Returns its running count of launches."""
    # Torch remembers this answer, and so never meets the stand-in.
    if torch.cuda.is_available():
        raise RuntimeError("this machine has a GPU, so time whole steps with scripts/gpu")
    wanted = re.findall(r"\bcu[A-Z]\w+", Path(nvidia.__file__).with_suffix(".c").read_text())
    bodies = {name + version: "() {" for name in wanted for version in ("", "_v2")}
    bodies["cuLaunchKernelEx"] = "() { ++launches;"
    for name, (kind, value) in _ANSWERS.items():
        bodies[name] = f"({kind} *answer, int query) {{ *answer = {value};"
    source, library = folder / "driver.c", folder / "libcuda.so.1"
    functions = [f"int {name}{body} return 0; }}" for name, body in bodies.items()]
    source.write_text("\n".join(["long launches;", *functions]))
    command = ["cc", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run([*command, str(source), "-o", str(library)], check=True)
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder / "cache"))
    launches = ctypes.c_long.in_dll(ctypes.CDLL(str(library)), "launches")
    driver.set_active(_Driver())
    return launches
