"""A state directory, filled through the service's own stores."""

from dataclasses import replace
from datetime import datetime
from itertools import count

from predictor import History, Job
from slurm_plugins.config import Mode
from slurm_plugins.policy.decision import Decision
from slurm_plugins.report.figures import Budgets
from slurm_plugins.report.query import LAST_SECOND, Question
from slurm_plugins.report.totals import report_on
from slurm_plugins.store.decisions import DecisionStore
from slurm_plugins.store.staging_reports import StagingReports

GB, HOUR = 1024, 3600
NOON = int(datetime(2026, 3, 10, 12).timestamp())
BUDGETS = Budgets(oom=0.005, delay=0.01)
PLAIN = Job(user="root", account="lab", partition="main", cpus=4, nodes=1, state="COMPLETED")


class Site:
    def __init__(self, folder):
        self.folder = folder
        self.history = History(folder)
        self.decisions = DecisionStore(folder, create=True)
        self.staged = StagingReports(folder, create=True)
        self._ids = count(1)

    def run(
        self,
        hours=1,
        end=NOON,
        mode=Mode.ENFORCE,
        safe_mb=None,
        reason=None,
        grows=False,
        nodes_can_grow=False,
        **facts,
    ):
        """A job that asked for 8 GB and used 1, unless told otherwise. No mode is no decision."""
        number, start = next(self._ids), end - int(hours * HOUR)
        usual = {"job_id": str(number), "req_mem_mb": 8 * GB, "peak_mem_mb": GB}
        usual |= {"submit": start, "start": start, "end": end, "decision_id": mode and f"d{number}"}
        job = replace(PLAIN, **usual | facts)
        if mode:
            sizes = {
                "asked_mb": job.req_mem_mb,
                "safe_mb": safe_mb,
                "reason": reason,
                "grows": grows,
                "nodes_can_grow": nodes_can_grow,
            }
            decision = Decision(id=job.decision_id, uid=0, mode=mode, job=job, why="", **sizes)
            self.decisions.record(decision)
        self.history.add([job])
        return job

    def rerun(self, job, hours=2, **facts):
        """The next attempt, as its user asked."""
        start = job.end + 5
        times = {"submit": start, "start": start, "end": start + hours * HOUR}
        well = {"state": "COMPLETED", "out_of_memory": False, "out_of_vram": False, "slowed": False}
        uncut = {"given_mem_mb": None, "given_vram_mb": None, "peak_mem_mb": 4 * GB}
        self.history.add([replace(job, **times | well | uncut | facts)])

    def stage(self, job, *directories, by="job", node="n1", uid=0):
        report = {"job_id": job.job_id, "attempt": 0, "node": node, "by": by}
        self.staged.add(uid, report | {"directories": directories}, job.end)

    def report(self, **question):
        everything = {"since": 0, "until": LAST_SECOND}
        return report_on(self.folder, Question(**everything | question), BUDGETS)
