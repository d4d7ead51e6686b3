"""The files that earlier releases wrote. README.md says how they were made."""

import tarfile
from pathlib import Path


def unpack(folder: Path, name: str = "0.1.0") -> Path:
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # since Python 3.11.4
        for member in archive:
            member.uid = member.gid = -1  # they belong to whoever runs the test
            member.uname = member.gname = ""
            archive.extract(member, folder)
    return folder
