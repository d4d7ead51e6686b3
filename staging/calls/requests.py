"""The messages between the listener and the `Stage`: its requests, and the job's directories."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class CopyState(StrEnum):
    """Whether a directory is mounted, or waits for the job to create it."""

    MISSING = "missing"
    """It is staged when the job makes it."""
    REMOVED = "removed"
    """The job removed it. It is staged if the job makes it again."""
    MADE_BY_US = "made by us"
    """It is mounted, and the job's first mkdir of it succeeds."""
    MOUNTED = "mounted"


class JobDirectory(NamedTuple):
    """What the listener knows about one of the job's directories."""

    path: str
    role: str
    state: str
    is_asked: bool
    device: int
    """The device of the shared file system."""
    submounts: Sequence[str] = ()
    """The absolute paths of the shared files that are mounted inside the copy."""
    is_saved_first: bool = False
    """It is saved before the job changes a shared file outside it."""
    is_in_order: bool = False
    """Each of its folders lists its names as the shared one does."""
    should_leave: str = ""
    """Why the `Stage` wants it unstaged."""
    grows_on: str = ""
    """For a copy in a volume that grows: the tier that it takes its room from."""
    tier: str = ""
    has_outside_links: bool = False
    is_read_only: bool = False
    """The shared file system is."""
    folders_above_copy: Sequence[str] = ()
    """For an input that the job did not ask to stage: where a clean-up would find its copy."""
    is_wanted_by_another: bool = False
    """For an output that the job did not ask to stage: another job is waiting for its lease."""

    @property
    def is_mounted(self) -> bool:
        return self.state in (CopyState.MOUNTED, CopyState.MADE_BY_US)

    def holds(self, path: str) -> bool:
        return path.startswith(f"{self.path}/")

    def is_related_to(self, path: str) -> bool:
        return self.holds(path) or f"{self.path}/".startswith(f"{path}/")

    def leaves_shared(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{submount}/") for submount in self.submounts)

    def submounts_at(self, path: str) -> list[str]:
        return [submount for submount in self.submounts if f"{submount}/".startswith(f"{path}/")]


class Action(StrEnum):
    """What the listener can ask the `Stage` to do."""

    CHECK_TIERS = "check tiers"
    MAKE = "make"
    MOVE = "move"
    """Moves a file into or out of a copy, by copying it."""
    MOVE_FOLDER = "move folder"
    LINK = "link"
    """These two move or link into or out of a copy that cannot be unstaged."""
    MOVE_LINK = "move link"
    """Renames a shared file that has other hard links, within, into or out of a copy."""
    UNLINK = "unlink"
    """Removes such a name."""
    RENAME = "rename"
    """Renames a staged directory, or one above it, on the shared side. Its mount follows."""
    FETCH = "fetch"
    """Copies in what was left in place at or below a path."""
    DROP = "drop"
    """Deletes a file that was left in place. The call goes on if it puts another there."""
    UNSTAGE = "unstage"
    UNSTAGE_IF_SHARED = "unstage if shared"
    """Unstages if the job may write that path of an input, or the output had that path before.
    With no path, it unstages unless that has been refused before."""
    IS_ORIGINAL = "is original"
    """Whether an input's shared file at this relative path is still the one that was copied."""
    REFUSED = "refused"
    """It should be unstaged, but the job is using the copy."""
    FAILED = "failed"
    """It was unstaged, but some of the job's open files still lead into the copy."""
    SAVE = "save"
    """Saves everything, with the job paused."""
    SAVE_EARLY = "save early"
    """Saves while the job runs. If a path is given, only if it is not saved yet."""
    SAVE_FIRST = "save first"
    """Saves while the job runs, as a periodic flush does. The answer says whether it could.
    If a path is given, it also saves the outputs that periodic flushes leave out."""
    LOOK_AGAIN = "look again"
    """Brings in other people's changes now."""
    ORDER = "order"
    """Sends a shared folder's names, between slashes. It answers whether the job's are saved."""
    CHANGES = "changes"
    """The job does these `Act`s, in this order. NULs separate them."""
    TRUNCATES = "truncates"
    """The job is about to cut the file with this inode to this size."""
    MADE = "made"
    """The copy has files with these inodes and birth times. Commas separate them."""
    REMOVES = "removes"
    """The job is about to remove the file with this inode and birth time."""
    REMOVES_UNSEEN = "removes unseen"
    """It removes a file that we cannot identify, as in a setuid program."""
    COUNTER = "counter"
    """The message carries a counter of failed writes, to be read until this process ends."""
    STOP_COUNTING = "stop counting"
    OPENS_DEV_FULL = "opens /dev/full"
    """The call waits for the answer, or its failed write could be counted first."""


# These carry out the call in the shared directory, with the job paused and its files saved.
ON_THE_SHARED_SIDE = (Action.MOVE_FOLDER, Action.LINK, Action.MOVE_LINK, Action.UNLINK)
UNANSWERED = (
    Action.CHANGES,
    Action.TRUNCATES,
    Action.MADE,
    Action.REMOVES,
    Action.REMOVES_UNSEEN,
    Action.COUNTER,
    Action.STOP_COUNTING,
)


class Need(NamedTuple):
    """One request from the listener to the `Stage`."""

    action: str
    place: str
    path: str = ""
    other: str = ""
    """Where to move it; what is being renamed; the mode and umask; numbers; or a kind of call."""
    why: str = ""
    is_crossing: bool = False
    """Without our help, the call would fail with EXDEV, as between two file systems."""
    is_harmful: bool = False
    """If this need is not met, the job's result may differ."""


def owner_of(path: str, places: Sequence[JobDirectory]) -> JobDirectory | None:
    """The innermost copy that holds a path. Each held call needs this several times."""
    found = None
    for one in places:
        if one.holds(path) and one.is_mounted and not (found and one.holds(found.path)):
            found = one
    return found
