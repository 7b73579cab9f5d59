"""What every tool promises."""

import copy
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from robustops import diagnostics
from robustops.training import Trainer
from tests.support.diagnostic_tasks import blobs, columns, mlp, trainer


def loss_on(data):
    inputs, targets = data
    return lambda model: F.cross_entropy(model(inputs), targets)


def shifted(model, power):
    state = copy.deepcopy(model.state_dict())
    state["0.weight"] += torch.linspace(0, 1, 6) ** power
    return state


TRAINING_TOOLS = {
    "dimension": lambda model, train, data, **options: diagnostics.intrinsic_dimension(
        model, train, data, data, start=4, limit=8, tolerance=0.5, **options
    ),
    "layers": lambda model, train, data, **options: diagnostics.layer_robustness(
        model, train, data, data, draws=1, **options
    ),
    "lottery": lambda model, train, data, **options: diagnostics.lottery_tickets(
        model, train, data, data, rounds=1, **options
    ),
    "labels": lambda model, train, data, **options: diagnostics.random_labels(
        model, train, data, data, shares=[0.5, 1], **options
    ),
    "capacity": lambda model, train, data, **options: diagnostics.capacity_sweep(
        lambda width: nn.Sequential(model, mlp(width, 3).to(model[0].weight.dtype)),
        *(train, data, data),
        capacities=[2, 4],
        **options,
    ),
    "length": diagnostics.description_length,
    "freedom": lambda *arguments, **options: diagnostics.degrees_of_freedom(
        *arguments, samples=2, **options
    ),
}
TOOLS = {
    **TRAINING_TOOLS,
    "gap": lambda model, train, data, **options: diagnostics.group_gap(
        model, data, data, **options
    ),
    "flatness": lambda model, train, data, **options: diagnostics.flatness(
        model, loss_on(data), [0.5, 1], samples=4, **options
    ),
    "plane": lambda model, train, data, **options: diagnostics.loss_plane(
        model, loss_on(data), [shifted(model, k) for k in range(3)], resolution=3, **options
    ),
}
every_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
training_tools = pytest.mark.parametrize("tool", TRAINING_TOOLS.values(), ids=TRAINING_TOOLS)
train = trainer(steps=3)


class Counter(nn.Module):
    """Rebinds one buffer in any mode, and holds another that cannot be written in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("zeros", torch.zeros(1).expand(3), persistent=False)

    def forward(self, input):
        self.calls = self.calls + 1
        return input + self.zeros


@pytest.fixture
def model():
    model = nn.Sequential(
        nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3), Counter()
    )
    model[2].eval()
    return model


def observe(model):
    tensors = model.state_dict(keep_vars=True)
    return (
        [(name, id(value), value.tolist(), value.requires_grad) for name, value in tensors.items()],
        [parameter.grad for parameter in model.parameters()],
        [module.training for module in model.modules()],
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    )


@every_tool
def test_leaves_everything_as_it_was_and_prints_and_plots(tool, model):
    data = blobs()
    before = observe(model)
    result = tool(model, train, data)
    assert observe(model) == before
    assert "tensor" not in str(result)
    ax = result.plot()
    assert ax.has_data()
    assert result.plot(ax) is ax


def test_restores_a_buffer_that_was_resized_or_cleared(model):
    def loss(model):
        model[1].running_mean.resize_(2)
        model[1].running_var = None
        return model[0].weight.square().sum()

    before = observe(model)
    diagnostics.flatness(model, loss, [1], samples=1)
    assert observe(model) == before


@every_tool
def test_restores_the_model_after_an_interruption(tool, model):
    data, calls = blobs(), []

    def interrupt(*_):
        calls.append(None)
        if len(calls) == (5 if tool is not TOOLS["gap"] else 2):
            raise KeyboardInterrupt

    model.register_forward_hook(interrupt)
    before = observe(model)
    with pytest.raises(KeyboardInterrupt):
        tool(model, train, data)
    assert observe(model) == before


@pytest.mark.parametrize("name", [*TRAINING_TOOLS, "flatness"])
def test_the_seed_alone_decides_the_result(name, model):
    def train_with_every_generator(model, data):
        trainer(3, 0.05 * (1 + random.random() + np.random.rand()))(model, data)

    def run(seed):
        random.random(), np.random.rand(), torch.rand(1)
        return str(TOOLS[name](model, train_with_every_generator, data, seed=seed))

    data = blobs()
    assert run(1) == run(1) != run(2)


@training_tools
def test_all_forms_of_data_agree(tool, model):
    inputs, targets = blobs()
    expected = str(tool(model, train, (inputs, targets)))
    frame = pd.DataFrame(inputs.double().numpy()), pd.Series(targets.numpy(), dtype="int8")
    for data in (frame, list(zip(inputs, targets.tolist(), strict=True))):
        assert str(tool(model, train, data)) == expected


@training_tools
def test_trains_with_the_trainer(tool):
    def fit(model, data):
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        loop = Trainer(model, optimizer, nn.CrossEntropyLoss(), progress=False)
        loop.fit([columns(data)], steps=3)

    model, data = mlp(), blobs()
    assert str(tool(model, fit, data)) == str(tool(model, train, data))


@training_tools
def test_an_optimiser_bound_to_the_original_model_is_an_error(tool, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def wrong(given, data):
        inputs, targets = columns(data)
        F.cross_entropy(given(inputs), targets).backward()
        optimizer.step()

    with pytest.raises(RuntimeError, match="optimiser built from that model"):
        tool(model, wrong, blobs())


@pytest.mark.parametrize("name", ["labels", "length", "freedom"])
def test_tools_that_change_rows_refuse_a_loader(name):
    with pytest.raises(TypeError, match=r"loader\.dataset"):
        TOOLS[name](mlp(), train, DataLoader(TensorDataset(*blobs())))


def test_a_loader_reaches_train_as_it_is():
    model, data = mlp(), blobs()
    loader = DataLoader(TensorDataset(*data), 7)
    result = TOOLS["layers"](model, lambda model, given: train(model, given.dataset), loader)
    assert result == TOOLS["layers"](model, train, data)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ((torch.ones(3, 6), [0, 1]), ValueError, r"lengths are \[3, 2\]"),
        ((torch.ones(0, 6), []), ValueError, "non-zero"),
        ((torch.ones(2, 6), ["cat", "dog"]), TypeError, "must hold numbers"),
        (torch.ones(2, 6), TypeError, "targets too"),
        (iter([]), TypeError, "only once"),
    ],
)
def test_bad_data_is_named(data, error, message):
    with pytest.raises(error, match=message):
        TOOLS["layers"](mlp(), train, data)


@pytest.mark.parametrize("name", [name for name in TOOLS if name != "gap"])
def test_progress_shows_unless_turned_off(name, capsys):
    TOOLS[name](mlp(), train, blobs(), progress=False)
    assert capsys.readouterr() == ("", "")
    TOOLS[name](mlp(), train, blobs())
    assert "it/s" in capsys.readouterr().err


def test_nothing_is_imported_before_it_is_needed():
    program = """
