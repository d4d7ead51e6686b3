"""Reads what is to be packed as named arrays. Files are mapped, so they may be larger than RAM."""

import lzma
import math
import os
import pickle
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from staging.feed.errors import FeedError
from staging.feed.messages import Array
from staging.feed.store import read_header

Arrays = dict[str, Array | None]
"""None stands for something that is not an array of numbers."""

KINDS = "an .npz, a folder of .npy files, or a PyG Data saved with torch.save"
ENCRYPTED = 1  # among a zip member's flags


def read_arrays(source: object, scratch: Path) -> Arrays:
    if not isinstance(source, str | os.PathLike):
        return _from_object(source)
    path = Path(source)
    if path.is_dir():
        return {one.stem: _map(one, str(one)) for one in sorted(path.iterdir()) if _is_array(one)}
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.flag_bits & ENCRYPTED for member in archive.infolist()):
                raise FeedError(f"{path} has a password; unzip it, and name the folder")
            if any(name.endswith("/data.pkl") for name in archive.namelist()):
                return _from_object(_load_torch(path))
            return _unzip(archive, scratch)
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError):
        raise FeedError(f"{path} is damaged, or is not {KINDS}") from None


def _is_array(path: PurePath) -> bool:
    """macOS leaves a `._x.npy` beside each `x.npy` that it zips, or copies to another system."""
    return path.suffix == ".npy" and not path.name.startswith(".")


def _unzip(archive: zipfile.ZipFile, scratch: Path) -> Arrays:
    arrays = {}
    for number, name in enumerate(archive.namelist()):
        if _is_array(PurePath(name)):
            copy = scratch / str(number)  # never at a path that the archive names
            with archive.open(name) as member, copy.open("wb") as file:
                shutil.copyfileobj(member, file, 2**20)
            arrays[name.removesuffix(".npy")] = _map(copy, f"{name} in {archive.filename}")
    return arrays


def _map(path: Path, label: str) -> Array | None:
    with path.open("rb") as file:
        try:
            shape, is_fortran, dtype = read_header(file)
            if dtype.hasobject:
                return None
            if not math.prod(shape) * dtype.itemsize:
                return np.empty(shape, dtype)
            return np.memmap(file, dtype, "r", file.tell(), shape, "F" if is_fortran else "C")
        except ValueError:
            raise FeedError(f"{label} is cut short, or is not an array") from None


def _load_torch(path: Path) -> Any:
    """torch's restricted reader builds tensors and these classes, and calls nothing else."""
    if not find_spec("torch") or not find_spec("torch_geometric"):
        raise FeedError(f"reading {path} needs torch and torch_geometric; an .npz needs neither")
    import torch
    from torch_geometric.data import data, storage

    allowed = [data.Data, data.DataEdgeAttr, data.DataTensorAttr, storage.GlobalStorage]
    try:
        with torch.serialization.safe_globals(allowed):
            loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError):
        raise FeedError(
            f"{path} is damaged, or holds more than tensors and a plain Data; "
            "if you trust it, load it yourself and call staging.feed.pack"
        ) from None
    match loaded:
        case (graph, None, *_):  # the processed file of a PyG data set that has one graph
            return graph
    return loaded


def _from_object(source: Any) -> Arrays:
    fields = source.to_dict() if hasattr(source, "to_dict") else source
    if not isinstance(fields, Mapping):
        raise FeedError(
            f"cannot pack a {type(source).__name__}; give one Data, or a dict of arrays"
        )
    if hasattr(source, "node_types"):
        raise FeedError("cannot pack a graph with several types of node; call to_homogeneous()")
    return {str(name): _as_array(name, value) for name, value in fields.items()}


def _as_array(name: str, value: Any) -> Array | None:
    if hasattr(value, "detach"):
        try:
            return np.asarray(value.detach().cpu().numpy())
        except (TypeError, RuntimeError):
            raise FeedError(
                f"{name} is a tensor that NumPy cannot hold ({value.dtype}, {value.layout}); "
                "convert it with to_dense() or float()"
            ) from None
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # ragged, or a list of tensors
        return None
