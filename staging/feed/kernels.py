"""The compiled loops. Each runs without the GIL, and allocates nothing.

They are compiled at first use, in each process: Numba's cache on disk is a pickle. Numba checks no
bounds, so each loop checks the numbers that it reads from a file before it follows them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from staging.feed.messages import Array

DONE, WORKSPACE_FULL, DAMAGED = range(3)

# A key is a node's id, and below it a tag: the node's place if it has one, or else an edge's.
TAG_BITS = 29
MAX_WORKSPACE = 2**TAG_BITS
MAX_NODES = 2 ** (63 - TAG_BITS)
DIGIT_BITS = 10
DIGITS = 2**DIGIT_BITS

MAX_TABLES = 8  # in one call: Numba compiles for a tuple's length, and slowly for a long one

# Rows are read at random, so each is a cache miss. They are prefetched this many rows early.
ROWS_AHEAD = 4
EDGES_AHEAD = 32
CACHE_LINE_BYTES = 64
PREFETCHED_BYTES = 512  # the CPU prefetches the rest of a longer row by itself

# The bits of some float32 values.
INFINITY = 0x7F800000
FLOAT16_OVERFLOW = 0x477FF000  # 65520, the least that rounds to more than float16's 65504
FLOAT16_SMALLEST_NORMAL = 0x38800000  # 2 ** -14
ONE_HALF = 0x3F000000

Function = TypeVar("Function", bound=Callable[..., Any])


class Workspace(NamedTuple):
    """Working memory for one batch. Each array has room for its seeds plus its edges."""

    nodes: Array
    in_degrees: Array
    picks: Array
    """Each edge's place in `indices`."""
    sources: Array
    """The place in `nodes` of each edge's source."""
    keys: Array
    spare_keys: Array
    digit_starts: Array


WORKSPACE_TYPES = (np.int64, np.int32, np.int64, np.int32, np.int64, np.int64)
WORKSPACE_BYTES = sum(np.dtype(one).itemsize for one in WORKSPACE_TYPES)


def new_workspace(length: int) -> Workspace:
    arrays = [np.empty(length, one) for one in WORKSPACE_TYPES]
    return Workspace._make([*arrays, np.empty(DIGITS, np.int64)])


def compiled(function: Function) -> Function:
    # Without Numba's run-time, a call counts no references to its arrays.
    return cast(Function, numba.njit(nogil=True, error_model="numpy", _nrt=False)(function))


def _prefetch_instruction(_: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        byte_pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        start = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.gep(builder.bitcast(start, byte_pointer), [arguments[1]])
        form = ir.FunctionType(ir.VoidType(), [byte_pointer, flag, flag, flag])
        call = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], form)
        builder.call(call, [address, flag(0), flag(3), flag(1)])  # to read, into every cache, data

    return numba.void(array, numba.int64), generate


_prefetch = intrinsic(_prefetch_instruction)
"""Starts to load the byte at an offset into an array. No address can make it fault."""


@compiled
def _random_below(limit: int, state: Array) -> int:
    """SplitMix64, by Steele, Lea and Flood."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = state[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return int(np.int64(bits >> np.uint64(11)) * 2.0**-53 * limit)


@compiled
def _choose(count: int, first: int, degree: int, state: Array, picks: Array, at: int) -> None:
    """Writes `count` of the `degree` numbers from `first` on, with every such set as likely."""
    if count == degree:
        for offset in range(count):
            picks[at + offset] = first + offset
    elif count * count < 16 * degree:  # Floyd's algorithm: a draw and a short search for each pick
        for done in range(count):
            last = degree - count + done
            pick = first + _random_below(last + 1, state)
            for earlier in range(at, at + done):
                if picks[earlier] == pick:
                    pick = first + last
                    break
            picks[at + done] = pick
    else:  # a draw for each candidate
        done = 0
        for offset in range(degree):
            if _random_below(degree - offset, state) < count - done:
                picks[at + done] = first + offset
                done += 1


@compiled
def _sort_by_node(keys: Array, spare: Array, count: int, nodes: int, starts: Array) -> None:
    """A radix sort of the first `count` keys. It is stable, so those of one node stay in order."""
    source, target, shift, in_spare = keys, spare, 0, False
    while (nodes - 1) >> shift:
        for digit in range(DIGITS):
            starts[digit] = 0
        for at in range(count):
            starts[(source[at] >> (TAG_BITS + shift)) & (DIGITS - 1)] += 1
        total = 0
        for digit in range(DIGITS):
            starts[digit], total = total, total + starts[digit]
        for at in range(count):
            digit = (source[at] >> (TAG_BITS + shift)) & (DIGITS - 1)
            target[starts[digit]] = source[at]
            starts[digit] += 1
        source, target, shift, in_spare = target, source, shift + DIGIT_BITS, not in_spare
    for at in range(count if in_spare else 0):
        keys[at] = spare[at]


@compiled
def _number_nodes(keys: Array, count: int, known: int, first_edge: int, work: Workspace) -> int:
    """Gives each sorted key's node a place, and its edge that place. Returns the places in use."""
    found, previous, place = known, -1, 0
    for at in range(count):
        node, tag = keys[at] >> TAG_BITS, keys[at] & (MAX_WORKSPACE - 1)
        if node != previous:
            previous, place = node, tag
            if tag >= known:
                work.nodes[found], place = node, found
                found += 1
        if tag >= known:
            work.sources[first_edge + tag - known] = place
    return found


