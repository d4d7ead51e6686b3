"""Making a packed directory, and opening one."""

import json
import os
import stat
import zipfile

import numpy as np
import pytest

from staging.feed import FeedError, FeedLoader, pack, packing

pytestmark = pytest.mark.slow

X = np.arange(12, dtype=np.float32).reshape(4, 3)
EDGES = np.array([[1, 2, 3], [0, 0, 2]])


def save_as_folder(path, **arrays):
    path.mkdir()
    for name, array in arrays.items():
        np.save(path / name, array)


def save_oddly(path, **arrays):
    """In Fortran's order, with the other byte order, and with narrow unsigned edges."""
    arrays["edge_index"] = arrays["edge_index"].astype(np.uint16)
    odd = {n: np.asfortranarray(one.astype(one.dtype.newbyteorder())) for n, one in arrays.items()}
    np.savez(path, **odd)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, save_as_folder, save_oddly])
def test_each_form_packs_alike_in_pieces(arrays, folder, tmp_path, monkeypatch, save):
    monkeypatch.setattr(packing, "PIECE_BYTES", 10_000)
    save(tmp_path / "données 1.npz", **arrays)
    told = []
    pack(
        tmp_path / "données 1.npz", tmp_path / "new/packed", progress=lambda *now: told.append(now)
    )
    for path in folder.glob("*.npy"):
        assert (tmp_path / "new/packed" / path.name).read_bytes() == path.read_bytes()
    assert len(told) > 50
    assert told[-1][0] == told[-1][1]
    assert os.listdir(tmp_path / "new") == ["packed"]
    assert stat.S_IMODE((tmp_path / "new/packed").stat().st_mode) == 0o700


def test_what_a_batch_cannot_hold_is_left_out_and_named(tmp_path):
    others = {"names": list("abcd"), "pickled": np.array([{}] * 4), "classes": 7, "../up": X}
    np.savez(tmp_path / "in.npz", x=X, n_id=X, **others)
    packed = pack(tmp_path / "in.npz", tmp_path / "out")
    assert packed["left_out"].keys() == {"n_id", *others}
    assert sorted(os.listdir(tmp_path)) == ["in.npz", "out"]
    assert sorted(os.listdir(tmp_path / "out")) == ["feed.json", "x.npy"]


def test_a_graph_without_edges_and_a_subset_of_every_row_work(tmp_path):
    pack({"x": X, "edge_index": np.empty((2, 0), int), "train": [3, 1, 2, 0]}, tmp_path)
    (batch,) = FeedLoader(tmp_path, [5, 5], input_nodes="train", batch_size=4)
    assert batch.n_id.tolist() == [3, 1, 2, 0]
    assert (batch.edge_index.shape, batch.y) == ((2, 0), None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": X}, r"must be named x, and the source has \['features'\]"),
        ({"x": X[:0]}, "x is empty"),
        ({"x": np.array([{}, {}])}, "x is not an array of plain numbers"),
        ({"x": X, "y": list("abcd")}, "y is not an array of plain numbers"),
        ({"x": X, "y": [0, 1]}, "y has 2 rows, but x has 4"),
        ({"x": X, "edge_index": EDGES.T}, r"shape \[3, 2\]; it must be two rows of integers"),
        ({"x": X, "edge_index": EDGES * 1.0}, "edge_index is float64"),
        ({"x": X, "edge_index": EDGES + 1}, "names row 4, but the rows of x are 0 to 3"),
        ({"x": X, "edge_index": EDGES - 1}, "names row -1"),
        ({"x": X, "edge_index": EDGES, "edge_attr": X}, "4 rows, but there are 3 edges"),
        ({"x": X, "train": [9]}, "train names row 9"),
        ({"x": X, "indptr": [0, 1], "indices": [0]}, "give the graph as edge_index"),
    ],
)
def test_arrays_that_do_not_fit_together_leave_nothing(tmp_path, arrays, message):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(FeedError, match=message):
        pack(tmp_path / "in.npz", tmp_path / "out")
    assert os.listdir(tmp_path) == ["in.npz"]


