"""What a script's own text says against cutting it. A false alarm only costs a saving."""

import re
from functools import lru_cache

from slurm_plugins.controller.reasons import Reason

OPT_OUT = re.compile(r"^[ \t]*#[ \t]*SFIT[ \t=]+off\b", re.IGNORECASE | re.MULTILINE)
TRUNCATES = re.compile(r"^#SBATCH\b.*--open-mode[= \t]+[\"']?t", re.MULTILINE)
COMMENT_LINE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
SBATCH = re.compile(r"(?<![\w.-])sbatch(?![\w.-])")
SRUN = re.compile(r"(?<![\w.-])srun(?![\w.-])")
# Anywhere in the script, since options are often gathered in a variable first.
STEP_MEMORY = re.compile(r"--mem(-per-[cg]pu)?(?![\w-])|\bSLURM_MEM_PER_(NODE|CPU|GPU)=")


@lru_cache(maxsize=256)
def reason_in_script(script: str, arguments: str = "") -> Reason | None:
    if OPT_OUT.search(script):
        return Reason.OPTED_OUT
    if TRUNCATES.search(script):
        return Reason.TRUNCATES_OUTPUT
    commands = commands_in(script, arguments)
    if SBATCH.search(commands):
        return Reason.SUBMITS_JOBS
    if SRUN.search(commands) and STEP_MEMORY.search(commands):
        return Reason.STEP_MEMORY
    return None


def commands_in(script: str, arguments: str) -> str:
    return f"{COMMENT_LINE.sub('', script)}\n{arguments}"
