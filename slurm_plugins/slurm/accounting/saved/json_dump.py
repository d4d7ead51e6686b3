"""Rows from `sacct --json`, whose schema differs in each release from 22.05 to 26.05."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from slurm_plugins.slurm.accounting.cells import Row
from slurm_plugins.slurm.accounting.saved.remarks import BadRow, Located, Remarks
from slurm_plugins.slurm.accounting.saved.size_limits import MOST_JSON_VALUES, json_values
from slurm_plugins.slurm.accounting.saved.text import Unreadable

SACCT_FAILED = "sacct met an error, so jobs may be missing"
MOST_ERRORS = 100_000
# Python's decoder stops at its recursion limit.
TOO_DEEP = "one job's JSON is nested over 900 levels deep"
TOO_MANY_VALUES = f"one job's JSON has over {MOST_JSON_VALUES:,} values"
# Slurm's "no value". The next number is "infinite". Some releases print them as numbers.
NO_VAL = 0xFFFFFFFE
_NO_VALUES = (None, NO_VAL, NO_VAL + 1, "Infinity", math.inf)  # the last two under +complex
# sacct's table prints these in place of the state that they go with.
_FLAGS_SHOWN = ("REQUEUED", "RESIZING", "REVOKED")
# A shell's prompt or sacct's warnings may come first.
_DUMP = re.compile(r'\s*+(?:[^|;\t\n]*+\n){0,20}?\s*+\{\s*"(meta|jobs|errors|warnings)"\s*:')
# jq may have left only the list of jobs, or the jobs one after another.
_BARE_JOBS = re.compile(r'\s*+(\[\s*+)?(?=\{\s*"account")')
_LIST = re.compile(r'"(jobs|errors)"\s*:\s*\[')
_NEXT_ITEM = re.compile(r"[^\s,]")
# A fault this near the end of what has been read may be only a value that is not all there yet.
_LONGEST_LITERAL_CHARS = 32
# So much of the text between two jobs or lists is held while the next one is looked for.
_LONGEST_GAP_CHARS = 2**16
_MISSHAPEN = (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError)
_DECODER = json.JSONDecoder(strict=False)


def is_json_dump(head: str) -> bool:
    return bool(_DUMP.match(head) or (_BARE_JOBS.match(head) and '"submission"' in head))


def json_rows(text: Iterator[str], remarks: Remarks) -> Iterator[Located]:
    for line, job in _JobStream(text, remarks):
        try:
            row = _job_row(job)
        except _MISSHAPEN:
            yield line, BadRow("not a job as sacct --json writes one")
            continue
        if "submit_line" not in job:
            remarks.note("this release's JSON has no submit lines; sacct -P prints them")
        yield line, row
        try:
            for step in job.get("steps") or ():
                yield line, _step_row(row["JobID"], step)
        except _MISSHAPEN:
            yield line, BadRow("not a step as sacct --json writes one", f"{row['JobID']}.")


class _JobStream:
    """The items of each `jobs` list with their lines, holding about one in memory at a time."""

    def __init__(self, text: Iterator[str], remarks: Remarks) -> None:
        self._text = text
        self._remarks = remarks
        self._buffer = next(text)
        self._at = 0
        self._line = 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if bare := _BARE_JOBS.match(self._buffer):
            yield from self._items(bare.end(), is_list=bool(bare[1]))
        errors = 0
        while opening := self._find(_LIST):
            for line, item in self._items(opening.end(), is_list=True):
                if opening[1] == "jobs":
                    yield line, item
                elif (errors := errors + 1) > MOST_ERRORS:
                    raise Unreadable(f"it lists over {MOST_ERRORS:,} errors; save it again", line)
                else:
                    fault = _cell(item, "description") or _cell(item, "error") or item
                    self._remarks.note(f"{SACCT_FAILED}: {fault!s:.200}")
        if self._buffer[self._at :].rstrip()[-1:] not in ("", "]", "}"):
            self._remarks.note(f"what follows the last job, from line {self._line}, is not JSON")

    def _items(self, start: int, is_list: bool) -> Iterator[tuple[int, Any]]:
        self._advance(start)
        while (item := self._find(_NEXT_ITEM)) and item[0] != "]":
            self._advance(item.start())
            yield self._line, self._decode()
        if is_list and not item:
            raise Unreadable("the list of jobs is cut short; save it again", self._line)

    def _find(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        while not (match := pattern.search(self._buffer, self._at)):
            self._advance(max(self._at, len(self._buffer) - _LONGEST_GAP_CHARS))
            if not self._read_more():
                return None
        return match

    def _decode(self) -> Any:
        while True:
            try:
                job, end = _DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise Unreadable(TOO_DEEP, self._line) from None
            except ValueError as error:
                if not (self._may_go_on(error) and self._read_more()):
                    problem = "this job's JSON is damaged or cut short; save it again"
                    raise Unreadable(problem, self._line) from None
            else:
                self._advance(end)
                return job

    def _may_go_on(self, error: Exception) -> bool:
        if not isinstance(error, json.JSONDecodeError):
            return False
        if json_values(self._buffer[self._at :]) > MOST_JSON_VALUES:
            raise Unreadable(f"{TOO_MANY_VALUES}; save the jobs with sacct -P", self._line)
        is_near_the_end = len(self._buffer) - error.pos < _LONGEST_LITERAL_CHARS
        return is_near_the_end or error.msg.startswith("Unterminated string")

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a large job is not decoded over and over."""
        unread = self._buffer[self._at :]
        more: list[str] = []
        values = json_values(unread)
        while piece := next(self._text, ""):
            more.append(piece)
            is_doubled = sum(map(len, more)) >= len(unread)
            if is_doubled or (values := values + json_values(piece)) > MOST_JSON_VALUES:
                break
        self._buffer, self._at = "".join([unread, *more]), 0
        return bool(more)


