"""A small grouped classification task, and every kind of criterion for it."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from robustops.losses import (
    CrossEntropyLoss,
    GGDLoss,
    GroupCVaRLoss,
    GroupDROLoss,
    LogitAdjustedLoss,
)
from robustops.training import ImportanceWeightedLoss, Trainer

FEATURES, CLASSES, GROUPS = 5, 3, 4
GROUP_COUNTS = [50, 20, 10, 5]


def make_data(rows, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    target = torch.randint(CLASSES, (rows,), generator=generator)
    input = torch.randn(rows, FEATURES, generator=generator) + 2 * F.one_hot(target, FEATURES)
    return input.to(dtype), target, torch.randint(GROUPS, (rows,), generator=generator)


def uneven_data(seed=0):
    """16 rows. The first is ignored, and group 3 is only in the last."""
    input, target, group = make_data(16, seed, torch.float64)
    target[[0, 5, 6]] = -100
    group %= 3
    group[-1] = 3
    return input, target, group


def split(data, sizes):
    return list(zip(*(tensor.split(sizes) for tensor in data), strict=True))


def make_model(*middle, seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(FEATURES, 7), *middle, nn.Tanh(), nn.Linear(7, CLASSES)).to(
        dtype
    )


def parameters_of(*models):
    return [parameter for model in models for parameter in model.parameters()]


def class_weight():
    return torch.tensor([0.0, 1.0, 3.0], dtype=torch.float64)


def focal_loss(input, target):
    losses = F.cross_entropy(input, target, reduction="none")[target != -100]
    return ((1 - (-losses).exp()) * losses).mean()


# Each takes `lagged`, which an accumulated step of a group criterion equals.
CRITERIA = {
    "torch": lambda lagged: nn.CrossEntropyLoss(class_weight(), label_smoothing=0.1),
    "torch sum": lambda lagged: nn.CrossEntropyLoss(reduction="sum"),
    "partial": lambda lagged: functools.partial(F.cross_entropy, weight=class_weight()),
    "function": lambda lagged: focal_loss,
    "cross-entropy": lambda lagged: CrossEntropyLoss(class_weight()),
    "adjusted": lambda lagged: LogitAdjustedLoss([50, 10, 2]),
    "importance": lambda lagged: ImportanceWeightedLoss(GROUP_COUNTS),
    "dro": lambda lagged: GroupDROLoss(GROUPS, step_size=0.5, lagged=lagged),
    "cvar": lambda lagged: GroupCVaRLoss(GROUP_COUNTS, alpha=0.5, lagged=lagged),
    "biased ggd": lambda lagged: GGDLoss(4, start=0.5),
    "biased torch": lambda lagged: nn.CrossEntropyLoss(),
    "biased adjusted": lambda lagged: LogitAdjustedLoss([50, 10, 2]),
    "biased importance": lambda lagged: ImportanceWeightedLoss(GROUP_COUNTS),
    "biased dro": lambda lagged: GroupDROLoss(GROUPS, step_size=0.5, lagged=lagged),
}
STEPS, MAX_GRAD_NORM = 3, 0.5


def models_for(name):
    count = 2 if name.startswith("biased") else 1
    return [make_model(seed=seed, dtype=torch.float64) for seed in range(count)]


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def train_by_hand(name, lagged):
    """The oracle: the parameters and losses of unsplit steps in one process."""
    model, *biased = models = models_for(name)
    criterion, losses = CRITERIA[name](lagged), []
    if biased and not isinstance(criterion, GGDLoss):
        criterion = GGDLoss() if name == "biased torch" else GGDLoss(base=criterion)
    optimizer = torch.optim.SGD(parameters_of(*models), 0.5)
    for x, y, group in map(uneven_data, range(STEPS)):
        options = {"group": group} if getattr(criterion, "uses_groups", False) else {}
        loss = criterion(model(x), y, *(each(x) for each in biased), **options)
        optimizer.zero_grad()
        loss.backward()
        for each in models:
            nn.utils.clip_grad_norm_(each.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        losses.append(loss.item())
    return list(map(whole, parameters_of(*models))), losses


def train_uneven(name, sizes, own=slice(None), wrap=lambda model: model, device="cpu"):
    """The same through the trainer, each step cut into `sizes`, of which this rank has `own`."""
    model, *biased = models = list(map(wrap, models_for(name)))
    loader = [batch for seed in range(STEPS) for batch in split(uneven_data(seed), sizes)[own]]
    with torch.device(device):
        criterion = CRITERIA[name](False)
    history = Trainer(
        model,
        torch.optim.SGD(parameters_of(*models), 0.5),
        criterion,
        biased_models=biased,
        accumulation_steps=len(sizes[own]),
        max_grad_norm=MAX_GRAD_NORM,
        log_every=1,
        device=device,
        progress=False,
    ).fit(loader, epochs=1)
    return list(map(whole, parameters_of(*models))), history.train_loss.values
