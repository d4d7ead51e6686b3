"""From the runs that bear on a job to the odds of its peak."""
