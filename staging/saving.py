"""The flushes of a job's outputs: while it runs, when it ends, and after a crash."""

import os
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from enum import IntEnum
from functools import cache, partial
from pathlib import Path

from staging import in_place, linux
from staging.baseline import Baseline, Record
from staging.changes import Changes, at_one_moment, find_changes, readable_listing
from staging.contents import Mover
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError, cause
from staging.file_saver import FileSaver, Saved
from staging.flusher import Flusher, flush
from staging.head_starts import HeadStarts
from staging.journal import Journal, Mark
from staging.lease import Lease, renewed
from staging.listing import Listing, look_at
from staging.mapped_writes import Inodes, Mappings, inodes_at_risk
from staging.ordering import CallOrder
from staging.outcome import Outcome
from staging.parallel import in_parallel
from staging.shared_dir import ASIDE, SharedDir
from staging.snapshots import Snapshots
from staging.tiers import Speed
from staging.timeline import Timeline

# If a flush takes this long, the copy is synced to disk in case of a power cut.
DURABLE_AFTER_S = 5
# Sites clean local disks by age. After this long, a clean-up may have deleted a missing file.
CLEANED_AFTER_S = 86_400
CONFLICTS_NAMED = 3


class Trust(IntEnum):
    """The most that a flush may do. It is less if the copy may be damaged.

    A damaged copy's files get no real names, as a marker could stand beside data that is cut short.
    """

    SET_ASIDE, REPLACE, DELETE = range(3)


