"""Reads accounting from files: sacct's output however it was saved, and job records."""
