"""Both averagers in threads, in forked workers, beside checkpointing, and copied."""

import copy
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)

from robustops.ops.average import average_
from tests.support.averaged_models import (
    assert_identical,
    averaged,
    each_averager,
    holding,
    mean_of,
    small_model,
    step,
    weights,
)


def average_of_a_ramp(kind, size):
    """The weights run from 0 to 40. `average_` follows them too, with its shared cache of plans."""
    model, follower = holding(torch.zeros(size)), torch.zeros(size)
    average = kind(model)
    for value in range(41):
        torch.nn.init.constant_(model.weight, value)
        average.update()
        average_([follower], [model.weight], 1 / (value + 1))
    return [tensor.unique().item() for tensor in (averaged(average)["weight"], follower)]


@each_averager
def test_two_threads(kind):
    sizes = range(70_000, 70_010)
    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(lambda size: average_of_a_ramp(kind, size), sizes):
            assert results == pytest.approx([20, 20])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.usefixtures("two_threads")
@each_averager
def test_a_forked_data_loader_worker_carries_on_with_its_own_copy(kind):
    def in_worker(_):
        torch.nn.init.constant_(model.weight, 4)
        average.update()
        return averaged(average)["weight"].unique().item()

    model = holding(torch.ones(200_000))
    average = kind(model)
    for _ in range(2):
        average.update()
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=in_worker, multiprocessing_context="fork"
    )
    assert list(loader) == [2]
    assert averaged(average)["weight"].unique() == 1


@pytest.mark.filterwarnings("ignore:.*REENTRANT:FutureWarning")
@each_averager
@pytest.mark.parametrize("variant", CheckpointImpl)
def test_a_model_that_is_checkpointed_midway(kind, variant):
    model, input = small_model(), torch.randn(4, 2, 2, 2)
    average, iterates = kind(model), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(3):
        if number == 1:
            model[1] = checkpoint_wrapper(model[1], variant)
        model(input).square().mean().backward()
        optimizer.step()
        average.update()
        iterates.append(weights(model))
    plain = small_model()
    average.copy_to(plain)
    torch.testing.assert_close([averaged(average), weights(plain)], [mean_of(iterates)] * 2)


@each_averager
def test_inference_mode_leaves_nothing_that_cannot_be_written(device, kind):
    model = small_model(device=device)
    with torch.inference_mode():
        average = kind(model)
        iterates = [step(model, average), step(model, average)]
        averaged(average)
    iterates.append(step(model, average))
    with torch.inference_mode():
        average.load_state_dict(average.state_dict())
    iterates.append(step(model, average))
    with torch.inference_mode():
        model[1].running_mean = model[1].running_mean.clone()
    torch.testing.assert_close(averaged(average), mean_of(iterates))


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@each_averager
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, saved, lambda value: pickle.loads(pickle.dumps(value))],
    ids=["deepcopy", "torch.save", "pickle"],
)
def test_a_copy_follows_its_own_model(kind, duplicate):
    model = small_model()
    original = kind(model)
    iterates = [step(model, original) for _ in range(2)]
    twin = duplicate(original)
    later = [step(twin.model, twin) for _ in range(2)]
    torch.testing.assert_close(averaged(original), mean_of(iterates))
    torch.testing.assert_close(averaged(twin), mean_of(iterates + later))


@each_averager
def test_reading_after_every_update_changes_no_bit(device, kind):
    model = small_model(device=device)
    read, unread = kind(model), kind(model)
    for _ in range(4):
        iterate = step(model, read)
        assert_identical(averaged(read), averaged(read))
        assert_identical(weights(model), iterate)
        unread.update()
    assert_identical(averaged(read), averaged(unread))


@each_averager
def test_an_averager_whose_memory_was_shared_carries_on(kind):
    model = small_model().share_memory()
    average = kind(model)
    iterates = [step(model, average) for _ in range(2)]
    ForkingPickler.loads(ForkingPickler.dumps(average))
    iterates.append(step(model, average))
    torch.testing.assert_close(averaged(average), mean_of(iterates))
