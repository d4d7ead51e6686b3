"""FeedLoader in a training loop."""

import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from staging.feed import FeedError, FeedLoader, kernels, pack
from staging.feed.delivery import Delivery
from staging.feed.sampler import Sampler
from staging.feed.schedule import Schedule
from tests.staging.feed.rig import as_values

pytestmark = pytest.mark.slow

TRAINING = {"num_neighbors": [4, 3], "input_nodes": "train", "batch_size": 128, "shuffle": True}


def seeds_of(loader):
    return [seed for batch in loader for seed in batch.n_id[: batch.batch_size].tolist()]


@pytest.mark.parametrize("float16", [False, True])
def test_batches_depend_on_neither_source_nor_workers(folder, address, token_file, float16):
    options = TRAINING | {"float16": float16, "token_file": token_file}
    expected = as_values(FeedLoader(folder, num_workers=0, **options))
    assert as_values(FeedLoader(folder, num_workers=5, **options)) == expected
    assert as_values(FeedLoader(address, num_workers=3, **options)) == expected


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_epoch_and_seed_draws_anew_and_can_be_repeated(folder, shuffle):
    options = TRAINING | {"shuffle": shuffle}
    loader = FeedLoader(folder, **options)
    first, second = as_values(loader), as_values(loader)
    other = as_values(FeedLoader(folder, seed=1, **options))
    assert len({str(epoch[0]["n_id"]) for epoch in (first, second, other)}) == 3
    assert (first[0]["input_id"] != second[0]["input_id"]) == shuffle
    resumed = FeedLoader(folder, **options)
    resumed.set_epoch(1)
    assert as_values(resumed) == second


def test_input_nodes_come_in_every_form(arrays, address, token_file):
    mask = arrays["test_mask"]
    rows = np.flatnonzero(mask)
    masks = ("test_mask", mask, mask.astype(np.uint8), torch.tensor(mask))
    for form in (*masks, rows, rows.tolist(), torch.tensor(rows)):
        loader = FeedLoader(address, [2], input_nodes=form, batch_size=300, token_file=token_file)
        assert seeds_of(loader) == rows.tolist()
    assert list(FeedLoader(address, input_nodes=[], token_file=token_file)) == []


def test_input_id_is_a_place_in_the_list_or_mask_that_was_given(arrays, folder):
    mask = arrays["test_mask"]
    for given_nodes, rows in ((mask, np.arange(len(mask))), (arrays["train"], arrays["train"])):
        for batch in FeedLoader(folder, **TRAINING | {"input_nodes": given_nodes}):
            assert rows[batch.input_id].tolist() == batch.n_id[: batch.batch_size].tolist()


def test_a_stored_column_of_integers_is_not_taken_for_a_list_of_rows(tmp_path):
    pack({"x": np.zeros(5), "train": [0, 0, 1, 0, 1], "fold": [0, 2, 1, 0, 1]}, tmp_path)
    assert seeds_of(FeedLoader(tmp_path, input_nodes="train")) == [2, 4]
    with pytest.raises(FeedError, match="fold has a value for each row, and is neither"):
        FeedLoader(tmp_path, input_nodes="fold")


def test_it_serves_as_a_plain_row_loader(arrays, tmp_path):
    pack({"x": arrays["x"], "y": arrays["y"]}, tmp_path)
    xs, ys = zip(*FeedLoader(tmp_path, batch_size=700), strict=True)
    assert [len(x) for x in xs] == [700, 700, 700, 700, 200]
    assert np.array_equal(torch.cat(xs), arrays["x"])
    assert np.array_equal(torch.cat(ys), arrays["y"])
    with pytest.raises(FeedError, match="has no graph"):
        FeedLoader(tmp_path, [5])


def test_any_number_of_arrays_of_any_type_and_shape_is_sliced(arrays, tmp_path):
    random, rows = np.random.default_rng(2), len(arrays["x"])
    kinds = itertools.product(("?", "i2", "f2", "f8"), ((), (1,), (2, 3)))
    more = {
        f"a{place}": random.integers(2 if kind == "?" else 99, size=(rows, *shape)).astype(kind)
        for place, (kind, shape) in enumerate(kinds)
    }
    assert len(more) > kernels.MAX_TABLES
    pack(arrays | more, tmp_path)
    for batch in FeedLoader(tmp_path, [3], input_nodes=[5, 9, rows - 1], batch_size=2):
        for name, stored in more.items():
            np.testing.assert_array_equal(getattr(batch, name), stored[batch.n_id.numpy()], name)


def test_buffers_are_used_again(folder, monkeypatch):
    sizes = []
    monkeypatch.setattr(Delivery, "_new_block", lambda _, n: sizes.append(n) or np.empty(n, "u1"))
    loader = FeedLoader(folder, batch_size=1000, input_nodes=np.arange(60_000) % 3000)
    # `map` drops each batch at once. A worker that is not running may still hold an old one.
    assert sum(map(len, map(attrgetter("x"), loader))) == 60_000
    assert 2 <= len(sizes) <= 5


def test_what_a_loop_keeps_is_never_overwritten(arrays, folder):
    loader = FeedLoader(folder, batch_size=1000, shuffle=True)
    kept = [(b.n_id[5:9].clone(), b.x[5:9].numpy()) for _ in range(10) for b in loader]
    for rows, view in kept:
        assert np.array_equal(view, arrays["x"][rows])


def test_batches_are_made_while_the_loop_is_busy_but_only_a_few(folder, monkeypatch):
    made, sample = threading.Semaphore(0), Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda *args: (sample(*args), made.release())[0])
    asked, submit = [], ThreadPoolExecutor.submit
    monkeypatch.setattr(
        ThreadPoolExecutor, "submit", lambda *args: asked.append(1) or submit(*args)
    )
    batches = iter(FeedLoader(folder, num_workers=2))
    next(batches)
    assert all(made.acquire(timeout=60) for _ in range(4))
    assert (len(asked), made.acquire(blocking=False)) == (4, False)