import sys, robustops
assert "robustops.diagnostics" not in sys.modules
import robustops.diagnostics
assert "matplotlib" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_missing_matplotlib_names_the_extra(monkeypatch):
    result = TOOLS["gap"](mlp(), train, blobs())
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[plot\]"` in the source'):
        result.plot()


@training_tools
def test_a_run_that_diverges_is_an_error_and_no_score(tool, model):
    def diverge(model, data):
        train(model, data)
        next(model.parameters()).data[0] = torch.nan

    with pytest.raises(RuntimeError, match="diverged"):
        tool(model, diverge, blobs())


@pytest.mark.parametrize("name", [name for name in TRAINING_TOOLS if name != "capacity"])
@pytest.mark.parametrize("training", [True, False])
def test_a_layer_held_in_eval_mode_stays_so_unless_the_whole_model_is(name, model, training):
    def record(given, data):
        modes.update(each.training for each in given.modules() if type(each) is nn.BatchNorm1d)
        train(given, data)

    modes = set()
    model.train(training)[1].eval()
    TOOLS[name](model, record, blobs())
    assert modes == {not training}


@pytest.mark.parametrize("name", ["flatness", "plane", "layers"])
def test_an_enclosing_autocast_block_sees_each_change_of_the_weights(name):
    def run(cache_enabled):
        with torch.autocast("cpu", cache_enabled=cache_enabled):
            before = model(data[0])
            result = str(TOOLS[name](model, fill, data))
            assert torch.equal(model(data[0]), before)
        return result

    def fill(model, _):
        model[0].weight.data, model[2].weight.data = torch.eye(8, 6), torch.eye(3, 8)

    model, data = mlp(), blobs()
    assert run(cache_enabled=True) == run(cache_enabled=False)


@pytest.mark.parametrize("name", ["flatness", "plane"])
def test_a_loss_in_half_precision_is_refused_since_its_rounding_hides_the_rise(name):
    inputs, targets = blobs()
    with pytest.raises(ValueError, match=r"returned torch\.bfloat16"):
        TOOLS[name](mlp().bfloat16(), train, (inputs.bfloat16(), targets))


@training_tools
def test_trains_a_half_precision_model_with_a_frozen_and_a_repeated_layer(tool):
    repeated = nn.Linear(6, 6)
    model = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), repeated, repeated, mlp())
    inputs, targets = blobs()
    before = observe(model.bfloat16())
    assert "nan" not in str(tool(model, train, (inputs.bfloat16(), targets)))
    assert observe(model) == before
