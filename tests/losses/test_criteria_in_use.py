"""Every criterion in threads, in forked workers, beside checkpointing, and copied."""

import copy
import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.every_loss import CRITERIA, LOSSES, Batch, each, value_and_gradient

STATEFUL = ("GGDLoss", "GroupDROLoss", "GroupCVaRLoss")
assert_identical = partial(assert_close, rtol=0, atol=0)


def random_batches(count=3, device="cpu", shape=(12, 6)):
    return [Batch.random(device, shape) for _ in range(count)]


def train(call, batches):
    return [value_and_gradient(call, batch) for batch in batches], call.state_dict()


@each(CRITERIA)
def test_two_threads_train_a_criterion_each_and_validate_with_one(loss):
    runs = [random_batches(4, shape=(5000, 6)) for _ in range(2)]
    shared = loss.make(runs[0][0]).eval()

    def run(batches):
        return train(loss.make(batches[0]), batches), train(shared, batches)

    with ThreadPoolExecutor(2) as pool:
        assert_identical(list(pool.map(run, runs)), list(map(run, runs)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.usefixtures("two_threads")
def test_a_forked_data_loader_worker():
    batch = Batch.random("cpu", (30_000, 4))

    def run(name):
        results = value_and_gradient(LOSSES[name].make(batch), batch)
        return [x.numpy() for x in results if x is not None]

    expected = list(map(run, LOSSES))
    loader = torch.utils.data.DataLoader(
        list(LOSSES), None, collate_fn=run, num_workers=1, multiprocessing_context="fork"
    )
    assert_identical(list(loader), expected)


@each(CRITERIA)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_model(loss, use_reentrant):
    batch = Batch.random("cpu")

    def step(run):
        call, batch.logits.grad = loss.make(batch), None
        call(replace(batch, logits=run(torch.tanh, batch.logits))).backward()
        return batch.logits.grad, call.state_dict()

    checkpointed = step(partial(checkpoint, use_reentrant=use_reentrant))
    assert_identical(checkpointed, step(lambda model, input: model(input)))


@pytest.mark.parametrize("name", CRITERIA)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_criterion_is_right_or_refused_for_its_state(name, use_reentrant):
    batch = Batch.random("cpu")
    call = LOSSES[name].make(batch)
    loss = checkpoint(
        lambda logits: call(replace(batch, logits=logits)),
        batch.logits,
        use_reentrant=use_reentrant,
    )
    if name in STATEFUL:
        with pytest.raises(RuntimeError, match="move the criterion outside"):
            loss.backward()
    else:
        loss.backward()
        assert_identical(batch.logits.grad, value_and_gradient(call, batch)[1])


@each(CRITERIA)
def test_inference_mode_moves_no_state_and_spoils_none(device, loss):
    (batch,) = batches = random_batches(1, device)
    # Unpickled, so that its first call places its tensors anew.
    call = pickle.loads(pickle.dumps(loss.make(batch)))
    with torch.inference_mode():
        call(Batch.random(device))
        call.load_state_dict(copy.deepcopy(call.state_dict()))
    assert_identical(train(call, batches), train(loss.make(batch), batches))


@each(CRITERIA)
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda call: pickle.loads(pickle.dumps(call))],
    ids=["deepcopy", "pickle"],
)
def test_a_copy_carries_on_by_itself(loss, duplicate):
    first, *later = random_batches()
    original = loss.make(first)
    original(first)
    twin, before = duplicate(original), copy.deepcopy(original.state_dict())
    of_twin = train(twin, later)
    assert_identical(original.state_dict(), before)
    assert_identical(of_twin, train(original, later))


@each(CRITERIA)
def test_a_copy_made_during_a_split_step_is_outside_it(loss):
    (batch,) = batches = random_batches(1)
    call = loss.make(batch)
    with call.criterion.accumulate([batch.target] * 2, [batch.group] * 2):
        call(batch)
        twin = copy.deepcopy(call)
        call(batch)
    assert_identical(train(twin, batches), train(loss.make(batch), batches))


@each(STATEFUL)
@pytest.mark.parametrize("steps", [500, pytest.param(100_000, marks=pytest.mark.large)])
def test_steps_leave_nothing_behind(loss, steps):
    batch = Batch.random("cpu")
    call = loss.make(batch)

    def objects_after(steps):
        for _ in range(steps):
            call(batch).backward()
        gc.collect()
        return len(gc.get_objects())

    # Hides the objects that exist already, which are slow to walk.
    gc.freeze()
    try:
        assert -objects_after(10) + objects_after(steps) < 50
    finally:
        gc.unfreeze()
    held = [value for value in vars(call.criterion).values() if isinstance(value, torch.Tensor)]
    assert not any(tensor.requires_grad for tensor in held)
