"""The disposable process. Without arguments it lists the GPUs.

Otherwise the first is `links` or `kernels`, and it probes those between each two ids that follow.
"""

import contextlib
import dataclasses
import json
import os
import sys
import threading
from collections.abc import Callable

from peerlane._devices.cuda import facts
from peerlane._devices.cuda.probing import REPORT_MARK
from peerlane._errors import PeerlaneError


def main(subject: str = "", *ids: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        found = facts.device_list()
        if not ids:
            _report(list(map(dataclasses.asdict, found)))
        for a, b in zip(ids[::2], ids[1::2], strict=True):
            _probe(subject, a, b)
    except (PeerlaneError, OSError) as error:
        _report(None, str(error))


def _probe(subject: str, first: str, second: str) -> None:
    """Reports why it cannot test the link, or else None and then what the test has found."""
    # These load NumPy, which would double the time that listing the GPUs takes.
    from peerlane._devices import kernel_patterns, pattern, registry
    from peerlane._devices.cuda import gpus

    a, b = registry.device(first), registry.device(second)
    are_peers = a != b and a.kind == b.kind
    ends = [gpus.backend_of(a), gpus.backend_of(b)] if are_peers else []
    with contextlib.ExitStack() as undo:
        try:
            for here, there in zip(ends, reversed(ends), strict=True):
                here.reach(there)
                # A GPU can have only eight peers at a time.
                undo.callback(here.call, "cuCtxDisablePeerAccess", there.context)
                undo.callback(there.memory.users.discard, here)
            test: Callable[[], object] = (
                undo.enter_context(pattern.Range(a, b)).rates
                if subject == "links"
                else kernel_patterns.Trial(a, b, undo).fault
            )
        except (PeerlaneError, OSError) as error:  # such as a GPU with no room for a context
            _report(str(error))
        else:
            _report(None)
            _report(test())


def _report(value: object, error: str | None = None) -> None:
    print(REPORT_MARK + json.dumps([value, error]), flush=True)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
