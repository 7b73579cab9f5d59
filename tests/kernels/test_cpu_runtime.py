"""Threads, forks, memory and size on the C++ back end."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import robustops
from robustops import kernels
from tests.support.samples import FEATURES, Sample

pytestmark = pytest.mark.usefixtures("two_threads")


def results(inputs):
    means = inputs.group_loss().mean
    return means.detach(), torch.autograd.grad(means.sum(), inputs.logits)[0]


@pytest.mark.parametrize("backend", kernels.supported_instruction_sets())
@pytest.mark.parametrize(
    "sample",
    [
        Sample((100_003, 3), "ignored", num_groups=7),
        Sample((60_001, 11), "ignored", num_groups=3000),
        Sample((301, 700), FEATURES[9]),
    ],
    ids=str,
)
def test_the_same_bits_at_every_thread_count(backend, sample):
    inputs = sample.build("cpu", torch.float32)
    with robustops.use_backend(backend):
        expected = results(inputs)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert_close(results(inputs), expected, rtol=0, atol=0)


def test_two_python_threads():
    batches = [Sample((20_000, 9)).build("cpu", torch.float32) for _ in range(8)]
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(results, batches)), list(map(results, batches)), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_hang():
    logits, target = torch.randn(100_000, 4), torch.randint(4, (100_000,))
    expected = robustops.cross_entropy(logits, target).item()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(robustops.cross_entropy(logits, target).item() != expected),
        daemon=True,
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "sample",
    [
        Sample((64, 5000), "ignored"),
        Sample((64, 5000), FEATURES[9]),
        Sample((4, 5000, 16), "ignored bias sample_groups", "shifted_tokens"),
        Sample((4, 500, 16, 10), "ignored", "classes_last"),
    ],
    ids=str,
)
def test_a_step_allocates_little_beyond_the_gradient(sample):
    inputs = sample.build("cpu", torch.bfloat16)
    with torch.profiler.profile(profile_memory=True) as profile:
        results(inputs)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert inputs.logits.nbytes <= allocated < 1.05 * inputs.logits.nbytes


def test_counts_are_exact_past_float32():
    rows = 2**24 + 3
    result = robustops.group_reduce(torch.ones(rows), torch.zeros(rows, dtype=torch.uint8), 1)
    assert (result.count.item(), result.mean.item()) == (rows, 1)


def test_importing_loads_nothing_optional():
    code = """if True:
        import sys, torch
        before = set(sys.modules)
        import robustops
        robustops.cross_entropy(torch.ones(1, 2), torch.tensor([0]))
        print(*set(sys.modules) - before)
    """
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "robustops" in loaded
    assert not loaded & {"triton", "matplotlib", "torch._dynamo", "robustops.diagnostics"}
