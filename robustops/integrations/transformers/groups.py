"""Matches what a data set's group column holds, names or ids, with the criterion's groups."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from robustops.data.groups import Groups, Names, as_names
from robustops.losses.group_dro import GroupCriterion


class GroupNames:
    """The name of each group id. Those after the first `num_groups` occur only in evaluation.

    Args:
        given: The user's names, if any.
        criterion: It gives the number of groups, which can be reordered if it treats all alike.
        column: The column that holds the groups.
        dataset: The data set whose `ClassLabel`, if it has one, says what its ids mean.
    """

    def __init__(
        self, given: Names | Groups | None, criterion: GroupCriterion, column: str, dataset: object
    ) -> None:
        num_groups, labels = criterion.num_groups, _class_labels(dataset, column)
        if given is None:
            names = labels + as_names(range(len(labels), num_groups))
        else:
            names = as_names(given.names if isinstance(given, Groups) else given)
        if not len(names) == len(set(names)) >= num_groups:
            raise ValueError(f"group_names must hold {num_groups} distinct names, got {names}")
        self.num_groups, self.column, self.names = num_groups, column, names
        ids = _ids_by_name(names)
        places = [ids.get(label) for label in labels]
        if len(labels) == num_groups and set(places) == set(range(num_groups)):
            if places != sorted(ids[label] for label in labels) and not _treats_groups_alike(
                criterion
            ):
                raise ValueError(
                    f"the ClassLabel {column!r} numbers its groups {labels}, but group_names says "
                    f"{names}, so the order of the criterion's group_counts, adjustment and "
                    "reference_loss is unclear; give them and group_names in the column's order"
                )
            self.names = [names[ids[label]] for label in labels] + names[num_groups:]
        self._ids = _ids_by_name(self.names)
        if len(labels) == len(names) and all(at in (None, own) for own, at in enumerate(places)):
            # The user's names stand for the column's, place by place.
            self._ids |= {label: place for place, label in enumerate(labels)}

    def reader(self, dataset: object, is_training: bool) -> "GroupReader":
        """For evaluation, this also numbers the names in `dataset` that have no id yet."""
        labels = _class_labels(dataset, self.column)
        if not is_training:
            for name in labels or _names_in(dataset, self.column):
                if name not in self._ids:
                    self._ids[name] = len(self.names)
                    self.names.append(name)
        limit = self.num_groups if is_training else len(self.names)
        ids = {name: place for name, place in self._ids.items() if place < limit}
        return GroupReader(self.column, ids, labels)

    def __getitem__(self, group: int) -> str:
        return self.names[group] if group < len(self.names) else str(group)


class GroupReader:
    """Gives the group id of each example of one data set, or the ids of its tokens."""

    def __init__(self, column: str, ids: Mapping[str, int], labels: Sequence[str]) -> None:
        self.column, self._ids = column, ids
        is_renumbered = any(ids.get(label) != place for place, label in enumerate(labels))
        self._labels = labels if is_renumbered else []

    def __call__(self, example: Mapping[str, Any]) -> Any:
        group = example.get(self.column)
        if group is None:
            raise ValueError(f"an example has no value for {self.column!r}")
        if isinstance(group, str):
            return self._named(group)
        if not self._labels:
            return group
        numbers = torch.as_tensor(group).tolist()
        if isinstance(numbers, list):
            return list(map(self._numbered, numbers))
        return self._numbered(numbers)

    def _numbered(self, number: int) -> int:
        # A negative id marks padding, or a missing value that the criterion then names.
        return number if number < 0 else self._named(self._labels[number])

    def _named(self, name: str) -> int:
        if name not in self._ids:
            raise ValueError(
                f"{self.column!r} holds {name!r}, which is not in group_names: list the "
                "criterion's groups there, and after them any that only evaluation has"
            )
        return self._ids[name]


def _treats_groups_alike(criterion: GroupCriterion) -> bool:
    settings = criterion.settings()
    names = ("group_counts", "adjustment", "reference_loss")
    return all(len(settings[name].unique()) == 1 for name in names)


def _ids_by_name(names: Sequence[str]) -> dict[str, int]:
    ids = {name: place for place, name in enumerate(names)}
    # make_groups(domain=...) names the column's value "web" as "domain=web".
    prefix = names[0].partition("=")[0] + "="
    return {name.removeprefix(prefix): place for name, place in ids.items()} | ids


def _class_labels(dataset: object, column: str) -> list[str]:
    features = getattr(dataset, "features", None)
    feature = features.get(column) if isinstance(features, Mapping) else None
    return as_names(getattr(getattr(feature, "feature", feature), "names", []))


def _names_in(dataset: Any, column: str) -> list[str]:
    """The strings in the column, where they can be had without loading each example."""
    values = []
    if isinstance(dataset, list | tuple):
        values = [example.get(column) for example in dataset if isinstance(example, Mapping)]
    elif hasattr(dataset, "unique") and "string" in getattr(
        dataset.features.get(column), "dtype", ""
    ):
        values = dataset.unique(column)
    return sorted({value for value in values if isinstance(value, str)})
