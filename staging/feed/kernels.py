"""The compiled loops. Each runs without the GIL, and allocates nothing.

They are compiled at first use, in each process: Numba's cache on disk is a pickle. Numba checks no
bounds, so each loop checks the numbers that it reads from a file before it follows them.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from staging.feed.messages import Array

DONE, MORE_NODES, MORE_EDGES, DAMAGED = range(4)

# Rows are read at random, so each is a cache miss. It is asked for this many rows early.
ROWS_AHEAD = 8
EDGES_AHEAD = 32
CACHE_LINE_BYTES = 64
PREFETCHED_BYTES = 512  # of a longer row, the CPU foresees the rest

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)

# The bits of some float32 values.
INFINITY = 0x7F800000
FLOAT16_OVERFLOW = 0x477FF000  # 65520, the least that rounds to more than float16's 65504
FLOAT16_SMALLEST_NORMAL = 0x38800000  # 2 ** -14
ONE_HALF = 0x3F000000

Function = TypeVar("Function", bound=Callable[..., Any])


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
    state[0] += GOLDEN_RATIO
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
    elif count * count < 16 * degree:  # Floyd's way: a draw and a short search for each pick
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
def _slot_of(node: int, table: Array, nodes: Array) -> int:
    """The slot of the hash table that holds the node's place in `nodes`, or else a free one."""
    mask = len(table) - 1
    slot = np.int64((np.uint64(node) * GOLDEN_RATIO) >> np.uint64(32)) & mask
    while table[slot] >= 0 and nodes[table[slot]] != node:
        slot = (slot + 1) & mask
    return int(slot)


@compiled
def sample_neighbors(
    indptr: Array,
    indices: Array,
    fanouts: Array,
    state: Array,
    table: Array,
    nodes: Array,
    in_degrees: Array,
    picks: Array,
    sources: Array,
    node_ends: Array,
    edge_ends: Array,
) -> int:
    """Each hop draws edges into the nodes that the last one reached first.

    The seeds are `nodes[:node_ends[0]]`, and the nodes found follow them. Each edge drawn has its
    place in `indices` put in `picks`, and its source's place in `nodes` put in `sources`.
    """
    for slot in range(len(table)):
        table[slot] = -1
    found, drawn, expanded = node_ends[0], 0, 0
    for place in range(found):
        slot = _slot_of(nodes[place], table, nodes)
        if table[slot] < 0:
            table[slot] = place
    for hop in range(len(fanouts)):
        # Two passes, so that each knows its cache misses well ahead.
        for place in range(expanded, found):
            if place + EDGES_AHEAD < found:
                _prefetch(indptr, nodes[place + EDGES_AHEAD] * indptr.itemsize)
            first, end = indptr[nodes[place]], indptr[nodes[place] + 1]
            if not 0 <= first <= end <= len(indices):
                return DAMAGED
            count = fanouts[hop] if 0 <= fanouts[hop] < end - first else end - first
            if drawn + count > len(picks):
                return MORE_EDGES
            _choose(count, first, end - first, state, picks, drawn)
            in_degrees[place] = count
            drawn += count
        expanded = found
        for edge in range(edge_ends[hop], drawn):
            if edge + EDGES_AHEAD < drawn:
                _prefetch(indices, picks[edge + EDGES_AHEAD] * indices.itemsize)
            node = indices[picks[edge]]
            if not 0 <= node < len(indptr) - 1:
                return DAMAGED
            slot = _slot_of(node, table, nodes)
            if table[slot] < 0:
                if found == len(nodes):
                    return MORE_NODES
                table[slot], nodes[found] = found, node
                found += 1
            sources[edge] = table[slot]
        node_ends[hop + 1], edge_ends[hop + 1] = found, drawn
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
