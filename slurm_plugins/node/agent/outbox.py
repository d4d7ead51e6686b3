"""Sends this node's reports to the service. Each stays on disk until it has arrived."""

import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, count
from pathlib import Path
from typing import Any

from slurm_plugins import api
from slurm_plugins.chores import Chore
from slurm_plugins.node.agent import plugin_check
from slurm_plugins.node.spool import Spool, StagedAttempt

log = logging.getLogger(__name__)

# With nothing to report, the node still sends its status this often.
HEARTBEAT_S = 60
LOOK_EVERY_S, TIMEOUT_S = 2, 20
# The service reads about 48,000 bytes of a message.
REPORTS_A_CALL, REPORT_BYTES, UNSAVED_BYTES = 50, 20_000, 24_000
# The reports that are kept while the service is down. They take about 80 MB on disk.
MOST_KEPT = 20_000
# A restarting slurmd has no plugin for a moment, so a fault is reported only after this long.
TROUBLE_LASTS_S = 5


class Outbox:
    """The thread that sends the node's status and its queued reports to the service."""

    def __init__(
        self,
        spool: Spool,
        service: Callable[[], api.Endpoint],
        growth: Callable[[str], dict[str, Any]],
    ) -> None:
        """`growth` gives the state of a node's pool."""
        self._spool, self._service, self._growth = spool, service, growth
        self._chore = Chore(
            "reports are kept until the service answers", self._deliver, LOOK_EVERY_S, 0.2
        )
        spool.on_post = self._chore.wake
        self._thrashing: dict[int, dict[str, Any]] = {}
        self._sent_state: dict[str, Any] = {}
        self._sent_at = self._healthy_at = -float("inf")

    def start(self) -> None:
        self._chore.start()

    def report_thrashing(self, report: dict[str, Any]) -> None:
        self._thrashing[report["job_id"]] = report
        self._chore.wake()

    def _deliver(self) -> None:
        (self._spool.folder / "pulse").touch()
        names = sorted(os.listdir(self._spool.outbox))
        for name in names[:-MOST_KEPT]:
            (self._spool.outbox / name).unlink()
        paths = [self._spool.outbox / name for name in names[-MOST_KEPT:][:REPORTS_A_CALL]]
        del paths[max(_how_many_fit(REPORT_BYTES, (one.stat().st_size for one in paths)), 1) :]
        plugins, thrashing = self._plugins(), dict(self._thrashing)
        state: dict[str, Any] = {
            "plugins": plugins,
            "growth": {node: self._growth(node) for node in plugins},
        }
        unsaved = _each_user_in_turn(self._spool.unsaved())
        del unsaved[_how_many_fit(UNSAVED_BYTES, map(len, map(json.dumps, unsaved))) :]
        state["unsaved"] = {
            n: [u for u in unsaved if u["run"].split(".", 2)[2] == n] for n in plugins
        }
        waiting = self._spool.waiting_epilogs()
        is_due = time.monotonic() > self._sent_at + HEARTBEAT_S or state != self._sent_state
        if not (paths or thrashing or waiting or is_due):
            return
        message: dict[str, Any] = state | {
            "reports": [report for path in paths if (report := _read(path))],
            "strained": list(thrashing.values())[:REPORTS_A_CALL],
        }

        def once_heard() -> dict[str, Any]:
            """Reports may have come while a stalled service kept us waiting."""
            message["has_more"] = len(os.listdir(self._spool.outbox)) > len(paths)
            return {"node": message | {"sent": time.time()}}

        answer = api.ask(self._service(), once_heard, TIMEOUT_S)
        for key in filter(str.isalnum, answer.get("ready", ())):
            (self._spool.ready / key).touch()
        self._spool.put("epilog_s", f"{answer.get('epilog_s', 0)}\n")
        for run in waiting.intersection(answer.get("completing", ())):
            self._spool.release_epilog(StagedAttempt.of(run))
        self._sent_state = state
        self._sent_at = time.monotonic()
        for job_id in thrashing:
            del self._thrashing[job_id]
        for path in paths:
            path.unlink()
        if message.get("has_more"):
            self._chore.wake()

    def _plugins(self) -> dict[str, str]:
        troubles = plugin_check.troubles(self._spool.folder)
        if not any(troubles.values()):
            self._healthy_at = time.monotonic()
        is_fresh = time.monotonic() < self._healthy_at + TROUBLE_LASTS_S
        return dict.fromkeys(troubles, "") if is_fresh else troubles


def _read(path: Path) -> object:
    """None for a file that a power cut has left empty, or that no message could carry."""
    with suppress(ValueError, LookupError, TypeError), path.open("rb") as file:
        return json.loads(file.read(REPORT_BYTES))["report"]
    log.warning("a report is dropped, as it is damaged or too long: %s", path.name)
    return None


def _how_many_fit(most: int, sizes: Iterable[int]) -> int:
    return sum(total < most for total in accumulate(sizes))


def _each_user_in_turn(unsaved: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """So that one user's many attempts keep no other's out of a message."""
    turns: dict[object, Iterator[int]] = defaultdict(count)
    return sorted(unsaved, key=lambda one: next(turns[one.get("uid")]))
