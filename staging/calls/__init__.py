"""Sees a job's calls that make, move or remove files before the kernel carries them out.

A mount point cannot be made, renamed or removed, and nothing can be renamed or linked across it.
So such a call waits while its directory is staged, or goes back to the shared file system.
"""
