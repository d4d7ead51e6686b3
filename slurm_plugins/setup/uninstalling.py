"""`sfit uninstall`: waits for cut and staged jobs, undoes our edits, and removes our files."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from slurm_plugins import __version__
from slurm_plugins.errors import SfitError, SlurmError
from slurm_plugins.exits import say
from slurm_plugins.setup import marks, removal_blockers, systemd, wiring
from slurm_plugins.setup.host import Host, HostRole
from slurm_plugins.setup.install_plan import InstallPlan, some_of
from slurm_plugins.setup.manifest import BACKUPS, NAME, Manifest
from slurm_plugins.setup.path_changes import PathChange, content_at
from slurm_plugins.slurm import holders, local
from staging.tiers import Speed, Tier

# Each check lists the whole queue, so the pauses between checks get longer.
FIRST_PAUSE_S, LONGEST_PAUSE_S = 2, 30
# Neither `scontrol reconfigure` nor a signal waits for slurmd to have read its files. From Slurm
# 23.11 it restarts for that, but only after the requests that it is working on.
REREAD_S, RESTART_TIMEOUT_S = 2, 60
COPY_CONF = "Copy slurm.conf to each host that keeps a copy of its own."

Result = TypeVar("Result")


@dataclass(frozen=True)
class UninstallOptions:
    """The flags of `sfit uninstall`."""

    reconfigure: bool = False
    purge: bool = False
    force: bool = False
    wait_s: float = math.inf


class Uninstall:
    """One uninstall on this host: `preview` only makes the plan, and `carry_out` does it."""

    def __init__(self, host: Host, options: UninstallOptions) -> None:
        self._host, self._options = host, options
        self._is_installed = bool(host.manifest.roles)
        """If False, only the files that an earlier uninstall kept are left."""
        self._growing: list[str] = []
        """Cut jobs that --force did not wait for. What they need in order to grow is kept."""
        self.plan = InstallPlan(host)

    def preview(self) -> None:
        plan = self.plan
        if self._options.force or not self._is_installed:
            self._find_growing_jobs()
        plan.changes = self._checked_changes()
        if self._is_controller:
            plan.actions.append("sfit mode off")
        if self._is_installed and not self._options.force:
            with plan.noting_obstacles():
                plan.actions += [f"wait for {why}" for why in self._reasons_to_wait()]
        if self._is_controller:
            plan.actions.append("remove holders and gates from nodes that run no cut job")
        if self._conf_edits():
            asks = "stop, for you to run `scontrol reconfigure` and then this again"
            plan.actions.append("scontrol reconfigure" if self._options.reconfigure else asks)
        plan.actions += [f"systemctl stop {unit}" for unit in self._units()]

    def carry_out(self) -> None:
        """Each stage can be repeated, and it is safe to stop after any of them."""
        self._checked_changes()
        self.plan.check()
        if self._is_installed and not self._wait_for_jobs():
            return
        self._host = self._host.reread()  # the wait may have taken days
        if self._is_controller or self._wrote_partition:
            self.plan.actions += self._unless_forced(holders.remove_leftovers) or []
        self._find_growing_jobs()
        self.plan.next_steps += self._warnings()
        self._make(conf_edits := self._conf_edits())
        if self._is_installed:
            if not self._reload_daemons():
                return
            self._stop_units()
        elif conf_edits:
            self._reload_without_partition()
        self._remove()

    @property
    def _wrote_partition(self) -> bool:
        return bool(wiring.partition_lines(self._host.manifest.lines))

    def _find_growing_jobs(self) -> None:
        self._growing = removal_blockers.growing_here(self._host)
        if self._wrote_partition:
            with suppress(SlurmError):  # slurmctld ends the jobs of a partition that is gone
                self._growing = removal_blockers.growing_on_the_cluster() or self._growing
        if self._growing:
            self._options = replace(self._options, purge=False)
            self.plan.next_steps.append(
                f"Cut jobs still run ({some_of(self._growing)}), so what lets them grow is kept, "
                "and nothing is purged. Run `sfit uninstall` again when they have ended."
            )

    @property
    def _is_controller(self) -> bool:
        return self._is_installed and HostRole.CONTROLLER in self._host.roles

    def _checked_changes(self) -> list[PathChange]:
        with self.plan.noting_obstacles():
            self._check_order()
            return [*self._conf_edits(), *self._removals()]
        return []

    def _check_order(self) -> None:
        host = self._host
        if not self._is_installed:
            return
        left = marks.without_ours(host.conf) if self._is_controller else host.conf
        way_out = (
            "put your own line in its place"
            if self._is_controller
            else "uninstall on the controller first, and copy its slurm.conf here"
        )
        for key in wiring.epilogs_run_on(host) + ["Epilog"] * self._is_controller:
            if wiring.names_ours(left, key, host):
                raise SfitError(f"{left.lines_with(key)[-1].file} names our {key}; {way_out}")
        if self._is_controller and wiring.sends_called(left):
            where = left.lines_with(wiring.CALLED_KEY)[-1].file
            raise SfitError(f"{where} has {wiring.CALLED_MARK}, which needs our hook; take it out")
        is_in_use = wiring.names_ours(left, "EpilogSlurmctld", host) and not self._options.force
        touched = [host.plugin, *(change.path for change in wiring.plugstack_undoing(host))]
        for path in filter(Path.exists, touched if is_in_use else []):
            if Tier(path.parent).speed is Speed.NETWORK:
                raise SfitError(f"other hosts may share {path}; uninstall on the controller first")

    def _warnings(self) -> Iterator[str]:
        host = self._host
        if self._options.force and self._is_installed:
            why = "A running cut job that cannot grow is held if it outgrows its cut."
            yield f"{why} Run `sfit sweep` each minute until all such jobs have ended."
        rules = host.conf.job_submit.with_name(wiring.CHAINED)
        if self._is_controller and rules.exists() and "lua" not in self._site_plugins:
            yield f"To keep the rules of your {rules.name}, add lua to JobSubmitPlugins."

    def _wait_for_jobs(self) -> bool:
        """Stops cutting, and waits until no job needs slurmfit. False if the wait timed out."""
        if self._is_controller and self._host.state_dir.exists():
            self._unless_forced(removal_blockers.stop_cutting, self._host)
            self.plan.actions.append("sfit mode off")
        deadline, pause_s, said = time.monotonic() + self._options.wait_s, FIRST_PAUSE_S, ""
        while True:
            restored = None
            if self._is_controller:
                restored = self._unless_forced(removal_blockers.restore_jobs)
            done, failed = restored or ([], [])
            self.plan.actions += done
            if self._options.force or not (reasons := self._reasons_to_wait()):
                return True
            if (left_s := deadline - time.monotonic()) <= 0:
                return self._stop_unfinished(*(f"Wait for {why}." for why in reasons))
            line = "; ".join(
                [f"waiting for {' and '.join(reasons)}", *failed[:1], "Ctrl-C is safe"]
            )
            if line != said:
                say(said := line)
            time.sleep(min(pause_s, left_s))
            pause_s = min(pause_s + 1, LONGEST_PAUSE_S)

    def _reasons_to_wait(self) -> list[str]:
        try:
            return removal_blockers.reasons_to_wait(self._host)
        except SlurmError as error:
            raise SfitError(f"cannot see whether jobs are cut ({error}); --force goes on") from None

    def _reload_daemons(self) -> bool:
        """Has the daemons read slurm.conf again, or they would go on calling our scripts.

        False if the admin has to do that first.
        """
        asked_at = int(time.time())
        if self._is_controller and self._unless_forced(self._slurmctld_has_our_hooks):
            if not self._options.reconfigure:
                return self._stop_unfinished(COPY_CONF, "Run `scontrol reconfigure`.")
            local.reconfigure()
            self.plan.actions.append("scontrol reconfigure")
            self.plan.next_steps.append(COPY_CONF)
        elif stale := self._stale_slurmds():
            if not self._options.reconfigure:
                why = "slurmd is older than slurm.conf, so it may still call our Epilog"
                return self._stop_unfinished(f"Restart slurmd, or add --reconfigure: {why}.")
            for slurmd in stale:
                os.kill(slurmd.pid, signal.SIGHUP)
            self.plan.actions.append("have slurmd read slurm.conf again")
        else:
            return True
        time.sleep(REREAD_S)
        return self._wait_for_slurmds(asked_at)

    def _wait_for_slurmds(self, asked_at: int) -> bool:
        """One that has not restarted yet would drain its node when our Epilog is gone."""
        if not (self._host.reconfigure_restarts and self._stale_slurmds()):
            return True
        while self._unless_forced(local.nodes_started_before, asked_at):
            if time.time() > asked_at + RESTART_TIMEOUT_S:
                self.plan.next_steps.append("Restart slurmd: it may still call our Epilog.")
                return self._options.force or self._stop_unfinished()
            time.sleep(1)
        return True

    def _reload_without_partition(self) -> None:
        self.plan.next_steps.append(COPY_CONF)
        if self._options.reconfigure:
            local.reconfigure()
            self.plan.actions.append("scontrol reconfigure")
        else:
            self.plan.next_steps.append("Run `scontrol reconfigure`.")

    def _slurmctld_has_our_hooks(self) -> bool:
        host, running = self._host, local.running_conf()
        if "lua" in running.submit_plugins and "lua" not in self._site_plugins:
            return True
        return any(wiring.names_ours(running, key, host) for key in wiring.EPILOGS)

    @property
    def _site_plugins(self) -> list[str]:
        return marks.without_ours(self._host.conf).submit_plugins

    def _stale_slurmds(self) -> list[local.Daemon]:
        host = self._host
        had_epilog = any(line.startswith("Epilog=") for line in host.manifest.lines)
        if HostRole.NODE not in host.roles or (self._is_controller and not had_epilog):
            return []
        if host.conf.is_cached or not host.conf.path.exists():  # slurmd writes it as it reads it
            return []
        changed = max(file.stat().st_ctime for file in host.conf.texts)
        return [slurmd for slurmd in local.daemons("slurmd") if slurmd.started < changed]

    def _stop_units(self) -> None:
        """No job is staged once the agent is down, but one may have been since the last check."""
        if not (units := self._units()):
            daemons = systemd.daemons_by_hand(self._host) if not systemd.rules(self._host) else []
            self.plan.next_steps += [f"Without systemd, stop {daemon}." for daemon in daemons]
            return
        systemd.run("stop", *units)
        must_save = systemd.AGENT in units and not self._options.force
        if must_save and removal_blockers.unsaved_here(self._host):
            systemd.run("start", systemd.AGENT)
            raise SfitError("a job was staged here just now; drain the node, and run this again")
        self.plan.actions += [f"systemctl stop {unit}" for unit in units]

    def _units(self) -> list[str]:
        folder = self._host.system(systemd.FOLDER)
        units = systemd.units(self._host) if systemd.rules(self._host) else []
        return [name for name in units if (folder / name).exists()]

    def _remove(self) -> None:
        host, had_units = self._host, self._units()
        self._make(self._removals())
        if had_units:
            systemd.run("daemon-reload")
        if not self._options.purge:
            self._note_what_stays()
        elif host.state_dir.exists():
            why = "sfit install did not make it"
            self.plan.next_steps.append(f"{host.state_dir} holds users' scripts, and stays: {why}.")
        added_fallback = self._is_controller and host.manifest.fallback_added_at
        if added_fallback and not host.reconfigure_restarts:
            why = "Until then this Slurm logs, for each job, that EpilogSlurmctld is missing."
            self.plan.next_steps.append(f"Restart slurmctld some time. {why}")
        if self._is_installed:
            self.plan.next_steps.append("The Python package is still installed; pip removes it.")

    def _note_what_stays(self) -> None:
        host, folder = self._host, self._host.config.parent
        left = {path: was for path, was in host.manifest.files.items() if self._stays(Path(path))}
        manifest = Manifest(release=__version__, root=str(host.root), files=left)
        if self._growing:
            manifest.prefix, manifest.slurm_conf = host.manifest.prefix, host.manifest.slurm_conf
            manifest.lines = wiring.partition_lines(host.manifest.lines)
        manifest.write(folder)
        kept = (host.config, folder / BACKUPS, host.state_dir)
        names = ", ".join(str(path) for path in kept if path.exists())
        self.plan.next_steps.append(f"These are kept, unless you add --purge: {names}")

    def _conf_edits(self) -> list[PathChange]:
        host = self._host
        if not (self._is_controller or self._wrote_partition):
            return []
        wanted = marks.without_ours(host.conf)
        if self._growing and wiring.partition_lines(wiring.lines_in(host.conf)):
            wanted = wiring.with_partition(wanted)
        plugstack = wiring.plugstack_undoing(host) if self._is_installed else []
        return _needed([*wiring.conf_changes(host, wanted), *plugstack])

    def _removals(self) -> list[PathChange]:
        """The manifest is removed last, except for the folders that hold it."""
        host, folder = self._host, self._host.config.parent
        changes: list[PathChange] = []
        if self._is_installed and not self._is_controller:
            changes += wiring.plugstack_undoing(host)
        if self._is_installed and host.runs_slurmctld:
            changes += [*wiring.edited_script_kept(host), *wiring.script_undoing(host)]
        ours = list(self._our_files())
        last = [one for one in ours if one.path in (folder, *folder.parents)]
        changes += [one for one in ours if one not in last]
        if self._options.purge:
            changes += [
                PathChange.to(folder / BACKUPS, None, whole=True),
                PathChange.to(folder / NAME, None),
            ]
        return _needed([*changes, *last])

    def _our_files(self) -> Iterator[PathChange]:
        host = self._host
        spared = {host.conf.plugstack.resolve()}
        if self._options.force and removal_blockers.unsaved_here(host):
            spared.add(host.spool)
        for path in map(Path, reversed(host.manifest.files)):
            if path in spared or (self._stays(path) and not self._options.purge):
                continue
            copy = host.manifest.displaced.get(str(path))
            if copy and (theirs := content_at(Path(copy))):
                yield PathChange.to(path, theirs, "as it was before")
            elif path in (host.state_dir, host.spool, host.submit_socket.parent):
                yield PathChange.to(path, None, "with all that it holds", whole=True)
            else:
                yield PathChange.to(path, None)

    def _stays(self, path: Path) -> bool:
        host = self._host
        kept = [host.config, host.state_dir]
        if self._growing:  # with the agent gone, the plugin starts `sfit-node grow` in its place
            kept += [host.spool, host.prefix / "bin/sfit-node"]
        return any(path == one or path in one.parents for one in kept)

    def _make(self, changes: list[PathChange]) -> None:
        for change in changes:
            if not self._options.purge:
                self._host.manifest.back_up(change, self._host.config.parent)
            change.make()
            if not (change.after is None and change.path.exists()):
                self.plan.changes.append(change)

    def _unless_forced(self, action: Callable[..., Result], *arguments: object) -> Result | None:
        try:
            return action(*arguments)
        except SfitError as error:
            if not self._options.force:
                raise SfitError(f"{error}; --force goes on without it") from None
            return None

    def _stop_unfinished(self, *steps: str) -> bool:
        self.plan.next_steps += [*steps, "Run `sfit uninstall` again: it is not finished."]
        self.plan.is_finished = False
        return False


def _needed(changes: list[PathChange]) -> list[PathChange]:
    return [change for change in changes if change.is_needed]
