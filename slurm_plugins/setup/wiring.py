"""Hooks slurmfit into slurm.conf, plugstack.conf and job_submit.lua, and undoes that."""

from dataclasses import replace
from itertools import count
from pathlib import Path

from slurm_plugins.errors import SfitError
from slurm_plugins.setup import marks, templates
from slurm_plugins.setup.host import Host, HostRole, our_spank_lines
from slurm_plugins.setup.path_changes import PathChange, PlannedFile, content_at
from slurm_plugins.slurm.conf_files import SlurmConf, as_bytes, read_text, setting
from slurm_plugins.slurm.holders import PARTITION

EPILOGS = {"Epilog": "epilog", "EpilogSlurmctld": "epilog-slurmctld"}
SEVERAL_EPILOGS_FROM = (24, 5)
OUR_SCRIPT = b"-- slurmfit's hook"
# New names for the site's job_submit.lua: the first if Slurm was running it, and ours then calls
# it; the second if not.
CHAINED, UNUSED = "job_submit.site.lua", "job_submit.lua.before-slurmfit"
EDITED = "job_submit.lua.slurmfit-edited"
# sbatch sends the text of called files only if slurm.conf has this. Slurm ignores the word.
CALLED_KEY, CALLED_MARK = "PrEpParameters", "slurmfit_called"


# slurm.conf --------------------------------------------------------------------------------------


def wired(host: Host, *, append_output: bool, epilog: bool, called: bool = False) -> SlurmConf:
    """slurm.conf as it should be with slurmfit installed."""
    conf = with_partition(marks.without_ours(host.conf))
    if "lua" not in conf.submit_plugins:
        conf = marks.with_set(conf, "JobSubmitPlugins", ",".join([*conf.submit_plugins, "lua"]))
    if called and not sends_called(conf):
        value = f"{conf.value(CALLED_KEY)},{CALLED_MARK}".lstrip(",")
        conf = marks.with_set(conf, CALLED_KEY, f'"{value}"' if " " in value else value)
    if append_output and conf.value("JobFileAppend", "0") == "0":
        conf = marks.with_set(conf, "JobFileAppend", "1")
    for key in ["EpilogSlurmctld"] + ["Epilog"] * epilog:
        if not names_ours(conf, key, host):
            replaces = sites_own(host, key)
            if conf.value(key) and not replaces and host.slurm_release < SEVERAL_EPILOGS_FROM:
                raise SfitError(f"our {key} cannot call {conf.value(key)}; give it a full path")
            put = marks.with_set if replaces else marks.with_added
            conf = put(conf, key, str(host.libexec / EPILOGS[key]))
    return conf


def with_partition(conf: SlurmConf) -> SlurmConf:
    """Adds our partition before all others, or it would inherit from PartitionName=DEFAULT."""
    for line in conf.lines_with("PartitionName"):
        own = SlurmConf(line.file, {line.file: line.text})
        if own.value("PartitionName") != PARTITION:
            continue
        if all(own.value(key).upper() == "YES" for key in ("Hidden", "RootOnly")):
            return conf  # the line was written for us, without our mark
        where = f"{line.file} line {line.span.start + 1}"
        raise SfitError(f"{where}: slurmfit needs the partition name {PARTITION}; rename yours")
    return marks.with_first(conf, "PartitionName", templates.partition_line())


def partition_lines(lines: list[str]) -> list[str]:
    return [line for line in lines if PARTITION in setting("PartitionName").findall(line)]


def sends_called(conf: SlurmConf) -> bool:
    return CALLED_MARK in conf.value(CALLED_KEY)


def sets_append(conf: SlurmConf) -> bool:
    """Whether a line of ours has JobFileAppend=1."""
    return any("1" in setting("JobFileAppend").findall(line) for line in lines_in(conf))


def epilogs_run_on(host: Host) -> list[str]:
    return ["EpilogSlurmctld"] * host.runs_slurmctld + ["Epilog"] * (HostRole.NODE in host.roles)


def names_ours(conf: SlurmConf, key: str, host: Host) -> bool:
    return str(host.libexec / EPILOGS[key]) in conf.values(key)


def sites_own(host: Host, key: str) -> str | None:
    """The site's epilog that ours must call, because ours replaces its line in slurm.conf."""
    theirs = marks.without_ours(host.conf)
    if names_ours(theirs, key, host):  # the line was written for us, without our marks
        return host.manifest.chained.get(key)
    script = theirs.value(key)
    is_displaced = script not in host.conf.values(key) or host.slurm_release < SEVERAL_EPILOGS_FROM
    return script if script.startswith("/") and is_displaced else None


