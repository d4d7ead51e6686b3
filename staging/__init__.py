"""Makes node-local copies of directories, and saves their changes back.

It knows nothing of Slurm or prediction, and uses only the standard library. Its interface is `sfit
stage`; it has no public Python objects.

Terms used throughout: the *shared* directory is the one on the cluster's file system, and the
*copy* is its local copy on a *tier*. To *flush* is to save the copy's changes to the shared
directory. A *submount* is a path inside a copy where something else is mounted, such as the job's
log. A *marker* is a small file, such as `done`, that may say that other files are ready.
"""

__all__: list[str] = []
