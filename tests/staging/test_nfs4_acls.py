"""A local copy cannot hold an NFS 4 ACL, so a job that has one uses the shared directory."""

import os
import struct

import pytest

from staging.attributes import NFS4_ACL
from tests.staging.trees import put

pytestmark = pytest.mark.slow

WHERE = "stat -fc %T out"


def acl(*names):
    entries = (
        struct.pack(">4I", 0, 0, 1, len(name)) + name + bytes(-len(name) % 4) for name in names
    )
    return struct.pack(">I", len(names)) + b"".join(entries)


MODE, FOR_A_COLLEAGUE = acl(b"OWNER@", b"EVERYONE@"), acl(b"OWNER@", b"1001", b"EVERYONE@")


@pytest.mark.parametrize(("role", "path"), [("in", "d/f"), ("out", "d/f"), ("out", "d")])
def test_a_directory_is_staged_only_if_its_acls_repeat_its_modes(slow_site, role, path):
    put(slow_site.out, {"d/f": "1"})
    os.setxattr(slow_site.out / path, NFS4_ACL, MODE)
    assert slow_site.run(WHERE, f"--{role}=out").stdout == "tmpfs\n"
    os.setxattr(slow_site.out / path, NFS4_ACL, FOR_A_COLLEAGUE)
    done = slow_site.run(f"getfattr -e hex -n {NFS4_ACL} out/{path}", f"--{role}=out")
    assert (FOR_A_COLLEAGUE.hex() in done.stdout, "NFS 4 ACL" in done.stderr) == (True, True)


@pytest.mark.parametrize(
    "script",
    ["mv f out", f"touch out/f; setfattr -n {NFS4_ACL} -v 0x{FOR_A_COLLEAGUE.hex()} out/f"],
)
def test_a_job_may_bring_an_acl_into_its_output(slow_site, script):
    put(slow_site.shared, {"f": "1"})
    os.setxattr(slow_site.shared / "f", NFS4_ACL, FOR_A_COLLEAGUE)
    assert slow_site.run(f"{WHERE}; {script}").stdout == "tmpfs\n"
    assert os.getxattr(slow_site.out / "f", NFS4_ACL) == FOR_A_COLLEAGUE
