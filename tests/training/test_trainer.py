import copy
import math
import os
import random
from collections import UserDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from robustops.averaging import SWAD, WeightAverage
from robustops.data import BalancedSampler, Batch
from robustops.data.batches import to_device
from robustops.evaluation import evaluate
from robustops.losses import GGDLoss, GroupDROLoss
from robustops.training import Trainer
from tests.support.problems import (
    CRITERIA,
    GROUPS,
    make_data,
    make_model,
    parameters_of,
    split,
    train_by_hand,
    train_uneven,
)
from tests.support.trainers import BATCHES, VALIDATION, build, needs_cuda, weights_of

MISLABELLED = [(x, (y + 1) % 3) for x, y, _ in BATCHES]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


def record_weights(trainer):
    """A list that gains a copy of the parameters at each step of the optimiser."""
    seen = []
    trainer.optimizer.register_step_post_hook(
        lambda *_: seen.append(nn.utils.parameters_to_vector(trainer.model.parameters()).detach())
    )
    return seen


@pytest.mark.parametrize("name", CRITERIA)
@pytest.mark.parametrize("sizes", [[16], [1, 8, 7]])
def test_a_step_split_or_not_equals_the_plain_loop(name, sizes, device):
    expected = train_by_hand(name, lagged=len(sizes) > 1)
    assert_close(train_uneven(name, sizes, device=device), expected, check_device=False)


@pytest.mark.parametrize(
    "criterion",
    [nn.MSELoss(), nn.BCEWithLogitsLoss(), nn.KLDivLoss(reduction="batchmean"), F.cross_entropy],
)
def test_float_targets_with_a_short_last_step(criterion):
    data = make_data(20)[0], torch.rand(20, 3)
    whole, accumulated = (
        build(criterion=criterion),
        build(criterion=criterion, accumulation_steps=3),
    )
    whole.fit(split(data, [14, 6]), epochs=2)
    assert accumulated.fit(split(data, [1, 9, 4, 2, 4]), epochs=2).steps == 4
    assert_close(weights_of(accumulated), weights_of(whole))


def test_a_step_of_ignored_rows_changes_nothing():
    trainer = build(accumulation_steps=2)
    before = weights_of(trainer)
    history = trainer.fit([(BATCHES[0][0], torch.full((16,), -100))] * 2, epochs=1)
    assert history.train_loss.values == [0]
    assert torch.equal(weights_of(trainer), before)


def test_biased_models_take_their_own_inputs_and_frozen_ones_stay_fixed():
    def models():
        return make_model(), nn.Linear(2, 3), make_model(nn.BatchNorm1d(7)).requires_grad_(False)

    prior = torch.tensor([0.5, 0.3, 0.2])
    model, *biased = models()
    build(
        model,
        GGDLoss(),
        biased_models=biased,
        unpack=lambda b: Batch(b[0], b[1], None, [b[0][:, :2], b[0]], b[0][:, 2:], prior),
    ).fit(BATCHES, epochs=1)

    twin, narrow, frozen = models()
    optimizer = torch.optim.SGD(parameters_of(twin, narrow), 0.1)
    for x, y, _ in BATCHES:
        optimizer.zero_grad()
        GGDLoss()(
            twin(x), y, [x[:, 2:], narrow(x[:, :2]), frozen.eval()(x)], prior=prior
        ).backward()
        optimizer.step()
    assert_close(parameters_of(model, *biased), parameters_of(twin, narrow, frozen))


@pytest.mark.parametrize("select_by", [None, "balanced_accuracy", "accuracy", "loss"])
def test_leaves_the_best_weights(select_by, device):
    trainer = build(lr=2, val_every=1, select_by=select_by, device=device)
    seen = record_weights(trainer)
    history = trainer.fit(BATCHES * 4 + MISLABELLED, VALIDATION, epochs=1)
    figure, sign = select_by or "worst_group_accuracy", -1 if select_by == "loss" else 1
    best = max(history.validations, key=lambda each: (sign * getattr(each, figure), -each.loss))
    assert (history.weights, history.best_step) == ("best", best.step)
    assert best.step < history.steps
    assert torch.equal(weights_of(trainer), seen[best.step - 1])
    assert evaluate(trainer.model, VALIDATION).group_accuracy.tolist() == best.group_accuracy


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("validation", [VALIDATION, None])
def test_leaves_the_last_weights_if_asked(averaged, validation):
    model = make_model()
    averager = WeightAverage(model) if averaged else None
    options = {"val_every": 1, "patience": 2} if validation else {}
    trainer = build(model, lr=2, select_by="last", averager=averager, **options)
    seen = record_weights(trainer)
    history = trainer.fit(BATCHES + MISLABELLED, validation, epochs=1)
    assert history.weights == "last"
    assert torch.equal(weights_of(trainer), seen[-1])
    if validation:
        assert (history.stopped_by, history.best_step) == ("patience", history.steps - 2)


