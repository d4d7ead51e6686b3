"""Reports for users who may not read the store: both the client's side and the service's.

The service makes each report in a child process at low priority. slurmctld waits for the service,
so a report must not take its interpreter, its memory or its CPU.
"""

import base64
import json
import os
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

from pydantic import TypeAdapter

from slurm_plugins import api
from slurm_plugins.errors import SfitError
from slurm_plugins.report.figures import Budgets, SavingsReport
from slurm_plugins.report.query import JobsQuestion, Question
from slurm_plugins.slurm.site import user_name
from slurm_plugins.store.job_rows import page_of_runs

# Half of the API's workers, so that nodes and `sfit explain` are always answered.
MOST_AT_ONCE = 2
WORK_TIMEOUT_S = 120
WAIT_FOR_TURN_S, ASK_EVERY_S = 60, 0.5
# MUNGE's own encoding adds a third.
MOST_PACKED_BYTES = api.MAX_ANSWER_BYTES * 2 // 3
RUNS_A_PAGE = 15_000


def ask(service: api.Endpoint, question: Question) -> SavingsReport:
    return unpack(_ask(service, "report", question))


def ask_for_jobs(service: api.Endpoint, question: JobsQuestion) -> api.Message:
    page: api.Message = json.loads(_inflated(_ask(service, "jobs", question)))
    return page


def _ask(service: api.Endpoint, kind: str, question: Question) -> str:
    deadline = time.monotonic() + WAIT_FOR_TURN_S
    while time.monotonic() < deadline:
        answer = api.ask(service, {kind: question.model_dump()}, WORK_TIMEOUT_S + 10)
        if "report" in answer:
            return str(answer["report"])
        time.sleep(ASK_EVERY_S)
    raise SfitError("sfit serve is busy with other reports; try again in a minute")


class ReportRunner:
    """Answers requests for reports in the service: two at a time, and one for each user."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._lock = threading.Lock()
        self._uids_in_progress: set[int] = set()

    def answer(self, uid: int, is_admin: bool, fields: object, budgets: Budgets) -> api.Message:
        return self._answer(uid, is_admin, Question.checked(fields), *map(str, budgets))

    def answer_for_jobs(self, uid: int, is_admin: bool, fields: object) -> api.Message:
        return self._answer(uid, is_admin, JobsQuestion.checked(fields))

    def _answer(self, uid: int, is_admin: bool, question: Question, *budgets: str) -> api.Message:
        if not is_admin:
            if question.user not in (None, user := user_name(uid)):
                raise SfitError("you may see your own jobs only; leave --user out")
            question = question.model_copy(update={"user": user})
        with self._lock:
            if uid in self._uids_in_progress or len(self._uids_in_progress) >= MOST_AT_ONCE:
                return {"busy": True}
            self._uids_in_progress.add(uid)
        try:
            return {"report": self._make(question, *budgets)}
        finally:
            self._uids_in_progress.remove(uid)

    def _make(self, question: Question, *budgets: str) -> str:
        argv = [sys.executable, "-P", "-m", __package__, str(self._state_dir), *budgets]
        try:
            done = subprocess.run(
                argv,
                input=question.model_dump_json().encode(),
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                capture_output=True,
                timeout=WORK_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise SfitError(
                f"the report took over {WORK_TIMEOUT_S} s; shorten the period"
            ) from None
        except OSError as error:
            raise SfitError(f"sfit serve could not start the report: {error.strerror}") from None
        if done.returncode:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise SfitError(f"the report failed: {last_line or f'status {done.returncode}'}")
        return done.stdout.decode()


def page_of_jobs(state_dir: Path, question: JobsQuestion) -> api.Message:
    rows = page_of_runs(state_dir, question.model_dump(), RUNS_A_PAGE)
    return {"user": question.user, "rows": rows, "has_more": len(rows) == RUNS_A_PAGE}


def pack_jobs(page: api.Message) -> str:
    """If the page is too large for an answer, its later rows are left for the next."""
    while len(packed := _deflated(json.dumps(page).encode())) > MOST_PACKED_BYTES:
        kept = int(0.9 * len(page["rows"]) * MOST_PACKED_BYTES / len(packed))
        page = page | {"rows": page["rows"][:kept], "has_more": bool(kept)}
    return packed


def pack(report: SavingsReport) -> str:
    """If the report is too large for an answer, the names that saved least are summed as one."""
    adapter, shown = TypeAdapter(SavingsReport), report
    most = max(map(len, report.groups.values()))
    while True:
        packed = _deflated(adapter.dump_json(shown, exclude_defaults=True))
        if len(packed) <= MOST_PACKED_BYTES or not most:
            return packed
        most = int(0.9 * most * MOST_PACKED_BYTES / len(packed))
        shown = report.shortened(most)


def unpack(packed: str) -> SavingsReport:
    return TypeAdapter(SavingsReport).validate_json(_inflated(packed))


def _deflated(text: bytes) -> str:
    return base64.b64encode(zlib.compress(text)).decode()


def _inflated(packed: str) -> bytes:
    return zlib.decompress(base64.b64decode(packed))
