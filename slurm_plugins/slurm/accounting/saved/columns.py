"""sacct's columns: their names, what their cells look like, and which ones we need."""

import re
from collections.abc import Collection

from slurm_plugins.slurm.accounting.attempt import STATES
from slurm_plugins.slurm.accounting.live import COLUMNS

DUMP_COMMAND = f"SLURM_TIME_FORMAT=%s sacct -aDP -S now-30days -o {','.join(COLUMNS)} > jobs.txt"

JOB_ID = re.compile(r"\d++(?:_\d++|_\[[^|]*+|\+\d++)?+(?:\.(?:\d++|[A-Za-z]++)(?:\+\d++)?+)?+")
_WORD = r"[^\s|]*"
_NUMBER = r"(\d[\d.,-]*[KMGTP]?[nc?]?)?"
_TIME = r"Unknown|None|(?:[^\W\d]|[ ,@])*+\d[\w :./,+-]*"
_DURATION = r"([\d:.-]*|UNLIMITED|Partition_Limit|INVALID)"
_TRES = r"([\w/:.-]+=[^\s,=|]+(,[\w/:.-]+=[^\s,=|]+)*)?"
_TEXT = r".*"
_SHAPES = {
    JOB_ID.pattern: "JobID JobIDRaw",
    _WORD: "User UID Account Partition Cluster",
    _NUMBER: "ReqCPUS AllocCPUS NCPUS NNodes AllocNodes ReqNodes NTasks ReqMem MaxRSS ElapsedRaw",
    _TIME: "Submit Start End",
    _DURATION: "Elapsed Suspended Timelimit TimelimitRaw TotalCPU",
    _TRES: "ReqTRES AllocTRES TRESUsageInMax TRESUsageInTot",
    _TEXT: "JobName Comment",
    r"(?!.*sfit1:).*|.*sfit1:[\w=,]+": "AdminComment",  # our token comes last
    rf"({'|'.join(STATES)})( by \d+)?": "State",
    r"(\d+:\d+)?": "ExitCode DerivedExitCode",
    r"(None assigned|[\w.,\[\]-]*)": "NodeList",
    r"(/.*)?": "WorkDir",
    r"(\S*(sbatch|srun|salloc|scrontab)\b.*)?": "SubmitLine",
}
# The columns that we read, with a pattern for each one's cells. The patterns are used only to find
# where cells end in an ambiguous row.
SHAPES = {
    name: re.compile(shape, re.IGNORECASE | re.DOTALL)
    for shape, names in _SHAPES.items()
    for name in names.split()
}
# These hold what people typed, which sacct prints as it is: delimiters, newlines and all.
FREE_TEXT = frozenset({
    "JobName", "WorkDir", "SubmitLine", "AdminComment", "Comment", "SystemComment", "Constraints",
    "Container", "Extra", "StdIn", "StdOut", "StdErr",
})  # fmt: skip
# In a step's row, these are empty or of no use.
ONLY_FOR_JOBS = frozenset({
    "JobIDRaw", "User", "UID", "Account", "Partition", "Cluster", "Submit", "ReqCPUS", "ReqNodes",
    "ReqMem", "ReqTRES", "Timelimit", "TimelimitRaw", "TotalCPU", "DerivedExitCode", "JobName",
    "AdminComment", "Comment", "WorkDir", "SubmitLine",
})  # fmt: skip
_SPELLINGS = {name.lower(): name for name in (*SHAPES, *FREE_TEXT)}

# What we need, and the columns that can stand in for it.
_SOURCES = {
    "State": ["State"],
    "Submit": ["Submit"],
    "Start": ["Start"],
    "End": ["End"],
    "ReqMem": ["ReqMem", "AllocTRES", "ReqTRES"],
    "MaxRSS": ["MaxRSS", "TRESUsageInMax"],
    "User": ["User", "UID"],
    "JobName": ["JobName"],
    "NNodes": ["NNodes", "AllocNodes", "ReqNodes", "AllocTRES", "ReqTRES", "NodeList"],
    "NTasks": ["NTasks"],
}


def column_name(written: str) -> str:
    """Our spelling of `jobid`, `Job ID` or `JobID%20`. One that we do not read stays as it is."""
    letters = re.sub(r"%-?\d+$|[\W_]", "", written.strip()).lower()
    return _SPELLINGS.get(letters, letters)


def column_names(written: list[str]) -> list[str]:
    names = [column_name(name) for name in written]
    return names if "JobID" in names else [name.replace("JobIDRaw", "JobID") for name in names]


def missing_from(names: Collection[str]) -> list[str]:
    missing = [need for need, sources in _SOURCES.items() if not any(s in names for s in sources)]
    if ("Elapsed" in names or "ElapsedRaw" in names) and ("Start" in names or "End" in names):
        return [need for need in missing if need not in ("Start", "End")]
    return missing