@pytest.mark.parametrize("weights", ["averaged", "best", "last"])
def test_the_result_is_that_of_the_weights_that_are_left(weights, capsys):
    model = make_model(nn.BatchNorm1d(7))
    options = {"averaged": {"averager": WeightAverage(model)}, "last": {"select_by": "last"}}
    trainer = build(model, lr=1, val_every=2, progress=True, **options.get(weights, {}))
    history = trainer.fit(BATCHES * 3 + MISLABELLED, VALIDATION, epochs=1)
    expected = evaluate(model, VALIDATION)
    assert (history.weights, history.result.loss) == (weights, expected.loss)
    assert history.result.group_accuracy == expected.group_accuracy.tolist()
    assert (history.result == history.validations[-1]) == (weights == "last")
    shown = capsys.readouterr().err
    assert f"On validation: loss {expected.loss:.4g}, accuracy {expected.accuracy:.1%}" in shown


class Noisy(TensorDataset):
    def __getitem__(self, row):
        input, target, _ = super().__getitem__(row)
        return input + torch.randn(()) + random.gauss() + np.random.randn(), target, os.getpid()


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("worker_init_fn", [None, abs])
def test_a_checkpoint_does_not_change_a_run_with_persistent_workers(tmp_path, worker_init_fn):
    def run(checkpoint, steps):
        batches = []
        trainer = build(checkpoint=checkpoint, unpack=lambda b: batches.append(b) or b[:2])
        options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
        loader = DataLoader(
            Noisy(*make_data(32)), 8, True, worker_init_fn=worker_init_fn, **options
        )
        trainer.fit(loader, steps=steps)
        return weights_of(trainer), batches

    expected, batches = run(None, 12)
    assert len({int(b[2][0]) for b in batches}) == (6 if worker_init_fn else 2)
    assert len(torch.cat([b[0] for b in batches]).unique(dim=0)) == 96
    assert torch.equal(run(tmp_path / "whole.pt", 12)[0], expected)
    run(tmp_path / "cut.pt", 6)
    assert torch.equal(run(tmp_path / "cut.pt", 12)[0], expected)


@needs_cuda
def test_a_pageable_batch_does_not_wait_for_the_gpu():
    batch, device = torch.zeros(1 << 24), torch.device("cuda", 0)
    to_device(batch, device)  # pinning memory for the first time does wait
    matrix = torch.ones(8192, 8192, device=device)
    torch.cuda.synchronize()
    for _ in range(50):
        matrix @ matrix
    busy = torch.cuda.current_stream().record_event()
    to_device(batch, device)
    assert not busy.query()


def test_patience_counts_validations_since_the_best():
    scores = iter([1, 0, 2, math.nan, 1, 3])
    trainer = build(val_every=3, patience=2, select_by=lambda _: next(scores))
    history = trainer.fit(BATCHES, VALIDATION, epochs=100)
    assert (history.steps, history.best_step, history.stopped_by) == (15, 9, "patience")


def test_the_last_steps_are_validated():
    history = build(val_every=3).fit(BATCHES, VALIDATION, steps=10)
    assert [each.step for each in history.validations] == [3, 6, 9, 10]
    assert (history.epochs, history.stopped_by) == (2, "steps")


@pytest.mark.parametrize("criterion", [nn.HuberLoss(), lambda x, y: (x - y).square().mean()])
def test_regression_is_selected_by_its_own_loss(criterion):
    data = make_data(20)[0], torch.rand(20, 3)
    trainer = build(criterion=criterion)
    history = trainer.fit([data], [data], epochs=3)
    assert history.best_step == 3
    assert math.isnan(history.validations[-1].accuracy)
    assert_close(history.validations[-1].loss, criterion(trainer.model(data[0]), data[1]).item())


