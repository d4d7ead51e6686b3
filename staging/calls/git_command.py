"""Whether a git command will use the index, and which folders that covers.

The index holds each file's inode and change time. If they are a copy's, or the file is, then
`git diff-index` takes the file for edited, in this job or in a later one.
"""

import re
from pathlib import Path
from typing import NamedTuple

_TRUSTING, _ADDING = {"diff-files", "diff-index"}, {"add", "stage"}
_OTHERS = {
    *("am", "checkout", "cherry-pick", "commit", "diff", "merge", "mv", "pull", "rebase", "reset"),
    *("restore", "revert", "rm", "stash", "status", "submodule", "switch", "update-index"),
}
_OPTION_FOR_THE_INDEX = re.compile(r"--(dirty|index$|3way$)")
_ALL_OR_A_PATTERN = re.compile(r"^(-A|--all)$|^:|[*?[]")
# An entry's name follows two bytes that hold its length. Version 4 shortens the names.
_LENGTH_BITS, _VERSION_4 = 0xFFF, b"DIRC\0\0\0\4"


class GitCommand(NamedTuple):
    """A command line of git's, without git's own options."""

    folder: Path
    name: str
    arguments: list[str]

    @classmethod
    def of(cls, words: list[str], folder: str) -> "GitCommand":
        start, rest = Path(folder), iter(words[1:])
        while (word := next(rest, "")).startswith("-"):
            if word in ("-C", "-c", "--git-dir", "--work-tree"):
                value = next(rest, "")
                start = start / value if word == "-C" else start
        return cls(start.resolve(), word, list(rest))

    @property
    def uses_the_index(self) -> bool:
        has_option = any(map(_OPTION_FOR_THE_INDEX.match, self.arguments))
        return self.name in _TRUSTING | _ADDING | _OTHERS or has_option

    def trusts_the_index_of(self, path: Path) -> bool:
        """Other commands first compare the contents of a file that looks edited."""
        is_limited = "--" in self.arguments[:-1] and not self._names(path)
        return self.name in _TRUSTING and not is_limited

    def may_index(self, path: Path) -> bool:
        tops = (one for one in (self.folder, *self.folder.parents) if (one / ".git").exists())
        if not (top := next(tops, None)):
            return False
        if top not in path.parents:
            return top.is_relative_to(path)
        is_added = self.name in _ADDING and self._names(path)
        return is_added or _has_entry_below(top, bytes(path.relative_to(top)))

    def _names(self, path: Path) -> bool:
        named = ((self.folder / word).resolve() for word in self.arguments)
        is_named = any(one.is_relative_to(path) or one in path.parents for one in named)
        return is_named or any(map(_ALL_OR_A_PATTERN.search, self.arguments))


def _has_entry_below(top: Path, folder: bytes) -> bool:
    if (repository := top / ".git").is_file():  # in a submodule or a second work tree
        repository = top / repository.read_text().removeprefix("gitdir:").strip()
    index = (repository / "index").read_bytes() if (repository / "index").is_file() else b""
    entries = re.finditer(rb"(?s)(..)(%b/[^\0]*)" % re.escape(folder), index)
    is_found = any(int.from_bytes(one[1]) & _LENGTH_BITS == len(one[2]) for one in entries)
    return is_found or index.startswith(_VERSION_4)
