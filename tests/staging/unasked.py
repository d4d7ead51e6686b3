"""A site whose `in` and `out` are staged although the job did not ask."""

import sys
from types import MethodType

from tests.staging.conftest import AS_USER

UNASKED = """
import sys
from pathlib import Path
from staging import launching, saving
from staging import background, tiers
from staging.calls import seccomp, unstaged_inputs
from staging.plan import Directory, Plan, Role
background.LOOK_AGAIN_FACTOR, unstaged_inputs.LOOK_EVERY_S = 1, 0
background.repeat = lambda work, _, stopping, whole=background.repeat: whole(work, 0.1, stopping)
tiers.LOGIND_SEATS = "seats"
def save_early(*arguments, whole=saving.save_early):
    is_saved = whole(*arguments)
    if arguments[-1] is bool and Path("saving").is_fifo():  # the job decides when this save ends
        Path("saving").read_text()
        Path("saving").unlink()
    return is_saved
def receive(calls, whole=seccomp.receive, note=Path("received").absolute()):
    notice = whole(calls)
    if note.exists():
        note.write_text("a call")
    return notice
saving.save_early, seccomp.receive = save_early, receive
roles = [role for role in (Role.OUT, Role.IN) if Path(role.name.lower()).exists()]
roles = roles or [Role.OUT]
unasked = tuple(Directory(one, Path.cwd() / one.name.lower(), is_asked=False) for one in roles)
plan = Plan(unasked, (Path(sys.argv[1]),), always=True)
sys.exit(launching.run(plan, sys.argv[2:], lambda line: print(line, file=sys.stderr)).status)
"""
AWAIT = 'await() { until eval "$1"; do sleep 0.02; done; }'


def unasked(site, prelude=""):
    def command(self, script, *options, prefix=AS_USER):
        return [
            *prefix,
            sys.executable,
            "-c",
            prelude + UNASKED,
            self.tier,
            "bash",
            "-ec",
            f"{AWAIT}\n{script}",
        ]

    site.command = MethodType(command, site)
    return site
