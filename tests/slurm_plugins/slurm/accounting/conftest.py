import pytest

from slurm_plugins.slurm.accounting import SavedFile


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Saves text or bytes, and returns the jobs read from it and the reader's remarks."""
    monkeypatch.delenv("SLURM_TIME_FORMAT", raising=False)

    def read(content, columns=None, needs=()):
        path = tmp_path / "jobs.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        file = SavedFile(str(path), columns)
        return [attempt.job for attempt in file.attempts(needs)], file.remarks

    return read
