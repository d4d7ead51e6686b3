"""Answers each question of the API, and decides who may ask it."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from slurm_plugins.api import Message
from slurm_plugins.config import Mode
from slurm_plugins.controller import explanation, node_status
from slurm_plugins.controller.admin_requests import carry_out, unknown_names
from slurm_plugins.controller.completing import Completing
from slurm_plugins.controller.context_updater import ContextUpdater
from slurm_plugins.controller.dependents import Dependent, Dependents
from slurm_plugins.controller.early_warnings import EarlyWarnings
from slurm_plugins.controller.learner import Learner
from slurm_plugins.controller.rerun_chores import Rerunner
from slurm_plugins.controller.status import Status
from slurm_plugins.controller.submit_handler import SubmitHandler
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.auto_staging import StartingJob, directories_for
from slurm_plugins.report.figures import Budgets
from slurm_plugins.report.remote import ReportRunner
from slurm_plugins.slurm.site import user_name

# Slurm drains a node whose epilog times out, and the site's own epilog needs time too.
EPILOG_SHARE = 0.25


@dataclass(kw_only=True)
class Questions:
    """Hands each question to the part of the service that knows the answer."""

    admin_uids: frozenset[int]
    updater: ContextUpdater
    handler: SubmitHandler
    learner: Learner
    status: Status
    reporter: ReportRunner
    rerunner: Rerunner
    warnings: EarlyWarnings
    completing: Completing
    dependents: Dependents

    def answer(self, uid: int, question: Message) -> Message:
        is_admin = uid in self.admin_uids
        match question:
            case {"explain": job_id}:
                with suppress(SfitError):  # it may have been submitted a moment ago
                    self.handler.writer.flush()
                return explanation.explain(
                    str(job_id), uid, is_admin, self.learner, self.updater.overrides, self._is_auto
                )
            case {"predict": ticket}:
                made = self.handler.collect_prediction(uid, str(ticket))
                if not made:
                    return {"decision": None}
                facts = explanation.describe(made, self.updater.overrides, is_admin)
                return {"decision": facts | explanation.watching(made, self.learner, self._is_auto)}
            case {"report": fields}:
                return self.reporter.answer(uid, is_admin, fields, self._budgets)
            case {"jobs": fields}:
                return self.reporter.answer_for_jobs(uid, is_admin, fields)
            case {"status": _}:
                return self.status.of(None if is_admin else user_name(uid))
            case {"staged": report}:
                self.learner.staged.add(uid, report, int(time.time()))
                return {}
            case {"node": _} | {"order": _} | {"directories": _} if not is_admin:
                raise SfitError(f"only root and {self.updater.config.slurm_user} may do that")
            case {"saved": str(run)} if is_admin:
                self.completing.note_saved(run)
                self.learner.staged.unsaved.note_saved(run)
                return {}
            case {"node": sent}:
                return self._take_from_agent(sent)
            case {"directories": fields}:
                return {"directories": self._directories(StartingJob.model_validate(fields))}
            case {"awaited": dict(fields)}:
                with suppress(ValidationError):
                    job = Dependent.model_validate(fields | ({} if is_admin else {"uid": uid}))
                    awaited = self.dependents.awaited_by(
                        job, node_status.live(self.learner.measured.nodes)
                    )
                    return {"awaited": awaited, "limit_s": self._completing_s}
            case {"unknown": dict(names)} if is_admin:
                return {"unknown": unknown_names(self.handler.context.site, names)}
            case {"order": order}:
                answer = carry_out(order, uid, self.updater.overrides, self.updater.config.mode)
                self.updater.reload_overrides()
                return answer
        raise SfitError("this release of sfit serve does not know that question")

    @property
    def _budgets(self) -> Budgets:
        return Budgets(self.updater.config.oom_budget, self.updater.config.delay_budget)

    @property
    def _completing_s(self) -> int:
        """The longest that a job is kept COMPLETING for its files."""
        return int(EPILOG_SHARE * self.handler.context.site.epilog_timeout_s)

    @property
    def _is_auto(self) -> bool:
        return self.updater.config.staging.auto

    def _directories(self, job: StartingJob) -> list[dict[str, Any]]:
        verdict = self.learner.staged.watched.verdict(user_name(job.uid), job.key)
        is_off = self.handler.context.overrides.mode is Mode.OFF
        return [] if is_off else directories_for(job, verdict, self.updater.config.staging)

    def _take_from_agent(self, message: object) -> Message:
        measured = self.learner.measured
        before = measured.nodes
        sent = measured.take(message, time.time())
        for report in sent.strained:
            self.rerunner.note_strain(report)
        for growth in sent.growth_reports:
            self.warnings.take(growth)
        if any(node_status.has_changed(before.get(n), measured.nodes[n]) for n in sent.plugins):
            self.updater.update_site(None)
            self.updater.site_reader.wake()  # it may be back in use
        self.learner.staged.unsaved.take(sent.unsaved)
        return {
            "completing": self.completing.take(sent.unsaved, self._completing_s),
            "epilog_s": min(self._completing_s, 60 * self.updater.config.staging.flush_minutes),
            "ready": self.learner.staged.watched.take(sent.reports, int(time.time())),
        }
