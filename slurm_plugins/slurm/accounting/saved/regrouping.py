"""Puts each job's rows back together, on disk, if a large file has been sorted."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice, pairwise

from slurm_plugins.slurm.accounting.saved.remarks import BadRow, Located
from slurm_plugins.slurm.accounting.saved.text import Unreadable

# Any sorting shows in this many rows. A file with fewer is brought together in memory.
ROWS_JUDGED = 5000


def job_by_job(rows: Iterator[Located]) -> Iterator[Located]:
    first = list(islice(rows, ROWS_JUDGED))
    needs_sorting = len(first) == ROWS_JUDGED and not _is_as_printed(first)
    return _sorted(chain(first, rows)) if needs_sorting else chain(first, rows)


def _is_as_printed(rows: Sequence[Located]) -> bool:
    """Whether steps follow their jobs. If none has come yet, they may all be further down."""
    cells = [row for _, row in rows if not isinstance(row, BadRow)]
    ids = [row["JobID"].partition(".") for row in cells]
    if any(dot and job_id != above for (above, _, _), (job_id, dot, _) in pairwise(ids)):
        return False
    return not cells or any(row.get("MaxRSS") != "" for row in cells)


def _sorted(rows: Iterable[Located]) -> Iterator[Located]:
    try:
        with closing(sqlite3.connect("")) as spill:  # a private file, which is gone once closed
            spill.execute("CREATE TABLE rows (job_id, line, cells)")
            for line, row in rows:
                if isinstance(row, BadRow):
                    values = row.step_of(""), line, json.dumps([row.why, row.text[:100]])
                else:
                    values = row["JobID"].partition(".")[0], line, json.dumps(row)
                spill.execute("INSERT INTO rows VALUES (?, ?, ?)", values)
            for line, text in spill.execute("SELECT line, cells FROM rows ORDER BY job_id, line"):
                cells = json.loads(text)
                yield line, BadRow(*cells) if isinstance(cells, list) else cells
    except sqlite3.Error as error:
        raise Unreadable(f"its rows could not be sorted ({error}); set TMPDIR") from None
