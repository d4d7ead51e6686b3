"""Checks of what runs beside slurmctld: the hooks, the service, its store and the sweep."""

import ipaddress
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from slurm_plugins import api
from slurm_plugins.setup import lua, rights, systemd, templates, wiring
from slurm_plugins.setup.doctor.probes import (
    INSTALL,
    RECONFIGURE,
    Finding,
    HostProbes,
    note,
    ok,
    problem,
)
from slurm_plugins.setup.host import Host
from slurm_plugins.setup.install_plan import some_of
from slurm_plugins.setup.installing import CRON
from slurm_plugins.slurm import local
from slurm_plugins.slurm.hostlist import by_reason
from slurm_plugins.slurm.submit import dry_run
from staging.plan import MIB
from staging.tiers import Speed, Tier

LEAST_FREE_MB = 1024
LATEST_UPKEEP_DAYS = 2


def hook(probes: HostProbes) -> Iterator[Finding]:
    host, script = probes.host, probes.host.conf.job_submit
    chained = script.with_name(wiring.CHAINED)
    interpreter = lua.Lua(host.conf)
    if lack := interpreter.lack():
        yield problem(*map(_sentence, lack))
    elif not wiring.is_our_script(script):
        fix = f"{INSTALL} If a tool deploys your script, have it write {wiring.CHAINED}."
        yield problem(f"{script} is missing, or is not slurmfit's.", fix)
    elif closed := [one for one in (script, chained) if one.exists() and not _reads(host, one)]:
        yield problem(f"SlurmUser cannot read {closed[0]}.", f"Run `chmod a+r {closed[0]}`.")
    elif chained.exists() and (why := interpreter.why_not_compiled(chained)):
        yield problem(f"slurmctld could not start again: {why}.", "Mend that script.")
    elif script.read_text(errors="replace") != templates.job_submit(host):
        yield problem(f"{script} was edited, or is from another release or socket.", INSTALL)
    elif "lua" not in host.conf.submit_plugins:
        yield problem("JobSubmitPlugins lacks lua.", "Run `sfit install` on the controller.")
    elif "lua" not in (plugins := probes.running.submit_plugins):
        yield problem("slurmctld has not loaded JobSubmitPlugins=lua.", _sentence(RECONFIGURE))
    elif plugins[-1] != "lua":
        says = f"{plugins[-1]} runs after lua, so it sees, and may change, a job that is cut."
        yield note(says, "Put lua last in JobSubmitPlugins.")
    else:
        yield ok(f"slurmctld runs our job_submit.lua{', after yours' * chained.exists()}.")


def called(probes: HostProbes) -> Iterator[Finding]:
    host, mark = probes.host, f"{wiring.CALLED_KEY}={wiring.CALLED_MARK}"
    script = host.conf.job_submit
    is_taken = wiring.is_our_script(script) and b"SLURM_SFIT_CALLED" in script.read_bytes()
    if not wiring.sends_called(host.conf):
        says = f"slurm.conf lacks {mark}, so sbatch does not read the files that jobs call."
        yield note(says, "Run `sfit install` on the controller, unless it is in a federation.")
    elif not is_taken or "lua" not in probes.running.submit_plugins or local.is_federated():
        says = "sbatch sends the text of called files, and Slurm may save it with each job."
        yield problem(says, f"Take {mark} out of slurm.conf, or run `sfit install`.")
    else:
        yield ok("sbatch may read the files that jobs call, as our hook takes their text.")


