"""Finds where a job waits for a shared file system, without changing what the job does."""
