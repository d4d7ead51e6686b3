"""At submit: the directories that the admin's rules add, and the memory that staging will take."""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from slurm_plugins.config import Mode
from slurm_plugins.controller.overrides import Override, Terms
from slurm_plugins.controller.script_rules import OPT_OUT, SBATCH, commands_in
from slurm_plugins.controller.submission import Submission
from slurm_plugins.node.settings import Rule, Staging
from slurm_plugins.node.wishes import NOTHING, Wishes

# The supervisor, its buffers and its list of files. Each task of a step also starts two helpers.
SUPERVISOR_MB, HELPERS_MB = 128, 40
# Inputs may have grown since they were last staged.
GROWTH = 1.2
# With no estimate of its peak, a job that asks for staging may lend it this much of its memory.
SHARE_LENT = 0.5


@dataclass(frozen=True)
class Planner:
    settings: Staging = field(default_factory=Staging)
    ram_wanted_mb: Mapping[tuple[int, str], float] = field(default_factory=dict)
    """By user and key, from the nodes' reports."""

    def added_to(self, job: Submission, terms: Terms) -> Wishes:
        if (override := terms.staging) and override.staging == "forbid":
            return Wishes(forbidden=True) if job.staging else NOTHING
        if terms.mode is not Mode.ENFORCE or terms.exempt:
            return NOTHING
        if job.script is None or job.opted_out or job.heterogeneous or job.oversized:
            return NOTHING
        rules: list[Rule | Override] = [rule for rule in self.settings.rules if _matches(rule, job)]
        rules += [override] if override else []
        if not (rules or self.settings.data_sets) or OPT_OUT.search(job.script):
            return NOTHING
        commands = commands_in(job.script, job.arguments)
        named = [path for path in self.settings.data_sets if _is_named(path, commands)]
        # The jobs that it submits would start before its files were saved.
        writers = [] if job.least_nodes > 1 or SBATCH.search(commands) else rules
        added = Wishes(
            inputs=(*named, *(path for rule in rules for path in rule.stage_in)),
            outputs=tuple(path for rule in writers for path in rule.stage_out),
            scratch=tuple(path for rule in writers for path in rule.stage_scratch),
            prefetch=True,
        )
        return NOTHING if added.is_empty else added

    def with_ram(
        self, job: Submission, added: Wishes, asked_mb: float, safe_mb: int | None
    ) -> tuple[Wishes, int]:
        """The plan with its share of RAM, and the MB a node that staging adds to the job's size."""
        if (not job.staging and added is NOTHING) or added.forbidden or not self.settings.roots:
            return added, 0
        own = Wishes.parse(job.staging)
        overhead_mb = max(SUPERVISOR_MB, HELPERS_MB * math.ceil(job.cpus / job.least_nodes))
        lent_mb = 0 if own.is_empty else SHARE_LENT * asked_mb
        spare_mb = max(asked_mb - safe_mb - overhead_mb if safe_mb else lent_mb, 0)
        key = _key(own, added, job.workdir or "/")
        if not (own.inputs or added.inputs or own.room is not None):
            ram_mb = 0.0
        elif (wanted_mb := self.ram_wanted_mb.get((job.uid, key))) is None:
            ram_mb = spare_mb
        else:
            ram_mb = min(GROWTH * wanted_mb, spare_mb) if wanted_mb <= spare_mb else 0
        return replace(added, ram=math.ceil(ram_mb), key=key), overhead_mb + math.ceil(ram_mb)


def _matches(rule: Rule, job: Submission) -> bool:
    facts = job.user, job.account, job.name or "", job.workdir or ""
    return all(map(fnmatchcase, facts, (rule.user, rule.account, rule.name, rule.workdir)))


def _is_named(path: str, commands: str) -> bool:
    path = path.rstrip("/")
    whole = rf"(?<![\w./-]){re.escape(path)}(?![\w.-])"
    return path in commands and re.search(whole, commands) is not None


def _key(own: Wishes, added: Wishes, workdir: str) -> str:
    inputs = sorted(os.path.join(workdir, path) for path in own.inputs + added.inputs)
    written = own.room and own.room * len(own.outputs + own.scratch)
    return hashlib.blake2b(ascii((inputs, written)).encode(), digest_size=8).hexdigest()
