"""Turns the four configuration files of Sea, a staging library, into a plan."""

import os
import re
from pathlib import Path

from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError
from staging.listing import scan
from staging.plan import MIB, Directory, Plan, Role, Rules

MOST_BYTES = MIB
_SETTING = re.compile(r"""\s*(\w+)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^;#]*?))\s*(?:[;#].*)?""")
_CLASSES = {
    "alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "digit": "0-9", "lower": "a-z", "upper": "A-Z",
    "space": r"\s", "blank": r" \t", "xdigit": "0-9a-fA-F", "punct": r"!-/:-@\[-`{-~",
    "graph": "!-~", "print": " -~", "cntrl": r"\x00-\x1f\x7f",
}  # fmt: skip
_MISTAKES = {
    r"\s": "holds a space; give one pattern a line, and write a space in a name as [[:space:]]",
    r"/\*": "is a glob; for all that is in out, write out/.*",
    r"^[\"'\u2018\u201c]": "is in quotes; take them off",
    r"^\.?/|/$": "can match no file; give whole paths from the top, as in out/.*",
    "\ufffd": "is not UTF-8; save the file as that",
}


def read_plan(home: Path) -> Plan:
    settings = _SeaSettings(home / "sea.ini")
    *fast, shared = (
        settings.text(f"cache_{level}") for level in range(settings.number("n_levels", least=1))
    )
    prefetched, flushed, evicted = (
        _patterns(home / f".sea_{name}list") for name in ("prefetch", "flush", "evict")
    )
    if "," in shared:
        raise StagingError(f"{home / 'sea.ini'}: the last level, {shared}, must be one directory")
    path = _path(shared)
    directory = Directory(
        Role.OUT,
        path,
        Rules(skip=evicted, keep=flushed),
        shown_at=_path(settings.text("mount_dir")),
        left_shared=_unlisted_folders(path, prefetched + flushed + evicted) if prefetched else (),
    )
    room = settings.number("max_fs") * settings.number("n_threads", least=1, default="1")
    disks = [disk.strip() for level in fast for disk in level.split(",")]
    tiers = tuple(_path(disk) for disk in disks if disk)
    return Plan((directory,), tiers, room_mb=-(-room // MIB))


class _SeaSettings:
    """The section [Sea] of `sea.ini`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values: dict[str, str] = {}
        section = ""
        for number, line in _lines(path):
            if header := re.match(r"\[(.*?)\]", line):
                section = header[1].strip().lower()
            elif setting := _SETTING.fullmatch(line):
                if section == "sea":
                    self._values[setting[1].lower()] = "".join(setting.groups("")[1:])
            elif not line.startswith((";", "#")):
                raise StagingError(f"{path} line {number}: not of the form `key = value`")

    def text(self, key: str, default: str = "") -> str:
        if not (value := self._values.get(key) or default):
            raise StagingError(f"{self._path}: {key} is missing from the section [Sea]")
        return value

    def number(self, key: str, least: int = 0, default: str = "") -> int:
        text = self.text(key, default)
        if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
            raise StagingError(f"{self._path}: {key} = {text} is not a number from {least} up")
        return int(text)


def _lines(path: Path) -> list[tuple[int, str]]:
    with path.open("rb") as file:
        raw = file.read(MOST_BYTES + 1)
    if len(raw) > MOST_BYTES or b"\0" in raw:
        raise StagingError(f"{path}: not UTF-8 text of at most 1 MB; save it as that")
    lines = os.fsdecode(raw).removeprefix("\ufeff").splitlines()
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def _path(value: str) -> Path:
    """Sea reads a bare name, with no `$`, as an environment variable."""
    if value.isidentifier() and value.isupper() and value not in os.environ:
        raise StagingError(f"sea.ini names the variable {value}, which is not set")
    if value.startswith("~") or "$" in value:
        raise StagingError(
            f"sea.ini: {value} is not expanded; give a path or a variable's bare name"
        )
    return Path(os.path.realpath(os.environ.get(value, value)))


def _patterns(path: Path) -> tuple[str, ...]:
    """Rejects likely mistakes: files that the flush list misses could be evicted unsaved."""
    patterns = []
    for number, line in _lines(path) if path.exists() else []:
        if line.startswith("#"):
            continue
        for mistake, remedy in _MISTAKES.items():
            if re.search(mistake, os.fsencode(line).decode(errors="replace")):
                raise StagingError(f"{path} line {number}: {line} {remedy}")
        pattern = re.sub(r"\[:(\w+):\]", lambda name: _CLASSES.get(name[1], name[0]), line)
        try:
            re.compile(pattern)
        except re.error:
            hint = "; for any .nii file, write .*\\.nii"
            raise StagingError(
                f"{path} line {number}: {line} is no regular expression{hint}"
            ) from None
        patterns.append(pattern)
    return tuple(patterns)


def _unlisted_folders(shared: Path, patterns: tuple[str, ...]) -> tuple[str, ...]:
    """Top-level folders that hold files, none of which matches any list."""
    if not shared.is_dir():
        return ()
    with opened(shared, DIRECTORY) as top:
        files = [path for path, entry in scan(top).items() if "/" in path and entry.is_file]
    unlisted = Rules(skip=patterns).saves
    folders = {path.partition("/")[0] for path in files}
    return tuple(sorted(folders - {p.partition("/")[0] for p in files if not unlisted(p)}))
