"""Instruments that show why a model does or does not generalise.

The tools that train take `(model, train, train_data, test_data)`:

- `model` holds the initial weights. Only copies of it are trained, on its device.
- `train(model, data)` builds its own optimiser and trains the model that it is given.
- Data is a dataset of `(input, target[, group])` items, or a tuple of such columns, which reaches
  `train` as a `TensorDataset`. Tools that neither pick nor relabel rows also take a `DataLoader`.
- `score(model, data)`, judges a trained copy. By default it is the accuracy under `loss`, which is
  `evaluate`'s, and R squared for `loss="squared"`.

Every tool takes a `seed`, and leaves the model and the global random state as it found them, also
after an exception. Every result prints as a table and has `plot(ax=None)`.
"""

from robustops.diagnostics.capacity_sweep import CapacitySweep, capacity_sweep
from robustops.diagnostics.degrees_of_freedom import DegreesOfFreedom, degrees_of_freedom
from robustops.diagnostics.description_length import DescriptionLength, description_length
from robustops.diagnostics.fastfood import Fastfood
from robustops.diagnostics.flatness import Flatness, flatness
from robustops.diagnostics.group_gap import GroupGap, group_gap
from robustops.diagnostics.intrinsic_dimension import IntrinsicDimension, intrinsic_dimension
from robustops.diagnostics.layer_robustness import LayerRobustness, layer_robustness
from robustops.diagnostics.loss_plane import LossPlane, loss_plane
from robustops.diagnostics.lottery_tickets import LotteryTickets, lottery_tickets
from robustops.diagnostics.plot_history import plot_history
from robustops.diagnostics.random_labels import RandomLabels, random_labels
from robustops.diagnostics.random_subspace import RandomSubspace

__all__ = [
    "CapacitySweep",
    "DegreesOfFreedom",
    "DescriptionLength",
    "Fastfood",
    "Flatness",
    "GroupGap",
    "IntrinsicDimension",
    "LayerRobustness",
    "LossPlane",
    "LotteryTickets",
    "RandomLabels",
    "RandomSubspace",
    "capacity_sweep",
    "degrees_of_freedom",
    "description_length",
    "flatness",
    "group_gap",
    "intrinsic_dimension",
    "layer_robustness",
    "loss_plane",
    "lottery_tickets",
    "plot_history",
    "random_labels",
]
