"""Intercepts a job's system calls that create, move or remove files.

A mount point cannot be created, renamed or removed, and nothing can be renamed or linked across it.
So such a call is held while its directory is staged, or is switched back to the shared file system.
"""
