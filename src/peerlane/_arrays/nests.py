"""Nests of dicts, lists and tuples, taken apart and put together again."""

import copy
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Path: TypeAlias = tuple[Any, ...]


class Outline(NamedTuple):
    """A container's keys, and the outlines of the containers in it, by position."""

    keys: Sequence[Any]
    inner: Mapping[int, "Outline"]


def flatten(nest: Any) -> tuple[list[Any], Outline | None]:
    """Whatever is no container is a leaf, and has no outline."""
    if not _is_container(type(nest)):
        return [nest], None
    is_mapping = isinstance(nest, Mapping)
    keys, values = (list(nest), list(nest.values())) if is_mapping else (range(len(nest)), nest)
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
    """A nest like this one with other leaves. With `plain`, of built-in containers alone."""
    return _rebuild(like, iter(leaves), plain)


def _rebuild(like: Any, leaves: Iterator[Any], plain: bool) -> Any:
    if not _is_container(type(like)):
        return next(leaves)
    if isinstance(like, Mapping):
        items = {key: _rebuild(value, leaves, plain) for key, value in like.items()}
        if plain or type(like) is dict or not isinstance(like, MutableMapping):
            return items
        rebuilt = copy.copy(like)  # it keeps attributes, such as a state_dict's _metadata
        for key, value in items.items():
            rebuilt[key] = value
        return rebuilt
    values = [_rebuild(value, leaves, plain) for value in like]
    if isinstance(like, list):
        return values
    return like._make(values) if hasattr(like, "_make") and not plain else tuple(values)


def _is_container(kind: type) -> bool:
    """A tuple of another kind, such as `torch.Size`, cannot be made again."""
    return kind is tuple or issubclass(kind, tuple if hasattr(kind, "_make") else (list, Mapping))
