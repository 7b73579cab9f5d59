"""Scores an evaluation's batches by group, and names the figures as Trainer reports them."""

from collections.abc import Mapping
from types import EllipsisType
from typing import Any

from accelerate import Accelerator
from torch import Tensor

from robustops.evaluation.metrics import GroupMetrics
from robustops.evaluation.results import Evaluation
from robustops.evaluation.scoring import score_rows
from robustops.integrations.transformers.batches import EXAMPLE_KEY
from robustops.integrations.transformers.groups import GroupNames
from robustops.integrations.transformers.objective import ModelPass
from robustops.losses.group_dro import GroupCriterion


def plain_loss(criterion: GroupCriterion, found: ModelPass) -> Tensor:
    """The mean over the batch's labelled rows, whatever their groups."""
    rows = score_rows(found.logits, found.target, criterion.loss, criterion.ignore_index)
    return (rows.loss if rows.counted is None else rows.loss[rows.counted]).mean()


def tally(
    metrics: GroupMetrics, found: ModelPass, batch: Mapping[str, Any], accelerator: Accelerator
) -> None:
    """Leaves out the examples that Accelerate repeats to fill the ranks' last batches."""
    state = accelerator.gradient_state
    fresh: slice | tuple[EllipsisType, slice] = slice(None)
    if state.end_of_dataloader and state.remainder > 0:
        example = batch.get(EXAMPLE_KEY)
        size = len(found.target) if example is None else int(example[0, -1]) + 1
        if (kept := state.remainder - accelerator.process_index * size) <= 0:
            return
        if example is None:
            fresh = slice(kept)
        else:
            fresh = ..., slice(found.target.shape[-1] - int((example >= kept).sum()))
    group = None if found.group is None else found.group[fresh]
    metrics.update(found.logits[fresh], found.target[fresh], group)


def figures_of(result: Evaluation, names: GroupNames) -> dict[str, float]:
    figures = {"accuracy": result.accuracy}
    if result.group_names:
        figures["worst_group_loss"] = result.worst_group_loss
        figures["worst_group_accuracy"] = result.worst_group_accuracy
    for group in result.group_counts.nonzero().flatten().tolist():
        # Trainer takes a metric whose name ends in "loss" as one to minimise.
        figures[f"group_{names[group]}_loss"] = result.group_loss[group].item()
        figures[f"group_{names[group]}_accuracy"] = result.group_accuracy[group].item()
    is_regression = not result.class_names
    return {
        name: value
        for name, value in figures.items()
        if not (is_regression and name.endswith("accuracy"))
    }
