"""Makes an input's copy on a disk list its files in the shared directory's order.

A disk chooses its own order. But overlayfs lists names as its lowest layer does, and tmpfs lists
them by age. So the copy is mounted over a tmpfs that holds only its names, made in that order.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from staging import linux
from staging.linux import DIRECTORY, FILE, opened, path_to

Orders = dict[str, list[str]]
"""Each folder's names, as it lists them. A folder comes before those in it."""

_BESIDE_A_COPY = "order"


def file_for(copy: Path) -> Path:
    return copy.resolve().with_name(_BESIDE_A_COPY)


def write(copy: Path, orders: Orders) -> None:
    file_for(copy).write_text(json.dumps(orders))


@contextmanager
def mounted(copy: int, at: str) -> Iterator[None]:
    """Mounts the copy at `at`, from where the caller must move it."""
    with opened(f"../{_BESIDE_A_COPY}", FILE, copy) as file:
        orders = json.loads(os.read(file, os.fstat(file).st_size))
    linux.mount("none", at, 0, "tmpfs", "mode=700")
    with opened(at, DIRECTORY) as ram:
        try:
            os.symlink("gone", "name", dir_fd=ram)  # only a clean-up of the copy would show it
            os.mkdir("layer", dir_fd=ram)
            step = 1 if os.listdir(ram) == ["name", "layer"] else -1  # kernels differ
            with opened("layer", DIRECTORY | os.O_NOFOLLOW, ram) as layer:
                for path, names in orders.items():
                    _add_names(ram, layer, path, names[::step], orders)
                options = f"lowerdir={path_to(copy)}:{path_to(layer)},xino=on"
                linux.mount("none", at, os.ST_RDONLY, "overlay", options)
            yield
        finally:
            linux.detach(path_to(ram))


def _add_names(ram: int, layer: int, path: str, names: list[str], orders: Orders) -> None:
    """The user wrote them, so none may lead out of the layer."""
    if path.startswith("/") or ".." in path.split("/") or any("/" in name for name in names):
        raise ValueError(path)
    with opened(path, DIRECTORY, layer) as folder:
        for name in names:
            if (name if path == "." else f"{path}/{name}") in orders:
                os.mkdir(name, dir_fd=folder)
            else:
                os.link("name", name, src_dir_fd=ram, dst_dir_fd=folder, follow_symlinks=False)
