"""Settings for every test."""

import os

# Several tests run at once, and a pool of threads in each would only spin waiting for the others.
for library in ("OMP", "OPENBLAS", "MKL"):
    os.environ.setdefault(f"{library}_NUM_THREADS", "1")
