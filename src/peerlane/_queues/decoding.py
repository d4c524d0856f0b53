"""`Decoding`: a message that a call has begun to receive, and that the next can finish."""

import itertools
import math
import threading
from collections.abc import Callable
from typing import Any, cast

from peerlane._channels.channel import MappedChannel
from peerlane._channels.endpoint import Taken

KIND = -1
"""The kind of a message whose payload is a `Decoding`."""

_serials = itertools.count()


class Decoding:
    """Makes a message's object only once, whichever threads ask for it."""

    def __init__(self, decode: Callable[[], Any], serial: float) -> None:
        self._decode, self.serial, self._lock = decode, serial, threading.Lock()
        self._objects: list[Any] = []
        self._errors: list[BaseException] = []

    def run(self) -> None:
        with self._lock:
            try:
                if not self._objects and not self._errors:
                    self._objects.append(self._decode())
            except BaseException as error:
                self._errors.append(error)

    def result(self) -> Any:
        """Returns the object. After an error, the next call tries again."""
        self.run()
        if self._errors:
            raise self._errors.pop()
        return self._objects[0]

    def follows(self, other: Taken | Exception) -> bool:
        """Tells whether another task had begun with that message before this one was taken."""
        return isinstance(other, tuple) and other[0] == KIND and of(other).serial < self.serial


def begin(taken: Taken, decode: Callable[[Taken], Any]) -> Taken:
    if taken[0] == KIND:
        return taken
    return KIND, cast(bytes, Decoding(lambda: decode(taken), next(_serials))), *taken[2:]


def finished(message: Any, channel: MappedChannel) -> Taken:
    return KIND, cast(bytes, Decoding(lambda: message, math.inf)), [], 0, channel


def of(taken: Taken) -> Decoding:
    return cast(Decoding, taken[1])
