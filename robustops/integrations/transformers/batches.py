"""Finds the targets and groups in the batches of a Transformers model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DataCollator, DataCollatorWithFlattening

from robustops.integrations.transformers.groups import GroupReader

# In a flattened batch, the example that each token came from.
EXAMPLE_KEY = "robustops_example"


class GroupCollator:
    """Wraps a collator: turns group names into ids, and keeps the groups of a flattened batch."""

    def __init__(self, collator: DataCollator, read_group: GroupReader) -> None:
        self.collator: DataCollator = (
            collator.collator if isinstance(collator, GroupCollator) else collator
        )
        self.read_group = read_group
        # Trainer saves the collator's tokenizer with the model.
        self.tokenizer = getattr(collator, "tokenizer", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "ids" in state:  # Pickled by 0.2.0.
            state["read_group"] = GroupReader(state.pop("column"), state.pop("ids"), [])
        vars(self).update(state)

    def __call__(self, examples: list[Any]) -> Any:
        column = self.read_group.column
        has_groups = isinstance(examples[0], Mapping) and column in examples[0]
        if has_groups:
            examples = [{**example, column: self.read_group(example)} for example in examples]
        batch = self.collator(examples)
        if isinstance(self.collator, DataCollatorWithFlattening):
            lengths = [len(example["input_ids"]) for example in examples]
            batch[EXAMPLE_KEY] = torch.repeat_interleave(torch.tensor(lengths)).unsqueeze(0)
            if has_groups:
                groups = (torch.as_tensor(example[column]) for example in examples)
                batch[column] = torch.cat(list(map(Tensor.expand, groups, lengths)))[None]
        elif has_groups and column not in batch:
            # Putting it back would be wrong for a collator that sorts or filters its examples.
            raise ValueError(f"the data collator dropped {column!r}; keep it in the batch")
        return batch


class Alignment(NamedTuple):
    """How the labels line up with the logits.

    Attributes:
        shift: Whether position t predicts label t + 1.
        prefix: The positions before the first label's, such as prompt tuning's virtual tokens.
    """

    shift: bool = False
    prefix: int = 0

    def apply(self, per_token: Tensor, filler: int) -> Tensor:
        """Moving the labels, and not slicing the logits, spares a copy of the logits' gradient."""
        if per_token.ndim < 2 or self == Alignment():
            return per_token
        if not per_token.is_floating_point():
            per_token = per_token.long()
        ends = (self.prefix - self.shift, int(self.shift))
        return F.pad(per_token.movedim(1, -1), ends, value=filler).movedim(-1, 1)


def labels_of(batch: Mapping[str, Any]) -> Tensor:
    labels: Tensor | None = batch.get("labels", batch.get("shift_labels"))
    if labels is None:
        raise ValueError(f"a batch needs 'labels', but has only {list(batch)}")
    return labels


def model_inputs(batch: Mapping[str, Any], column: str) -> dict[str, Any]:
    """Given labels, a model would compute its own loss, on a float32 copy of the logits."""
    # With skip_logits, Trainer asks Liger's models for that loss alone.
    withheld = {column, EXAMPLE_KEY, "labels", "shift_labels", "skip_logits"}
    return {key: value for key, value in batch.items() if key not in withheld}


def read_labels(
    batch: Mapping[str, Any], column: str, alignment: Alignment, ignore_index: int
) -> tuple[Tensor, Tensor | None]:
    """The target of each position of the logits, and the group of each example or position."""
    if "shift_labels" in batch:
        target = alignment._replace(shift=False).apply(batch["shift_labels"], ignore_index)
    else:
        target = alignment.apply(labels_of(batch), ignore_index)
    if (group := batch.get(column)) is not None:
        group = alignment.apply(group.squeeze(1) if group.shape[1:] == (1,) else group, 0)
        if (target.ndim, group.ndim) == (3, 2):  # A token's labels share its group.
            group = classes_first(group.unsqueeze(2).expand_as(target))
    return classes_first(target), group


def classes_first(tensor: Tensor) -> Tensor:
    """Transformers puts a sequence's classes last, and the losses take them in dimension 1."""
    return tensor.transpose(1, 2) if tensor.ndim == 3 else tensor
