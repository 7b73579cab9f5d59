import importlib.util
import os

import pytest
import torch
from hypothesis import settings

from robustops import kernels
from tests.support.processes import share_imports
from tests.support.threads import two_threads as two_threads

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=25_000, derandomize=False
)
settings.load_profile("quick")
share_imports()

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON and not HAS_GPU:
    # Read when a kernel is defined, so it is set before any is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    importlib.import_module("tests.support.triton_interpreter").patch_language_once()


@pytest.fixture(params=["reference", *kernels.supported_instruction_sets(), "triton"])
def device(request):
    """Runs the test once on each back end, and gives the device that its tensors belong on.

    Triton runs on the GPU if there is one, and else under its interpreter.
    """
    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    with kernels.use_backend(request.param):
        yield torch.device("cuda" if request.param == "triton" and HAS_GPU else "cpu")


@pytest.fixture
def kernel_device(device):
    """As `device`, for what only the fused kernels do."""
    if kernels.backend_name() == "reference":
        pytest.skip("plain PyTorch")
    return device


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
