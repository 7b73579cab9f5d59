"""Objects that version 0.2.0 pickled open with their values, though their modules have moved.

That release wrote the file, with what each object held and did next. Never regenerate it.
"""

import dataclasses
import io
import lzma
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import robustops as ro
from robustops import diagnostics


@pytest.fixture(scope="module")
def stored():
    content = lzma.decompress(Path(__file__).with_name("moved_0_2_0.pt.xz").read_bytes())
    return torch.load(io.BytesIO(content))


@pytest.fixture(params=["torch", "pickle"])
def model(request, stored):
    if request.param == "pickle":
        return pickle.loads(stored["pickle"])
    return torch.load(io.BytesIO(stored["torch"]), weights_only=False)


def assert_holds(record, fields):
    for name, expected in fields.items():
        if isinstance(expected, torch.Tensor | float):
            assert_close(getattr(record, name), expected, equal_nan=True)
        else:
            assert getattr(record, name) == expected


def assert_records(held, values):
    kinds = [type(held[name]) for name in ("groups", "batch", "evaluation", "group_loss")]
    assert kinds == [ro.Groups, ro.Batch, ro.Evaluation, ro.GroupLoss]
    assert_holds(held["groups"], values["groups"])
    assert held["groups"].encode(label=[1], place=["land"]).tolist() == [2]
    assert_close(tuple(held["batch"]), values["batch"])
    assert_holds(held["evaluation"], values["evaluation"])
    assert str(held["evaluation"]) == values["table"]
    assert_close(tuple(held["group_loss"]), values["group_loss"])


def test_a_model_saved_whole(model, stored):
    values = stored["values"]
    assert_records(vars(model), values)
    assert [list(model.sampler), list(model.sampler)] == values["sampler"]
    assert (type(model.error), str(model.error)) == (ro.CheckpointError, "damaged")
    assert model.window == model.averager.window == values["window"]
    model.net.reset_parameters()
    model.averager.copy_to()
    assert_close(model.net.weight.detach(), values["weight"])


def test_a_history(model, stored):
    expected, saved_again = ro.History(), ro.History()
    expected.load_state_dict(stored["values"]["history"])
    saved_again.load_state_dict(model.history.state_dict())
    assert (model.history.steps, len(model.history.validations)) == (6, 2)
    for history in (model.history, saved_again):
        np.testing.assert_equal(dataclasses.asdict(history), dataclasses.asdict(expected))


def test_metrics_keep_their_tallies_and_go_on(model, stored):
    for name, expected in stored["values"]["metrics"].items():
        metrics = model.metrics[name]
        if expected["before"] is not None:
            assert_holds(metrics.compute(), expected["before"])
        metrics.update(*expected["batch"])
        assert_holds(metrics.compute(), expected["after"])


def test_hyperparameters_open_under_the_same_safe_globals(stored):
    with torch.serialization.safe_globals([ro.Groups, ro.Batch, ro.Evaluation, ro.GroupLoss]):
        assert_records(torch.load(io.BytesIO(stored["hyperparameters"])), stored["values"])


@pytest.mark.parametrize(("key", "package"), [("names", ro), ("diagnostics", diagnostics)])
def test_every_public_class_and_function_is_found(stored, key, package):
    found = pickle.loads(stored[key])
    assert found == {name: getattr(package, name) for name in found}
    assert len(found) > 10


def test_a_process_that_has_not_imported_the_package(stored, pytestconfig):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).groups.counts.tolist())"
    output = subprocess.check_output(
        [sys.executable, "-c", code], input=stored["pickle"], cwd=pytestconfig.rootpath
    )
    assert output.strip() == b"[2, 0, 1, 2]"
