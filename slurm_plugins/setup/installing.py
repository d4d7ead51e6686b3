"""`sfit install`: works out what this host lacks, and adds it."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from slurm_plugins import __version__, api, shims
from slurm_plugins.errors import SfitError, SlurmError
from slurm_plugins.setup import lua, marks, removal_blockers, rights, systemd, templates, wiring
from slurm_plugins.setup.host import Host, HostRole, our_spank_lines, own_program
from slurm_plugins.setup.install_plan import InstallPlan, some_of
from slurm_plugins.setup.manifest import FORMAT, Manifest
from slurm_plugins.setup.path_changes import (
    PathChange,
    PlannedFile,
    PlannedFolder,
    PlannedLink,
    digest,
    put,
    with_folders,
)
from slurm_plugins.slurm import local

CRON = "/etc/cron.d/slurmfit"


@dataclass(frozen=True)
class InstallOptions:
    """The flags of `sfit install`."""

    append_output: bool = False
    epilog: bool = False
    backup_ready: bool = False
    force: bool = False
    plugin: Path | None = None
    """A plugin that was built elsewhere, for a host with no compiler."""
    help_files: Mapping[str, str] = field(default_factory=dict)
    """The man page and the completions, by their paths."""


class Install:
    """One install on this host: `prepare` makes the plan, and `carry_out` applies it."""

    def __init__(self, host: Host, options: InstallOptions) -> None:
        self._host, self._options = host, options
        still_appends = host.manifest.append_output and wiring.sets_append(host.conf)
        self._append_output = options.append_output or still_appends
        self._epilog = options.epilog or wiring.names_ours(host.conf, "Epilog", host)
        self._new_conf = host.conf
        self._own_changes: list[PathChange] = []
        self._slurm_changes: list[PathChange] = []
        self.plan = InstallPlan(host)

    def prepare(self) -> InstallPlan:
        host, plan = self._host, self.plan
        host.check_config()
        own = []
        if not host.config.exists():
            config = PlannedFile(host.first_config.encode())
            own.append(PathChange.to(host.config, config, "in observe mode"))
        with plan.noting_obstacles():
            own += self._plugin()
        self._own_changes = with_folders([*own, *self.files()])
        with plan.noting_obstacles():
            self._slurm_changes += self.wiring()
        plan.changes = [one for one in (*self._own_changes, *self._slurm_changes) if one.is_needed]
        plan.obstacles += self._obstacles()
        plan.actions += [f"systemctl {' '.join(call)}" for call in self._systemctl_calls()]
        plan.next_steps += self._next_steps()
        return plan

    def carry_out(self) -> None:
        """Writes the manifest before each change, so that a run that is killed can be undone."""
        self.plan.check()
        manifest, folder = self._manifest(), self._host.config.parent
        for change in self.plan.changes:
            if folder.exists():
                self._note(change, manifest)
                manifest.write(folder)
            elif not change.before:
                manifest.files[str(change.path)] = digest(change.after)
            change.make()
        self._check_slurm_conf()
        for call in self._systemctl_calls():
            systemd.run(*call)
        stamp = plugin_stamp(self._host)
        replace(manifest, release=__version__, plugin=stamp, outgoing={}).write(folder)

    def files(self) -> list[PathChange]:
        """The changes to slurmfit's own files, except the plugin and the configuration."""
        host = self._host
        changes = list(self._links())
        for key in wiring.epilogs_run_on(host):
            name, sites_own = wiring.EPILOGS[key], wiring.sites_own(host, key)
            script = PlannedFile(templates.epilog(name, host, sites_own).encode(), 0o755)
            why = f"it also calls your {sites_own}" if sites_own else ""
            changes.append(PathChange.to(host.libexec / name, script, why))
        for path, text in self._options.help_files.items():
            changes.append(
                PathChange.to(host.system(path), PlannedFile(text.encode()), "generated")
            )
        return [*changes, *self._folders(), *self._schedules()]

    def wiring(self) -> list[PathChange]:
        """The changes to Slurm's files. slurm.conf comes last, when all that it names exists."""
        host = self._host
        changes = wiring.script_changes(host) if host.runs_slurmctld else []
        changes += wiring.plugstack_changes(host)
        if HostRole.CONTROLLER in host.roles:
            if host.conf.is_cached:
                raise SfitError("a controller has a slurm.conf of its own; name it in SLURM_CONF")
            appends = self._append_output or bool(self.why_append_stays)
            self._new_conf = wiring.wired(
                host, append_output=appends, epilog=self._epilog, called=self._hook_takes_called
            )
            changes += wiring.conf_changes(host, self._new_conf)
        return changes

    @cached_property
    def why_append_stays(self) -> str:
        """Why the JobFileAppend=1 that slurmfit 0.1.0 wrote cannot be removed yet, or ""."""
        host = self._host
        if self._append_output or HostRole.CONTROLLER not in host.roles:
            return ""
        if not wiring.sets_append(host.conf):
            return ""
        try:
            jobs = removal_blockers.cut_before_the_upgrade(host.manifest)
        except SlurmError:
            return "slurmctld does not say whether jobs that were cut before the upgrade are left"
        return f"jobs that were cut before the upgrade may be rerun ({some_of(jobs)})" * bool(jobs)

    @cached_property
    def _hook_takes_called(self) -> bool:
        """sbatch reads a new slurm.conf at once, but slurmctld loads lua only when it is told to.

        A federation's other clusters get a job as it was sent, before the hook has changed it.
        """
        try:
            return "lua" in local.running_conf().submit_plugins and not local.is_federated()
        except SlurmError:
            return wiring.sends_called(self._host.conf)

    @property
    def _is_node(self) -> bool:
        return HostRole.NODE in self._host.roles

    def _plugin(self) -> list[PathChange]:
        host, prebuilt = self._host, self._options.plugin
        existing = PathChange.to(host.plugin, None)
        is_current = host.manifest.plugin == plugin_stamp(host)
        if is_current and host.manifest.is_as_we_wrote(existing) and not prebuilt:
            return []
        with tempfile.TemporaryDirectory() as folder:
            if not prebuilt:
                headers = local.installation() / "include"
                shims.build_spank_plugin(Path(folder, "slurmfit.so"), headers)
            plugin = PlannedFile((prebuilt or Path(folder, "slurmfit.so")).read_bytes())
        if why := local.why_not_loaded(plugin.data, host.conf):
            way_out = "build it against the headers of this release"
            raise SfitError(f"Slurm {host.slurm_version} refuses the plugin ({why}); {way_out}")
        return [replace(existing, after=plugin, why=f"for Slurm {host.slurm_version}")]

    def _links(self) -> Iterator[PathChange]:
        host = self._host
        for name in ("sfit", "sfit-node"):
            path, program = host.prefix / "bin" / name, own_program(name)
            if path.resolve() != program.resolve():
                yield PathChange.to(path, PlannedLink(program))
        yield PathChange.to(
            host.system("/usr/local/bin/sfit"), PlannedLink(host.prefix / "bin/sfit")
        )

    def _folders(self) -> Iterator[PathChange]:
        host = self._host
        spool = PathChange(host.spool, None, PlannedFolder(), "the agent's notes")
        folders = [spool] if self._is_node else []
        if host.runs_slurmctld:
            private = PlannedFolder(0o700, (host.slurm_account.pw_uid, host.slurm_account.pw_gid))
            folders.append(PathChange(host.submit_socket.parent, None, private, "for the socket"))
            if HostRole.CONTROLLER in host.roles:
                folders.append(PathChange(host.state_dir, None, private, "history and models"))
        return (change for change in folders if not change.path.exists())

    def _schedules(self) -> Iterator[PathChange]:
        """The systemd units and the crontab. The admin may tune them, so an edited one is kept."""
        host, manifest, units = self._host, self._host.manifest, self._host.system(systemd.FOLDER)
        texts = {units / name: templates.unit(name, host) for name in systemd.units(host)}
        if host.runs_slurmctld:
            texts[host.system(CRON)] = templates.cron(host)
            texts[host.system("/etc/tmpfiles.d/slurmfit.conf")] = templates.tmpfiles(host)
        for path, text in texts.items():
            change = PathChange.to(path, PlannedFile(text.encode()))
            is_edited = str(path) in manifest.files and not manifest.is_as_we_wrote(change)
            if change.before and change.is_needed and is_edited:
                self.plan.next_steps.append(f"{path} has your edits; delete it to get ours again.")
            else:
                yield change
        for name in systemd.enabled_units(host):
            yield PathChange.to(
                units / f"{systemd.WANTED_BY[name]}.wants" / name, PlannedLink(units / name)
            )

    def _obstacles(self) -> Iterator[str]:
        host = self._host
        if self._is_node and (why := rights.why_not_run(own_program("sfit-node"), "--help")):
            yield f"users cannot run {own_program('sfit-node')} ({why}); {rights.OPEN_IT}"
        if host.root == Path("/") and not self._options.force:
            code = (own_program("sfit"), Path(sys.executable), Path(__file__), host.prefix)
            if weak := next(filter(None, map(rights.open_to_others, code)), None):
                yield f"root runs our code, and others can change {weak}; chown it, or --force"
        if not host.runs_slurmctld:
            return
        yield from filter(None, (self._conf_folder_problem(), self._socket_folder_problem()))
        if why := rights.why_not_run(own_program("sfit"), "--help", account=host.slurm_account):
            yield f"SlurmUser cannot run {own_program('sfit')} ({why}); {rights.OPEN_IT}"
        if lack := lua.Lua(host.conf).lack():
            yield "; ".join(lack)
        hooks = "JobSubmitPlugins", "EpilogSlurmctld", wiring.CALLED_KEY
        if any(map(self._adds, hooks)) and not self._options.backup_ready:
            for backup in host.conf.controllers[1:]:
                way_out = "run sfit install there first, then add --backup-ready"
                yield f"slurmctld on {backup.name} would lack the hooks in slurm.conf; {way_out}"
        if self._adds("Epilog") and not self._options.force and (why := self._nodes_problem()):
            yield f"Slurm drains a node that lacks our Epilog, and {why}; if all have it, --force"

    def _conf_folder_problem(self) -> str | None:
        """slurmctld looks for job_submit.lua beside the name that it was given, link or not."""
        path, theirs = self._host.conf.path, None
        if self._adds("JobSubmitPlugins"):
            with suppress(SlurmError):
                theirs = Path(local.running_conf().value("SLURM_CONF"))
        if not theirs and "SLURM_CONF" not in os.environ and not self._host.manifest.roles:
            theirs = path.resolve()
        if not theirs or theirs.parent.resolve() == path.parent.resolve():
            return None
        return f"slurmctld may read {theirs}, not {path}; set SLURM_CONF to the one that it reads"

    def _socket_folder_problem(self) -> str | None:
        """The socket needs its own folder, since each boot closes it to all but SlurmUser."""
        host, folder = self._host, self._host.submit_socket.parent
        if not folder.exists() or str(folder) in host.manifest.files:
            return None
        if folder.stat().st_uid == host.slurm_account.pw_uid and not folder.stat().st_mode & 0o077:
            return None
        return f"{folder} is not for slurmfit alone; give submit_socket a folder of its own"

    def _nodes_problem(self) -> str | None:
        """Why a node may lack our Epilog. One that runs an agent has it, as install gives both."""
        try:
            status = api.ask(self._host.endpoint, {"status": True})
        except SfitError:
            return "the service is down, so we cannot check which have it"
        agents, nodes = status.get("agents", 0), status.get("nodes")
        return None if nodes and agents == nodes else f"only {agents} of {nodes} have an agent up"

    def _adds(self, key: str) -> bool:
        return self._new_conf.values(key) != self._host.conf.values(key)

    def _systemctl_calls(self) -> list[list[str]]:
        host = self._host
        if not systemd.rules(host) or not (units := systemd.enabled_units(host)):
            return []
        if self.plan.changes or host.manifest.release != __version__:
            return [["daemon-reload"], ["restart", *units]]
        return [["start", *units]]

    def _next_steps(self) -> Iterator[str]:
        host, changed = self._host, {change.path for change in self.plan.changes}
        is_first_epilog = not host.conf.value("EpilogSlurmctld")
        if host.manifest.roles and not host.manifest.release:
            yield "The last install was cut short, so these steps cover its changes too."
            changed |= self._changed_before()
            is_first_epilog |= bool(host.manifest.fallback_added_at)
        if why := self.why_append_stays:
            yield f"Run this again later to remove JobFileAppend=1. It stays for now, as {why}."
        if not changed:
            return
        is_upgrade = (host.manifest.release, host.manifest.format) != (__version__, FORMAT)
        if not systemd.rules(host) and is_upgrade:
            verb = "restart" if host.manifest.release and host.manifest.roles else "start"
            yield from (f"Without systemd, {verb} {one}." for one in systemd.daemons_by_hand(host))
        edited = [file.name for file in host.conf.texts if file.resolve() in changed]
        if edited:
            yield f"Copy {' and '.join(edited)} to each host that keeps a copy of its own."
            if is_first_epilog and not host.reconfigure_restarts:
                yield "Restart slurmctld: this Slurm loads a new EpilogSlurmctld only then."
        if host.conf.is_cached and not our_spank_lines(host.conf):
            yield "This host is configless, so the controller's install sends it the plugin's line."
        if self._is_node and changed & {host.plugin, host.conf.plugstack.resolve()}:
            yield "Restart slurmd, which loads the plugin as it starts. Running jobs carry on."
        if edited:
            yield "Run `scontrol reconfigure`."
        if self._adds("JobSubmitPlugins") and not wiring.sends_called(self._new_conf):
            yield "Then run `sfit install` here again, to let sbatch read the files that jobs call."
        if wiring.sets_append(host.conf) and not wiring.sets_append(self._new_conf):
            yield "Tell users that JobFileAppend=1 is gone: a job now replaces an old output file."
        yield "Run `sfit doctor`."

    def _changed_before(self) -> set[Path]:
        host = self._host
        texts = host.conf.texts if HostRole.CONTROLLER in host.roles else {}
        edited = {file.resolve() for file, text in texts.items() if marks.our_lines(text)}
        return edited | set(map(Path, host.manifest.files))

    def _manifest(self) -> Manifest:
        host, old = self._host, self._host.manifest
        written = wiring.lines_in(self._new_conf) if HostRole.CONTROLLER in host.roles else []
        for change in self._slurm_changes:
            if isinstance(change.after, PlannedFile):
                written += marks.our_lines(change.after.data.decode(errors="surrogateescape"))
        is_first = self._adds("EpilogSlurmctld") and not host.conf.value("EpilogSlurmctld")
        return replace(
            old,
            format=FORMAT,
            release="",
            roles=[role.value for role in HostRole if role in host.roles],
            root=str(host.root),
            prefix=str(host.prefix),
            slurm_conf="" if host.conf.is_cached else str(host.conf.path),
            files=dict(old.files),
            outgoing=dict(old.outgoing),
            displaced=dict(old.displaced),
            lines=list(dict.fromkeys([*old.lines, *written])),
            chained={key: own for key in wiring.EPILOGS if (own := wiring.sites_own(host, key))},
            fallback_added_at=time.time() if is_first else old.fallback_added_at,
            append_output=self._append_output,
            upgraded_at=time.time() if old.format == 1 else old.upgraded_at,
        )

    def _note(self, change: PathChange, manifest: Manifest) -> None:
        path, is_ours = str(change.path), change in self._own_changes
        copy = manifest.back_up(change, self._host.config.parent)
        if copy and is_ours and path not in manifest.files:
            manifest.displaced[path] = str(copy)
        if manifest.is_as_we_wrote(change):
            manifest.outgoing[path] = digest(change.before)
        if is_ours or (not change.before and change.path == self._host.conf.plugstack.resolve()):
            manifest.files[path] = digest(change.after)

    def _check_slurm_conf(self) -> None:
        files = {file.resolve() for file in self._host.conf.texts}
        if not (edits := [change for change in self.plan.changes if change.path in files]):
            return
        try:
            local.check_parses(self._host.conf.path)
        except SlurmError as error:
            for edit in edits:
                put(edit.path, edit.before or PlannedFile(b""))
            raise SfitError(f"Slurm cannot read slurm.conf, so it is put back: {error}") from None


def plugin_stamp(host: Host) -> str:
    return f"Slurm {host.slurm_version}, sources {shims.spank_sources_digest()}"
