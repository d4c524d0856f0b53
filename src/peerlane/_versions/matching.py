"""Pairs a user's keys with the published ones, or says how the two sides differ."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from peerlane._arrays.dtypes import DType
from peerlane._arrays.pytrees import Path
from peerlane._transfer.bundles import Numbers
from peerlane._transfer.casts import is_floating
from peerlane._versions.pytree import key_of, name

_MOST_LISTED = 5  # of each kind of difference


class Rules(NamedTuple):
    """How the keys and types of `into` may differ from the published ones."""

    rename: Callable[[Any], Any] | None = None
    strict: bool = True
    cast: bool = False
    cast_to: DType | None = None
    """A type that floating-point arrays may have even without `cast`."""
    remedy: str = ""
    """What would allow a cast."""


class Side(NamedTuple):
    paths: Sequence[Path]
    types: Sequence[tuple[DType, Any]]
    ties: Numbers
    """For each key, the first that is tied to it."""


class Match(NamedTuple):
    published: Numbers
    """For each of the user's keys, the number of the published one, or -1."""
    skipped: list[Any]
    """The keys that only one side has."""


def match(published: Side, own: Side, rules: Rules, subject: str) -> Match:
    """Raises a `ValueError` that lists the differences which the rules do not allow."""
    labels = list(map(key_of, own.paths)) if rules.rename else own.paths
    offered = renamed(published.paths, rules.rename) if rules.rename else _numbered(published.paths)
    found = np.array([offered.get(label, -1) for label in labels], np.int64)
    is_paired = np.isin(published.ties, published.ties[found[found >= 0]])
    missing = {label: key for label, key in offered.items() if not is_paired[key]}
    unexpected = np.flatnonzero(~np.isin(own.ties, own.ties[found >= 0])).tolist()
    differences = _listed(_unlike(published, own, found, rules))
    if rules.strict:
        lacking = [repr(each) if rules.rename else name(each) for each in missing]
        surplus = [name(own.paths[key]) for key in unexpected]
        differences += _listed(f"{each} is missing" for each in lacking)
        differences += _listed(f"{each} is unexpected" for each in surplus)
        differences += _prefix_hint(lacking, surplus)
    if differences:
        raise ValueError(f"{subject} must match what was published, but {'; '.join(differences)}")
    paths = [published.paths[key] for key in missing.values()]
    return Match(found, list(map(key_of, paths + [own.paths[key] for key in unexpected])))


def renamed(paths: Sequence[Path], rename: Callable[[Any], Any] | None) -> dict[Any, int]:
    """Returns the numbers of the published keys by their new names, without the skipped ones."""
    numbers: dict[Any, int] = {}
    for number, path in enumerate(paths):
        key = rename(key_of(path)) if rename else key_of(path)
        if key is not None and (other := numbers.setdefault(key, number)) != number:
            raise ValueError(
                f"{name(paths[other])} and {name(path)} both become {key!r}; to fuse them, keep "
                "both keys, and give each a Shard over its part of the fused weight"
            )
    return numbers


def _numbered(paths: Sequence[Path]) -> dict[Any, int]:
    return {path: number for number, path in enumerate(paths)}


def _unlike(published: Side, own: Side, found: Numbers, rules: Rules) -> Iterator[str]:
    for path, (dtype, shape), key in zip(own.paths, own.types, found.tolist(), strict=True):
        if key < 0 or (dtype, shape) == published.types[key]:
            continue
        right_type, right_shape = published.types[key]
        can_cast = dtype != right_type and is_floating(dtype) and is_floating(right_type)
        cast = rules.cast or (rules.cast_to is not None and dtype == rules.cast_to)
        if shape not in (None, right_shape) or (dtype != right_type and not (cast and can_cast)):
            remedy = f" (to convert it, {rules.remedy})" * bool(
                rules.remedy and can_cast and not cast
            )
            shape = right_shape if shape is None else shape
            yield f"{name(path)} is {dtype} {shape} instead of {right_type} {right_shape}{remedy}"


def _listed(differences: Iterator[str]) -> list[str]:
    listed, more = list(itertools.islice(differences, _MOST_LISTED)), sum(1 for _ in differences)
    return [*listed, f"and {more} more"] if more else listed


def _prefix_hint(missing: list[str], unexpected: list[str]) -> list[str]:
    """Names the prefix by which the two sides' quoted keys differ, if that is all."""
    for longer, shorter, side in (unexpected, missing, "these"), (missing, unexpected, "published"):
        rests = {key[1:] for key in shorter}
        for cut in range(2, len(longer[0]) if longer else 0):
            prefix = longer[0][:cut]
            if longer[0][cut:] in rests and {prefix + rest for rest in rests} == set(longer):
                keys = f"{side} keys have the prefix {prefix[1:]!r}"
                return [f"{keys}, so pass a module rather than its state_dict(), or rename="]
    return []
