"""The state directory: the history of jobs, and trained models."""
