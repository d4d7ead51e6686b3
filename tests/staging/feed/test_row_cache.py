"""Rows that are kept on the trainer."""

import numpy as np
import pytest

from staging.feed import FeedError, FeedLoader, pack, row_cache
from staging.feed.row_cache import RowCache
from tests.staging.feed.rig import Relay, as_values, serve

pytestmark = pytest.mark.slow

OPTIONS = {"num_neighbors": [6, 6], "input_nodes": "train", "batch_size": 100, "shuffle": True}


@pytest.mark.parametrize("float16", [False, True])
@pytest.mark.parametrize("cache_mb", [1e-9, 0.05, 100])
def test_a_cache_changes_no_batch(folder, address, token_file, float16, cache_mb):
    options = OPTIONS | {"float16": float16, "token_file": token_file}
    plain = FeedLoader(folder, **options)
    cached = FeedLoader(address, cache_mb=cache_mb, num_workers=3, **options)
    for _ in range(2):
        assert as_values(cached) == as_values(plain)


def test_rows_that_are_too_many_for_one_request_take_several(
    folder, address, token_file, monkeypatch
):
    monkeypatch.setattr(row_cache, "MAX_SEEDS", 300)
    cached = FeedLoader(address, cache_mb=0.05, token_file=token_file, **OPTIONS)
    assert as_values(cached) == as_values(FeedLoader(folder, **OPTIONS))


def test_a_row_that_is_kept_crosses_the_link_once(token_file, tmp_path):
    x = np.random.default_rng(0).random((10, 10_000), np.float32)
    pack({"x": x, "edge_index": np.indices((10, 10)).reshape(2, -1)}, tmp_path)
    options = {"batch_size": 2, "num_workers": 1, "token_file": token_file}
    for cache_mb, rows_sent in ((0, 50), (0.16, 10 + 4 * 6), (1, 10)):
        with Relay(serve(tmp_path, token_file)) as relay:
            for batch in FeedLoader(relay.address, [-1], cache_mb=cache_mb, **options):
                assert np.array_equal(batch.x, x[batch.n_id])
        assert len(relay.down) // x[0].nbytes == rows_sent


def test_the_rows_drawn_most_are_kept_within_the_size_and_none_twice():
    kept = RowCache(3 * (8 + row_cache.INDEX_BYTES), most_rows=100)
    for ids, draws in (([7, 7, 3], [2, 2, 1]), ([9, 7, 8, 1], [2, 9, 5, 3]), ([4], [99])):
        kept.offer(np.array(ids), np.array(draws), {"x": np.array(ids) / 2})
    slots, missing = kept.find(np.arange(10))
    assert missing.tolist() == [0, 2, 3, 4, 5, 6, 9]
    kept.read("x", slots[[1, 7, 8]], out := np.empty(3))
    assert out.tolist() == [0.5, 3.5, 4]


def test_a_cache_without_sampling_or_of_no_size_is_refused(address, token_file):
    with pytest.raises(FeedError, match="cache_mb needs num_neighbors"):
        FeedLoader(address, cache_mb=1, token_file=token_file)
    with pytest.raises(FeedError, match="cache_mb is -1"):
        FeedLoader(address, [2], cache_mb=-1, token_file=token_file)
