"""The benchmarks compare like with like, and the launch sweep works."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import robustops
from bench.cells import TABLES
from bench.methods import METHODS
from bench.problems import make_data

PROBLEMS = {
    problem._replace(
        shape=(60, 5, *[3] * len(problem.shape[2:])),
        groups=min(problem.groups, 2),
        variant=problem.variant.replace("one dominant group", ""),
        dtype="float32",
        threads=None,
    )
    for problems in TABLES["cpu"].values()
    for problem in problems
}


@pytest.mark.parametrize("problem", sorted(PROBLEMS), ids=str)
def test_a_peer_computes_what_we_do(problem):
    data = make_data(problem, torch.device("cpu"))
    pair = METHODS[problem.method](data)
    ours, plain = pair.ours(data.logits()), pair.plain(data.logits(), F.cross_entropy)
    assert_close(ours, plain.detach(), check_dtype=False)
    if ours.requires_grad:
        assert_close(*(torch.autograd.grad(loss.sum(), data.leaf) for loss in (ours, plain)))


def test_the_sweep_prints_tables_that_name_the_fastest_settings():
    pytest.importorskip("triton")
    from bench import sweep

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with robustops.use_backend("triton"):
        for classes in (7, None):
            trial = sweep.Trial(classes, torch.bfloat16, sweep.SETTINGS[0])
            assert sweep.run_trial(trial, 300, device, lambda step: step() or 2.5) == 2.5

    fastest = {7: (512, 2), 50257: (4096, 4), None: (2048, 8)}
    seconds = {t: 1 if fastest.get(t.classes) == t.setting else 2 for t in sweep.trials()}
    tables = {"math": math}
    exec("\n".join(sweep.report(seconds)), tables)
    assert (tables["TILES"][0], tables["TILES"][-1]) == ((8, 512, 2), (math.inf, 4096, 4))
    assert tables["TILE"] == (2048, 8)
