"""The loss on the plane through three checkpoints."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
lazy from matplotlib.axes import Axes

from robustops.diagnostics.helpers.display import axes, plain, progress_bar, table
from robustops.diagnostics.helpers.runs import back_up, movable
from robustops.diagnostics.helpers.weights import ModelLoss, assign, flatten, length, loss_at
from robustops.support.modes import modes_of, preserved_modes, set_modes

type Checkpoint = nn.Module | Mapping[str, Tensor]


@dataclass(frozen=True)
class PlanePoint:
    """A checkpoint's place, its distance from the plane, and the loss at the checkpoint itself."""

    u: float
    v: float
    distance: float
    loss: float


@dataclass(frozen=True, eq=False, repr=False)
class LossPlane:
    """`loss[i, j]` is the loss at `u[j]`, `v[i]`: distances from the first checkpoint."""

    u: Tensor
    v: Tensor
    loss: Tensor
    points: dict[str, PlanePoint]

    def __repr__(self) -> str:
        lowest = min(self._finite_losses().tolist(), default=math.nan)
        return table(
            f"Loss plane: the lowest loss on the grid is {lowest:.4g}",
            ("checkpoint", "u", "v", "off the plane", "loss"),
            (
                (name, f"{at.u:.3f}", f"{at.v:.3f}", f"{at.distance:.3f}", f"{at.loss:.4g}")
                for name, at in self.points.items()
            ),
        )

    def _finite_losses(self) -> Tensor:
        return self.loss[self.loss.isfinite()]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the contours, and the checkpoints on them, on `ax` or a new figure."""
        ax = axes(ax, "Loss plane", "u", "v")
        from matplotlib.colors import BoundaryNorm

        losses = self._finite_losses().unique()
        if len(losses) > 1:
            # Quantiles keep the basin visible however high the corners climb.
            levels = losses.quantile(torch.linspace(0, 1, 13).double() ** 1.5)
            filled = ax.contourf(self.u, self.v, self.loss, levels, norm=BoundaryNorm(levels, 256))
            ax.figure.colorbar(filled, ax=ax, label="loss", format="%.3g")
        box = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
        for name, at in self.points.items():
            ax.plot(at.u, at.v, "o", color="white", markeredgecolor="black")
            ax.annotate(
                plain(name), (at.u, at.v), (0, 8), textcoords="offset points", ha="center", bbox=box
            )
        return ax


def loss_plane(
    model: nn.Module,
    loss_fn: ModelLoss,
    checkpoints: Sequence[Checkpoint] | Mapping[str, Checkpoint],
    *,
    resolution: int = 21,
    margin: float = 0.3,
    seed: int = 0,
    progress: bool = True,
) -> LossPlane:
    """Evaluate `loss_fn(model)` on a grid over the plane through the first three checkpoints.

    The axes are u = w2 - w1 and the part of w3 - w1 orthogonal to u, at unit length. Buffers such
    as BatchNorm's are mixed from the three checkpoints with non-negative weights, so that they are
    exact at the checkpoints and no variance turns negative.

    Args:
        model: can load each checkpoint.
        loss_fn: `loss_fn(model)` returns a scalar. It runs in eval mode, without gradients.
        checkpoints: state dicts or modules, in a list or by name. Any after the third are projected
            onto the plane.
        resolution: the grid's points a side.
        margin: the share by which the grid overshoots the checkpoints.
        seed: decides every random draw.
        progress: whether to show a bar.

    Returns:
        The `(resolution, resolution)` losses, and each checkpoint's place.

    >>> models = [torch.nn.Linear(4, 1) for _ in range(3)]
    >>> loss_plane(models[0], lambda m: m.weight.square().sum(), models, resolution=5).loss.shape
    torch.Size([5, 5])

    Izmailov et al., "Averaging Weights Leads to Wider Optima", 2018, arXiv 1803.05407.
    """
    if not isinstance(checkpoints, Mapping):
        checkpoints = {f"w{index}": state for index, state in enumerate(checkpoints, 1)}
    if len(checkpoints) < 3:
        raise ValueError(f"a plane needs three checkpoints, not {len(checkpoints)}")
    if resolution < 2 or not margin >= 0:
        raise ValueError(f"need resolution >= 2 and margin >= 0, not {resolution} and {margin}")
    give_own_modes = partial(set_modes, modes_of(model))
    with movable(model, seed):
        weights, buffers = _read(model, list(checkpoints.values()), give_own_modes)
        origin = weights[0]
        basis = _orthonormal(origin, weights[1] - origin, weights[2] - origin)
        points = {}
        for name, vector, values in zip(checkpoints, weights, buffers, strict=True):
            assign(_saved_buffers(model), values)
            place = (basis * (vector - origin)).sum(1)
            distance = length(vector - origin - place @ basis)
            u, v = place.tolist()
            points[str(name)] = PlanePoint(u, v, distance, loss_at(model, loss_fn, vector, seed))

        places = torch.tensor([(at.u, at.v, 1) for at in points.values()], dtype=torch.float64)
        us, vs = (_span(places[:, axis], margin, resolution) for axis in (0, 1))
        losses = []
        grid = list(itertools.product(vs.tolist(), us.tolist()))
        for v, u in progress_bar("loss plane", progress, grid):
            shares = torch.linalg.solve(places[:3].T, places.new_tensor((u, v, 1))).clamp(min=0)
            assign(_saved_buffers(model), _mix(buffers[:3], (shares / shares.sum()).tolist()))
            losses.append(loss_at(model, loss_fn, origin + u * basis[0] + v * basis[1], seed))
    return LossPlane(us, vs, places.new_tensor(losses).view(resolution, resolution), points)


def _saved_buffers(model: nn.Module) -> list[Tensor]:
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    return [buffer for buffer in model.buffers() if id(buffer) in saved]


def _read(
    model: nn.Module, checkpoints: Sequence[Checkpoint], give_own_modes: Callable[[], None]
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """Return each checkpoint's parameters, as a vector, and its buffers, as train mode has them."""
    weights, buffers = [], []
    original = back_up(model)
    for state in checkpoints:
        if isinstance(state, nn.Module):
            with preserved_modes(state):
                state.train()
                model.load_state_dict(state.state_dict())
        else:
            give_own_modes()  # A state dict is one that the model, as it was given, can load.
            model.load_state_dict(state)
            model.train()
        weights.append(flatten(model.parameters()))
        buffers.append([buffer.clone() for buffer in _saved_buffers(model)])
        # A later checkpoint may be the model itself, or share its memory.
        original.restore(only_changed=True)
    return weights, buffers


def _orthonormal(origin: Tensor, first: Tensor, second: Tensor) -> Tensor:
    u = first / length(first)
    v = second - (second * u).sum() * u
    rounding = 8 * torch.finfo(origin.dtype).eps * (length(origin) + length(second))
    if not length(v) > rounding:
        raise ValueError(
            "the first three checkpoints lie on one line or are not finite, so they give no "
            "plane. state_dict() shares the model's memory: keep a copy.deepcopy of it."
        )
    return torch.stack((u, v / length(v)))


def _span(coordinates: Tensor, margin: float, resolution: int) -> Tensor:
    low, high = coordinates.aminmax()
    extra = margin * (high - low)
    return torch.linspace(low - extra, high + extra, resolution, dtype=torch.float64)


def _mix(buffers: Sequence[Sequence[Tensor]], shares: Sequence[float]) -> list[Tensor]:
    # Equal entries are kept as they are, or a mask of -inf would turn into NaN.
    return [
        torch.where((a == b) & (a == c), a, shares[0] * a + shares[1] * b + shares[2] * c)
        if a.is_floating_point()
        else a
        for a, b, c in zip(*buffers, strict=True)
    ]
