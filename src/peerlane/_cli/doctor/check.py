"""One finding."""

import enum
from dataclasses import dataclass


class Status(enum.StrEnum):
    OK = enum.auto()
    UNKNOWN = enum.auto()
    WARNING = enum.auto()
    """It costs speed, or may cause a failure."""
    FAILED = enum.auto()
    """It was tried, and does not work."""


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    fix: str = ""

    @property
    def ok(self) -> bool:
        return self.status is not Status.FAILED


def failure(name: str, message: object, fix: str) -> Check:
    """Peerlane's messages end with their own remedy. `fix` is for those that have none."""
    for separator in ". ", "; ":
        cause, _, remedy = str(message).rpartition(separator)
        if cause:
            return Check(name, Status.FAILED, cause, remedy)
    return Check(name, Status.FAILED, str(message), fix)
