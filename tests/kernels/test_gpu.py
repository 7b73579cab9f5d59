"""Launch counts, which the interpreter can show, and what only a real GPU can."""

import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import robustops as ro
from tests.support.comparisons import assert_as_oracle, check_against_oracle
from tests.support.every_loss import Batch, each, value_and_gradient
from tests.support.samples import Sample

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


class TorchOps(TorchFunctionMode):
    """Records the ops that would launch a kernel of torch's own."""

    def __init__(self):
        super().__init__()
        self.launching = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = [x.untyped_storage() for x in args if isinstance(x, torch.Tensor)]
        is_new = isinstance(result, torch.Tensor) and result.untyped_storage() not in given
        if (is_new and "empty" not in function.__name__) or function.__name__ in ("zero_", "fill_"):
            self.launching.append(function.__name__)
        return result


@pytest.mark.parametrize(
    "make",
    [
        lambda: ro.GroupDROLoss(1024, weight=range(1, 11), label_smoothing=0.1),
        lambda: ro.GroupCVaRLoss([1] * 100),
        lambda: ro.ImportanceWeightedLoss([1] * 1024),
        lambda: ro.LogitAdjustedLoss(range(1, 11)),
    ],
    ids=["dro", "cvar", "importance", "float64 offsets"],
)
def test_a_triton_step_is_one_launch_forward_and_one_backward(make):
    launcher = pytest.importorskip("robustops.kernels.triton.launch").Launcher
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = Sample((50, 10), "ignored", num_groups=100).build(device, torch.float32)
    criterion, upstream = make(), torch.ones((), device=device)
    arguments = (inputs.logits, inputs.target, inputs.group)[: 2 + criterion.uses_groups]
    with ro.use_backend("triton"):
        criterion(*arguments).backward()
        with mock.patch.object(launcher, "__call__") as launches, TorchOps() as ops:
            loss = criterion(*arguments)
            assert launches.call_count == 1
            loss.backward(upstream)
            assert launches.call_count == 2
    assert ops.launching == []


@needs_gpu
@pytest.mark.parametrize(
    "sample",
    [
        Sample((3_000_001, 2), "ignored", num_groups=16),
        Sample((500_000, 10), "ignored", num_groups=1024),
        Sample((500_000, 7), "ignored", num_groups=100_000),
        Sample((67, 262144), "ignored"),
        Sample((3, 50257), "ignored bias"),
        Sample((700, 50257), "ignored"),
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


@needs_gpu
def test_graphs_and_eager_steps_on_concurrent_streams():
    """All the graphs are captured on one stream, and replayed on others."""
    inputs = Sample((300_000, 10), "ignored", num_groups=100).build("cuda", torch.float32)
    run = partial(step, ro.GroupDROLoss(100).eval(), inputs)
    streams, graphs, results = [torch.cuda.Stream() for _ in range(4)], [], []
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        expected = run()
    for _ in streams[1:]:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], stream=streams[0]):
            results.append(run())
    for _ in range(20):
        for stream, launch in zip(streams, [run, *(g.replay for g in graphs)], strict=True):
            with torch.cuda.stream(stream):
                results.append(launch() or expected)
    torch.cuda.synchronize()
    assert_close(results, [expected] * len(results), rtol=0, atol=0)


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
