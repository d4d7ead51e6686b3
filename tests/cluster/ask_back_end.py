"""Runs in the sandbox: asks what its arguments say, and prints JSON of the answer and its cost."""

import json
import logging
import os
import sys
import time
from dataclasses import asdict

from slurm_plugins.slurm import queue
from slurm_plugins.slurm.accounting import attempts_of, ended_attempts, stored_scripts


def scripts(*job_ids):
    attempts = [a for a in ended_attempts(0, int(time.time())) if a.job.job_id in job_ids]
    launched.clear()
    return [[job_id, text] for (job_id, _), text in sorted(stored_scripts(attempts).items())]


def note_launch(event, details):
    if event == "subprocess.Popen" and "--version" not in details[1]:
        launched.append(os.path.basename(details[0]))


QUESTIONS = {"queue": queue.jobs, "attempts": attempts_of, "scripts": scripts}
launched = []

if __name__ == "__main__":
    back_end, question, *arguments = sys.argv[1:]
    if back_end == "commands":
        sys.modules["pyslurm"] = None
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    sys.addaudithook(note_launch)
    answer = QUESTIONS[question](*arguments)
    ran = sorted({"sacct", "squeue"}.intersection(launched))
    print(json.dumps({"answer": answer, "ran": ran}, default=asdict))
