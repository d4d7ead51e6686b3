"""A job that did not ask for a copy of its output, while others work in the shared one."""

import socket
import sys
from types import MethodType

import pytest

from tests.staging.conftest import AS_USER
from tests.staging.trees import put, texts

pytestmark = pytest.mark.slow

UNASKED = """
import sys
from pathlib import Path
from staging import launching
from staging import background
from staging.plan import Directory, Plan, Role
background.SHORTEST_LOOK_AGAIN_S, background.LOOK_AGAIN_FACTOR = 0.1, 1
out = Directory(Role.OUT, Path.cwd() / "out", is_asked=False)
plan = Plan((out,), (Path(sys.argv[1]),), always=True)
sys.exit(launching.run(plan, sys.argv[2:], lambda line: print(line, file=sys.stderr)).status)
"""
AWAIT = 'await() { until eval "$1"; do sleep 0.02; done; }'


@pytest.fixture
def site(site):
    def command(self, script, *options, prefix=AS_USER):
        return [
            *prefix,
            sys.executable,
            "-c",
            UNASKED,
            self.tier,
            "bash",
            "-ec",
            f"{AWAIT}\n{script}",
        ]

    site.command = MethodType(command, site)
    return site


def test_it_sees_what_they_add_change_and_delete(site):
    put(site.out, {"deck": "1\n", "old": "", "log": "a\n"})
    seen = "[ -e new/stop -a ! -e old ] && grep -q 2 deck && grep -q b log"
    job = site.start(f"cd out; exec 3<log; pause; await '{seen}'; cat deck - <&3; rm new/stop")
    job.until_paused()
    with socket.socket(socket.AF_UNIX) as cannot_be_copied, (site.out / "log").open("a") as log:
        cannot_be_copied.bind(str(site.out / "socket"))
        log.write("b\n")
    put(site.out, {"deck": "2\n", "new/stop": ""})
    (site.out / "old").unlink()
    assert job.finish().said == "2\na\nb\n"
    assert texts(site.out) == {"deck": "2\n", "log": "a\nb\n"}


def test_a_folder_that_they_move_in_appears_whole_and_outlasts_the_job(site):
    files = {f"{number}": "x" for number in range(300)}
    put(site.shared, {f"{folder}/{name}": text for folder in "ab" for name, text in files.items()})
    job = site.start("cd out; pause; await '[ -d a ]'; ls a | wc -l").until_paused()
    for folder in "ab":
        (site.shared / folder).rename(site.out / folder)
    assert job.finish().said == "300\n"
    assert texts(site.out / "a") == texts(site.out / "b") == files


def test_an_update_of_theirs_is_not_lost_in_silence(site):
    put(site.out, {"count": "0\n"})
    job = site.start("cd out; n=$(<count); pause; await 'grep -q 1 count'; echo $((n + 5)) >count")
    job.until_paused()
    put(site.out, {"count": "1\n"})
    assert "the job and someone else both changed count" in job.finish(74).complaints


def test_after_their_change_it_still_takes_its_locks_on_the_shared_side(site):
    put(site.out, {"lock": ""})
    job = site.start("pause; await '[ -e out/note ]'; flock out/lock stat -fc %T out")
    job.until_paused()
    put(site.out, {"note": ""})
    assert job.finish().said != "tmpfs\n"