def _job_row(job: Any) -> Row:
    """Raises KeyError for one of squeue's or scontrol's jobs, which have no `time`."""
    per_cpu = _cell(job, "required/memory_per_cpu")
    per_node = _cell(job, "required/memory_per_node")
    return _shared_cells(job) | {
        "JobID": _job_id(job),
        "Cluster": _cell(job, "cluster"),
        "User": _cell(job, "user") or _cell(job, "association/user"),
        "Account": _cell(job, "account"),
        "Partition": _cell(job, "partition"),
        "JobName": _cell(job, "name"),
        "WorkDir": _cell(job, "working_directory"),
        "SubmitLine": _cell(job, "submit_line"),
        "Script": _cell(job, "script"),
        "AdminComment": _cell(job, "comment/administrator"),
        "Comment": _cell(job, "comment/job"),
        "DerivedExitCode": _exit_code(job, "derived_exit_code"),
        "Submit": _cell(job["time"], "submission"),
        "TimelimitRaw": _cell(job, "time/limit"),
        "TotalCPU": _total_cpu(job),
        "ReqCPUS": _cell(job, "required/CPUs"),
        "ReqMem": f"{per_cpu}Mc" if per_cpu else f"{per_node}Mn" if per_node else "",
        "ReqTRES": _tres(job, "tres/requested"),
    }


def _total_cpu(job: Any) -> str:
    """22.05 gives the job zero, and has the time only on its steps."""
    steps = job["steps"] if isinstance(job.get("steps"), list) else ()
    total = _cpu_microseconds(job) or sum(map(_cpu_microseconds, steps))
    seconds, microseconds = divmod(total, 10**6)
    return f"{seconds // 60}:{seconds % 60:02}.{microseconds:06}"


def _cpu_microseconds(record: Any) -> int:
    whole, part = _cell(record, "time/total/seconds"), _cell(record, "time/total/microseconds")
    return int(whole) * 10**6 + int(part) if whole.isdecimal() and part.isdecimal() else 0


def _step_row(job_id: str, step: Any) -> Row:
    # "batch" in 22.05, an object in 23.02, "123.batch" since.
    step_id = _cell(step["step"], "id/step_id") or _cell(step["step"], "id")
    return _shared_cells(step) | {
        "JobID": f"{job_id}.{step_id.rpartition('.')[2]}",
        "NodeList": _cell(step, "nodes/range"),
        "NNodes": _cell(step, "nodes/count"),
        "NTasks": _cell(step, "tasks/count"),
        # What the text output calls usage "in" is filed under "requested".
        "TRESUsageInMax": _tres(step, "tres/requested/max"),
        "TRESUsageInTot": _tres(step, "tres/requested/total"),
    }


def _shared_cells(record: Any) -> dict[str, str]:
    state = _cell(record, "state/current") or _cell(record, "state")
    by_root = state == "CANCELLED" and _cell(record, "kill_request_user") == "root"
    return {
        "State": f"{state} by 0" if by_root else state,
        "ExitCode": _exit_code(record, "exit_code"),
        "Start": _cell(record, "time/start"),
        "End": _cell(record, "time/end"),
        "AllocTRES": _tres(record, "tres/allocated"),
    }


def _exit_code(record: Any, key: str) -> str:
    signal = _cell(record, f"{key}/signal/id") or _cell(record, f"{key}/signal/signal_id")
    return f"0:{signal}" if signal else ""


def _job_id(job: Any) -> str:
    array, task, tasks = (_cell(job, f"array/{key}") for key in ("job_id", "task_id", "task"))
    if array not in ("", "0"):
        return f"{array}_{task}" if task else f"{array}_[{tasks}]"
    if (leader := _cell(job, "het/job_id")) not in ("", "0"):
        return f"{leader}+{_cell(job, 'het/job_offset')}"
    return str(int(job["job_id"]))


def _value(record: Any, path: str) -> Any:
    for key in path.split("/"):
        record = record.get(key) if isinstance(record, dict) else None
    return record


def _cell(record: Any, path: str) -> str:
    """The value as the text output would have it."""
    value = _value(record, path)
    if isinstance(value, dict):  # a number, since 23.02
        value = value.get("number") if value.get("set") and not value.get("infinite") else None
    if isinstance(value, list):  # a state and then its flags, since 23.11
        value = next((v for v in value if v in _FLAGS_SHOWN), value[0] if value else "")
    if isinstance(value, float) and value.is_integer():  # it has been through another program
        value = int(value)
    return "" if value in _NO_VALUES else str(value)


def _tres(record: Any, path: str) -> str:
    items = _value(record, path) or []
    try:
        return ",".join(
            f"{'/'.join(filter(None, (item['type'], item.get('name'))))}={item['count']}"
            for item in items
            if item["count"] and not str(item["count"]).startswith("-")
        )
    except _MISSHAPEN:
        return "damaged"  # which is then judged as any bad cell is