class Saving:
    """Saves one staged output, and keeps the state between its flushes."""

    def __init__(
        self,
        journal: Journal,
        baseline: Baseline,
        outcome: Outcome,
        mover: Mover,
        order: CallOrder | None = None,
    ) -> None:
        assert journal.header
        self.journal, self.baseline, self.outcome = journal, baseline, outcome
        self.header, self._mover = journal.header, mover
        self.order = order or CallOrder()
        self.head_starts = HeadStarts()
        self.mappings = Mappings()
        self.lease = Lease(Path(self.header.shared), journal.run)
        self.own_uids = {os.geteuid()}
        self.conflicts: list[str] = []
        """The conflicts of all its flushes so far."""
        self.others_files: set[str] = set()
        """Others' files that were copied in while the job ran. It may have read older ones."""
        self.is_saved = False
        """A final flush has saved everything, so the copy may be deleted."""

    @property
    def is_damaged(self) -> bool:
        return self.journal.has(Mark.FILLED) or not self.journal.is_whole()

    def include(self, submount: str, record: Record | None) -> None:
        """Records that a file that was mounted from the shared directory is now in the copy."""
        submounts = tuple(one for one in self.header.holes if one != submount)
        self.journal.begin(header := replace(self.header, holes=submounts))
        self.header = header
        self.baseline.set(submount, record)
        self.baseline.write()

    def exclude(self, submount: str) -> Record | None:
        """Undoes `include`. The record is removed first, or a crash would make it a deletion."""
        known = self.baseline.records.get(submount)
        self.baseline.set(submount, None)
        self.baseline.write()
        self.journal.begin(header := replace(self.header, holes=(*self.header.holes, submount)))
        self.header = header
        return known

    def follow(self, path: Path) -> None:
        self.journal.begin(header := replace(self.header, shared=str(path)))
        self.header, self.lease = header, Lease(path, self.journal.run)

    def changes(self, local: int, listing: Listing, mapped: Inodes | None) -> Changes:
        """`mapped` gives the inodes that a running job has mapped for writing."""
        if mapped:
            mapped = cache(partial(self.mappings.written_since, self.order, listing, mapped))
        saves = self.header.rules.saves_early if mapped else self.header.rules.saves
        return find_changes(local, listing, self.baseline.records, saves, self._mover, mapped)

    @contextmanager
    def flusher(
        self, local: int, changes: Changes, *, after_crash: bool = False, listed_ns: int = 0
    ) -> Iterator[Flusher]:
        written = (name for file in changes.files if file.is_written for name in file.names)
        if both := self.others_files.intersection(written):
            self.outcome.harm = f"the job and someone else both changed {_some([*both])}"
        path = self.header.shared
        if is_missing := not os.path.lexists(path):
            self._check_that_it_is_mounted()
            os.makedirs(path, exist_ok=True)
        with opened(path, DIRECTORY) as shared:
            if is_missing or look_at(shared).inode != self.header.inode:
                self._check_that_it_is_mounted()
                self._remark("it was moved or deleted meanwhile; changes are saved at its old path")
            mover, is_alone = self._mover, not self.header.is_separate
            shared_dir = SharedDir(
                shared, self.journal, mover, after_crash=after_crash, is_alone=is_alone
            )
            if after_crash:
                were = ((path, known.local) for path, known in self.baseline.records.items())
                folders = {p for p, e in (*were, *changes.listing.items()) if e.is_directory}
                in_parallel(shared_dir.sweep, [*folders])
            timeline = Timeline(path, changes, self.baseline.records, self.order)
            saver = FileSaver(
                local, shared_dir, self.baseline, mover, self.head_starts, timeline, listed_ns
            )
            try:
                yield Flusher(changes, saver, Snapshots(self.journal, shared_dir))
            finally:
                self.outcome.bytes_out += sum(saver.saved.sizes)

    @contextmanager
    def last_flusher(self, trust: Trust, doubt: str, after_crash: bool) -> Iterator[Flusher]:
        for path in [path for path, known in self.baseline.records.items() if known.snapshot]:
            with suppress(OSError), opened(self.header.shared, DIRECTORY) as shared:
                in_place.note_partial_write(shared, path, self.baseline, self._mover)
        with (
            opened(self.journal.data, DIRECTORY) as local,
            readable_listing(local, self.header) as listing,
        ):
            changes = self.changes(local, listing, None)
            missing = len(changes.deleted + changes.replaced)
            if trust is Trust.SET_ASIDE:
                changes = Changes(changes.listing, [f for f in changes.files if f.is_written])
            elif trust is Trust.REPLACE:
                changes = replace(changes, replaced=[], deleted=[])
            with self.flusher(local, changes, after_crash=after_crash) as flusher:
                if trust is Trust.SET_ASIDE and changes:
                    name = flusher.set_aside(ASIDE + self.journal.run)
                    self._remark(f"{doubt}, so the files that were not saved yet are in {name}")
                yield flusher
        if trust is Trust.REPLACE and missing:
            self._remark(f"kept {missing} that the copy no longer had, as {doubt}")
        self.report_conflicts(flusher.saved)
        if trust is Trust.SET_ASIDE and not after_crash:
            self.outcome.unsaved = f"{doubt}, so what the job wrote may be incomplete"

    def fail(self, problem: str) -> None:
        if not self.journal.data.exists():
            self.outcome.unsaved = f"something deleted the local copy, {self.journal.data}"
            self.is_saved = True
            return
        _make_durable([self])
        tier, host = str(self.journal.tier.listed), os.uname().nodename
        command = shlex.join(["sfit", "stage", "recover", "--tier", tier])
        where = f"It is all in {self.journal.data} on {host}; to save it, run there: {command}"
        self.outcome.unsaved = f"{problem}. {where}"

    def _check_that_it_is_mounted(self) -> None:
        """Files that were saved under a bare mount point would vanish when it is mounted again."""
        nearest = self.header.shared
        while not os.path.exists(nearest):
            nearest = os.path.dirname(nearest)
        with opened(nearest, os.O_PATH) as found:
            if self.header.file_system not in (0, linux.file_system_magic(found)):
                raise StagingError("the file system that it was on is not mounted there")

    def trust(self, after_crash: bool) -> tuple[Trust, str]:
        """What its last flush may do, and why not more."""
        journal = self.journal
        if journal.has(Mark.SUPERSEDED):
            return Trust.SET_ASIDE, "the job was run again"
        if journal.has(Mark.FILLED):
            return Trust.SET_ASIDE, f"{journal.tier.listed} was full"
        if not journal.is_whole():
            return Trust.SET_ASIDE, f"something deleted files from {journal.folder}"
        if self.header.boot != linux.boot_id() and not journal.has(Mark.DURABLE):
            return Trust.SET_ASIDE, "the node went down before the copy had reached its disk"
        age_s = min(map(journal.seconds_since, (Mark.ENDED, Mark.ALIVE)))
        if after_crash and age_s >= CLEANED_AFTER_S:
            why = "the copy may be over a day old, and a clean-up may have deleted them"
            return Trust.REPLACE, why
        return Trust.DELETE, ""

    def report_conflicts(self, saved: Saved) -> None:
        found = []
        if saved.conflicts:
            ours = _some(saved.conflicts)
            found += [f"someone else changed the same files, so the job's versions are in {ours}"]
        if saved.undeleted:
            found += [f"kept what one writer deleted and another changed: {_some(saved.undeleted)}"]
        if saved.taken:
            also = (
                "someone else also made, moved or deleted these, so work may have been done twice"
            )
            found += [f"{also}: {_some([*{*saved.taken}])}"]
        self.conflicts += [one for one in found if one not in self.conflicts]
        if self.conflicts:
            self.outcome.unsaved = "; ".join(self.conflicts)

    def _remark(self, text: str) -> None:
        if text not in self.outcome.remarks:
            self.outcome.remarks.append(text)


