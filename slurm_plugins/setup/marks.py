"""Edits Slurm's files, with marks from which each edit can be undone.

    #before slurmfit: JobSubmitPlugins=throttle
    JobSubmitPlugins=throttle,lua  # by slurmfit

So any copy of slurm.conf shows what the site had, and uninstall keeps the site's later edits.
"""

from slurm_plugins.slurm.conf_files import SlurmConf, setting

THEIRS, OURS = "#before slurmfit: ", "  # by slurmfit"


def our_lines(text: str) -> list[str]:
    return [line.rstrip().removesuffix(OURS) for line in text.split("\n") if _is_ours(line)]


def undone(text: str) -> str:
    return "\n".join(line.removeprefix(THEIRS) for line in text.split("\n") if not _is_ours(line))


def appended(text: str, line: str) -> str:
    return f"{text}{line}{OURS}\n" if text.endswith("\n") or not text else f"{text}\n{line}{OURS}"


def without_ours(conf: SlurmConf) -> SlurmConf:
    return SlurmConf(conf.path, {file: undone(text) for file, text in conf.texts.items()})


def with_added(conf: SlurmConf, key: str, value: str) -> SlurmConf:
    return conf.with_text(conf.path, appended(conf.texts[conf.path], f"{key}={value}"))


def with_first(conf: SlurmConf, key: str, line: str) -> SlurmConf:
    """Adds `line` where Slurm reads it before any other line with this key."""
    text = conf.texts[conf.path]
    if not (first := conf.first_line_with(key)):
        return conf.with_text(conf.path, appended(text, line))
    lines = text.split("\n")
    lines.insert(first.span.start, line + OURS)
    return conf.with_text(conf.path, "\n".join(lines))


def with_set(conf: SlurmConf, key: str, value: str) -> SlurmConf:
    """Replaces the line that now sets `key`, in whichever file it is."""
    if not (found := conf.lines_with(key)):
        return with_added(conf, key, value)
    line = found[-1]
    lines = conf.texts[line.file].split("\n")
    where = slice(line.span.start, line.span.stop)
    theirs = [THEIRS + old for old in lines[where] if not _is_ours(old)]
    lines[where] = [*theirs, setting(key).sub(lambda _: f"{key}={value}", line.text) + OURS]
    return conf.with_text(line.file, "\n".join(lines))


def _is_ours(line: str) -> bool:
    return line.rstrip().endswith(OURS)
