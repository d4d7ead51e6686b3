"""PyG's own Data and layers. Its NeighborLoader needs pyg-lib, and is left to benchmarks/."""

import os

import numpy as np
import pytest
import torch

from staging.feed import FeedError, FeedLoader, pack

pytestmark = pytest.mark.slow


@pytest.fixture
def pyg():
    """It takes seconds to import, which every worker would spend on collecting."""
    return pytest.importorskip("torch_geometric")


@pytest.fixture
def data(arrays, pyg):
    return pyg.data.Data(**{name: torch.tensor(array) for name, array in arrays.items()})


def test_inference_on_whole_neighbourhoods_equals_that_on_the_whole_graph(
    pyg, data, address, token_file
):
    torch.manual_seed(0)
    model = pyg.nn.GraphSAGE(data.num_features, 8, num_layers=2).eval()
    outputs, trimmed = [], []
    for batch in FeedLoader(address, [-1, -1], batch_size=500, token_file=token_file):
        batch = batch.to("cpu", non_blocking=True)
        outputs.append(model(batch.x, batch.edge_index)[: batch.batch_size])
        hops = {
            "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
            "num_sampled_edges_per_hop": batch.num_sampled_edges,
        }
        trimmed.append(model(batch.x, batch.edge_index, **hops)[: batch.batch_size])
        assert pyg.data.Data(**batch.to_dict()).validate()
    for found in (outputs, trimmed):
        torch.testing.assert_close(torch.cat(found), model(data.x, data.edge_index))


def test_to_moves_every_tensor_or_those_named(folder):
    batch = next(iter(FeedLoader(folder, [2])))
    assert batch.to("meta", "x") is batch
    assert (batch.x.is_meta, batch.y.is_meta) == (True, False)
    assert batch.to("meta").edge_index.is_meta


@pytest.mark.parametrize("form", ["object", "file", "processed file"])
def test_a_data_packs_as_its_arrays_do(pyg, data, folder, tmp_path, form):
    saved = tmp_path / "data.pt"
    if form == "processed file":
        pyg.data.InMemoryDataset.save([data], str(saved))
    else:
        torch.save(data, saved)
    pack(data if form == "object" else saved, tmp_path / "packed")
    for path in folder.glob("*.npy"):
        assert np.array_equal(np.load(tmp_path / "packed" / path.name), np.load(path))


def test_a_saved_file_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"x": MakesAFolder()}, tmp_path / "data.pt")
    with pytest.raises(FeedError, match="holds more than tensors"):
        pack(tmp_path / "data.pt", tmp_path / "packed")
    assert os.listdir(tmp_path) == ["data.pt"]


def test_a_list_of_tensors_that_numpy_cannot_read_is_left_out(data, tmp_path):
    data.weights = [torch.ones(2, requires_grad=True)]
    assert list(pack(data, tmp_path)["left_out"]) == ["weights"]


def test_graphs_that_the_feed_cannot_hold_are_refused(pyg, data, tmp_path):
    with pytest.raises(FeedError, match="several types of node"):
        pack(pyg.data.HeteroData(paper={"x": data.x}), tmp_path)
    with pytest.raises(FeedError, match="x is a tensor that NumPy cannot hold"):
        pack(pyg.data.Data(data.x.to_sparse()), tmp_path)
