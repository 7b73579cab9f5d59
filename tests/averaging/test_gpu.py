import gc

import pytest
import torch

from robustops.averaging import SWAD
from robustops.ops.average import average_
from tests.support.averaged_models import (
    averaged,
    each_averager,
    holding,
    mean_of,
    small_model,
    step,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("is_new_memory", [False, True])
def test_a_cuda_graph_reads_its_weight_from_the_device(is_new_memory):
    averages = [torch.zeros(size, device="cuda") for size in (3, 10_000)]
    values = [torch.zeros_like(average, dtype=torch.bfloat16) for average in averages]
    weight = torch.ones((), device="cuda")
    average_(averages, values, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        average_(averages, [value.clone() for value in values] if is_new_memory else values, weight)
    # Enough other calls to push the graph's plan out of the cache.
    for size in range(1, 20):
        average_([torch.zeros(size, device="cuda")], [torch.ones(size, device="cuda")], 0.5)
    for count in range(1, 5):
        weight.fill_(1 / count)
        for value in values:
            value.fill_(count)
        graph.replay()
    torch.testing.assert_close(averages, [torch.full_like(each, 2.5) for each in averages])


def test_a_step_that_inductor_replays_from_a_graph():
    """Inductor raises if anything that was allocated during the warm-up outlives it."""
    averages, values = [torch.zeros(10_000, device="cuda")], [torch.ones(10_000, device="cuda")]
    for tensor in (*averages, *values):
        torch._dynamo.mark_static_address(tensor)

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def update(weight):
        average_(averages, values, weight)
        return averages[0].mean()

    weight = torch.full((), 0.5, device="cuda")
    assert [update(weight).item() for _ in range(4)] == pytest.approx([0.5, 0.75, 0.875, 0.9375])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@each_averager
def test_update_refuses_to_be_captured(kind):
    average = kind(small_model(device="cuda"))
    average.update()
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        average.update()


@each_averager
def test_the_update_runs_on_a_side_stream(kind):
    model = holding(torch.zeros(1 << 20, device="cuda"))
    average = kind(model)
    average.update()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # On any other stream, the update would overtake the write.
        torch.cuda._sleep(200_000_000)
        torch.nn.init.constant_(model.weight, 2)
        average.update()
    stream.synchronize()
    assert averaged(average)["weight"].eq(1).all()


def test_nothing_waits_for_the_gpu_and_updates_allocate_nothing():
    model = small_model(device="cuda")
    swad = SWAD(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):
            swad.observe(1.0)
            swad.update()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        swad.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def test_offloading_leaves_one_copy_on_the_gpu():
    model = holding(torch.zeros(1 << 22, device="cuda"))
    swad = SWAD(model, offload=True)
    # Earlier tests' garbage, freed midway, would lower the peak.
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for loss in (1, 1, 1, 9, 9, 1):
        swad.update()
        swad.observe(loss)
    assert (torch.cuda.max_memory_allocated() - before) // model.weight.nbytes == 1


@pytest.mark.parametrize("offload", [False, True])
def test_a_model_that_moves_between_devices(offload):
    model = small_model()
    swad = SWAD(model, offload=offload)
    iterates = []
    for move in (model.cpu, model.cuda, model[0].cpu, model.cuda):
        move()
        iterates.append(step(model, swad))
        swad.observe(1.0)
    iterates.append(step(model, swad))
    torch.testing.assert_close(averaged(swad), mean_of(iterates))


def test_a_pair_on_two_devices_is_refused():
    with pytest.raises(ValueError, match="has device"):
        average_([torch.zeros(3)], [torch.ones(3, device="cuda")], 0.5)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current():
    averages = [torch.zeros(3, device=f"cuda:{index}") for index in (1, 0)]
    average_(averages, [average + 1 for average in averages], 0.5)
    assert [average.tolist() for average in averages] == [[0.5] * 3] * 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_averager
def test_a_model_on_a_gpu_that_is_not_current(kind):
    model = small_model(device="cuda:1")
    average = kind(model)
    iterates = [step(model, average) for _ in range(4)]
    torch.testing.assert_close(averaged(average), mean_of(iterates))
