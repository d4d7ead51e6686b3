"""The service's child process. It reads a question on stdin, and prints the packed report."""

import os
import sys
from pathlib import Path

NICENESS = 15


def main(state_dir: str, *budgets: str) -> None:
    """With budgets, it makes the site's report. Without, a page of jobs."""
    os.nice(NICENESS)  # before the imports, which are most of a small report's work
    from slurm_plugins.errors import SfitError
    from slurm_plugins.report import remote
    from slurm_plugins.report.figures import Budgets
    from slurm_plugins.report.query import JobsQuestion, Question

    folder, asked = Path(state_dir), sys.stdin.buffer.read()
    try:
        if budgets:
            from slurm_plugins.report.totals import report_on

            question = Question.model_validate_json(asked)
            packed = remote.pack(report_on(folder, question, Budgets(*map(float, budgets))))
        else:
            page = remote.page_of_jobs(folder, JobsQuestion.model_validate_json(asked))
            packed = remote.pack_jobs(page)
    except SfitError as error:
        sys.exit(str(error))
    sys.stdout.write(packed)


if __name__ == "__main__":
    main(*sys.argv[1:])
