"""Paged attention over float32 or float16 tables. `torchnmt/ops/paged_attention.py` is its reference.

A table is [layers, entries, 2 * heads, padded head size]: each head is padded with zeros to whole vectors.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from torchnmt.ops.cpu import simd
from torchnmt.ops.cpu.instructions import Opcode
from torchnmt.ops.cpu.jit import LANES, kernel
from torchnmt.ops.cpu.rowwise import compute_scaled_exp
from torchnmt.ops.cpu.simd import FLOATS, INT64, INTS, Pointer, advance, fma, load, splat, store


def pad_head_size(head_size: int) -> int:
    return -(-head_size // LANES) * LANES


def get_scratch_size(heads: int, head_size: int, max_key_count: int) -> int:
    """In float32 values: the queries, each key's offset in the table, and each head's scores."""
    return heads * pad_head_size(head_size) + (2 + heads) * (max_key_count + LANES)


@simd.define_intrinsic(simd.VECTOR)
def _compute_scores(builder: ir.IRBuilder, query: Any, keys: Any, offsets: Any, size: Any) -> ir.Value:
    """The dot products of `query` [size] with the LANES keys at `offsets`, in one vector."""
    key_pointers = [
        builder.gep(keys, [builder.load(builder.gep(offsets, [INT64(lane)]))]) for lane in range(LANES)
    ]
    sums = [cgutils.alloca_once_value(builder, FLOATS(0)) for _ in range(LANES)]
    with cgutils.for_range_slice(builder, INT64(0), size, INT64(LANES)) as (index, _):
        x = load(builder, query, index)
        for key, total in zip(key_pointers, sums, strict=True):
            builder.store(fma(builder, x, load(builder, key, index), builder.load(total)), total)
    # Each round merges two vectors by adding neighbouring lanes, until each lane holds one key's sum.
    vectors = [builder.load(total) for total in sums]
    even, odd = (INTS(list(range(start, 2 * LANES, 2))) for start in (0, 1))
    while len(vectors) > 1:
        vectors = [
            builder.fadd(builder.shuffle_vector(left, right, even), builder.shuffle_vector(left, right, odd))
            for left, right in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


@kernel
def write_kv(
    instruction: Any, workspace: Pointer, stride: int, rows: Any, row_count: int, table: Pointer, shape: Any
) -> None:
    _, entry_count, part_count, padded_size = shape
    head_size = instruction.width // part_count
    for row in range(row_count):
        x = advance(workspace, row * stride + instruction.source)
        entry = advance(
            table, (instruction.layer * entry_count + rows[row].new_entry) * part_count * padded_size
        )
        for part in range(part_count):
            for index in range(0, padded_size, LANES):
                values = simd.load_until(advance(x, part * head_size), index, head_size)
                store(entry, part * padded_size + index, values)


@kernel
def _apply_softmax(scores: Pointer, count: int) -> None:
    maxima = splat(-np.inf)
    for index in range(0, count, LANES):
        maxima = simd.maximum(maxima, load(scores, index))
    max_score, sums = simd.reduce_max(maxima), splat(0.0)
    for index in range(0, count, LANES):
        weights = compute_scaled_exp(load(scores, index) - max_score, 0.0)
        store(scores, index, weights)
        sums += weights
    factor = np.float32(1) / simd.reduce_sum(sums)
    for index in range(0, count, LANES):
        store(scores, index, load(scores, index) * factor)


@kernel
def _sum_values(
    weights: Pointer, values: Pointer, offsets: Pointer, key_count: int, output: Pointer, padded_size: int
) -> None:
    """One head's weighted sum. Separate sums for even and odd keys hide the latency of the additions."""
    for index in range(0, padded_size, 2 * LANES):
        next_index = min(index + LANES, padded_size - LANES)
        low_even = low_odd = high_even = high_odd = splat(0.0)
        for key in range(0, key_count, 2):  # A padding key has a negligible weight.
            even, odd = advance(values, offsets[key]), advance(values, offsets[key + 1])
            low_even = fma(load(even, index), weights[key], low_even)
            high_even = fma(load(even, next_index), weights[key], high_even)
            low_odd = fma(load(odd, index), weights[key + 1], low_odd)
            high_odd = fma(load(odd, next_index), weights[key + 1], high_odd)
        store(output, index, low_even + low_odd)
        store(output, next_index, high_even + high_odd)


@kernel
def apply_attention(
    instruction: Any,
    workspace: Pointer,
    stride: int,
    rows: Any,
    row_count: int,
    table: Pointer,
    shape: Any,
    scratch: Pointer,
) -> None:
    """A position bias is [heads, size], and repeats its first and last values for at least LANES keys."""
    _, entry_count, part_count, padded_size = shape
    heads, entry_size = part_count // 2, part_count * padded_size
    head_size, is_self = instruction.width // heads, instruction.opcode == Opcode.SELF_ATTENTION
    keys = advance(table, instruction.layer * entry_count * entry_size)
    bias, bias_size = simd.as_float32(instruction.weights), instruction.size
    for row in range(row_count):
        entries = simd.as_int64(rows[row].self_entries if is_self else rows[row].cross_entries)
        key_count = rows[row].self_count if is_self else rows[row].cross_count
        padded_count = (key_count + LANES - 1) // LANES * LANES
        offsets = simd.as_int64(simd.get_address(advance(scratch, heads * padded_size)))
        scores = advance(scratch, heads * padded_size + 2 * padded_count)
        for key in range(padded_count):
            offsets[key] = entries[min(key, key_count - 1)] * entry_size
        for head in range(heads):
            query = advance(workspace, row * stride + instruction.source + head * head_size)
            for index in range(0, padded_size, LANES):
                scaled = simd.load_until(query, index, head_size) * instruction.scalar
                store(scratch, head * padded_size + index, scaled)
        for key in range(0, key_count, LANES):
            bias_index = min(max(bias_size // 2 + rows[row].bias_offset + key, 0), bias_size - LANES)
            for head in range(heads):
                start = head * padded_size
                x = _compute_scores(
                    advance(scratch, start), advance(keys, start), advance(offsets, key), padded_size
                )
                if bias_size:
                    x += load(bias, head * bias_size + bias_index)
                store(scores, head * padded_count + key, simd.keep_lanes(x, key_count - key, -np.inf))
        for head in range(heads):
            _apply_softmax(advance(scores, head * padded_count), padded_count)
        for head in range(heads):  # In order, because a head's padding overlaps the next head's output.
            output = advance(workspace, row * stride + instruction.target + head * head_size)
            values = advance(keys, (heads + head) * padded_size)
            _sum_values(advance(scores, head * padded_count), values, offsets, key_count, output, padded_size)
