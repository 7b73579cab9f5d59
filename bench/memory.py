"""The most memory that one step adds."""

import ctypes
import re
from pathlib import Path

import torch

from bench.tables import Step


def peak_bytes(step: Step, device: torch.device) -> int:
    """On a CPU this is resident memory, under Linux and glibc, so the kernels' scratch counts."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    # Freed memory that is still resident would be reused unseen.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _highest_resident_bytes()
    step()
    return max(_highest_resident_bytes() - before, 0)


def _highest_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
