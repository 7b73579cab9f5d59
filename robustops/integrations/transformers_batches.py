"""Finds the targets and groups in the batches of a Transformers model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DataCollatorWithFlattening

# In a flattened batch, the example that each token came from.
EXAMPLE_KEY = "robustops_example"


class GroupCollator:
    """Wraps a collator: turns group names into ids, and keeps the groups of a flattened batch."""

    def __init__(self, collator: Callable, column: str, names: Sequence[str]) -> None:
        self.collator, self.column = collator, column
        self.ids = {name: place for place, name in enumerate(names)}
        # Trainer saves the collator's tokenizer with the model.
        self.tokenizer = getattr(collator, "tokenizer", None)

    def __call__(self, examples: list[Any]) -> Any:
        has_groups = isinstance(examples[0], Mapping) and self.column in examples[0]
        if has_groups:
            examples = [{**example, self.column: self._id(example)} for example in examples]
        batch = self.collator(examples)
        if isinstance(self.collator, DataCollatorWithFlattening):
            lengths = [len(example["input_ids"]) for example in examples]
            batch[EXAMPLE_KEY] = torch.repeat_interleave(torch.tensor(lengths)).unsqueeze(0)
            if has_groups:
                groups = (torch.as_tensor(example[self.column]) for example in examples)
                batch[self.column] = torch.cat(list(map(Tensor.expand, groups, lengths)))[None]
        elif has_groups and self.column not in batch:
            # Putting it back would be wrong for a collator that sorts or filters its examples.
            raise ValueError(f"the data collator dropped {self.column!r}; keep it in the batch")
        return batch

    def _id(self, example: Mapping[str, Any]) -> Any:
        group = example.get(self.column)
        if group is None:
            raise ValueError(f"an example has no value for {self.column!r}")
        if not isinstance(group, str):
            return group
        if group not in self.ids:
            raise ValueError(f"{self.column!r} holds {group!r}, which is not in group_names")
        return self.ids[group]


def read_labels(
    batch: Mapping[str, Any], column: str, shift: bool, ignore_index: int
) -> tuple[Tensor, Tensor | None]:
    """The target of each position of the logits, and the group of each example or position."""
    target, group = batch.get("shift_labels", batch.get("labels")), batch.get(column)
    if target is None:
        raise ValueError(f"a batch needs 'labels', but has only {list(batch)}")
    if target.is_floating_point():
        raise TypeError(
            f"labels must be class or token ids, not {target.dtype}: GroupDROTrainer's loss is "
            "cross-entropy, which does not fit regression or multi-label classification"
        )
    if group is not None and group.shape[1:] == (1,):
        group = group.squeeze(1)
    if shift:
        # Moving the labels, and not slicing the logits, spares a copy of the logits' gradient.
        if "shift_labels" not in batch:
            target = F.pad(target[:, 1:].long(), (0, 1), value=ignore_index)
        if group is not None and group.ndim > 1:
            group = group.roll(-1, 1)
    return target, group
