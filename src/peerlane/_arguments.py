"""Checks and wording that every layer shares."""

import dataclasses
import enum
import math
import operator
import os
from collections.abc import Mapping
from typing import Any, TypeVar

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_MOST_EMPTY_ELEMENTS = 1 << 48  # strides have to fit in 64 bits

_Member = TypeVar("_Member", bound=enum.Enum)
_Options = TypeVar("_Options")


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def at_least(minimum: int, name: str, value: Any) -> int:
    number = value if type(value) is int else integer(name, value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def setting(name: str, minimum: int) -> int | None:
    """A whole number from the environment, if it is set."""
    text = os.environ.get(name)
    if text and (not text.isdecimal() or int(text) < minimum):
        raise ValueError(f"{name} must be a whole number from {minimum} up, not {text!r}")
    return int(text) if text else None


def extents(shape: Any) -> tuple[int, ...]:
    """A shape, from one integer or several."""
    if isinstance(shape, str):
        raise TypeError(f"a shape is one or more integers, not {shape!r}; see the arguments' order")
    values = shape if hasattr(shape, "__iter__") else (shape,)
    numbers = tuple(integer("each extent of a shape", value) for value in values)
    if 0 in numbers and math.prod(filter(None, numbers)) > _MOST_EMPTY_ELEMENTS:
        raise ValueError(f"the extents of shape {numbers} are too large, even for an empty array")
    return numbers


def member(kind: type[_Member], name: str, value: object) -> _Member:
    """A member of an enum, given as itself or by its name in any case."""
    if isinstance(value, kind):
        return value
    if isinstance(value, str) and value.upper() in kind.__members__:
        return kind[value.upper()]
    choices = ", ".join(choice.name.lower() for choice in kind)
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {choices}, not {value!r}")


def overridden(options: _Options, keywords: Mapping[str, object]) -> _Options:
    """Returns a copy of a dataclass of options, with a call's keywords in place of its fields."""
    instance: Any = options
    fields = [field.name for field in dataclasses.fields(instance)]
    if unknown := [keyword for keyword in keywords if keyword not in fields]:
        raise TypeError(
            f"unexpected keyword argument {unknown[0]!r}; the options are {', '.join(fields)}"
        )
    changed: _Options = dataclasses.replace(instance, **keywords)
    return changed


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def size_text(nbytes: int) -> str:
    """A size for a message: exact, and readable too."""
    for name, unit in (("GiB", GIB), ("MiB", MIB)):
        if nbytes >= unit:
            return f"{nbytes} bytes ({(nbytes * 10 + unit // 2) // unit / 10} {name})"
    return f"{nbytes} bytes"
