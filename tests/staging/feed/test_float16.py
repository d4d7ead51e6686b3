import numpy as np
import pytest

from staging.feed import FeedError, FeedLoader, pack
from tests.staging.feed.rig import Relay, serve

pytestmark = pytest.mark.slow


def test_every_rounding_is_the_one_that_numpy_makes(tmp_path):
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    anything = np.random.default_rng(0).integers(0x477FF000, size=10**5, dtype=np.uint32)
    edges = np.float32([65519.996, 1e-45, np.inf, np.nan])
    near_ties = [np.nextafter(ties, np.float32(way)) for way in (0, np.inf)]
    x = np.concatenate([exact, ties, *near_ties, anything.view(np.float32), edges])
    pack({"x": np.stack([x, -x])}, tmp_path)
    (batch,) = FeedLoader(tmp_path, batch_size=2, float16=True)
    expected = np.stack([x, -x]).astype(np.float16).astype(np.float32)
    assert batch.x.numpy().dtype == np.float32
    assert np.array_equal(batch.x, expected, equal_nan=True)
    assert np.array_equal(np.signbit(batch.x.numpy())[:, :-1], np.signbit(expected)[:, :-1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_served", [False, True])
def test_a_value_that_does_not_fit_is_named(tmp_path, token_file, dtype, is_served):
    x = np.ones((50, 40), dtype)
    x[31, 17] = -65520
    pack({"x": x}, tmp_path)
    source = serve(tmp_path, token_file) if is_served else tmp_path
    with pytest.raises(FeedError, match=r"x\[31, 17\] is -65520, outside float16's range"):
        list(FeedLoader(source, batch_size=8, float16=True, token_file=token_file))
    (batch,) = FeedLoader(source, batch_size=50, token_file=token_file)
    assert np.array_equal(batch.x, x)


@pytest.mark.parametrize("dtype", ["float64", "float16", "int64", "uint8"])
def test_only_wide_floats_of_x_are_rounded_and_types_are_kept(tmp_path, dtype):
    x, y = np.linspace(0, 200, 60).reshape(5, 3, 4).astype(dtype), np.full(5, 1e9 + 0.1)
    pack({"x": x, "y": y}, tmp_path)
    (batch,) = FeedLoader(tmp_path, batch_size=5, float16=True)
    assert batch.x.numpy().dtype == dtype
    assert np.array_equal(batch.x, x.astype(np.float16))
    assert np.array_equal(batch.y, y)


def test_the_link_carries_the_batch_and_little_else(address, token_file):
    for float16, value_bytes in ((False, 4), (True, 2)):
        with Relay(address) as relay:
            options = {"input_nodes": range(500), "batch_size": 500, "token_file": token_file}
            (batch,) = FeedLoader(relay.address, float16=float16, **options)
        row_bytes = batch.x.shape[1] * value_bytes + 4 + 8 + 1  # x, n_id, y and test_mask
        assert 0 < len(relay.down) - 500 * row_bytes < 1500
