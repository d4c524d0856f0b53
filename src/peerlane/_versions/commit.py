"""`Committer`: one rank's part in making versions whole. `progress.py` has the rule."""

import contextlib
import functools
import pickle
from typing import Any

from peerlane._arguments import at_least
from peerlane._errors import PeerLostError
from peerlane._runtime.waiting import Steps, block
from peerlane._versions import progress
from peerlane._versions.hints import keys_to
from peerlane._versions.manifest import Manifest
from peerlane._versions.progress import Progress
from peerlane._versions.ranks import Ranks, named
from peerlane._versions.slot import Slot, Stamp, Table, Version, read_blob


class Committer:
    """Writes a rank's status and table. It keeps no copy of them, which Ctrl-C could outdate."""

    def __init__(self, ranks: Ranks, manifest: Manifest) -> None:
        self._ranks, self._slot, self._manifest = ranks, ranks.own, manifest
        self._is_alone = len(ranks.slots) == 1

    def stamp(self, step: int, version: Any) -> Stamp:
        """Numbers an update. Among several ranks, each one that has failed has used up a number."""
        passed = self._slot.status().passed
        if self._is_alone:
            step, least = max(step, passed.step + 1), passed.number + 1
        else:
            least = passed.number + step - passed.step
        return Stamp(step, least if version is None else at_least(least, "version", version))

    def give_up(self, step: int, version: Any) -> None:
        """Tells the other ranks not to wait for an update that has failed."""
        if not self._is_alone:
            try:
                stamp = self.stamp(step, version)
            except (TypeError, ValueError):
                stamp = self.stamp(step, None)
            with self._ranks.lock:
                if (status := self._slot.status()).passed.step < step:
                    self._slot.set_status(status._replace(passed=stamp))

    def decide(self, deadline: float) -> Steps[Stamp]:
        """Waits until this rank's last version is whole or void. Returns the last whole one."""
        slots, pending = self._ranks.slots, self._slot.status().pending

        def attempt(seen: Progress) -> Stamp | None:
            if seen.whole >= pending or seen.is_void(pending):
                return seen.whole
            self._check(seen, pending.step)
            return None

        if whole := (yield from progress.until(slots, self._slot, attempt, deadline)):
            return whole
        behind = Progress(slots).behind(pending.step)
        absent = [rank for rank in behind if slots[rank] is None]
        raise TimeoutError(
            f"version {pending.number} still waits for {named(behind)}"
            + f"; no process has published as {named(absent)} in this run" * bool(absent)
        )

    def prepare(self, stamp: Stamp, deadline: float) -> Steps[Version | None]:
        """Waits as `decide` does, retires all other versions, and returns the last whole one."""
        whole = self._slot.status().whole
        if not self._is_alone:
            whole = yield from self.decide(deadline)
            self._check(seen := Progress(self._ranks.slots), stamp.step)
            self._check_number(seen, stamp)
        yield from self._slot.settle(deadline)
        table = yield from self._keep_only(whole, deadline)
        return table.versions.get(whole.step) if table else None

    def commit(self, version: Version, deadline: float) -> Steps[bool]:
        """Shows a version to the others. Returns whether that has made it whole."""
        slot, stamp = self._slot, version.stamp
        table = (yield from slot.table(deadline)) or Table(
            slot.write_blob(self._manifest.packed()), {}
        )
        table.versions[stamp.step] = version
        yield from slot.set_table(table, deadline)
        with self._ranks.lock:
            if (status := slot.status()).passed.step >= stamp.step:
                raise RuntimeError("a later update has overtaken this one; update from one thread")
            made = {"whole" if self._is_alone else "pending": stamp}
            slot.set_status(status._replace(passed=stamp, **made))  # type: ignore[arg-type]
        if not self._is_alone:
            self._check_number(seen := Progress(self._ranks.slots), stamp)
            if seen.whole != stamp:
                return False
        with contextlib.suppress(TimeoutError):  # the next update retires the older one
            yield from self._keep_only(stamp, deadline, table)
        return True

    def check_no_death(self) -> None:
        if isinstance((seen := Progress(self._ranks.slots)).ending(), PeerLostError):
            seen.raise_ending()

    def is_elsewhere(self, key: object) -> bool:
        """Tells whether a key of `changed` may be another rank's."""
        return None in self._ranks.slots or self._ranks.span_hosts or key in self._keys_of_others

    @functools.cached_property
    def _keys_of_others(self) -> set[object]:
        others = [
            slot for slot in self._ranks.slots if isinstance(slot, Slot) and slot is not self._slot
        ]
        tables = filter(None, (block(slot.table()) for slot in others))
        pickles = {read_blob(table.manifest)[0][0] for table in tables}
        return {key for each in pickles for key in keys_to(pickle.loads(each).paths)}

    def _keep_only(
        self, whole: Stamp, deadline: float, table: Table | None = None
    ) -> Steps[Table | None]:
        """Retires all versions but one that is whole, and the earlier ones that are pinned."""
        slot = self._slot
        with self._ranks.lock:
            if (status := slot.status()).pending != Stamp():
                slot.set_status(status._replace(whole=whole, pending=Stamp()))
        if (table := table or (yield from slot.table(deadline))) is None:
            return None
        if void := [step for step in table.versions if step > whole.step]:
            for step in void:
                del table.versions[step]
            yield from slot.set_table(table, deadline)
        older = [step for step in table.versions if step < whole.step]
        return (yield from slot.retire(table, older, deadline))

    def _check(self, seen: Progress, step: int) -> None:
        if self._ranks.failure:
            raise self._ranks.failure
        if seen.ending(step):
            if not self._ranks.has_silent_rank:  # which may come back
                self._ranks.leave()
            seen.raise_ending(step)

    def _check_number(self, seen: Progress, stamp: Stamp) -> None:
        for rank, (passed, *_) in enumerate(seen.statuses):
            if passed.step == stamp.step and passed.number != stamp.number:
                raise ValueError(
                    f"rank {rank} calls this version {passed.number}, and rank {self._ranks.rank} "
                    f"calls it {stamp.number}, so it is never whole; pass the same version= on all"
                )
