"""The process behind an `EmbeddingWorker`. Its arguments are the encoder and its parent's pid.

It speaks JSON, a value a line. First it says null when it is ready, or a string that says why it
cannot be. Then it answers each script with a list of numbers.
"""

import json
import os
import sys
import threading
import time

from predictor.encoders.load import load_encoder
from predictor.errors import PredictorError

# The end of the input is not seen during a download, so the parent is also looked for this often.
PARENT_CHECK_S = 0.25


def main(name: str, parent_pid: int) -> None:
    threading.Thread(target=_exit_with, args=[parent_pid], daemon=True).start()
    with open(os.dup(sys.stdout.fileno()), "w", buffering=1) as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's print is not an answer
        try:
            encoder = load_encoder(name)
        except PredictorError as error:
            print(json.dumps(str(error)), file=answers)
            return
        print(json.dumps(None), file=answers)
        for line in sys.stdin:
            print(json.dumps(encoder.encode([json.loads(line)])[0].tolist()), file=answers)


def _exit_with(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(PARENT_CHECK_S)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
