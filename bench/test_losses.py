"""Every loss, forward and backward, against the same formula in plain PyTorch."""

from collections.abc import Iterator

import pytest
import torch

from bench.cells import GROWTH, TABLES
from bench.losses import Cell
from bench.problems import Problem
from bench.tables import Compare


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "problem" in metafunc.fixturenames:
        tables = TABLES[torch.device(metafunc.config.getoption("--device")).type]
        cells = [(table, problem) for table, problems in tables.items() for problem in problems]
        metafunc.parametrize(("table", "problem"), cells, ids=str)


@pytest.fixture(autouse=True)
def _restore_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_loss(compare: Compare, device: torch.device, table: str, problem: Problem) -> None:
    torch.set_num_threads(problem.threads or torch.get_num_threads())
    cell = Cell(problem, device)
    contenders = cell.contenders()
    if problem.shape == (128, 2):
        target = cell.data.target
        plain = cell.step(lambda logits: torch.nn.functional.cross_entropy(logits, target))
        contenders.append(("F.cross_entropy", "context", plain))
    compare(table, str(problem), contenders)


@pytest.mark.parametrize("grown", GROWTH)
def test_growth(compare: Compare, device: torch.device, grown: str) -> None:
    small, large = (Cell(problem, device).ours() for problem in GROWTH[grown])
    contenders = [("ten times", "ours", large), ("base", "base", small)]
    compare("Growth", f"{grown}: from {GROWTH[grown][0]}", contenders)
