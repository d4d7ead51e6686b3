"""Reads the files that describe a cluster. They may be of several kinds, and so may each one."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from slurm_plugins.errors import SfitError, SlurmError
from slurm_plugins.slurm import commands
from slurm_plugins.slurm.accounting.saved.text import Unreadable, pieces
from slurm_plugins.slurm.conf_files import SlurmConf
from slurm_plugins.slurm.saved_site.records import SINFO_COMMAND, SINFO_OPTIONS, Records
from slurm_plugins.slurm.saved_site.settings import SettingsReader
from slurm_plugins.slurm.saved_site.sinfo_table import SinfoTable
from slurm_plugins.slurm.site import Site

# `scontrol show nodes` prints about 1 KB and 20 lines for a node.
LARGEST_MB, MOST_LINES, LONGEST_LINE_CHARS = 32, 600_000, 2**16
# What all the files together may hold, and what counts as one of each.
_LIMITS = {
    "lines": (MOST_LINES, re.compile("\n")),
    "values": (3_000_000, re.compile("[|;,\t]| +")),
    "Include lines": (100, re.compile(r"(?im)^[ \t]*+include\s")),
}


def read_saved_site(paths: Sequence[Path], note: Callable[[str], None]) -> Site:
    """`note` is told of each assumption."""
    held = Counter[str]()

    def text_of(path: Path) -> str:
        if path in paths:
            return _text(path, held)
        # A copy of slurm.conf may name the place that an included file had on the cluster.
        for place in (paths[0].with_name(path.name), path):
            if place.is_file():
                return _text(place, held)
        note(f"the included file {path} is missing; if it has nodes, give it with --nodes too")
        return ""

    return _site_in([SlurmConf.read(path, text_of) for path in paths], note)


def site_by_sinfo(note: Callable[[str], None]) -> Site:
    """Asks the cluster that this host belongs to. Any user may."""
    texts = {"sinfo": _without_false_comments(commands.run("sinfo", *SINFO_OPTIONS))}
    try:
        texts["scontrol"] = commands.run("scontrol", "show", "config")
    except SlurmError as error:
        note(f"{error}; so Slurm's default settings are assumed")
    return _site_in([SlurmConf(Path(n), {Path(n): text}) for n, text in texts.items()], note)


def _text(path: Path, held: Counter[str]) -> str:
    """`held` is what the files before it held."""
    text = ""
    try:
        with path.open("rb") as raw:
            for piece in pieces(raw.fileno()):
                text += piece
                held["chars"] += len(piece)
                if held["chars"] > LARGEST_MB << 20:
                    raise Unreadable(f"over {LARGEST_MB} MB is too much for a list of nodes")
                for what, (most, pattern) in _LIMITS.items():
                    held[what] += len(pattern.findall(piece))
                    if held[what] > most:
                        raise Unreadable(f"over {most:,} {what} are too many for a list of nodes")
        if text.lstrip().startswith("{"):
            raise Unreadable(f"it is JSON; save the nodes with: {SINFO_COMMAND}")
    except Unreadable as error:
        raise SfitError(f"{path}{error}") from None
    return _without_false_comments(text)


def _without_false_comments(text: str) -> str:
    """A `#` begins no comment in sinfo's `idle#`, nor in scontrol's `OS=Linux 6.1 #1 SMP`."""

    def is_output(line: str) -> bool:
        return not line.lstrip().startswith("#") and ("=" not in line or "CPUTot=" in line)

    return "\n".join(
        line.replace("#", " ") if is_output(line) else line for line in text.split("\n")
    )


def _site_in(files: Iterable[SlurmConf], note: Callable[[str], None]) -> Site:
    records, names = Records(), []
    settings, place = SettingsReader(records), ""
    try:
        for file in files:
            names.append(str(file.path))
            table = None
            for count, line in enumerate(file.lines()):
                place = f"{line.file} line {line.span.start + 1}"
                if len(line.text) > LONGEST_LINE_CHARS:
                    raise ValueError(f"longer than {LONGEST_LINE_CHARS:,} characters")
                if count > MOST_LINES:
                    raise ValueError(f"with its includes, it has over {MOST_LINES:,} lines")
                if settings.read(line.text):
                    table = None
                elif headed := SinfoTable.headed_by(line.text):
                    table = headed
                elif table:
                    table.read(line.text, records)
            settings.end_record()
        place = " and ".join(names)
        settings.finish()
        site = records.site()
    except ValueError as error:
        raise SfitError(f"{place}: {error}; save the nodes with: {SINFO_COMMAND}") from None
    for text in dict.fromkeys(records.notes):
        note(f"{place}: {text}")
    if not site.partitions:
        note(f"{place}: it has no partitions, so any job may use any node")
    return site