def test_the_compiled_loops_give_up_the_gil():
    loops = (kernels.sample_neighbors, kernels.fill_batch, kernels.gather, kernels.gather_float16)
    for loop in loops:
        assert {"nogil": True, "nopython": True}.items() <= loop.targetoptions.items()


def test_a_loop_that_stops_early_leaves_no_thread(address, token_file):
    for _ in FeedLoader(address, token_file=token_file, **TRAINING):
        workers = [one for one in threading.enumerate() if one.name.startswith("feed")]
        break
    deadline = time.monotonic() + 120
    for worker in workers:
        worker.join(deadline - time.monotonic())
    assert workers
    assert not any(worker.is_alive() for worker in workers)


@given(st.integers(0, 60), st.integers(1, 9), st.integers(1, 7), st.booleans(), st.booleans())
def test_ranks_share_out_the_seeds_in_as_many_batches_each(inputs, size, world, shuffle, drop):
    schedules = [Schedule(inputs, size, shuffle, drop, 0, rank, world) for rank in range(world)]
    shares = [[places for places, _ in schedule.batches(3)] for schedule in schedules]
    assert {len(share) for share in shares} == {len(schedules[0])}
    batches = [batch.tolist() for share in shares for batch in share]
    taken = [place for batch in batches for place in batch]
    assert all(len(batch) == size if drop else 1 <= len(batch) <= size for batch in batches)
    if drop:
        assert len(set(taken)) == len(taken) > inputs - world * size
    else:
        assert set(taken) == set(range(inputs))
        assert len(taken) == inputs or size == 1 or inputs < world


def test_torchrun_s_rank_counts_before_srun_s_and_arguments_before_both(folder, monkeypatch):
    for name, value in {"RANK": 5, "WORLD_SIZE": 8}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert seeds_of(FeedLoader(folder, input_nodes=range(16))) == [5, 13]
    assert seeds_of(FeedLoader(folder, input_nodes=range(6), rank=2, world_size=3)) == [2, 5]
    assert seeds_of(FeedLoader(folder, input_nodes=range(3), world_size=1)) == [0, 1, 2]


def test_ranks_of_torch_distributed_split_an_epoch(arrays, address, token_file, tmp_path):
    code = f"""
import os, sys
from torch import distributed
from staging.feed import FeedLoader
rank = int(not os.fork())  # so that torch is imported once
distributed.init_process_group("gloo", "file://{tmp_path}/m", rank=rank, world_size=2)
with open(f"{tmp_path}/share{{rank}}", "w") as share:
    for batch in FeedLoader({address!r}, token_file="{token_file}", **{TRAINING}):
        distributed.barrier()
        print(*batch.n_id[: batch.batch_size].tolist(), file=share)
assert "numba" not in sys.modules
distributed.destroy_process_group()
assert rank or os.wait()[1] == 0
"""
    command = ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-c", code]
    subprocess.run(command, check=True, timeout=600)
    shares = [(tmp_path / f"share{rank}").read_text().split() for rank in (0, 1)]
    assert [len(share) for share in shares] == [350, 350]
    assert sorted(map(int, shares[0] + shares[1])) == sorted(arrays["train"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "/no/such/folder"}, "neither a directory nor a server"),
        ({"source": {"x": 1}}, "source is a dict; pack it"),
        ({"num_neighbors": [-2]}, "each of num_neighbors must be"),
        ({"num_neighbors": 10}, "a count for each hop"),
        ({"num_neighbors": [1] * 17}, "length of num_neighbors"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": 2.5}, "not 2.5"),
        ({"input_nodes": [3000]}, "has row 3000, but the rows are 0 to 2999"),
        ({"input_nodes": [-1]}, "has row -1"),
        ({"input_nodes": [True, False]}, "a mask of all 3,000"),
        ({"input_nodes": [0.5]}, "must be a list of rows"),
        ({"input_nodes": "val"}, r"no subset is named 'val'; the data has \['train', 'test_mask'"),
        ({"rank": 2, "world_size": 2}, "rank must be a whole number from 0 to 1"),
        ({"world_size": 4}, "give rank"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"timeout_s": None, "source": "127.0.0.1:0"}, "timeout_s is None"),
        ({"cache_mb": None}, "cache_mb is None"),
        ({"device": "meta"}, r"call batch.to\(device\)"),
    ],
)
def test_a_mistake_is_named_when_the_loader_is_made(folder, options, message):
    with pytest.raises(FeedError, match=message):
        FeedLoader(**{"source": folder} | options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_refused(folder):
    with pytest.raises(FeedError, match="finds no CUDA device"):
        FeedLoader(folder, device="cuda")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("float16", [False, True])
def test_batches_reach_a_gpu_intact_while_it_lags_behind(folder, float16):
    options = {"input_nodes": np.arange(30_000) % 3000, "batch_size": 1000, "float16": float16}
    loader, copies = FeedLoader(folder, [5, 5], device="cuda", **options), []
    for batch in loader:
        torch.cuda._sleep(50_000_000)  # the batch is read long after the loop has dropped it
        copies.append((batch.x.clone(), batch.edge_index.clone()))
    for (x, edge_index), expected in zip(
        copies, FeedLoader(folder, [5, 5], **options), strict=True
    ):
        assert x.is_cuda
        assert torch.equal(x.cpu(), expected.x)
        assert torch.equal(edge_index.cpu(), expected.edge_index)
    assert torch.from_numpy(loader._delivery.allocate((2**20,), np.dtype("u1"))).is_pinned()
