"""Keeps the whole suite short on a machine with few cores."""

import os

# Several tests run at once, and a pool of threads in each would only spin waiting for the others.
for library in ("OMP", "OPENBLAS", "MKL"):
    os.environ.setdefault(f"{library}_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    """Cluster files mostly wait and the rest compute, so they take turns, and share the cores."""
    files = {True: [], False: []}
    for path in dict.fromkeys(item.path for item in items):
        files["cluster" in path.parts].append(path)
    # The last to start must not be one that takes minutes.
    pace = {True: 0.8, False: 1}
    place = {
        path: pace[kind] * index / len(paths)
        for kind, paths in files.items()
        for index, path in enumerate(paths)
    }
    items.sort(key=lambda item: (place[item.path], item.path))
