"""Which layers a trained model can lose."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn
lazy from matplotlib.axes import Axes

from robustops.diagnostics.helpers.data import Data, as_data
from robustops.diagnostics.helpers.display import axes, paired_bars, progress_bar, table
from robustops.diagnostics.helpers.runs import Train, borrowed, fit_copy
from robustops.diagnostics.helpers.scores import Score, choose_score, measure
from robustops.diagnostics.helpers.weights import Initialize, assign, redrawn
from robustops.evaluation.scoring import RowLoss


@dataclass(frozen=True, repr=False)
class LayerRobustness:
    """The score as `trained`, and by layer name once that layer is reset or drawn afresh."""

    trained: float
    reinitialized: dict[str, float]
    rerandomized: dict[str, float]

    def __repr__(self) -> str:
        return table(
            f"Layer robustness: the trained model scores {self.trained:.4f}",
            ("layer", "re-initialised", "re-randomised"),
            (
                (name, f"{score:.4f}", f"{self.rerandomized[name]:.4f}")
                for name, score in self.reinitialized.items()
            ),
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw both scores for each layer, on `ax` or a new figure."""
        ax = axes(ax, "Layer robustness", "test score", "layer", rows=self.reinitialized)
        ax.axvline(self.trained, color="grey", linestyle="--", label="trained")
        series = {"re-initialised": self.reinitialized, "re-randomised": self.rerandomized}
        paired_bars(
            ax, list(self.reinitialized), {name: list(by.values()) for name, by in series.items()}
        )
        return ax


def layer_robustness(
    model: nn.Module,
    train: Train,
    train_data: Data,
    test_data: Data,
    *,
    layers: Iterable[str] | None = None,
    draws: int = 5,
    initialize: Initialize | None = None,
    loss: RowLoss | None = None,
    score: Score | None = None,
    seed: int = 0,
    progress: bool = True,
) -> LayerRobustness:
    """Train a copy of `model`, then score it with one layer at a time reset or drawn afresh.

    Re-initialising gives a layer the parameters that it has in `model`, and re-randomising those of
    a fresh draw. Buffers keep their trained values. For a model trained already, let `train` load
    its checkpoint.

    Args:
        model: holds the initial weights. Only copies of it are trained.
        train: `train(model, data)` builds its own optimiser and trains the model that it is given.
        train_data, test_data: datasets of `(input, target[, group])`, tuples of columns or loaders.
        layers: names of submodules, such as whole blocks; by default every module with parameters
            of its own.
        draws: how many fresh draws the score is averaged over.
        initialize: `initialize(copy)` makes a fresh draw. By default the initial values are
            shuffled.
        loss: the task, as in `evaluate`. The default score is its accuracy, or R squared for
            `"squared"`.
        score: `score(model, data)` judges a trained copy, in place of that default.
        seed: decides every random draw.
        progress: whether to show a bar.

    Returns:
        The trained copy's score, and both scores of each layer.

    >>> import torch
    >>> def load(model, data):
    ...     model[0].load_state_dict({"weight": torch.eye(4)})
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
    >>> data = torch.eye(4), torch.arange(4)
    >>> layer_robustness(model, load, data, data).trained
    1.0

    Zhang, Bengio and Singer, "Are All Layers Created Equal?", 2019, arXiv 1902.01996.
    """
    if draws < 1:
        raise ValueError(f"draws must be at least 1, not {draws}")
    whole_blocks = layers is not None

    def parameters(source: nn.Module, name: str) -> list[nn.Parameter]:
        return list(source.get_submodule(name).parameters(recurse=whole_blocks))

    if layers is None:
        layers = [name for name, _ in model.named_modules() if parameters(model, name)]
    names = [layers] if isinstance(layers, str) else list(layers)
    if not names or not all(parameters(model, name) for name in names):
        raise ValueError(f"layers must be one or more modules with parameters, not {names}")
    score = choose_score(score, loss)
    train_data, test_data = as_data(train_data), as_data(test_data)
    with borrowed(model, seed), progress_bar("layer robustness", progress, range(draws)) as bar:
        trained = fit_copy(model, train, train_data, seed)
        trained_score = measure(score, trained, test_data, seed)
        # In eval mode a layer may hold an adapter merged into its weights, or a cache of them.
        trained.train()
        model.train()

        def score_with_layer_of(source: nn.Module, name: str) -> float:
            with borrowed(trained.get_submodule(name), seed):
                assign(parameters(trained, name), parameters(source, name))
                return measure(score, trained, test_data, seed)

        reinitialized = {name: score_with_layer_of(model, name) for name in names}
        rerandomized = dict.fromkeys(names, 0.0)
        for draw in bar:
            fresh = redrawn(model, initialize, seed, f"layers {draw}")
            for name in rerandomized:
                rerandomized[name] += score_with_layer_of(fresh, name) / draws
    return LayerRobustness(trained_score, reinitialized, rerandomized)
