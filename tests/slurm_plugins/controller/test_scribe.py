import sqlite3
from dataclasses import replace

import pytest

from slurm_plugins.controller.ledger import Ledger
from slurm_plugins.controller.scribe import Scribe
from slurm_plugins.errors import SfitError
from tests.slurm_plugins.controller.test_ledger import CUT
from tests.staging.trees import until


def test_no_decision_is_applied_while_the_ledger_fails_and_none_is_lost(tmp_path):
    ledger = Ledger(tmp_path, writable=True)
    scribe, applied = Scribe(ledger), []

    def is_applied():
        try:
            scribe.take(decision := replace(CUT, id=str(len(applied))))
        except SfitError:
            return False
        applied.append(decision.id)
        scribe.wake()
        return True

    assert is_applied()
    until(lambda: ledger.decision("0"))
    database = sqlite3.connect(tmp_path / "decisions.db")
    database.execute("ALTER TABLE decisions RENAME TO gone")
    until(lambda: not is_applied())
    with pytest.raises(SfitError, match="could not be stored"):
        scribe.take(CUT)
    database.execute("ALTER TABLE gone RENAME TO decisions")
    until(is_applied)
    scribe.flush()
    assert [ledger.decision(name).id for name in applied] == applied
