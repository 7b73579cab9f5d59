"""A callback and a collator that 0.2.0 pickled."""

import pickle
from pathlib import Path

import pytest
import torch

from tests.support.lightning_runs import Module, fit

STORED = Path(__file__).parent / "stored"


def stored_and_pickled_again(name):
    stored = pickle.loads((STORED / f"{name}-0.2.0.pickle").read_bytes())
    return stored, pickle.loads(pickle.dumps(stored))


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_a_callback_keeps_its_options():
    for callback in stored_and_pickled_again("callback"):
        assert (callback.state_key, callback.batch_norm_batches) == ("SWADCallback", 7)
        fit(module := Module(), callback=callback)
        torch.testing.assert_close(module.net[0].weight, module.mean_of_epochs(1, 2, 3))
        assert len(module.steps) == 30


def test_a_collator_keeps_its_names():
    for collator in stored_and_pickled_again("collator"):
        assert collator([{"domain": "code"}, {"domain": "web"}])["domain"].tolist() == [1, 0]
