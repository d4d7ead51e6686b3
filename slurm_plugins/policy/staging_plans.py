"""At submit: whether a job is watched for staging, and the memory that staging will take of it."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from slurm_plugins.config import Mode
from slurm_plugins.node_config import Rule, Staging
from slurm_plugins.policy.auto_staging import AutoStagingState
from slurm_plugins.policy.overrides import Override, Terms
from slurm_plugins.policy.script_text import OPT_OUT, commands_in
from slurm_plugins.policy.staging_request import NOTHING, StagingRequest
from slurm_plugins.policy.submission import Submission

# With no estimate of its peak, a job that gives --stage-room may give files this much of its RAM.
SHARE_LENT = 0.5
MOST_ARGUMENTS, LONGEST_ARGUMENT = 9, 200
# These may be setuid, and would gain no rights in a job that stages another user's directory.
SETUID = re.compile(r"\b(singularity|apptainer|fusermount3?|sshfs|sudo|newgrp)\b")


@dataclass(frozen=True)
class StagingPlanner:
    """Decides what the service adds to a job's own --stage options."""

    settings: Staging = field(default_factory=Staging)
    states: Mapping[tuple[str, str], AutoStagingState] = field(default_factory=dict)
    """By user and key."""

    def added_to(self, job: Submission, terms: Terms) -> StagingRequest:
        """Its directories are the admin's proposals. Only watched runs get any of them staged."""
        if (override := terms.staging) and override.staging == "forbid":
            return StagingRequest(forbidden=True) if job.staging else NOTHING
        if not self.settings.is_on or terms.mode is Mode.OFF or terms.exempt or job.script is None:
            return NOTHING
        if job.opted_out or job.heterogeneous or job.oversized or OPT_OUT.search(job.script):
            return NOTHING
        inputs, outputs, scratch = proposals = self._proposals(job, override)
        if not (self.settings.auto or any(proposals)):
            return NOTHING
        # A run with --stage options of its own does not show how the script runs without them.
        identity = (ascii((job.uid, job.script, proposals)) + job.staging).encode(errors="replace")
        key = hashlib.blake2b(identity, digest_size=8).hexdigest()
        state = self.states.get((job.user, key))
        if state in (AutoStagingState.NO_GAIN, AutoStagingState.STOPPED):
            return StagingRequest(about=key)
        words = job.arguments.split(" ", MOST_ARGUMENTS) if job.arguments else []
        may_stage = terms.mode is Mode.ENFORCE
        return StagingRequest(
            inputs=inputs,
            outputs=outputs,
            scratch=scratch,
            key=key,
            may_stage=may_stage,
            ready=may_stage and state in (AutoStagingState.PROMISING, AutoStagingState.CHOSEN),
            may_need_setuid=SETUID.search(job.script) is not None,
            workdir=job.workdir or "/",
            arguments=tuple(one[:LONGEST_ARGUMENT] or "-" for one in words[:MOST_ARGUMENTS]),
        )

    def with_ram(
        self, job: Submission, added: StagingRequest, asked_mb: float, safe_mb: int | None
    ) -> tuple[StagingRequest, int]:
        """The plan with its share of RAM, and the MB a node that staging adds to the job's size."""
        if not (job.staging or added.ready) or added.forbidden or not self.settings.roots:
            return added, 0
        own = StagingRequest.parse(job.staging)
        spare_mb = asked_mb - safe_mb if safe_mb else SHARE_LENT * asked_mb
        wanted_mb = (own.room or 0) * len(own.outputs + own.scratch)
        ram_mb = wanted_mb if wanted_mb <= spare_mb else 0
        return replace(added, ram=ram_mb), ram_mb

    def _proposals(self, job: Submission, override: Override | None) -> tuple[tuple[str, ...], ...]:
        rules: list[Rule | Override] = [rule for rule in self.settings.rules if _matches(rule, job)]
        rules += [override] if override else []
        commands = commands_in(job.script or "", job.arguments) if self.settings.data_sets else ""
        named = [path for path in self.settings.data_sets if _is_named(path, commands)]
        return (
            (*named, *(path for rule in rules for path in rule.stage_in)),
            tuple(path for rule in rules for path in rule.stage_out),
            tuple(path for rule in rules for path in rule.stage_scratch),
        )


def _matches(rule: Rule, job: Submission) -> bool:
    facts = job.user, job.account, job.name or "", job.workdir or ""
    return all(map(fnmatchcase, facts, (rule.user, rule.account, rule.name, rule.workdir)))


def _is_named(path: str, commands: str) -> bool:
    path = path.rstrip("/")
    whole = rf"(?<![\w./-]){re.escape(path)}(?![\w.-])"
    return path in commands and re.search(whole, commands) is not None
