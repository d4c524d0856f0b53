"""`StreamWork`: the kernels that other code has queued for a tracked copy on a GPU."""

from peerlane._native import Fence, Stream


class StreamWork:
    """A copy's bytes are moved later, when the stream that used them is current no more."""

    def __init__(self) -> None:
        self._fences: dict[int, Fence] = {}  # the latest on each stream
        self._readers: dict[int, Stream] = {}

    def note(self, streams: list[Stream]) -> None:
        """Remembers the work that is on these streams now. Captured work does not run."""
        for stream in streams:
            if not stream.is_capturing() and (fence := stream.mark()):
                self._fences[stream.identity] = fence

    def expect(self, streams: list[Stream]) -> None:
        """Remembers streams on which a read is yet to be queued. They must last for good."""
        self._readers |= {stream.identity: stream for stream in streams}

    def pending(self) -> list[Fence]:
        """Fences behind that work, as far as it is still running."""
        self.note(list(self._readers.values()))
        self._fences = {key: fence for key, fence in self._fences.items() if not fence.has_passed()}
        return list(self._fences.values())
