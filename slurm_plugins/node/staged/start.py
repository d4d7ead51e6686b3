"""`sfit-node mounter`: decides whether a task is staged, and starts the processes that do it.

mounter    root, outside the job    mounts, and extends the time limit (mounter.py)
worker     the user, outside it     does all copying (worker.py)
listener   root, outside it         holds calls such as mkdir, and lets steps in (joining.py)
parent     the user, in the job     the script's parent, in C (shims/script_parent.c)
step       the user, outside it     copies on the job's other nodes (other_steps.py, salvage.py)
"""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from slurm_plugins import api, node_config
from slurm_plugins.errors import SfitError
from slurm_plugins.node.spool import Spool
from slurm_plugins.node.staged import joining, other_steps, salvage, task_link, worker
from slurm_plugins.node.staged.dependencies import Dependencies, Dependent
from slurm_plugins.node.staged.job_start import JobStart
from slurm_plugins.node.staged.mounter import Guard
from slurm_plugins.node.users import become
from slurm_plugins.node_config import NodeConfig
from slurm_plugins.policy.staging_request import StagingRequest
from staging import linux, view
from staging.calls import seccomp
from staging.descriptors import close_all_but
from staging.errors import cause
from staging.plan import Directory, Role

LINK, HOME = 3, linux.Place(4, 5)
# Answers to the SPANK plugin. It must act on READY_WITHOUT_SETUID before any user code runs.
READY, READY_WITHOUT_SETUID, REFUSED = b"R", b"N", b"E"
# Refused, and the job has staged nothing on this node, so a task misses nothing by going on.
NOT_HERE = b"U"
FORBIDDEN = "an override of the admin's forbids it"
ASK_TIMEOUT_S = 2


def run(
    step: str, node: str, job_id: str, uid: str, gid: str, groups: str, workdir: str,
    asked: str, added: str, *variables: str,
) -> int:  # fmt: skip
    link = socket.socket(fileno=LINK)
    for descriptor in (LINK, *HOME):
        os.set_inheritable(descriptor, False)
    ids, requests = map(int, (job_id, uid, gid)), map(StagingRequest.parse, (asked, added))
    environment = dict(one.split("=", 1) for one in variables)
    job = JobStart(node, *ids, [*map(int, groups.split())], workdir, *requests, environment)  # type: ignore[call-arg, arg-type]
    try:
        config = node_config.load(None)
        guard = Guard(job, config.staging, HOME)
        if step == "script":
            return _serve_batch(link, job, config, guard)
        if step == "finish":
            return _serve_step(link, job, guard, lambda _: salvage.finish(job), READY)
        if step != "task":
            raise SfitError("sfit-node does not match the SPANK plugin; run sfit install here")
        if why := guard.reason_not_to_stage():
            link.send(NOT_HERE + why.encode())
            return 0
        with guard.as_user():
            directories = job.asked.directories(workdir)
        guard.decide_on_setuid(directories)
    except (SfitError, OSError) as error:
        link.send(REFUSED + os.fsencode(cause(error)))
        return 0
    ready = READY if guard.allows_setuid else READY_WITHOUT_SETUID
    return _serve_step(link, job, guard, partial(other_steps.enter, job), ready)


def _serve_step(
    link: socket.socket,
    job: JobStart,
    guard: Guard,
    command: Callable[[socket.socket], int],
    ready: bytes,
) -> int:
    to_step, to_mounter = socket.socketpair(type=socket.SOCK_SEQPACKET)
    guard.is_step = True

    def work() -> None:
        become(job.uid, job.gid)
        linux.set_command_line("sfit-node step")
        task_link.run_for(link, partial(command, to_mounter))

    _fork(work, [link.fileno(), to_mounter.fileno()])
    link.send(ready)
    link.close()
    to_mounter.close()
    view.serve(to_step, {"begin": guard.begin, "mount": guard.mount})
    return 0


def _serve_batch(link: socket.socket, job: JobStart, config: NodeConfig, guard: Guard) -> int:
    service, spool = api.Endpoint(**config.api), Spool(config.staging.spool_dir)
    why = FORBIDDEN if job.added.forbidden else guard.reason_not_to_stage()
    directories = [] if why else _directories(job, guard, service, spool)
    dependencies = Dependencies(config, Dependent.of(job))
    if not directories and not dependencies.are_unsaved_after_a_moment():
        link.send(NOT_HERE + (why or "").encode())
        return 0
    guard.decide_on_setuid(directories)
    flags = seccomp.flags_for(directories)
    to_worker, to_mounter = socket.socketpair(type=socket.SOCK_SEQPACKET)
    to_stage, to_listener = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with joining.join_socket(spool, job) as listening:
        _fork(
            lambda: joining.listen(
                listening, to_stage, job, guard.view, flags, guard.allows_setuid, directories
            ),
            [listening.fileno(), to_stage.fileno(), *guard.view],
        )
        _fork(
            lambda: worker.run(link, to_mounter, to_listener, job, directories, bool(flags), why),
            [link.fileno(), to_mounter.fileno(), to_listener.fileno()],
        )
        link.send(READY)
        for theirs in (link, listening, to_stage, to_mounter, to_listener):
            theirs.close()
        services: dict[str, Callable[..., object]] = {
            "begin": guard.begin,
            "mount": guard.mount,
            "unmount": guard.unmount,
            "renamed": guard.note_rename,
            "reserve": guard.reserve,
            "release": guard.release,
            "extend": guard.extend,
            "repay": guard.repay,
            "saved": guard.note_saved,
            "must wait": dependencies.are_unsaved,
            "surely needed": dependencies.are_surely_needed,
        }
        view.serve(to_worker, services)
    if guard.saved:  # the agent tells the service too, but it may be down
        with suppress(SfitError):
            api.ask(service, {"saved": guard.saved.run}, ASK_TIMEOUT_S)
    return 0


def _directories(
    job: JobStart, guard: Guard, service: api.Endpoint, spool: Spool
) -> list[Directory]:
    """The directories that the user asked for, then those from the service that overlap none."""
    with guard.as_user():
        own = job.asked.directories(job.workdir, job.ids.expand)
    key, found = job.added.key, []
    if not (key.isalnum() and job.added.may_stage) or not (
        job.added.ready or (spool.ready / key).exists()
    ):
        return own
    facts = {"ids": job.ids, "workdir": job.workdir, "arguments": job.added.arguments}
    with suppress(SfitError):
        question = {"uid": job.uid, "key": key, "nodes": job.nodes, **facts}
        found = api.ask(service, {"directories": question}, ASK_TIMEOUT_S)["directories"]
        if not found:
            (spool.ready / key).unlink(missing_ok=True)
    with guard.as_user():
        for one in found:
            role, path = Role(one["role"]), Path(os.path.realpath(one["path"]))
            is_clear = not any(path.is_relative_to(d.path) or path in d.path.parents for d in own)
            if is_clear and (role is not Role.IN or path.is_dir()):
                more = {name: one[name] for name in ("saves_early", "copy_patience_s")}
                own.append(Directory(role, path, is_asked=False, **more))
    return own


def _fork(work: Callable[[], None], kept: list[int]) -> None:
    if not os.fork():
        try:
            close_all_but(kept)
            work()
        finally:
            os._exit(0)
