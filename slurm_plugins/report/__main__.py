"""The service's child process. It reads a question on stdin, and prints the packed report."""

import os
import sys
from pathlib import Path

NICENESS = 15


def main(state_dir: str, oom_budget: str) -> None:
    os.nice(NICENESS)  # before the imports, which are most of a small report's work
    from slurm_plugins.errors import SfitError
    from slurm_plugins.report.query import Question
    from slurm_plugins.report.remote import pack
    from slurm_plugins.report.totals import report_on

    question = Question.model_validate_json(sys.stdin.buffer.read())
    try:
        sys.stdout.write(pack(report_on(Path(state_dir), question, float(oom_budget))))
    except SfitError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