def test_validation_may_have_its_own_loss_and_further_groups():
    x, y, _ = BATCHES[0]
    trainer = build(
        criterion=GroupDROLoss(GROUPS),
        val_loss=lambda output, target: target.float(),
        group_names=["a", "b", "c", "d", "unseen"],
    )
    (validation,) = trainer.fit(BATCHES, [(x, y, torch.full((16,), 4))], epochs=1).validations
    assert validation.loss == y.double().mean()
    assert validation.group_accuracy[4] == validation.worst_group_accuracy


def test_swad_stops_the_run_and_leaves_the_mean_of_its_window(device):
    model = make_model()
    trainer = build(model, averager=SWAD(model, n_tolerance=2), lr=0.5, val_every=3, device=device)
    seen = record_weights(trainer)
    history = trainer.fit(BATCHES * 8 + MISLABELLED * 8, VALIDATION, epochs=1)
    first, last = history.swad_window
    assert (history.weights, history.stopped_by) == ("averaged", "swad")
    assert 1 < first < last == history.steps - 6
    assert_close(weights_of(trainer), torch.stack(seen[first - 1 : last]).mean(0))
    with pytest.raises(ValueError, match="already ended"):
        trainer.fit(BATCHES, VALIDATION, epochs=1)


@pytest.mark.parametrize("batches", [0, 2, 500])
def test_batch_norm_is_estimated_for_the_averaged_weights(batches, device):
    model = make_model(nn.BatchNorm1d(7))
    averager = WeightAverage(model)
    trainer = build(
        model,
        averager=averager,
        batch_norm_batches=batches,
        unpack=lambda b: b[::-1],
        device=device,
    )
    trainer.fit([batch[::-1] for batch in BATCHES], epochs=2)
    expected = copy.deepcopy(model)
    averager.copy_to(expected)
    if batches:
        torch.optim.swa_utils.update_bn(BATCHES[:batches], expected, torch.device(device))
    assert_close(model.state_dict(), expected.state_dict())


def test_a_step_skipped_by_the_loss_scaler_moves_nothing(device):
    def run(batches):
        model, criterion = make_model(), GroupDROLoss(GROUPS, step_size=1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        trainer = Trainer(
            model,
            optimizer,
            criterion,
            averager=SWAD(model, n_converge=1, tolerance_ratio=10, restart=False),
            scheduler=scheduler,
            precision=torch.float16,
            max_grad_norm=0.1,
            val_every=1,
            device=device,
            progress=False,
        )
        # The loss stays finite, and only the first step's gradient overflows.
        overflows = iter([len(batches) > len(BATCHES)])
        model[0].bias.register_hook(lambda grad: grad * math.inf if next(overflows, 0) else grad)
        trainer.scaler = torch.GradScaler(device, init_scale=2 ** (4 + len(batches)))
        history = trainer.fit(batches, VALIDATION, epochs=1)
        return history, [weights_of(trainer), criterion.group_weights, scheduler.get_last_lr()]

    clean, expected = run(BATCHES)
    skipped, state = run(BATCHES[-1:] + BATCHES)
    assert (clean.skipped_steps, clean.swad_window) == ([], (1, 4))
    assert (skipped.skipped_steps, skipped.swad_window) == ([1], (2, 5))
    assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16])
def test_autocast_and_clipping(precision, device):
    trainer = build(lr=1, precision=precision, max_grad_norm=0.125, device=device)
    dtypes = set()
    trainer.model.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    before = weights_of(trainer)
    trainer.fit(BATCHES, VALIDATION, steps=1)
    assert dtypes == {precision}
    assert (weights_of(trainer) - before).norm().item() == pytest.approx(0.125, rel=1e-4)


@pytest.mark.parametrize("precision", [torch.float32, torch.float16])
def test_clipping_leaves_out_parameters_that_are_not_optimized(precision):
    def train_head(frozen):
        model = make_model()
        model[0].requires_grad_(not frozen)
        optimizer = torch.optim.SGD(model[-1].parameters(), 0.1)
        options = {"max_grad_norm": 0.5, "precision": precision, "device": "cpu", "progress": False}
        trainer = Trainer(model, optimizer, F.cross_entropy, **options)
        trainer.fit(BATCHES, epochs=1)
        return weights_of(trainer)

    assert_close(train_head(frozen=False), train_head(frozen=True))


