"""What is drawn, checked against the edge list that was packed."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import chisquare

from staging.feed import FeedError, FeedLoader, pack

pytestmark = pytest.mark.slow

FANOUTS = [[15, 10, 5], [1], [3, -1], [200, 2], [0, 4], [2, 0, 2]]


@pytest.mark.parametrize("fanouts", FANOUTS, ids=str)
def test_each_node_gets_its_fanout_of_real_edges_and_none_twice(arrays, folder, fanouts):
    real = set(map(tuple, arrays["edge_index"].T.tolist()))
    degrees = np.bincount(arrays["edge_index"][1], minlength=len(arrays["x"]))
    seeds = np.r_[0:20, 2990:3000, 1000:1100]  # hubs, nodes without edges, and others
    assert degrees[seeds].min() == 0
    assert degrees[seeds].max() > 1000
    for batch in FeedLoader(folder, fanouts, input_nodes=seeds, batch_size=50):
        n_id, (sources, targets) = batch.n_id.numpy(), batch.edge_index.numpy()
        assert n_id[: batch.batch_size].tolist() == seeds[batch.input_id].tolist()
        assert len(set(n_id)) == len(n_id) == sum(batch.num_sampled_nodes)
        edges = list(zip(n_id[sources].tolist(), n_id[targets].tolist(), strict=True))
        assert len(set(edges)) == len(edges)
        assert set(edges) <= real

        hop_of_node = np.repeat(np.arange(len(fanouts) + 1), batch.num_sampled_nodes)
        allowed = np.array([*fanouts, 0])[hop_of_node]
        expected = np.where(allowed < 0, degrees[n_id], np.minimum(allowed, degrees[n_id]))
        assert np.bincount(targets, minlength=len(n_id)).tolist() == expected.tolist()

        hop_of_edge = np.repeat(np.arange(len(fanouts)), batch.num_sampled_edges)
        assert hop_of_node[targets].tolist() == hop_of_edge.tolist()
        first_reached = np.full(len(n_id), 99)
        np.minimum.at(first_reached, sources, hop_of_edge + 1)
        assert (first_reached == hop_of_node)[batch.batch_size :].all()

        for name in ("x", "y", "test_mask"):
            assert np.array_equal(batch[name], arrays[name][n_id])
        assert batch.edge_attr.tolist() == [list(edge) for edge in edges]


def draws_from_stars(tmp_path, degree, fanout):
    """Each of 100 nodes has the same neighbours, 0 to degree - 1. A row is one node's draw."""
    centres = np.arange(degree, degree + 100)
    edge_index = np.stack([np.tile(np.arange(degree), 100), np.repeat(centres, degree)])
    pack({"x": np.zeros(degree + 100), "edge_index": edge_index}, tmp_path)
    loader = FeedLoader(tmp_path, [fanout], input_nodes=np.tile(centres, 100), batch_size=100)
    return np.concatenate([b.n_id[b.edge_index[0]].reshape(100, fanout) for b in loader])


# The sampler has one way for a small share of the neighbours, and another for a large one.
@pytest.mark.parametrize(("degree", "fanout"), [(2, 1), (9, 4), (30, 2), (20, 18)])
def test_every_set_of_neighbours_is_as_likely(tmp_path, degree, fanout):
    seen = Counter(map(tuple, np.sort(draws_from_stars(tmp_path, degree, fanout)).tolist()))
    assert set(seen) == set(combinations(range(degree), fanout))
    assert chisquare(list(seen.values())).pvalue > 0.001


@pytest.mark.parametrize(("degree", "fanout"), [(1500, 15), (300, 100)])
def test_every_neighbour_of_a_hub_is_as_likely(tmp_path, degree, fanout):
    counts = np.bincount(draws_from_stars(tmp_path, degree, fanout).ravel(), minlength=degree)
    expected = counts.mean()
    # Draws without replacement vary less than the test assumes, by this factor.
    deviations = (counts - expected) / np.sqrt((degree - fanout) / (degree - 1))
    assert 0.001 < chisquare(expected + deviations).pvalue < 0.999


def test_a_seed_that_is_given_twice_has_two_rows_with_edges(folder):
    (batch,) = FeedLoader(folder, [3], input_nodes=[1, 2, 1], batch_size=3)
    assert batch.n_id[:3].tolist() == [1, 2, 1]
    assert batch.edge_index[1].bincount().tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [("indices", 0, -1), ("indices", 0, 3), ("indptr", 1, 10**9), ("indptr", 0, -5)],
)
def test_a_damaged_graph_is_not_followed(tmp_path, name, place, value):
    pack({"x": np.zeros(3), "edge_index": [[1, 2], [0, 0]]}, tmp_path)
    np.load(tmp_path / f"{name}.npy", mmap_mode="r+")[place] = value
    with pytest.raises(FeedError, match="its graph points outside itself"):
        list(FeedLoader(tmp_path, [-1]))
