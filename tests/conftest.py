"""Settings for every test."""

import os

from hypothesis import HealthCheck, settings

# Several tests run at once, and a pool of threads in each would only spin waiting for the others.
for library in ("OMP", "OPENBLAS", "MKL"):
    os.environ.setdefault(f"{library}_NUM_THREADS", "1")

# Examples are not random, and have no deadline. `--hypothesis-profile=default` draws new ones.
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")
