"""Decisions, as pure functions: no SQLite, sockets or Slurm commands."""
