"""Runs inside a sandbox, and times one submission of each script that stdin names."""

import json
import os
import socket
import sys
import time
from pathlib import Path


def time_sbatch(files: dict[str, str]) -> float:
    for name, text in files.items():
        Path(name).unlink(missing_ok=True)
        Path(name).write_text(text)
    argv = ["sbatch", "--quiet", "--hold", "--mem=8000", "job.sh"]
    began = time.perf_counter()
    _, status = os.waitpid(os.posix_spawnp("sbatch", argv, os.environ), 0)
    took = time.perf_counter() - began
    assert status == 0, "a job was refused"
    return took


def time_service(script: str, called: str, uid: int) -> float:
    """From connecting to the answer, as job_submit.lua sees it."""
    fields = {"event": "submit", "user_id": uid, "name": "job.sh", "script": script}
    fields |= {"partition": "main", "max_share:main": 1, "min_mem_per_node": 8000}
    fields["called"] = called
    body = "".join(f"{key}\0{value}\0" for key, value in fields.items()).encode()
    began = time.perf_counter()
    with socket.socket(socket.AF_UNIX) as link:
        link.connect("/run/slurmfit/submit.sock")
        link.sendall(b"sfit1 %09d\n%s" % (len(body), body))
        answer = link.recv(1000)
    assert b"asked=8000" in answer, answer
    return time.perf_counter() - began


if __name__ == "__main__":
    order = json.load(sys.stdin)
    if order["what"] == "sbatch":
        print([time_sbatch(job["files"]) for job in order["jobs"]])
    else:
        jobs, uid = order["jobs"], order["uid"]
        print([time_service(job["files"]["job.sh"], job["called"], uid) for job in jobs])
