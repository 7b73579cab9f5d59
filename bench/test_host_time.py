"""The host time of each Triton step, beside a whole step of torch's loss on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.tables import Timing

TABLE = "Host time of a GPU step at 128 x 2 (no kernel runs)"


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's own tables include the host")
def test_host_time(request: pytest.FixtureRequest, timings: list[Timing]) -> None:
    pytest.importorskip("triton")
    # In a process of its own, because it replaces the CUDA driver.
    output = subprocess.check_output(
        [sys.executable, "-m", "bench.host_time", str(request.config.getoption("--rounds"))],
        cwd=Path(__file__).parent.parent,
        env={**os.environ, "TRITON_INTERPRET": "0"},
    )
    for record in map(json.loads, output.splitlines()):
        count = record["launches"]["robustops"]
        cell = f"{record['cell']} ({count} launch{'es' * (count != 1)})"
        for name, seconds in record["seconds"].items():
            role = "ours" if name == "robustops" else "context"
            timings.append(Timing(TABLE, cell, name, role, seconds, None))
