"""The compiled path for small files, and doing without it."""

import os

import pytest

from staging import bulk
from staging.contents import Mover
from staging.copier import SMALL_BYTES, copy_tree
from staging.descriptors import DIRECTORY, opened
from staging.listing import scan

CONTENTS = {"empty": b"", "a/\udcff\n": b"x", "a/most": b"y" * SMALL_BYTES, "more": b"z" * 99_999}


@pytest.fixture
def tree(tmp_path):
    for folder in ("shared/a", "local"):
        (tmp_path / folder).mkdir(parents=True)
    for number, (name, content) in enumerate(CONTENTS.items()):
        (path := tmp_path / "shared" / name).write_bytes(content)
        if os.geteuid() == 0:
            os.chown(path, -1, 123)
        path.chmod(0o640 + number)
        os.utime(path, ns=(0, 10**9 * (number - 1) + 7))
    with (
        opened(tmp_path / "shared", DIRECTORY) as shared,
        opened(tmp_path / "local", DIRECTORY) as local,
    ):
        yield shared, local


@pytest.mark.parametrize("is_compiled", [True, False])
def test_the_copy_is_the_same_either_way(tree, tmp_path, monkeypatch, is_compiled):
    monkeypatch.setattr(bulk, "BATCH", 2)
    if not is_compiled:
        monkeypatch.setattr(bulk, "_library", lambda: None)
    shared, local = tree
    listing = scan(shared)
    (tmp_path / "shared/empty").write_bytes(b"it grew")
    copy_tree(shared, local, listing, {}, Mover(), {}, writable=False)
    for name, content in (CONTENTS | {"empty": b"it grew"}).items():
        ours, theirs = ((tmp_path / top / name).stat() for top in ("local", "shared"))
        assert (ours.st_mode, ours.st_mtime_ns) == (theirs.st_mode, theirs.st_mtime_ns)
        assert ours.st_gid == theirs.st_gid
        assert (tmp_path / "local" / name).read_bytes() == content


def test_it_is_compiled_and_leaves_what_it_cannot_do(tree, tmp_path):
    files = [(name, size, 0o600, 0, 0) for name, size in (("empty", 0), ("more", 5), ("gone", 0))]
    assert bulk.copy_all(*tree, files, 4) == [True, False, False]
    assert os.listdir(tmp_path / "local") == ["empty"]