def fallback(probes: HostProbes) -> Iterator[Finding]:
    host, key = probes.host, "EpilogSlurmctld"
    script = host.libexec / wiring.EPILOGS[key]
    added_at = 0 if host.reconfigure_restarts else host.manifest.fallback_added_at
    if not wiring.names_ours(host.conf, key, host):
        says = f"{key} is not {script}, so a kill that its node misses waits for `sfit sweep`."
        yield problem(says, "Run `sfit install` on the controller.")
    elif rights.why_not_run("test", "-x", script, account=host.slurm_account):
        yield problem(f"SlurmUser cannot run {script}.", INSTALL)
    elif rights.why_not_run("test", "-w", host.submit_socket.parent, account=host.slurm_account):
        fix = "See that submit_socket has a folder of its own, and run `sfit install`."
        yield problem(f"{host.submit_socket.parent} is missing, or is not SlurmUser's.", fix)
    elif not wiring.names_ours(probes.running, key, host):
        yield problem(f"slurmctld has not loaded our {key}.", _sentence(RECONFIGURE))
    elif any(
        one.started < added_at for one in local.daemons("slurmctld", uid=host.slurm_account.pw_uid)
    ):
        yield problem(
            f"This Slurm release runs a new {key} only after a restart.", "Restart slurmctld."
        )
    else:
        yield ok(f"{key} is in place, to rerun a killed job that its node missed.")


def sweep(probes: HostProbes) -> Iterator[Finding]:
    host, cron = probes.host, probes.host.system(CRON)
    says = "so a rescued job would stay held while the service is down"
    if host.root != Path("/"):
        yield note(f"cron does not read {cron}, {says}.", "Run `sfit sweep` each minute yourself.")
    elif not cron.exists() or "sfit sweep" not in cron.read_text(errors="replace"):
        yield problem(f"{cron} has no sweep, {says}.", f"Delete it if it is there. {INSTALL}")
    elif not local.daemons("cron", "crond"):
        yield problem(f"cron is not running, {says}.", "Install and start cron, or cronie.")
    else:
        yield ok("cron runs `sfit sweep` each minute.")


def submission(probes: HostProbes) -> Iterator[Finding]:
    """Tests the whole path: sbatch, slurmctld, the site's script, ours, the socket, the service."""
    if not probes.status or "lua" not in probes.running.submit_plugins:
        return
    ticket = secrets.token_hex(8)
    refusal = dry_run(["--wrap=true", "--time=1", "--output=/dev/null"], ticket)
    if api.ask(probes.host.endpoint, {"predict": ticket})["decision"]:
        yield ok("A trial submission, which makes no job, reached the service.")
    elif refusal:
        says = f"A trial submission was refused before it reached us ({refusal})."
        yield note(says, "Try `sfit predict` as a user, with a script that your site accepts.")
    else:
        says = "A trial submission did not reach the service, so jobs go in as written."
        yield problem(says, "Look for `slurmfit:` in slurmctld's log, and check submit_socket.")


def mode(probes: HostProbes) -> Iterator[Finding]:
    status = probes.status
    if status["mode"] == "off":
        yield note("It is in off mode, and sizes no job.", "Run `sfit mode default`.")
    else:
        yield ok(f"It is in {status['mode']} mode.")
    for consequence, cause in status.get("troubles", {}).items():
        yield problem(f"The service says that {consequence}: {cause}.", "See its journal.")
    for what, meaning in status.get("notes", {}).items():
        yield note(f"{what}: {meaning}.")
    if stopped := status.get("stopped_script_count"):
        says = f"Scripts that failed when cut, and are no longer cut: {stopped:,}."
        yield note(says, "See `sfit stopped`, and ask their owners what the scripts do.")
    if status["paused"]:
        yield note(
            "Cutting has paused itself, after too many reruns or delays.", "See `sfit status`."
        )


def nodes(probes: HostProbes) -> Iterator[Finding]:
    host, unguarded = probes.host, probes.status["unguarded_nodes"]
    if silent := probes.status["silent_nodes"]:
        yield note(
            f"No recent report from the agent on {some_of(silent)}.", "Run `sfit doctor` there."
        )
    if host.settings.get("trust_nodes"):
        says = "With trust_nodes, jobs are cut even where the plugin is missing or stale."
        yield note(says, "After each Slurm upgrade, run `sfit doctor` on the nodes.")
    elif not unguarded:
        yield ok("Every node has reported a working plugin.")
    else:
        for why, names in by_reason(unguarded).items():
            says = f"No job is cut in a partition with {some_of(names)}: {why}."
            yield problem(says, "Run `sfit doctor` there.")
    if unguarded and set(local.node_names()).isdisjoint(unguarded):
        yield from _reachable(host)


