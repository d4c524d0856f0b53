"""The command, and its two forms of output."""

import dataclasses
import json
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator

import typer
from rich.console import Console
from rich.text import Text

from peerlane._cli.doctor.check import Check, Status
from peerlane._cli.doctor.examination import examine
from peerlane._cli.machine import FAILED_CHECK, AsJson, printable

_STYLES = {
    Status.FAILED: "bold red",
    Status.WARNING: "yellow",
    Status.UNKNOWN: "cyan",
    Status.OK: "green",
}
_STATUS_WIDTH = max(map(len, Status)) + 2
_NARROWEST_COLUMN = 30


def doctor(as_json: AsJson = False) -> None:
    """Check this machine's setup, and suggest fixes.

    It checks the GPU driver, every link between devices, and the system's resource limits. The exit
    status is 1 if a check fails.
    """
    progress = Console(stderr=True, quiet=not sys.stderr.isatty())
    with progress.status("Examining this machine"):
        checks = list(examine())
    ok = all(check.ok for check in checks)
    if as_json:
        entries = [{"ok": check.ok} | dataclasses.asdict(check) for check in checks]
        print(json.dumps({"ok": ok, "checks": entries}))
    else:
        console = Console(soft_wrap=True)
        # In a pipe each finding stays on one line, for grep.
        for line in _report(checks, console.width if console.is_terminal else sys.maxsize):
            console.print(line)
    if not ok:
        raise typer.Exit(FAILED_CHECK)


def _report(checks: list[Check], width: int) -> Iterator[Text]:
    """Many findings share a remedy, so those are numbered, and follow with the gravest first."""
    by_gravity = (check for status in _STYLES for check in checks if check.status is status)
    fixes = list(dict.fromkeys(check.fix for check in by_gravity if check.fix))
    column = _STATUS_WIDTH + max(len(check.name) for check in checks) + 2
    for check in checks:
        status = Text(check.status.ljust(_STATUS_WIDTH), _STYLES[check.status])
        head = Text.assemble(status, (printable(check.name), "bold"))
        detail = check.detail + (f" [{fixes.index(check.fix) + 1}]" if check.fix else "")
        if width - column < _NARROWEST_COLUMN:
            yield head
            yield from _hanging(Text(), 2, detail, width)
        else:
            yield from _hanging(head, column, detail, width)
    yield Text()
    for number, fix in enumerate(fixes, 1):
        sentence = fix if fix.startswith("pip ") else f"{fix[0].upper()}{fix[1:]}"
        yield from _hanging(Text(f"[{number}]", "bold"), 5, f"{sentence}.", width)
    if fixes:
        yield Text()
    counts = Counter(check.status for check in checks)
    tally = ", ".join(f"{status}: {counts[status]}" for status in _STYLES if counts[status])
    verdict = "Not everything works" if counts[Status.FAILED] else "Nothing failed"
    yield from _hanging(Text(), 0, f"{verdict} ({tally}).", width)


def _hanging(head: Text, indent: int, text: str, width: int) -> Iterator[Text]:
    for line in textwrap.wrap(printable(text), max(width - indent, 1), break_on_hyphens=False):
        yield Text.assemble(head, " " * (indent - len(head)), line)
        head = Text()