@compiled
def sample_neighbors(
    indptr: Array, indices: Array, fanouts: Array, state: Array, ends: Array, work: Workspace
) -> int:
    """Each hop draws edges into the nodes that the last one reached first.

    `ends[h]` is set to the counts of nodes and edges after h hops. The caller gives `ends[0]`, and
    puts the seeds in `work.nodes`.

    Repeats are found by sorting, not by hashing. Each hop's nodes then come in the order of the
    files, which causes fewer TLB misses and disk seeks when their edges and features are read.
    """
    nodes, picks, keys = work.nodes, work.picks, work.keys
    found, drawn, expanded = ends[0, 0], 0, 0
    for hop in range(len(fanouts)):
        first_edge = drawn
        for place in range(expanded, found):
            if place + EDGES_AHEAD < found:
                _prefetch(indptr, nodes[place + EDGES_AHEAD] * indptr.itemsize)
            first, end = indptr[nodes[place]], indptr[nodes[place] + 1]
            if not 0 <= first <= end <= len(indices):
                return DAMAGED
            count = fanouts[hop] if 0 <= fanouts[hop] < end - first else end - first
            if ends[0, 0] + drawn + count > len(picks):
                return WORKSPACE_FULL
            _choose(count, first, end - first, state, picks, drawn)
            work.in_degrees[place] = count
            drawn += count
        for place in range(found):
            keys[place] = nodes[place] << TAG_BITS | place
        for edge in range(first_edge, drawn):
            if edge + EDGES_AHEAD < drawn:
                _prefetch(indices, picks[edge + EDGES_AHEAD] * indices.itemsize)
            node, tag = np.int64(indices[picks[edge]]), found + edge - first_edge
            if not 0 <= node < len(indptr) - 1:
                return DAMAGED
            keys[tag] = node << TAG_BITS | tag
        count = found + drawn - first_edge
        _sort_by_node(keys, work.spare_keys, count, len(indptr) - 1, work.digit_starts)
        expanded, found = found, _number_nodes(keys, count, found, first_edge, work)
        ends[hop + 1, 0], ends[hop + 1, 1] = found, drawn
    return DONE


@compiled
def _prefetch_row(table: Array, rows: Array, place: int) -> None:
    if place < len(rows):
        size = table.strides[0]
        span = size if size < PREFETCHED_BYTES else PREFETCHED_BYTES
        for offset in range(0, span, CACHE_LINE_BYTES):
            _prefetch(table, rows[place] * size + offset)


@compiled
def gather(table: Array, rows: Array, out: Array) -> None:
    """`out[:] = table[rows]`, for rows that are known to exist."""
    for place in range(len(rows)):
        _prefetch_row(table, rows, place + ROWS_AHEAD)
        row = rows[place]
        for column in range(table.shape[1]):
            out[place, column] = table[row, column]


@compiled
def fill_batch(
    work: Workspace,
    n_id: Array,
    edge_index: Array,
    tables: tuple[Array, ...],
    outs: tuple[Array, ...],
) -> None:
    """Copies out the nodes and edges that `sample_neighbors` left in `work`, with their rows."""
    for place in range(len(n_id)):
        n_id[place] = work.nodes[place]
    edge = target = 0
    while edge < edge_index.shape[1]:
        for _ in range(work.in_degrees[target]):
            edge_index[0, edge], edge_index[1, edge] = work.sources[edge], target
            edge += 1
        target += 1
    for place in range(len(tables)):
        gather(tables[place], n_id, outs[place])


@compiled
def _as_float16(bits: np.int32) -> np.int32:
    """From a float32's bits to those of the nearest float16, with ties to even.

    Numba has no float16. These operations vectorise, and need no instruction that a CPU may lack.
    """
    size = np.int32(bits & 0x7FFFFFFF)
    if size >= INFINITY:
        half = np.int32(0x7C00 if size == INFINITY else 0x7E00)
    elif size < FLOAT16_SMALLEST_NORMAL:
        # Next to 0.5, float32 steps by 2 ** -24 as the subnormals do, so the addition rounds.
        total = np.float32(np.int32(size).view(np.float32) + np.float32(0.5))
        half = np.int32(total.view(np.int32) - ONE_HALF)
    else:
        rounded = np.int32(size + 0xFFF + ((size >> 13) & 1))
        half = np.int32((rounded >> 13) - ((127 - 15) << 10))  # the two exponents' biases
    return np.int32(half | ((bits >> 16) & 0x8000))


@compiled
def gather_float16(table: Array, rows: Array, out: Array) -> int:
    """`gather`, from float32 to float16, both seen as integers.

    Returns the first place in `rows` that has a finite value too large for float16, or else -1.
    """
    for place in range(len(rows)):
        _prefetch_row(table, rows, place + ROWS_AHEAD)
        row, overflows = rows[place], False
        for column in range(table.shape[1]):
            bits = table[row, column]
            size = np.int32(bits & 0x7FFFFFFF)
            overflows |= bool((size >= FLOAT16_OVERFLOW) & (size < INFINITY))
            out[place, column] = _as_float16(bits)
        if overflows:
            return place
    return -1


@compiled
def count_edges(targets: Array, counts: Array) -> None:
    for edge in range(len(targets)):
        counts[targets[edge]] += 1


@compiled
def place_edges(targets: Array, next_free: Array, places: Array) -> None:
    """A step of a counting sort by target, which keeps each target's edges in their order."""
    for edge in range(len(targets)):
        places[edge] = next_free[targets[edge]]
        next_free[targets[edge]] += 1
