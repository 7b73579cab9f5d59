"""Lets an object that holds a process group be copied and pickled, which the group cannot be."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch.distributed as dist

from robustops.support.torch_private import process_groups


class ProcessGroupAttribute:
    """Declared in a class body, it is read and assigned like a plain attribute.

    A copy of the object shares the group. A pickle holds the group's ranks, and finds the group
    again when the attribute is first read, or raises. So read it only for a collective.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, group: Any) -> None:
        # None means all ranks, and new_group() gives a number to the ranks that it leaves out.
        is_plain = group is None or isinstance(group, int)
        vars(instance)[self._name] = group if is_plain else GroupReference.to(group)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        held = instance.__dict__[self._name]
        return held.find() if isinstance(held, GroupReference) else held


@dataclass(eq=False)
class GroupReference:
    """A group, and what identifies it in another process. Pickles refer to this class by name."""

    ranks: list[int]
    backends: str
    name: str
    group: "dist.ProcessGroup | None" = None

    @classmethod
    def to(cls, group: "dist.ProcessGroup") -> Self:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"process_group must be a ProcessGroup, got a {type(group).__name__}")
        ranks = dist.get_process_group_ranks(group)
        return cls(ranks, dist.get_backend_config(group), group.group_name, group)

    def find(self) -> "dist.ProcessGroup":
        if self.group is None:
            # The very same group comes first, since another rank may still hold the original.
            self.group = max(
                self._candidates(),
                key=lambda each: (each.backends == self.backends, each.name == self.name),
            ).find()
        return self.group

    def _candidates(self) -> list[Self]:
        groups = process_groups()
        own = [self.to(group) for group in groups if isinstance(group, dist.ProcessGroup)]
        if found := [each for each in own if sorted(each.ranks) == sorted(self.ranks)]:
            return found
        raise RuntimeError(
            f"this object was pickled with a process_group of ranks {self.ranks}, but this "
            "process is in no group of those ranks; make it with torch.distributed.new_group, or "
            "set the object's process_group"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return replace(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "group": None}