def conf_changes(host: Host, wanted: SlurmConf) -> list[PathChange]:
    """The edits that give `wanted`. Refuses if a line of ours was edited, as that would be lost."""
    known = {*host.manifest.lines, *lines_in(wanted)}
    for file, text in host.conf.texts.items():
        for line in marks.our_lines(text):
            if line not in known and host.manifest.lines:
                way_out = f"delete `{marks.OURS.strip()}` to keep the edit, or the line to drop it"
                raise SfitError(f"{file}: our line `{line}` was edited; {way_out}")
    edited = {file: text for file, text in wanted.texts.items() if text != host.conf.texts[file]}
    return [PathChange.edit(file, as_bytes(text)) for file, text in edited.items()]


def lines_in(conf: SlurmConf) -> list[str]:
    return [line for text in conf.texts.values() for line in marks.our_lines(text)]


# plugstack.conf ----------------------------------------------------------------------------------


def plugstack_changes(host: Host) -> list[PathChange]:
    """No change on a configless host, or where the site has written our line itself."""
    path = host.conf.plugstack
    text = read_text(path) if path.exists() else ""
    if host.conf.is_cached or (our_spank_lines(host.conf) and not marks.our_lines(text)):
        return []
    # First, since pyxis enters its container in the same hook in which we start sfit-node.
    wanted = f"{templates.plugstack_line(host)}{marks.OURS}\n{marks.undone(text)}"
    return [] if wanted == text else [PathChange.edit(path, as_bytes(wanted))]


def plugstack_undoing(host: Host) -> list[PathChange]:
    """Hosts may share the file, so only the controller removes a line that another wrote."""
    path = host.conf.plugstack
    if host.conf.is_cached or not path.exists():
        return []
    text = read_text(path)
    wrote_it = any(line in host.manifest.lines for line in marks.our_lines(text))
    if HostRole.CONTROLLER not in host.roles and not wrote_it:
        return []
    change = PathChange.edit(path, as_bytes(marks.undone(text)))
    is_spent = not marks.undone(text) and str(change.path) in host.manifest.files
    return [replace(change, after=None) if is_spent else change]


# job_submit.lua ----------------------------------------------------------------------------------


def is_our_script(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(OUR_SCRIPT)


def script_changes(host: Host) -> list[PathChange]:
    """The site's script gets its new name first, so that no submission misses its rules."""
    path = host.conf.job_submit
    ours = PathChange.to(path, PlannedFile(templates.job_submit(host).encode()), reloads=True)
    if not ours.before or is_our_script(path):
        return [ours]
    if "lua" in marks.without_ours(host.conf).submit_plugins or "lua" in host.conf.submit_plugins:
        name, why = CHAINED, "your job_submit.lua, which still runs first"
    else:
        name, why = UNUSED, "your job_submit.lua, which Slurm was not running"
    moved = PathChange.to(path.with_name(name), ours.before, why)
    if moved.before and moved.is_needed:
        raise SfitError(f"{path} and {name} are both the site's, and differ; keep one of them")
    return [moved, ours]


def edited_script_kept(host: Host) -> list[PathChange]:
    """An admin may have put rules in our script, and --purge deletes our other copies."""
    path = host.conf.job_submit
    if not is_our_script(path) or path.read_bytes() == templates.job_submit(host).encode():
        return []
    why = "a copy of our job_submit.lua, which may hold your edits"
    places = (path.with_name(EDITED + f".{number}" * (number > 0)) for number in count())
    copies = (PathChange.to(place, content_at(path.resolve()), why) for place in places)
    return [next(copy for copy in copies if not copy.before or not copy.is_needed)]


def script_undoing(host: Host) -> list[PathChange]:
    path = host.conf.job_submit
    asides = (path.with_name(CHAINED), path.with_name(UNUSED))
    if not is_our_script(path):  # the site has put its own back already
        return [
            PathChange.to(aside, None) for aside in asides if content_at(aside) == content_at(path)
        ]
    for aside in asides:
        if theirs := content_at(aside):
            return [
                PathChange.to(path, theirs, "your own again", reloads=True),
                PathChange.to(aside, None),
            ]
    if "lua" in marks.without_ours(host.conf).submit_plugins:
        way_out = f"take lua out of JobSubmitPlugins in {host.conf.path}"
        raise SfitError(f"slurmctld could not start without {path.name}; {way_out}")
    return [PathChange.to(path, None)]
