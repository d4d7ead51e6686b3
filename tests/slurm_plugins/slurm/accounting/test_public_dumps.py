"""sacct's output as other people saved it. It is their data, so it lies outside this repository."""

import json
from pathlib import Path

import pytest

from slurm_plugins.slurm.accounting import SavedFile

FOLDER = Path(__file__).parents[5] / "shared" / "sacct"
INDEX = FOLDER / "expected.json"
FILES = json.loads(INDEX.read_text())["files"] if INDEX.exists() else {}
# The index has this array task under its raw id; we name it as sacct's tables do.
IDS = {"20247445": "20247445_100"}


@pytest.mark.skipif(not FILES, reason="needs ../shared/sacct")
@pytest.mark.parametrize("name", FILES)
def test_what_a_reader_must_find(name):
    expected = FILES[name]
    file = SavedFile(str(FOLDER / name), expected.get("columns"))
    jobs = {attempt.job.job_id: attempt.job for attempt in file.attempts()}
    assert len(jobs) == expected["jobs"]
    assert all("no job row" in why for _, why in file.remarks.located)
    for job_id, facts in expected["check"].items():
        job = jobs[IDS.get(job_id, job_id)]
        assert job.state == facts["state"]
        assert job.req_mem_mb == pytest.approx(facts["req_mb_per_node"])
        # The index has the largest task. We add the small steps that ran beside it.
        assert job.peak_mem_mb == (facts["peak_mb"] and pytest.approx(facts["peak_mb"], rel=0.01))
