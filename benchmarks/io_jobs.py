"""Jobs that only read and write: `python io_jobs.py NAME`, in a folder with in/, out/ and work/."""

import os
import random
import sys
import time

KIB, MIB = 1 << 10, 1 << 20
NOISE = random.Random(0).randbytes(MIB)


def write(path: str, size: int) -> None:
    with open(path, "wb", buffering=0) as file:
        for start in range(0, size, MIB):
            file.write(NOISE[: size - start])


def read(path: str) -> None:
    with open(path, "rb", buffering=0) as file:
        while file.read(MIB):
            pass


def fill(top: str, folders: int, files: int, size: int) -> list[str]:
    paths = []
    for folder in range(folders):
        os.makedirs(f"{top}/{folder}")
        for file in range(files):
            write(path := f"{top}/{folder}/{file}", size)
            paths.append(path)
    return paths


def small() -> None:
    """Writes 5,000 files of 4 KiB in 50 folders, and reads them back."""
    for path in fill("out", 50, 100, 4 * KIB):
        read(path)


def large() -> None:
    """Reads 256 MiB, and writes as much."""
    read("in/0/0")
    fill("out", 1, 1, 256 * MIB)


def steady() -> None:
    """Writes 256 MiB to one file, with a pause of 10 ms after each MiB, as if it computed."""
    with open("out/0", "wb", buffering=0) as file:
        for _ in range(256):
            file.write(NOISE)
            time.sleep(0.01)


def fmri() -> None:
    """4 subjects by 8 stages. Each reads the last one's image of 16 MiB and its 40 side files."""
    for subject in range(4):
        inputs = [f"in/{subject}/0"]
        for stage in range(8):
            for path in inputs:
                read(path)
            inputs = fill(f"work/{subject}-{stage}", 1, 40, 4 * KIB)
            inputs.append(f"out/{subject}" if stage == 7 else f"work/{subject}-{stage}/image")
            write(inputs[-1], 16 * MIB)


def epochs() -> None:
    """Reads 2,000 files of 64 KiB in a random order, three times."""
    paths = [f"in/{folder}/{file}" for folder in range(20) for file in range(100)]
    for epoch in range(3):
        random.Random(epoch).shuffle(paths)
        for path in paths:
            read(path)


def in_one_folder(work: str, folder: str) -> None:
    """Adds, deletes or renames 500 files of 1 KiB. `mark` follows each new one with a marker."""
    for path in (f"{folder}/{number}" for number in range(500)):
        if work == "delete":
            os.unlink(path)
        elif work == "rename":
            os.rename(path, f"{path}.done")
        else:
            write(path, KIB)
        if work == "mark":
            write(f"{path}.done", 0)


def busy() -> None:
    """Another user's job, which never ends."""
    while True:
        write(name := f"busy{os.getpid()}", 64 * MIB)
        os.unlink(name)


# Each job, its input as folders, files and size, and the files and bytes that it keeps.
JOBS = {
    "small": (small, (0, 0, 0), (5000, 5000 * 4 * KIB)),
    "large": (large, (1, 1, 256 * MIB), (1, 256 * MIB)),
    "steady": (steady, (0, 0, 0), (1, 256 * MIB)),
    "fmri": (fmri, (4, 1, 16 * MIB), (4, 64 * MIB)),
    "epochs": (epochs, (20, 100, 64 * KIB), (0, 0)),
}
# For each kind of work, the files in the folder before and after it.
IN_ONE_FOLDER = {"add": (0, 500), "mark": (0, 1000), "delete": (500, 0), "rename": (500, 500)}

if __name__ == "__main__":
    if sys.argv[1] in IN_ONE_FOLDER:
        in_one_folder(*sys.argv[1:])
    else:
        (busy if sys.argv[1] == "busy" else JOBS[sys.argv[1]][0])()
