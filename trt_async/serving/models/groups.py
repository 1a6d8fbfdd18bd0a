"""Groups of like requests that are being gathered, each of which is to start as one bundle."""

from typing import Generic, Protocol, TypeVar

#: Requests, at which a group is full. A queue needs room for them all, and with more it takes
#: longer to cancel one.
_MOST = 256


class Counted(Protocol):
    count: int  # Of its requests.


Group = TypeVar("Group", bound=Counted)


class Groups(Generic[Group]):
    """Like requests have equal keys."""

    def __init__(self) -> None:
        self._all: list[Group] = []
        self._latest: dict[object, Group] = {}

    def with_room(self, key: object) -> Group | None:
        group = self._latest.get(key)
        return group if group and group.count < _MOST else None

    def begin(self, key: object, group: Group) -> Group:
        self._all.append(group)
        self._latest[key] = group
        return group

    def take(self) -> list[Group]:
        """All of them, in the order that they began."""
        taken, self._all, self._latest = self._all, [], {}
        return taken