def test_a_damaged_source_is_named(tmp_path):
    np.savez(path := tmp_path / "in.npz", x=X)
    whole = path.read_bytes()
    for content in (b"", b"a,b\n1,2\n", whole[:-30], whole.replace(X.tobytes(), bytes(48))):
        path.write_bytes(content)
        with pytest.raises(FeedError, match=r"in\.npz is damaged, or is not an \.npz"):
            pack(path, tmp_path / "out")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", b"\x93NUMPY\x01\x00\x04\x00{((\n")
    with pytest.raises(FeedError, match=r"x\.npy in .* is not an array"):
        pack(path, tmp_path / "out")


def test_an_archive_that_cannot_be_opened_is_named(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "in.zip", "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("x.npy", X.tobytes())
    whole = bytearray(path.read_bytes())
    path.write_bytes(whole[:44] + b"\xff" * 10 + whole[54:])
    with pytest.raises(FeedError, match="is damaged"):
        pack(path, tmp_path / "out")
    whole[whole.find(b"PK\1\2") + 8] |= 1
    path.write_bytes(whole)
    with pytest.raises(FeedError, match="has a password"):
        pack(path, tmp_path / "out")


def test_what_macos_leaves_beside_an_array_is_passed_over(tmp_path):
    save_as_folder(source := tmp_path / "in", x=X)
    (source / "._x.npy").write_bytes(b"\0\5\26\7")
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.write(source / "x.npy", "x.npy")
        archive.write(source / "._x.npy", "__MACOSX/._x.npy")
    for name in ("in", "in.zip"):
        assert pack(tmp_path / name, tmp_path / f"{name}.packed")["row_arrays"] == ["x"]


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(FeedError, match="is in use"):
        pack({"x": X}, tmp_path)
    assert os.listdir(tmp_path) == ["thesis.tex"]


def edit(**changes):
    def harm(folder):
        manifest = folder / "feed.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))

    return harm


def link_elsewhere(folder):
    (folder / "x.npy").symlink_to((folder / "x.npy").rename(folder.parent / "private.npy"))


def claim_too_many_rows(folder):
    with (folder / "x.npy").open("r+b") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**62, 3)}
        np.lib.format.write_array_header_1_0(file, header)


def remove_every_row(folder):
    edit(rows=0, edges=0)(folder)
    for name, array in {"x": X[:0], "indptr": [0], "indices": EDGES[0, :0]}.items():
        np.save(folder / name, array)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: (folder / "feed.json").unlink(), "`sfit feed pack` makes"),
        (lambda folder: (folder / "feed.json").write_text("[1"), "is not valid"),
        (edit(format=2), "has format 2; upgrade"),
        (edit(row_arrays=["x", "../private"]), "is not valid"),
        (edit(row_arrays=["x", "sources"]), "is not valid"),
        (edit(edge_arrays=["edge_index"]), "is not valid"),
        (edit(format="1"), "is not valid"),
        (edit(rows=5), "x.npy has 4 rows, not 5"),
        (edit(subsets=["val"]), "val.npy is missing"),
        (remove_every_row, "is not valid"),
        (claim_too_many_rows, "x.npy is cut short"),
        (link_elsewhere, "is a link"),
        (lambda folder: os.truncate(folder / "x.npy", 140), "x.npy is cut short"),
        (lambda folder: np.save(folder / "x.npy", np.array([{}] * 4)), "is not an array"),
        (lambda folder: np.save(folder / "x.npy", np.asfortranarray(X)), "not rows of numbers"),
        (lambda folder: np.save(folder / "indices.npy", np.ones(3)), "int32 or int64"),
    ],
)
def test_a_damaged_folder_is_not_opened(tmp_path, harm, message):
    pack({"x": X, "edge_index": EDGES}, tmp_path / "packed")
    harm(tmp_path / "packed")
    with pytest.raises(FeedError, match=message):
        FeedLoader(tmp_path / "packed")
