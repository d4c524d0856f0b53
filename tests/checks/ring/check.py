"""Checks ring.pml with spin: it must hold as it is, and fail with each of the faults below."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
RING, EVENT_COUNT = "native/channels/ring.cpp", "native/channels/shared.hpp"
EXCLUSIVE = "native/channels/shared.cpp"
WAIT = "src/peerlane/_channels/endpoint.py"


class Scenario(NamedTuple):
    senders: int = 1
    messages: int = 2  # from each
    readers: int = 1
    receivers: int = 1  # at each
    capacity: int = 1
    slots: int = 1
    kills: int = 0
    drops: int = 0  # Policy::drop_oldest
    shuts_down: int = 0
    exclusive: int = 0  # or else all who sleep are woken, as tasks are
    sleeps: int = 1  # or else everybody polls, which takes far fewer states

    def __str__(self):
        usual = self._field_defaults
        return ", ".join(f"{k}={v}" for k, v in self._asdict().items() if v != usual[k])


PAIR = Scenario(kills=2, shuts_down=1)
DROPPING = Scenario(messages=3, drops=1, kills=1)
TWO_SLEEPERS = Scenario(messages=1, readers=2)
BROADCAST = Scenario(readers=2, slots=2, sleeps=0)
ONE_IS_WOKEN = Scenario(receivers=2, capacity=2, slots=2, exclusive=1)
SHORT = [PAIR, DROPPING, TWO_SLEEPERS, BROADCAST, ONE_IS_WOKEN]
LONG = [
    Scenario(messages=3, capacity=2, slots=2, kills=1, shuts_down=1),
    Scenario(senders=2, messages=1, kills=1),
    Scenario(receivers=2),
    Scenario(messages=1, receivers=2, kills=1, exclusive=1),
    Scenario(senders=2, messages=1, exclusive=1),
]


class Fault(NamedTuple):
    scenario: Scenario
    breaks: str
    right: str
    wrong: str
    source: tuple[str, str]
    """A file, and a pattern of what the model takes it to do instead."""


COUNTS = "load(COUNT(cursor), count, ACQUIRE)"
POSITION = "load(POSITION(cursor), position, ACQUIRE)"
SHUT_DOWN = "load(SHUT_DOWN, is_shut, ACQUIRE)"
END = "load(POSITION(TAIL), other_position[cursor], ACQUIRE)"
INTENT = "intended_position[cursor] = latest[POSITION(cursor)] + 1;"
BOTH_EVENT_COUNTS = "notify(MESSAGES_EVENT_COUNT); notify(ROOM_EVENT_COUNT);"
FAULTS = {
    "no fence in arm": Fault(
        PAIR, "sleeps_with_cause", "fence() /* in arm */", "skip",
        (EVENT_COUNT, r"fetch_or\(kArmed\).*\n.*thread_fence\(std::memory_order_seq_cst"),
    ),
    "no fence in notify": Fault(
        PAIR, "sleeps_with_cause", "fence(); /* in notify */", "",
        (EVENT_COUNT, r"void notify_one\(\) {\n.*thread_fence\(std::memory_order_seq_cst"),
    ),
    "no second look before sleeping": Fault(
        PAIR, "sleeps_with_cause", "/* and look once more */", "; sleep(event_count)",
        (WAIT, r"epoch = channel.arm\(role\).*\n +else:\n.*\n.*\n +yield"),
    ),
    "an event count that does not count up": Fault(
        TWO_SLEEPERS, "sleeps_with_cause", "write(event_count, 1);",
        "write(event_count, 1); each_process(i) "
        "{ was_notified[i] = was_notified[i] && epoch[i] != event_count }",
        (EVENT_COUNT, r"compare_exchange_strong\(seen, seen \+ 1\)"),
    ),
    "one that is woken does not arm the word again": Fault(
        ONE_IS_WOKEN, "sleeps_with_cause", "armed_of(event_count) = true; /* again */", "",
        (EXCLUSIVE, r"exclusive_word_ \|= kArmed"),
    ),
    "one that is woken does not wake the next": Fault(
        ONE_IS_WOKEN, "sleeps_with_cause", "; wake_one(event_count)", "",
        (EXCLUSIVE, r"available\(\) > 1\) wake_if_armed"),
    ),
    "a position stored without release": Fault(
        PAIR, "bytes_are_there", "intended_position[cursor], RELEASE",
        "intended_position[cursor], RELAXED",
        (RING, r"position.store\(totals.position, kRelease"),
    ),
    "a reader's position loaded without acquire": Fault(
        PAIR, "slot_is_free", POSITION, POSITION.replace("ACQUIRE", "RELAXED"),
        (RING, r" position.load\(kAcquire"),
    ),
    "a position loaded before its counts": Fault(
        BROADCAST, "within_capacity", f"{COUNTS}; {POSITION}", f"{POSITION}; {COUNTS}",
        (RING, r"count.load\(kAcquire\).*\n.* position.load"),
    ),
    "counts stored without release": Fault(
        BROADCAST, "within_capacity", "intended_count[cursor], RELEASE",
        "intended_count[cursor], RELAXED",
        (RING, r"count.store\(intent.count, kRelease"),
    ),
    "the tail loaded before shut_down": Fault(
        PAIR, "nothing_is_left", f"{SHUT_DOWN}; {END}", f"{END}; {SHUT_DOWN}",
        (RING, r"= header_.shut_down;.*\n.*tail.position.load"),
    ),
    "counts intended before their position": Fault(
        PAIR, "counts_are_right", INTENT,
        f"intended_count[cursor] = latest[COUNT(cursor)] + 1; mortal(); {INTENT}",
        (RING, r"intent.position = totals.position;\n +then\(\);"),
    ),
    "no repair after a holder's death": Fault(
        PAIR, "counts_are_right", ":: damaged &&", ":: false &&",
        (RING, r"intent.position == position.load\(kRelaxed\)\) store_counts"),
    ),
    "no recount in recovery": Fault(
        PAIR, "no_block_is_leaked", "references[j] = places", "skip",
        (RING, r"shared_heap_.recount\("),
    ),
    "no notification after recovery": Fault(
        PAIR, "sleeps_with_cause", f"{BOTH_EVENT_COUNTS} /* in recover */", "",
        (RING, r"memory_.punch.*\n +header_.messages.recover\(\), header_.room.recover"),
    ),
}  # fmt: skip


def search(scenario, fault=None):
    """The assertion that fails, if any, and how many states there were."""
    model = (HERE / "ring.pml").read_text()
    if fault:
        assert model.count(fault.right) == 1, f"ring.pml must have {fault.right!r} once"
        model = model.replace(fault.right, fault.wrong)
    sizes = [f"-D{name.upper()}={value}" for name, value in scenario._asdict().items()]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(HERE / "memory.pml", folder)
        Path(folder, "ring.pml").write_text(model)
        for command in (
            ["spin", *sizes, "-a", "ring.pml"],
            ["cc", "-O0", "-w", "-DSAFETY", "-DNOREDUCE", "-DMEMLIM=4000", "pan.c", "-opan"],
            ["./pan", "-E", "-n", "-w22"],
        ):
            ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert ended.returncode == 0, ended.stdout + ended.stderr
    report = ended.stdout
    if broken := re.search(r"assertion violated +(.*) \(at depth", report):
        return broken[1], None
    assert "errors: 0" in report, report
    assert not re.search("not completed|too small", report), report
    return None, re.search(r"(\S+) states, stored", report)[1]


def holds(scenario):
    broken, states = search(scenario)
    verdict = f"breaks {broken}" if broken else f"holds in {states} states"
    return not broken, f"{scenario}: {verdict}"


def is_caught(name):
    fault = FAULTS[name]
    path, pattern = fault.source
    if not re.search(pattern, (ROOT / path).read_text()):
        return False, f"{name}: {path} no longer has /{pattern}/; keep the model and it in step"
    broken, _ = search(fault.scenario, fault)
    return broken == fault.breaks, f"{name}: breaks {broken or 'nothing'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help="add larger scenarios")
    scenarios = SHORT + LONG * parser.parse_args().long
    if not shutil.which("spin"):
        sys.exit("this check needs spin: apt-get install spin")
    passed = True
    with ThreadPoolExecutor(2) as pool:
        for outcomes in [pool.map(holds, scenarios), pool.map(is_caught, FAULTS)]:
            for good, line in outcomes:
                print("ok    " if good else "FAILED", line, flush=True)
                passed &= good
    sys.exit(not passed)


if __name__ == "__main__":
    main()