def test_step_takes_any_number_of_micro_batches():
    whole, in_parts = (build(criterion=GroupDROLoss(GROUPS, lagged=True)) for _ in range(2))
    assert_close(in_parts.step(split(BATCHES[0], [1, 15])), whole.step(BATCHES[:1]))
    assert_close(weights_of(in_parts), weights_of(whole))


def test_a_tokenizers_batches_and_a_mapping_of_outputs(device):
    class Encoding(UserDict):
        def to(self, device):
            raise AssertionError("this would wait for the GPU, and move the user's own batch")

    class Classifier(nn.Sequential):
        def forward(self, features):
            return {"logits": super().forward(features)}

    plain = build(device=device)
    keyed = build(
        Classifier(*make_model()), unpack=lambda b: (Encoding(features=b[0]), *b[1:]), device=device
    )
    assert keyed.fit(BATCHES, BATCHES, epochs=1) == plain.fit(BATCHES, BATCHES, epochs=1)


@pytest.mark.parametrize(("steps", "epochs"), [(7, 1), (8, 2), (9, 2)])
def test_an_epoch_that_ends_with_the_run_is_counted(steps, epochs):
    history = build().fit(BATCHES, steps=steps)
    assert (history.epochs, history.stopped_by) == (epochs, "steps")


def test_a_criterion_that_cannot_run_by_row_points_to_val_loss():
    batches = [(BATCHES[0][0], torch.randn(16, 3))]
    trainer = build(criterion=lambda output, target: (output - target)[target > 0].square().mean())
    with pytest.raises(RuntimeError, match="pass val_loss="):
        trainer.fit(batches, batches, epochs=1)


def test_compile(device, monkeypatch):
    torch.compiler.reset()  # other tests' graphs count towards the limit on recompiling
    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model: real_compile(model, backend=backend))
    trainers = [build(compile=compile, device=device) for compile in (False, True)]
    for trainer in trainers:
        trainer.fit(BATCHES, BATCHES, epochs=2)
    assert len(graphs) == 2  # training and validation
    assert_close(*map(weights_of, trainers))


def test_a_plateau_scheduler_sees_each_validation():
    trainer = build(lr=1e-7)
    trainer.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        trainer.optimizer, factor=0.5, patience=0, eps=0
    )
    trainer.fit(BATCHES, VALIDATION, epochs=3)
    assert trainer.scheduler.get_last_lr() == [1e-7 / 4]


def test_log_history_and_progress(capsys, device):
    logged, criterion = [], GroupDROLoss(GROUPS)
    trainer = build(
        criterion=criterion,
        log=lambda figures, step: logged.append((step, figures)),
        log_every=3,
        group_names="abcd",
        progress=True,
        device=device,
    )
    losses = []
    criterion.register_forward_hook(lambda _, __, loss: losses.append(loss.item()))
    history = trainer.fit(BATCHES, VALIDATION, epochs=1)
    assert [step for step, _ in logged] == [3, 4, 4]
    assert history.train_loss.steps == history.group_weights.steps == [3, 4]
    assert history.train_loss.values == pytest.approx([sum(losses[:3]) / 3, losses[3]])
    assert history.group_weights.values[-1] == criterion.group_weights.tolist()
    assert logged[1][1] == {"train/loss": losses[3], "train/learning_rate": 0.1} | {
        f"group_weight/{name}": q for name, q in zip("abcd", criterion.group_weights, strict=True)
    }
    assert logged[2][1]["val_accuracy/c"] == history.validations[0].group_accuracy[2]
    shown = capsys.readouterr().err
    assert "4/4" in shown
    assert "best weights, from step 4" in shown


def test_a_second_fit_goes_on_to_new_draws():
    data = make_data(64)
    once, twice = build(), build()
    loader = DataLoader(TensorDataset(*data), 16, sampler=BalancedSampler(data[2]))
    once.fit(loader, epochs=2)
    for _ in range(2):
        assert twice.fit(loader, epochs=1).weights == "last"
    assert torch.equal(weights_of(once), weights_of(twice))


