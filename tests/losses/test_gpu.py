"""Launch counts, which the interpreter can show, and what only a real GPU can."""

import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import robustops as ro
from tests.losses.every_loss import Batch, each, value_and_gradient
from tests.losses.samples import Sample
from tests.losses.test_every_loss import assert_as_oracle
from tests.losses.test_samples import check_against_oracle

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CRITERIA = pytest.mark.parametrize(
    "make",
    [
        lambda size: ro.GroupDROLoss(size, step_size=0.5, weight=range(1, 11), label_smoothing=0.1),
        lambda size: ro.GroupCVaRLoss([1] * size),
    ],
    ids=["dro", "cvar"],
)


def step(criterion, inputs):
    loss = criterion(inputs.logits, inputs.target, inputs.group)
    return loss.detach(), torch.autograd.grad(loss, inputs.logits)[0]


@CRITERIA
def test_three_launches_forward_and_one_backward(make):
    interface = pytest.importorskip("triton.runtime.jit").KernelInterface
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = Sample((50, 10), "ignored", num_groups=1024).build(device, torch.float32)
    criterion = make(1024)
    spy = mock.patch.object(
        interface, "__getitem__", autospec=True, side_effect=interface.__getitem__
    )
    with ro.use_backend("triton"), spy as launches:
        loss = criterion(inputs.logits, inputs.target, inputs.group)
        assert launches.call_count == 3
        loss.backward()
        assert launches.call_count == 4


@needs_gpu
@pytest.mark.parametrize(
    "sample",
    [
        Sample((3_000_001, 2), "ignored", num_groups=16),
        Sample((500_000, 10), "ignored", num_groups=1024),
        Sample((500_000, 7), "ignored", num_groups=100_000),
        Sample((67, 262144), "ignored"),
    ],
    ids=str,
)
def test_many_programs_agree_and_repeat(sample):
    inputs = sample.build("cuda", torch.float32)
    check_against_oracle(inputs)
    first, second = (step(ro.GroupDROLoss(sample.num_groups), inputs) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)


def assert_replay_equals_eager(captured, eager, logits):
    """On a side stream, and without waiting for it."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        captured(), eager()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            replayed = captured()
        for _ in range(3):
            logits.detach().normal_()
            graph.replay()
            torch.cuda.set_sync_debug_mode("error")
            try:
                expected = eager()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert_close(replayed, expected, rtol=0, atol=0)


@needs_gpu
@CRITERIA
@pytest.mark.parametrize("size", [4, 5000])
def test_graph_replay_with_few_and_many_groups(make, size):
    inputs = Sample((4096, 10), "ignored", num_groups=size).build("cuda", torch.float32)
    steps = (partial(step, make(size), inputs) for _ in range(2))
    assert_replay_equals_eager(*steps, inputs.logits)


@needs_gpu
@each()
def test_graph_replay_of_every_loss(loss):
    batch = Batch.random("cuda", (4096, 10))
    steps = (partial(value_and_gradient, loss.make(batch), batch) for _ in range(2))
    assert_replay_equals_eager(*steps, batch.logits)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each()
def test_a_device_that_is_not_current(loss):
    assert_as_oracle(loss, Batch.random("cuda:1"))


@needs_gpu
@pytest.mark.parametrize(
    ("target", "group", "message"),
    [
        (3, 0, "target holds an id"),
        (0, -1, "group holds an id outside"),
        (0, 1, "no training example"),
    ],
)
def test_device_assertions_name_the_argument(target, group, message):
    # An assertion ends the CUDA context, so it gets its own process.
    code = f"""if True:
        import robustops, torch
        ids = torch.tensor([[{target}], [{group}]]).cuda()
        robustops.GroupDROLoss(2, group_counts=[1, 0])(torch.zeros(1, 3).cuda(), *ids).item()
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stdout + result.stderr
