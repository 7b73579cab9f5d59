import gc
import math
import random
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch

from robustops.averaging import SWAD, Window
from tests.support.averaged_models import (
    assert_identical,
    averaged,
    holding,
    mean_of,
    reloaded,
    small_model,
    step,
)

FALL = [2, 1.5, 1.2, 1, 0.8, 0.6, 0.5, 0.52, 0.55]
PLATEAU = [2.3, 2.3, 2.31, 1.2, 0.6, 0.5, 0.52, 0.55]


@pytest.mark.parametrize(
    ("losses", "options", "first", "last", "stops"),
    [
        ([*FALL, 0.53, 0.56, 0.6, *[0.9] * 6], {}, 6, 11, True),
        ([*FALL, 0.9, 0.9, 0.54, *[0.9] * 6], {}, 6, 11, True),
        ([2, 0.5, 0.52, 0.55, 0.53, 0.56, 0.6, 0.9, 0.9], {}, 1, 6, False),
        ([0.5] * 8, {}, 0, 7, False),
        ([0.7] * 8, {"tolerance_ratio": 0}, 0, 7, False),
        (PLATEAU, {}, 5, 7, False),
        (PLATEAU, {"restart": False}, 0, 7, False),
    ],
)
def test_worked_traces(losses, options, first, last, stops):
    model = small_model()
    swad = SWAD(model, **options)
    iterates = []
    for loss in losses:
        assert not swad.should_stop
        iterates += [step(model, swad), step(model, swad)]
        swad.observe(loss)
    assert swad.should_stop == stops
    assert swad.window == Window(first, last, 2 * first, 2 * last + 1, converged=True)
    torch.testing.assert_close(averaged(swad), mean_of(iterates[2 * first : 2 * last + 2]))


def test_a_loss_that_keeps_falling_gives_the_last_segment_and_a_warning(device):
    model = small_model(device=device)
    swad = SWAD(model)
    for loss in (1, 0.9, 0.8, 0.7, 0.6, 0.5):
        last = step(model, swad)
        swad.observe(loss)
    assert swad.window == Window(5, 5, 5, 5, converged=False)
    with pytest.warns(UserWarning, match="has not converged"):
        assert_identical(averaged(swad), last)


def oracle(losses, n_converge, n_tolerance, tolerance_ratio, restart):
    """The rule read off the whole trace: (first, last, converged, stopped), or None."""
    for first in range(len(losses)):
        opening = losses[first : first + n_converge]
        if not all(math.isfinite(loss) and loss >= opening[0] for loss in opening):
            continue
        mean = float(sum(map(Fraction, opening)) / len(opening))
        threshold = mean + tolerance_ratio * abs(mean)
        above = [not (math.isfinite(loss) and loss <= threshold) for loss in losses]
        runs = range(first + 1, len(losses) - n_tolerance + 1)
        run = next((k for k in runs if all(above[k : k + n_tolerance])), None)
        end = len(losses) if run is None else run
        for k in range(first + n_converge, end):
            if restart and -math.inf < losses[k] < opening[0] - abs(opening[0]) / 2:
                later = oracle(losses[k:], n_converge, n_tolerance, tolerance_ratio, restart)
                return later and (later[0] + k, later[1] + k, *later[2:])
        last = max(k for k in range(first, end) if not above[k])
        converged = len(opening) == n_converge
        return first, last, converged, converged and run is not None
    return None