def test_a_generator_is_one_epoch():
    history = build().fit((batch for batch in BATCHES), steps=100)
    assert (history.steps, history.stopped_by) == (4, "epochs")


def steady_trainer(criterion, precision, accumulation_steps, device):
    model = make_model()
    return build(
        model,
        criterion,
        biased_models=[make_model()] if isinstance(criterion, GGDLoss) else [],
        averager=WeightAverage(model),
        precision=precision,
        accumulation_steps=accumulation_steps,
        max_grad_norm=1,
        log_every=1,
        progress=True,
        device=device,
    )


STEADY = [
    (lambda: nn.CrossEntropyLoss(torch.ones(3)), torch.float32, 2),
    (lambda: GroupDROLoss(GROUPS), torch.float32, 1),
    (lambda: GroupDROLoss(GROUPS), torch.bfloat16, 2),
    (lambda: GGDLoss(10), torch.bfloat16, 1),
]


@needs_cuda
@pytest.mark.parametrize(("criterion", "precision", "accumulation_steps"), STEADY)
def test_steps_never_wait_for_the_gpu(criterion, precision, accumulation_steps):
    def batches():
        yield from BATCHES  # state moves to the device once
        torch.cuda.set_sync_debug_mode("error")
        yield from BATCHES * 3
        torch.cuda.set_sync_debug_mode("default")

    try:
        history = steady_trainer(criterion(), precision, accumulation_steps, "cuda").fit(
            batches(), epochs=1
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert history.train_loss.steps == list(range(1, 16 // accumulation_steps + 1))


def test_steps_read_no_value_from_the_device():
    """Meta tensors have no values, so whatever would wait for a GPU raises."""
    trainer = build(
        criterion=nn.CrossEntropyLoss(torch.ones(3)),
        accumulation_steps=2,
        max_grad_norm=1,
        device="meta",
    )
    assert trainer.step(BATCHES[:2]).is_meta


@pytest.mark.parametrize(
    ("options", "fit", "message"),
    [
        ({}, {"epochs": None}, "epochs=, steps="),
        ({}, {"epochs": 1.5}, "epochs must be a whole number"),
        ({"accumulation_steps": 0}, {}, "accumulation_steps"),
        ({"precision": "bf16"}, {}, "torch.bfloat16"),
        ({"max_grad_norm": 0}, {}, "max_grad_norm"),
        ({"checkpoint_every": 5}, {}, "needs checkpoint="),
        ({"patience": 2}, {}, "patience needs a val_loader"),
        ({"averager": SWAD(make_model())}, {}, "built on another model"),
        ({"model": (same := make_model()), "averager": SWAD(same)}, {}, "SWAD needs a val_loader"),
        ({"select_by": "best"}, {"val_loader": BATCHES}, "select_by must be"),
        ({"select_by": "worst_group_accuracy"}, {"val_loader": [BATCHES[0][:2]]}, "with groups"),
        ({"criterion": nn.CrossEntropyLoss(reduction="none")}, {}, "one number"),
        ({"criterion": nn.MSELoss(), "biased_models": [make_model()]}, {}, "biased_models need"),
        ({"criterion": GroupDROLoss(GROUPS)}, {"train_loader": [BATCHES[0][:2]]}, "group\\)"),
        ({"unpack": lambda b: Batch(*b, prior=torch.ones(3))}, {}, "need biased_models"),
        ({"criterion": GroupDROLoss(GROUPS), "group_names": ["a"]}, {}, "1 names for 4 groups"),
        ({}, {"train_loader": []}, "no batches"),
        ({}, {"train_loader": iter(BATCHES), "epochs": 2}, "only once"),
        ({}, {"val_loader": iter(BATCHES)}, "only once"),
    ],
)
def test_bad_settings(options, fit, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(**options).fit(**{"train_loader": BATCHES, "epochs": 1} | fit)


def test_every_trainable_model_must_be_in_the_optimizer():
    model, other = make_model(), make_model()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="no parameter of the model"):
        Trainer(other, optimizer, F.cross_entropy)
    with pytest.raises(ValueError, match="no parameter of biased model 0"):
        Trainer(model, optimizer, F.cross_entropy, biased_models=other)
