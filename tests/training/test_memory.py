import gc
import itertools
import resource
import tracemalloc

import pytest
import torch

from robustops.averaging import SWAD
from robustops.losses import GroupDROLoss
from robustops.training import Trainer
from tests.support.problems import GROUPS, make_data, make_model, split

BATCHES = split(make_data(64), 16)


def measure_at(marks, measure):
    """What `measure` gives before each of these steps of Group DRO with SWAD."""
    figures = []

    def batches():
        for step, batch in enumerate(itertools.cycle(BATCHES), 1):
            if step in marks:
                gc.collect()
                figures.append(measure())
            yield batch

    model = make_model()
    Trainer(
        model,
        torch.optim.Adam(model.parameters()),
        GroupDROLoss(GROUPS),
        averager=SWAD(model, n_converge=1, tolerance_ratio=1e9),
        val_every=max(marks) // 20,
        device="cpu",
    ).fit(batches(), BATCHES, steps=max(marks))
    return figures


def test_no_tensor_outlives_its_step():
    early, late = measure_at(
        [100, 400], lambda: sum(type(each) is torch.Tensor for each in gc.get_objects())
    )
    assert late == early


@pytest.mark.large
def test_memory_is_flat_over_100_000_steps():
    def measure():
        return tracemalloc.get_traced_memory()[0], resource.getrusage(
            resource.RUSAGE_SELF
        ).ru_maxrss

    tracemalloc.start()
    try:
        (early_heap, early_peak), (late_heap, late_peak) = measure_at([20_000, 100_000], measure)
    finally:
        tracemalloc.stop()
    print(f"Python heap {early_heap} -> {late_heap} B, peak RSS {early_peak} -> {late_peak}")
    assert late_heap - early_heap < 100_000  # under two bytes a step
    assert late_peak < 1.005 * early_peak