@pytest.mark.filterwarnings("ignore:the validation loss has not converged")
@pytest.mark.parametrize("seed", range(4))
def test_random_traces_match_an_oracle_that_keeps_every_iterate(seed):
    draw = random.Random(seed)
    for _ in range(50):
        settings = draw.randint(1, 5), draw.randint(1, 4), draw.choice([0, 0.1, 0.3, 1])
        restart, shift = draw.random() < 0.7, draw.choice([0, 0, -1])
        model = holding(torch.zeros(3, dtype=torch.float64))
        swad = SWAD(model, *settings, restart=restart, offload=draw.random() < 0.5)
        iterates, losses, ends = [], [], [0]
        while len(losses) < 16 and not swad.should_stop:
            if draw.random() < 0.6:
                iterates.append(step(model, swad))
            else:
                odd = draw.random() < 0.08
                loss = (
                    draw.choice([math.nan, math.inf, -math.inf]) if odd else draw.randint(1, 9) / 4
                )
                swad.observe(loss + shift)
                if len(iterates) > ends[-1]:
                    losses.append(loss + shift)
                    ends.append(len(iterates))
            if draw.random() < 0.1:
                state, swad = swad.state_dict(), SWAD(model)
                swad.load_state_dict(state)
            expected = oracle(losses, *settings, restart)
            if expected is None:
                assert swad.window is None
                continue
            first, last, converged, stopped = expected
            end = len(iterates) if last == len(losses) - 1 else ends[last + 1]
            assert swad.window == (first, last, ends[first], end - 1, converged)
            assert swad.should_stop == stopped
            mean = mean_of(iterates[ends[first] : end])["weight"]
            assert torch.allclose(averaged(swad)["weight"], mean, rtol=1e-13, atol=0)


def test_resuming_and_reading_at_every_step_change_no_bit(tmp_path):
    losses = [2, 0.5, 0.52, 0.55, 0.9, 0.9, 0.54, 0.9]
    results = []
    for is_disturbed in (False, True):
        torch.manual_seed(0)
        model = small_model()
        swad = SWAD(model, np.int64(3), tolerance_ratio=np.float32(0.3))
        for loss in losses:
            for update in range(3):
                step(model, swad)
                if update == 2:
                    swad.observe(np.float32(loss))
                if is_disturbed:
                    state, swad = reloaded(swad.state_dict(), tmp_path), SWAD(model, 9, 9)
                    swad.load_state_dict(state)
                    with warnings.catch_warnings(action="ignore"):
                        if swad.window:
                            assert_identical(averaged(swad), averaged(swad))
        results.append(averaged(swad))
    assert_identical(*results)


def test_the_result_is_final_once_the_valley_has_ended(device):
    model = small_model(device=device)
    # A forced Triton back end cannot merge in host memory; test_gpu.py offloads from a GPU.
    swad = SWAD(model, 2, 1, offload=device.type == "cpu")
    iterates = []
    for loss in (1.0, 1.0, 5.0, 0.1, 0.1):
        iterates.append(step(model, swad))
        swad.observe(torch.tensor(loss, requires_grad=True))
    assert swad.should_stop
    torch.testing.assert_close(averaged(swad), mean_of(iterates[:2]))


@pytest.mark.parametrize(("n_converge", "most"), [(1, 3), (3, 3), (5, 5)])
def test_memory_is_three_copies_or_one_for_each_opening_segment(n_converge, most):
    size = 10_007
    model = holding(torch.zeros(size))
    swad = SWAD(model, n_converge)
    with torch.profiler.profile(profile_memory=True) as profile:
        gc.disable()
        try:
            for loss in [*FALL, 0.56, 0.57, 9, 9, 9, 0.54, *[9] * 6]:
                for _ in range(3):
                    swad.update()
                swad.observe(loss)
        finally:
            gc.enable()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = np.cumsum([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())])
    assert swad.should_stop
    assert held.max() // (4 * size) == most
    assert held[-1] // (4 * size) == 1


def test_reading_with_no_start_names_the_cause():
    model = small_model()
    swad = SWAD(model)
    swad.observe(1.0)
    with pytest.raises(RuntimeError, match=r"call update\(\)"):
        swad.copy_to(model)
    step(model, swad)
    with pytest.raises(RuntimeError, match=r"observe\(\) has not been given"):
        swad.copy_to(model)
    swad.observe(math.nan)
    with pytest.raises(RuntimeError, match="not finite"):
        swad.copy_to(model)


@pytest.mark.parametrize(
    "options",
    [
        {"n_converge": 0},
        {"n_tolerance": 1.5},
        {"tolerance_ratio": -1},
        {"tolerance_ratio": math.nan},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SWAD(small_model(), **options)


def test_a_loss_of_many_elements_is_refused():
    with pytest.raises(ValueError, match="one number"):
        SWAD(small_model()).observe(torch.ones(2))


def test_the_averages_own_loss_is_refused():
    swad = SWAD(small_model(), 1)
    swad.update()
    swad.observe(1.0)
    with swad.applied(), pytest.raises(RuntimeError, match=r"outside applied\(\)"):
        swad.observe(1.0)