def save_early(
    savings: Sequence[Saving], check_tiers: Callable[[], None], is_due: Callable[[Changes], bool]
) -> bool:
    """Saves a consistent snapshot of a running job's outputs. False if it must be tried again."""
    in_ram = [one.header.shared for one in savings if one.journal.tier.speed is Speed.RAM]
    mapped = cache(partial(inodes_at_risk, in_ram))
    with ExitStack() as stack:
        copies = {one: stack.enter_context(opened(one.journal.data, DIRECTORY)) for one in savings}
        listed_ns = time.time_ns()
        if (listings := at_one_moment([(copies[one], one.header) for one in savings])) is None:
            return False
        check_tiers()  # after the listing, so that it holds no file that a full tier cut short
        if any(one.is_damaged for one in savings):
            return False
        pairs = list(zip(savings, listings, strict=True))
        turns = {one: one.order.turn for one in savings}
        changes = {one: one.changes(copies[one], listing, mapped) for one, listing in pairs}
        if any(changes.values()) and not any(map(is_due, changes.values())):
            return True
        mappings = {one: Mappings.at(turns[one], listing, mapped) for one, listing in pairs}
        if any(changes.values()) and not _flush_early(copies, changes, listed_ns):
            return False
    for saving in savings:
        saving.mappings = mappings[saving]
    return True


def _flush_early(copies: dict[Saving, int], changes: dict[Saving, Changes], listed_ns: int) -> bool:
    with ExitStack() as stack:
        flushers = {
            one: stack.enter_context(one.flusher(local, changes[one], listed_ns=listed_ns))
            for one, local in copies.items()
        }
        flush([*flushers.values()])
    for saving, flusher in flushers.items():
        saving.report_conflicts(Saved(conflicts=flusher.saved.conflicts, taken=flusher.saved.taken))
    return not any(flusher.saved.failures for flusher in flushers.values())


def save_all(savings: Sequence[Saving], *, after_crash: bool = False) -> None:
    """Saves all outputs of a job that has ended or is paused. Errors go in the outcomes."""
    began, flushers, problems = time.monotonic(), {}, {}
    sync_timer = threading.Timer(DURABLE_AFTER_S, _make_durable, [savings])
    sync_timer.daemon = True
    sync_timer.start()
    try:
        with ExitStack() as stack:
            stack.enter_context(renewed([saving.lease for saving in savings]))
            # One directory's marker may stand for another's data, so all get the least trust.
            trust, doubt = min((s.trust(after_crash) for s in savings), default=(Trust.DELETE, ""))
            for saving in savings:
                saving.outcome.unsaved = None
                try:
                    flusher = saving.last_flusher(trust, doubt, after_crash)
                    flushers[saving] = stack.enter_context(flusher)
                except (OSError, StagingError) as error:
                    problems[saving] = cause(error)
            flush(list(flushers.values()))
    except (OSError, StagingError) as error:
        problems = dict.fromkeys(savings, cause(error)) | problems
    finally:
        sync_timer.cancel()
    failures = {one: _failure(f.saved) for one, f in flushers.items() if f.saved.failures}
    held_back = [one for one, flusher in flushers.items() if failures and flusher.changes]
    others = dict.fromkeys(held_back, "another of the job's directories failed to save")
    for saving in savings:
        saving.outcome.seconds_out += (time.monotonic() - began) / len(savings)
        saving.is_saved = not (problem := (others | failures | problems).get(saving))
        if problem:
            saving.fail(problem)


def _make_durable(savings: Sequence[Saving]) -> None:
    for saving in savings:
        if saving.header.boot == linux.boot_id():
            saving.journal.make_durable()


def _some(names: list[str]) -> str:
    return ", ".join(sorted(names)[:CONFLICTS_NAMED]) + ", ..." * (len(names) > CONFLICTS_NAMED)


def _failure(saved: Saved) -> str:
    path, error = saved.failures[0]
    others = f" (and {len(saved.failures) - 1:,} more)" if len(saved.failures) > 1 else ""
    return f"{path}: {error.strerror}{others}"
