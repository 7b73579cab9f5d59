"""Both adapters on two gloo ranks. They share the processes, whose imports are the main cost."""

import os

import pytest
import torch
from transformers import DataCollatorWithFlattening

from tests.integrations.test_lightning import Module, fit
from tests.integrations.test_transformers import (
    NAMES,
    assert_has,
    assert_same_run,
    build,
    examples,
    expected_metrics,
    make_trainer,
    run,
    unsplit_run,
)
from tests.processes import run_on_ranks

# The last batch then has repeats on both ranks, on one and on none.
EVALUATION_SIZES = (5, 7, 8)


def run_transformers(folder):
    results = {}
    for accumulation in (4, 1):
        settings = {"gradient_accumulation_steps": accumulation, "ddp_backend": "gloo"}
        trainer = make_trainer(folder, build(), examples(40), settings, group_names=NAMES)
        results[accumulation] = run(trainer)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    results["metrics"] = [trainer.evaluate(examples(size)) for size in EVALUATION_SIZES]
    flat = make_trainer(folder, build(), None, settings, data_collator=DataCollatorWithFlattening())
    rows = [{"input_ids": row["input_ids"]} for row in examples(5)]
    results["ungrouped"] = flat.evaluate(rows)["eval_loss"]
    return results


def run_lightning(rank, folder):
    class Disagreeing(Module):
        def log(self, name, value):
            # Neither rank's own losses give the valley that their mean gives.
            super().log(name, value + (-1) ** rank * self.current_epoch)

    module = Disagreeing(batch_norm=True)
    _, callback = fit(module, folder, strategy="ddp", devices=2)
    return {
        "state": module.state_dict(),
        "valley": module.mean_of_epochs(1, 2, 3),
        "path": callback.checkpoint_path,
    }


def work(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    return run_transformers(folder / "transformers") | run_lightning(rank, folder / "lightning")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return run_on_ranks(work, folder, folder)


def test_transformers_with_four_micro_batches_and_a_short_last_window(ranks):
    expected = unsplit_run(build(), examples(40), 16)  # Steps of 16, 16 and 8 rows.
    for results in ranks:
        assert_same_run(results[4], expected)


def test_transformers_without_accumulation_is_not_lagged_and_evaluates_no_repeat(ranks):
    model = build()
    expected = unsplit_run(model, examples(40), 4, lagged=False)
    for results in ranks:
        assert_same_run(results[1], expected)
        for size, metrics in zip(EVALUATION_SIZES, results["metrics"], strict=True):
            assert_has(metrics, expected_metrics(model, examples(size)))


def test_transformers_evaluates_no_repeat_in_a_flattened_batch_without_groups(ranks):
    expected = expected_metrics(build(), examples(5))["eval_loss"]
    assert [results["ungrouped"] for results in ranks] == pytest.approx([expected] * 2, rel=1e-9)


def test_lightning_ends_with_one_average(ranks):
    saved = torch.load(ranks[0]["path"])["state_dict"]
    for results in ranks:
        torch.testing.assert_close(results["state"], saved, rtol=0, atol=0)
        torch.testing.assert_close(results["valley"], saved["net.0.weight"])
