"""A flush that an earlier release began is completed."""

import json
import os

import pytest

from staging import linux, recovery
from staging.contents import Mover
from staging.journal import Journal, Mark
from staging.listing import look
from staging.tiers import Tier
from tests.released.archive import unpack
from tests.staging.trees import snapshot


def move_here(top):
    """Gives the journal this machine's path, boot, inodes and time, and changes nothing else."""
    (top / "tier/slurmfit-0").rename(top / f"tier/slurmfit-{os.geteuid()}")
    (journal,) = Journal.all_on(Tier(top / "tier"))
    here = {"shared": str(top / "out"), "inode": (top / "out").stat().st_ino, "file_system": 0}
    header = journal.folder / "header.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | here | {"boot": linux.boot_id()}))
    journal.mark(Mark.ENDED if journal.has(Mark.ENDED) else Mark.ALIVE)
    files = json.loads((top / "inodes.json").read_text())
    now = {
        inode: (birth_ns, look(0, f"{journal.data}/{p}")) for p, (inode, birth_ns) in files.items()
    }
    lines = [json.loads(line) for line in journal.baseline.read_text().split("\n") if line]
    for entry in (record[0] for _, record in lines if record):
        birth_ns, found = now.get(entry[7], (0, None))
        entry[7] = found.inode if found else 0
        if found and entry[9:10] == [birth_ns]:
            entry[9] = found.birth_ns
    journal.baseline.write_text("".join(f"\n{json.dumps(line)}" for line in lines))
    return journal


@pytest.mark.parametrize("commit", ["9d4f13e", "f790f96"])
def test_a_killed_flush_is_recovered_whole(tmp_path, commit):
    top = unpack(tmp_path, "journals") / commit
    (outcome,) = recovery.recover([journal := move_here(top)], Mover())
    assert (outcome.unsaved, outcome.remarks, journal.folder.exists()) == (None, [], False)
    assert snapshot(top / "out") == snapshot(top / "unstaged")
