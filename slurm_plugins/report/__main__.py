"""The service's child: a question on standard input, and the packed report on standard output."""

import os
import sys
from pathlib import Path

NICENESS = 15


def main(state_dir: str, oom_budget: str) -> None:
    os.nice(NICENESS)  # before the imports, which are most of a small report's work
    from slurm_plugins.errors import SfitError
    from slurm_plugins.report.adding import report_on
    from slurm_plugins.report.question import Question
    from slurm_plugins.report.remote import pack

    question = Question.model_validate_json(sys.stdin.buffer.read())
    try:
        sys.stdout.write(pack(report_on(Path(state_dir), question, float(oom_budget))))
    except SfitError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
