"""The loops that run beside a job, each in a thread of its own, until `stopping` is set."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from staging import lease
from staging.changes import Changes
from staging.clean_ups import identity
from staging.contents import SPAN_BYTES, Mover
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError
from staging.journal import Mark
from staging.listing import TOP, parent_of, scan
from staging.local_copy import Copy
from staging.plan import MIB
from staging.saving import Saving
from staging.shared_dir import SharedDir
from staging.staged import Staged

# After a flush, pause for this many times the CPU time that it took. That limits the cost for a
# copy with very many files.
PAUSE_FACTOR, EARLY_PAUSE_FACTOR, LONGEST_PAUSE_S = 20, 3, 120
# A job that has just started may be short, so its large files are saved after this share of its run
# time so far. One counts as finished once it has not changed for as long.
EARLY_SHARE, FIRST_PAUSE_S, FEW_FILES = 0.1, 0.03, 100
# Growing files are looked for this many times as often, since the network is idle until then.
FOLLOW_FACTOR = 20
RETRY_S, SEAL_IDLE_S, CHECK_LEASES_S = 1, 0.5, 2
LOOK_AGAIN_FACTOR = 50

IsDue = Callable[[Changes], bool]


def start(work: Callable[[], None]) -> threading.Thread:
    (thread := threading.Thread(target=work, daemon=True)).start()
    return thread


def save_early(save: Callable[[IsDue], bool], every_s: float, stopping: threading.Event) -> None:
    """Flushes while the job runs. `save` returns False if it failed, as when the job was busy."""
    started, pause_s, retry_s = time.monotonic(), min(every_s, FIRST_PAUSE_S), RETRY_S
    has_many_files = False

    def is_worth_it(quiet_s: float, changes: Changes) -> bool:
        nonlocal has_many_files
        has_many_files |= len(changes.files) > FEW_FILES
        return not has_many_files and _has_finished_large_files(quiet_s, changes)

    while not stopping.wait(pause_s):
        began, age_s = time.thread_time(), time.monotonic() - started
        if age_s < every_s:
            save(partial(is_worth_it, wait_s := _quiet_s(age_s)))
            wait_s = every_s - age_s if has_many_files else min(wait_s, every_s - age_s)
            factor = EARLY_PAUSE_FACTOR
        elif save(bool):
            wait_s, factor, retry_s = every_s, PAUSE_FACTOR, RETRY_S
        else:
            wait_s, factor, retry_s = min(retry_s, every_s), PAUSE_FACTOR, 2 * retry_s
        pause_s = max(wait_s, min(factor * (time.thread_time() - began), LONGEST_PAUSE_S))


def follow_early(
    follow: Callable[[float], None], until_s: float, stopping: threading.Event
) -> None:
    """Until the periodic flushes begin, looks for large files that the job is writing."""
    started, pause_s = time.monotonic(), FIRST_PAUSE_S / FOLLOW_FACTOR
    while not stopping.wait(pause_s) and (age_s := time.monotonic() - started) < until_s:
        began = time.thread_time()
        follow(quiet_s := _quiet_s(age_s))
        pause_s = max(quiet_s / FOLLOW_FACTOR, PAUSE_FACTOR * (time.thread_time() - began))


def _quiet_s(age_s: float) -> float:
    return max(FIRST_PAUSE_S, EARLY_SHARE * age_s)


def _has_finished_large_files(quiet_s: float, changes: Changes) -> bool:
    large = [file.entry for file in changes.files if file.is_written and file.entry.size >= MIB]
    return bool(large) and all(time.time_ns() - entry.ctime_ns > quiet_s * 10**9 for entry in large)


def follow_growing_files(saving: Saving, mover: Mover, quiet_s: float) -> None:
    """Starts to copy the new large files that the job is writing. No flush may be under way.

    The copies of those that the job has deleted or emptied since are dropped, as they use quota.
    """
    header, records, head_starts = saving.header, saving.baseline.records, saving.head_starts
    since_ns = time.time_ns() - quiet_s * 10**9

    @contextmanager
    def shared_dir() -> Iterator[SharedDir]:
        with opened(header.shared, DIRECTORY) as top:
            yield SharedDir(top, saving.journal, mover, after_crash=False, is_alone=False)

    with opened(saving.journal.data, DIRECTORY) as local:
        listing = scan(local, 1, lambda path: path not in header.holes)
        large = {path: entry for path, entry in listing.items() if entry.size >= SPAN_BYTES}
        if head_starts.paths - large.keys():
            with shared_dir() as shared:
                head_starts.drop(shared, but=large)
        for path, entry in large.items():
            is_growing = entry.stored >= entry.size > SPAN_BYTES and entry.mtime_ns > since_ns
            if not (is_growing and entry.is_file and header.rules.saves_early(path)):
                continue
            is_new = path not in records or identity(records[path].local) != identity(entry)
            if is_new and head_starts.can_follow(path):
                within = parent_of(path)
                while not (
                    within == TOP or (within in records and records[within].local.is_directory)
                ):
                    within = parent_of(within)
                with shared_dir() as shared:
                    head_starts.follow(shared, within, local, path, mover)


def repeat(work: Callable[[], None], every_s: float, stopping: threading.Event) -> None:
    pause_s = every_s
    while not stopping.wait(pause_s):
        began = time.monotonic()
        with suppress(OSError, StagingError):
            work()
        pause_s = max(every_s, LOOK_AGAIN_FACTOR * (time.monotonic() - began))


def check_seals(copies: Callable[[], list[Copy]], stopping: threading.Event) -> None:
    """It never ends early, as a prefetched input's check may come later."""
    pause_s = 0.0
    while not stopping.wait(pause_s):
        has_more = [copy.seal_check.step() for copy in copies() if copy.seal_check]
        pause_s = 0 if any(has_more) else SEAL_IDLE_S


def send_heartbeats(copies: Callable[[], list[Copy]], stopping: threading.Event) -> None:
    while not stopping.wait(lease.RENEW_EVERY_S):
        for copy in copies():
            copy.journal.mark(Mark.ALIVE)
            if copy.lease:
                copy.lease.renew()


def share_when_asked(directories: list[Staged], stopping: threading.Event) -> None:
    """A job gives up a copy that it did not ask for, if another job is waiting for its lease."""
    while not stopping.wait(CHECK_LEASES_S):
        for staged in [one for one in directories if not one.directory.is_asked]:
            lease = (copy := staged.copy) and copy.lease
            staged.is_wanted_by_another = bool(lease and lease.is_asked_to_share())
