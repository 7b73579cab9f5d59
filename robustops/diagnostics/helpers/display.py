"""Tables, axes and progress bars shared by the results."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tqdm.auto import tqdm
lazy from matplotlib.axes import Axes

from robustops.support.tables import aligned


def progress_bar(name: str, show: bool, items: Iterable[Any] | None = None) -> "tqdm[Any]":  # noqa: UP037
    return tqdm(items, desc=name, disable=not show, leave=False)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return f"{title}\n{aligned([header, *rows])}"


def pyplot() -> Any:
    try:
        import matplotlib.pyplot
    except ModuleNotFoundError as error:
        error.add_note('Plots need matplotlib: run `pip install ".[plot]"` in the source folder.')
        raise
    return matplotlib.pyplot


def axes(ax: Axes | None, title: str, xlabel: str, ylabel: str, rows: Collection[str] = ()) -> Axes:
    """Label `ax`, or the axes of a new figure that has room for the names of its `rows`."""
    if ax is None:
        longest = max(map(len, rows), default=0)
        size = max(5.5, 4 + longest / 11), max(3.6, 1 + len(rows) / 5)
        ax = pyplot().subplots(figsize=size, layout="constrained")[1]
    ax.set(title=title, xlabel=xlabel, ylabel=ylabel)
    return ax


def plain(name: object) -> str:
    """Escape a user's text, so that matplotlib neither typesets it nor hides it from a legend."""
    text = str(name).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def paired_bars(ax: Axes, names: Sequence[str], series: dict[str, Sequence[float]]) -> None:
    """Draw two horizontal bars for each name, the first name at the top."""
    for shift, (label, values) in zip((-0.2, 0.2), series.items(), strict=True):
        ax.barh([row + shift for row in range(len(names))], values, height=0.4, label=label)
    ax.set_yticks(range(len(names)), [plain(name) for name in names])
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


def train_and_test(
    ax: Axes, x: Sequence[float], train: Sequence[float], test: Sequence[float]
) -> None:
    ax.plot(x, train, "s-", markersize=4, label="train")
    ax.plot(x, test, "o-", markersize=4, label="test")
    ax.legend()