def _reachable(host: Host) -> Iterator[Finding]:
    """Debian gives a host's own name the address 127.0.1.1."""
    name = host.endpoint.api_host
    if ipaddress.ip_address(socket.getaddrinfo(name, None)[0][4][0]).is_loopback:
        fix = "Set api_host, on every host, to the address by which nodes reach this one."
        yield problem(f"The service listens on {name}, which here is a loopback address.", fix)


def store(probes: HostProbes) -> Iterator[Finding]:
    host, folder = probes.host, probes.host.state_dir
    if not folder.exists():
        yield problem(f"state_dir, {folder}, is missing.", INSTALL)
        return
    paths = [folder, *folder.glob("*")]
    foreign = [path for path in paths if path.stat().st_uid != host.slurm_account.pw_uid]
    move = "Move it to a local disk with room, set state_dir, and run `sfit install`."
    slurms = Path(host.conf.value("StateSaveLocation", "/var/spool"))
    if Tier(folder).speed is Speed.NETWORK:
        yield problem(f"{folder} is not on a local disk, and SQLite needs one.", move)
    elif foreign:
        fix = f"Run `chown -R {host.conf.slurm_user}: {folder}`."
        yield problem(f"{foreign[0]} is not SlurmUser's, so the service may not write it.", fix)
    elif folder.stat().st_mode & 0o077:
        says = f"Others can look into {folder}, which holds users' scripts."
        yield problem(says, f"Run `chmod 700 {folder}`.")
    elif (free_mb := shutil.disk_usage(folder).free // MIB) < LEAST_FREE_MB:
        is_shared = slurms.exists() and slurms.stat().st_dev == folder.stat().st_dev
        says = f"{folder} has {free_mb} MB free{', on the disk of StateSaveLocation' * is_shared}."
        yield problem(says, move)
    else:
        yield ok(f"{folder} is local and private, with {free_mb / 1024:,.0f} GB free.")


def upkeep(probes: HostProbes) -> Iterator[Finding]:
    from slurm_plugins.upkeep import last_run

    if not (run := last_run(probes.host.state_dir)):
        yield note("The nightly upkeep has not run yet.", "Wait a night, or run `sfit upkeep`.")
    elif failed := [step for step in run.steps if step.failed]:
        says = f"The last upkeep could not {failed[0].name}: {failed[0].outcome}"
        yield problem(says, "Mend that, and run `sfit upkeep`.")
    elif (days := (time.time() - run.ended_at) / 86_400) > LATEST_UPKEEP_DAYS:
        says = f"The nightly upkeep last ran {days:.0f} days ago."
        yield problem(says, f"See `systemctl status {systemd.TIMER}`, or cron's log.")
    else:
        yield ok("The last nightly upkeep went well.")


def staging_epilog(probes: HostProbes) -> Iterator[Finding]:
    host = probes.host
    if wiring.names_ours(probes.running, "Epilog", host):
        yield ok("Nodes run our Epilog, so each new one needs `sfit install` before it joins.")
    elif host.staging.is_on:
        says = "Without our Epilog, a stopped job's staged files wait up to 10 minutes to be saved."
        yield note(says, f"Run `sfit install --epilog` here, and {RECONFIGURE}.")


def backups(probes: HostProbes) -> Iterator[Finding]:
    if names := [backup.name for backup in probes.host.conf.controllers[1:]]:
        says = f"While {some_of(names)} is in control, new jobs go in as written."
        yield note(says, "Run `sfit doctor` there too.")


def _reads(host: Host, path: Path) -> bool:
    return not rights.why_not_run("test", "-r", path, account=host.slurm_account)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
