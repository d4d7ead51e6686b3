"""slurm.conf and plugstack.conf as files, read as Slurm reads them."""

import glob
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from slurm_plugins.errors import SfitError

# Where slurmd and sackd keep what a configless controller sent them.
CONFIGLESS_FOLDER = Path("/run/slurm/conf")
COMMENT = re.compile(r"(?<!\\)#.*")
INCLUDE = re.compile(r"\s*include\s+(\S+)", re.IGNORECASE)
DEEPEST_INCLUDE = 16


@dataclass(frozen=True)
class ConfLine:
    """A line without its comment, joined with those that a backslash continues it on."""

    file: Path
    span: range
    text: str


@dataclass(frozen=True)
class Controller:
    """A host that runs slurmctld, as SlurmctldHost names it."""

    name: str
    address: str


@dataclass(frozen=True)
class SlurmConf:
    """The text of slurm.conf and of the files that it includes, and the settings in them."""

    path: Path
    texts: Mapping[Path, str]
    """slurm.conf and each file that it includes."""

    @classmethod
    def read(cls, path: Path, text_of: Callable[[Path], str] | None = None) -> "SlurmConf":
        text_of = text_of or read_text
        conf = cls(path, {path: text_of(path)})
        while unread := next((file for file in conf._includes() if file not in conf.texts), None):
            conf = conf.with_text(unread, text_of(unread))
        return conf

    def with_text(self, file: Path, text: str) -> "SlurmConf":
        return replace(self, texts={**self.texts, file: text})

    def lines(self) -> Iterator[ConfLine]:
        """With each included file in the place of its Include line."""
        return self._lines(self.path)

    def lines_with(self, key: str) -> list[ConfLine]:
        return [line for line in self.lines() if setting(key).search(line.text)]

    def values(self, key: str) -> list[str]:
        found = (one for line in self.lines_with(key) for one in setting(key).findall(line.text))
        return [value.strip('"') for value in found]

    def value(self, key: str, default: str = "") -> str:
        """If the key is set more than once, the last value counts."""
        return [default, *self.values(key)][-1]

    def first_line_with(self, key: str) -> ConfLine | None:
        """The first line of slurm.conf itself that sets `key`, or is an Include that might."""
        lines = _joined(self.path, self.texts[self.path])
        return next(
            (n for n in lines if setting(key).search(n.text) or INCLUDE.match(n.text)), None
        )

    @property
    def slurm_user(self) -> str:
        return self.value("SlurmUser", "root")

    @property
    def submit_plugins(self) -> list[str]:
        names = self.value("JobSubmitPlugins").split(",")
        return [name.removeprefix("job_submit/") for name in names if name]

    @property
    def controllers(self) -> list[Controller]:
        """The primary comes first."""
        hosts = [host.rstrip(")").partition("(")[::2] for host in self.values("SlurmctldHost")]
        older = (("ControlMachine", "ControlAddr"), ("BackupController", "BackupAddr"))
        hosts = hosts or [(self.value(name), self.value(address)) for name, address in older]
        return [Controller(name, address or name.split(",")[0]) for name, address in hosts if name]

    @property
    def munge_socket(self) -> str | None:
        found = re.search(r"(?:^|socket=)(/[^,]+)", self.value("AuthInfo"))
        return found[1] if found else None

    @property
    def job_submit(self) -> Path:
        return self.path.with_name("job_submit.lua")

    @property
    def plugstack(self) -> Path:
        return self.path.parent / self.value("PlugStackConfig", "plugstack.conf")

    @property
    def is_cached(self) -> bool:
        """Whether it is a configless host's copy, which Slurm overwrites."""
        return self.path.parent == CONFIGLESS_FOLDER or "conf-cache" in self.path.resolve().parts

    def _lines(self, file: Path, depth: int = 0) -> Iterator[ConfLine]:
        if depth > DEEPEST_INCLUDE:
            raise SfitError(f"{file} includes itself")
        for line in _joined(file, self.texts.get(file, "")):
            if included := self._included_by(line):
                yield from self._lines(included, depth + 1)
            else:
                yield line

    def _includes(self) -> Iterator[Path]:
        lines = (line for file, text in self.texts.items() for line in _joined(file, text))
        return filter(None, map(self._included_by, lines))

    def _included_by(self, line: ConfLine) -> Path | None:
        if not (found := INCLUDE.match(line.text)) or "*" in found[1]:  # Slurm skips a glob
            return None
        name = found[1]
        if "%c" in name:
            named = setting("ClusterName").findall(COMMENT.sub("", "\n".join(self.texts.values())))
            name = name.replace("%c", "".join(named[-1:]).strip('"').lower())
        beside = line.file.parent / name  # where 22.05 looks; later releases look by slurm.conf
        return path if (path := self.path.parent / name).exists() else beside


def setting(key: str) -> re.Pattern[str]:
    """Finds `Key=value`, of which a line may hold several."""
    return re.compile(rf'(?<!\S){key}\s*=\s*("[^"]*"|\S*)', re.IGNORECASE)


def spank_lines(plugstack: Path, depth: int = 0) -> list[ConfLine]:
    """Each plugin's line, through any includes. A missing file is an empty one."""
    if not plugstack.is_file() or depth > DEEPEST_INCLUDE:
        return []
    lines: list[ConfLine] = []
    for line in _joined(plugstack, read_text(plugstack)):
        if found := INCLUDE.match(line.text):
            for name in sorted(glob.glob(str(plugstack.parent / found[1]))):
                lines += spank_lines(Path(name), depth + 1)
        else:
            lines.append(line)
    return lines


def read_text(path: Path) -> str:
    """Decodes so that `as_bytes` gives every byte back, whatever the encoding and line ends."""
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except OSError as error:
        raise SfitError(f"{path}: {error.strerror}") from None


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _joined(file: Path, text: str) -> Iterator[ConfLine]:
    parts: list[str] = []
    for end, physical in enumerate(text.split("\n"), 1):
        part = COMMENT.sub("", physical).rstrip()
        parts.append(part.removesuffix("\\"))
        if part.endswith("\\"):
            continue
        if (joined := "".join(parts)).strip():
            yield ConfLine(file, range(end - len(parts), end), joined)
        parts = []
