"""The current state of one of a job's directories."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from staging.cache import outline_of
from staging.calls.requests import CopyState, JobDirectory
from staging.changes import readable_listing
from staging.clean_ups import identity
from staging.contents import Mover
from staging.descriptors import DIRECTORY, FILE, opened
from staging.listing import TOP, below, look, look_at, look_at_each, scan
from staging.listing_order import names_in
from staging.local_copy import Copy
from staging.outcome import Outcome
from staging.plan import Directory, Role
from staging.saving import Saving
from staging.shared_dir import is_ours
from staging.tiers import Speed, Volume

# Few threads, so as not to slow the running job.
LOOKING_THREADS = 4
CHANGED_MEANWHILE = "someone changed it meanwhile"


@dataclass
class Staged:
    """One directory of a job, with its copy and its outcome so far."""

    directory: Directory
    submounts: dict[str, bool]
    state: CopyState | None = None
    """None while the job uses the shared directory."""
    copy: Copy | None = None
    saving: Saving | None = None
    shared: int | None = None
    """Held open, or an automounter could remove the mount point from under the job."""

    def __post_init__(self) -> None:
        role, view, is_asked = self.directory.role, self.directory.view, self.directory.is_asked
        self.outcome = Outcome(role=role, path=str(view), is_asked=is_asked)
        self.is_read_only = False
        """The shared file system is."""
        self.has_to_stay = False
        """It should have been unstaged, but the job has the copy open."""
        self.refused_for: set[str] = set()
        """The kinds of call before which it could not be unstaged. They do not try again."""
        self.should_leave = ""
        self.is_wanted_by_another = False
        self.lacks_files = False
        """It has to stay, and cannot show what someone else has added."""

    @property
    def is_written(self) -> bool:
        return self.copy is not None and self.directory.role is not Role.IN

    @property
    def local(self) -> Path | None:
        return self.copy.journal.data.resolve() if self.copy else None

    def as_place(self) -> JobDirectory:
        one, state = self.directory, self.state or CopyState.MOUNTED
        device, tier = 0, self.copy and self.copy.journal.tier
        with suppress(OSError):
            device = os.stat(one.path).st_dev
        submounts = [str(one.path / submount) for submount in self.submounts]
        return JobDirectory(
            *(str(one.path), one.role, state, one.is_asked, device, submounts),
            is_saved_first=one.role is Role.OUT and one.saves_early,
            is_in_order=bool(self.copy and self.copy.is_in_order),
            should_leave="" if self.has_to_stay and one.role is Role.IN else self.should_leave,
            grows_on=str(tier.listed)
            if isinstance(tier, Volume) and tier.speed is Speed.DISK
            else "",
            tier=str(tier.listed) if tier else "",
            has_outside_links=bool(
                self.copy and self.copy.inodes_linked_outside and not one.is_asked
            ),
            is_read_only=self.is_read_only,
            folders_above_copy=[str(self.copy.journal.folder), str(local.parent)]
            if self.copy and one.role is Role.IN and not one.is_asked and (local := self.local)
            else (),
            is_wanted_by_another=self.is_wanted_by_another,
        )

    def has_saved_names(self, folder: str) -> bool:
        """Whether the shared folder has each name that the job has made in it."""
        if not (saving := self.saving):
            return True
        with opened(saving.journal.data, DIRECTORY) as local:
            paths = (below(folder, name) for name in names_in(local, folder))
            found = look_at_each(local, filter(self.directory.rules.saves_early, paths), 1)
        return all(
            identity(known.local) == identity(entry)
            if (known := saving.baseline.records.get(path))
            else path in self.submounts or stat.S_ISSOCK(entry.mode)
            for path, entry in found.items()
        )

    def follow(self, path: Path) -> None:
        """Records the new path of an output that was renamed."""
        assert self.copy
        assert self.saving
        self.directory = replace(self.directory, path=path)
        self.saving.follow(path)
        self.copy.lease = self.copy.lease and self.saving.lease

    def is_copied(self, path: str) -> bool:
        return path not in self.submounts and not is_ours(path)

    def has_changed(self) -> bool:
        """Whether a shared input now differs from its copy."""
        if not self.local or self.shared is None:
            return False
        with opened(self.local, DIRECTORY) as local:
            copied = outline_of(scan(local, 1, self.is_copied))
        return copied != outline_of(scan(self.shared, LOOKING_THREADS, self.is_copied, afresh=True))

    def has_original(self, path: str) -> bool:
        """Whether that shared file or folder of an input is still the one that was copied."""
        with suppress(OSError):
            if self.copy and self.shared is not None and (found := look(self.shared, path)):
                is_same = hash((path, identity(found))) in self.copy.originals
                is_certain = found.birth_ns or not found.is_file  # an inode is soon used again
                return is_same and (bool(is_certain) or self._has_only_grown(path))
        return False

    def _has_only_grown(self, path: str) -> bool:
        assert self.local
        with opened(self.local / path, FILE) as copy, opened(path, FILE, self.shared) as shared:
            size = look_at(copy).size
            starts = {Mover().digest_of_start(one, look_at(one), size) for one in (copy, shared)}
            return look_at(shared).size > size and len(starts) == 1

    def note_clean_up(self) -> None:
        """For an input or scratch directory that the job has been using until now."""
        if not (self.state and (copy := self.copy)) or self.directory.role is Role.OUT:
            return
        if self.directory.role is Role.SCRATCH:
            is_cleaned = copy.journal.was_cleaned()
        else:
            watch = copy.input_watch
            is_cleaned = watch.has_changed() if watch else not copy.journal.has_oldest_file()
            is_cleaned |= bool(copy.layer and copy.layer.watch.has_changed())
        if is_cleaned:
            self.outcome.harm = f"something deleted files from its copy on {self.outcome.tier}"

    def start_watch_again(self) -> None:
        """Call it when we remove files from the copy ourselves."""
        if self.copy and self.copy.removals:
            self.copy.removals.start_again()

    def has_files_that_are_never_saved(self) -> bool:
        """The job would miss them in the shared directory. A socket is one."""
        rules, is_scratch = self.directory.rules, self.directory.role is Role.SCRATCH
        if not (self.copy and (header := self.copy.journal.header)):
            return False
        with (
            opened(self.copy.journal.data, DIRECTORY) as local,
            readable_listing(local, header) as listing,
        ):
            return any(
                is_scratch or not rules.saves(path) or stat.S_ISSOCK(listing[path].mode)
                for path in listing.keys() - {TOP}
            )

    def discard(self) -> None:
        if self.copy:
            self.copy.discard()
        self.copy = None
        self.release()

    def release(self) -> None:
        """Releases locks and reserved space, but leaves any copy for `recovery`."""
        if self.copy:
            self.copy.release_claim()
            self.copy.journal.unlock()
            if self.copy.layer:
                self.copy.layer.journal.unlock()
        if self.shared is not None:
            os.close(self.shared)
        self.state = self.copy = self.saving = self.shared = None
