"""Connected components."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

_Member = TypeVar("_Member", bound=Hashable)


def groups(
    members: Iterable[_Member], joined: Iterable[tuple[_Member, _Member]]
) -> list[list[_Member]]:
    """The members that `joined` connects, directly or not, in the order of their first ones."""
    group_of = {member: [member] for member in members}
    for a, b in joined:
        if group_of[a] is not group_of[b]:
            smaller, larger = sorted((group_of[a], group_of[b]), key=len)
            larger += smaller
            group_of.update(dict.fromkeys(smaller, larger))
    return list({id(group): group for group in group_of.values()}.values())
