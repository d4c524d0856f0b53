"""Pytrees of dicts, lists and tuples, taken apart and put together again."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Path: TypeAlias = tuple[Any, ...]


class Outline(NamedTuple):
    """A container's keys, and the outlines of the containers in it, by position."""

    keys: Sequence[Any]
    inner: Mapping[int, "Outline"]


def flatten(pytree: Any) -> tuple[list[Any], Outline | None]:
    """Whatever is no container is a leaf, and has no outline."""
    if not _is_container(type(pytree)):
        return [pytree], None
    keys: Sequence[Any]
    if isinstance(pytree, Mapping):  # a TensorDict iterates over its batch, not its keys
        keys, values = list(pytree.keys()), list(pytree.values())
    else:
        keys, values = range(len(pytree)), pytree
    if not any(map(_is_container, set(map(type, values)))):  # as in a state_dict of any length
        return list(values), Outline(keys, {})
    leaves, inner = [], {}
    for position, value in enumerate(values):
        found, outline = flatten(value)
        leaves += found
        if outline is not None:
            inner[position] = outline
    return leaves, Outline(keys, inner)


def paths(outline: Outline | None) -> list[Path]:
    """The keys that lead to each leaf."""
    if outline is None:
        return [()]
    return [
        (key, *rest)
        for position, key in enumerate(outline.keys)
        for rest in paths(outline.inner.get(position))
    ]


def rebuild(like: Any, leaves: Iterable[Any], *, plain: bool = False) -> Any:
    """Returns a pytree like this one with other leaves. With `plain`, of built-in containers."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), like, plain=plain)


def map_leaves(
    change: Callable[[Any], Any], like: Any, leaf_type: type | None = None, *, plain: bool = False
) -> Any:
    """Returns a pytree with each leaf changed. A container of `leaf_type` counts as a leaf."""
    if not _is_container(type(like)) or type(like) is leaf_type:
        return change(like)
    if isinstance(like, Mapping):
        old = dict(like.items())
        items = {
            key: map_leaves(change, value, leaf_type, plain=plain) for key, value in old.items()
        }
        return items if plain or type(like) is dict else _mapping_like(like, old, items)
    values = [map_leaves(change, value, leaf_type, plain=plain) for value in like]
    if plain or type(like) in (list, tuple):
        return values if isinstance(like, list) else tuple(values)
    if isinstance(like, list):
        rebuilt = copy.copy(like)
        rebuilt[:] = values
        return rebuilt
    return _tuple_like(like, values)


def _mapping_like(like: Any, old: dict[Any, Any], items: dict[Any, Any]) -> Any:
    """Keeps the type and the attributes, such as a state_dict's `_metadata`, where it can."""
    if isinstance(like, dict | UserDict):
        rebuilt = copy.copy(like)
    else:  # a shallow copy would share whatever holds its items
        try:
            rebuilt = copy.deepcopy(like, {id(old[key]): items[key] for key in old})
        except (TypeError, RuntimeError):  # such as a `MappingProxyType`
            return items
    for key, value in items.items():
        if rebuilt[key] is not value:
            if not isinstance(rebuilt, MutableMapping):
                return items
            rebuilt[key] = value
    return rebuilt


def _tuple_like(like: Any, values: list[Any]) -> Any:
    try:
        rebuilt = tuple.__new__(type(like), values)
    except TypeError:  # a type written in C, such as `torch.Size` or the result of `topk`
        return type(like)(values)
    getattr(rebuilt, "__dict__", {}).update(getattr(like, "__dict__", {}))
    return rebuilt


def _is_container(kind: type) -> bool:
    return issubclass(kind, (tuple, list, Mapping))
