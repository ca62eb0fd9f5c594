"""The output projection, log-softmax and top-k in one pass over blocks of the vocabulary.

`BeamSearch.expand_beams` is its reference. The logits of only one block are stored.
"""

from typing import Any, NamedTuple

import numpy as np

from torchnmt.ops.cpu import simd
from torchnmt.ops.cpu.jit import LANES, kernel
from torchnmt.ops.cpu.matmul import PANEL_WIDTH, convert_inputs, multiply_panel
from torchnmt.ops.cpu.rowwise import LN_2, compute_scaled_exp
from torchnmt.ops.cpu.simd import Pointer, Vector, advance, load

BLOCK_WIDTH = 512


class OutputColumns(NamedTuple):
    """What the columns of the output projection stand for. A shortlist's columns are whole panels."""

    shortlist_ids: np.ndarray  # [columns], or empty if a column's index is its token
    shortlist_bias: np.ndarray  # [slots, columns], or empty
    is_suppressed: np.ndarray  # bool [columns]: those that count in the softmax, but are no candidates
    suppressed_count: int


class Candidates(NamedTuple):
    log_probs: np.ndarray  # float32 [rows, k], best first; -inf where there is no candidate
    tokens: np.ndarray  # [rows, k]
    # float64 [rows, 2]: (n, sum), with sum(exp(logits)) = 2 ** n * sum. An integer n rescales the sum
    # exactly, and so its float32 logarithm does not depend on the order of a shortlist's columns.
    exp_sums: np.ndarray


@kernel
def _find_lower_bound(values: Vector, count: int) -> float:
    """A number that at least `count` lanes of `values` exceed, or -inf."""
    for _ in range(min(count, LANES)):
        values = simd.keep_smaller(values, simd.reduce_max(values))
    return simd.reduce_max(values)


@kernel
def _insert_candidates(
    logits: Pointer,
    first_column: int,
    width: int,
    threshold: float,
    top_logits: Pointer,
    top_columns: Pointer,
    last_rank: int,
    is_suppressed: Pointer,
) -> None:
    """Insert the logits that exceed `threshold` into a sorted list, after those that tie."""
    for start in range(0, width, LANES):
        lanes = simd.find_greater_lanes(load(logits, start), threshold)
        while lanes:
            index = start + simd.count_trailing_zeros(lanes)
            lanes &= lanes - 1
            logit, rank = logits[index], last_rank
            if logit <= threshold or is_suppressed[first_column + index]:
                continue
            while rank > 0 and logit > top_logits[rank - 1]:
                top_logits[rank], top_columns[rank] = top_logits[rank - 1], top_columns[rank - 1]
                rank -= 1
            top_logits[rank], top_columns[rank] = logit, first_column + index
            threshold = max(threshold, top_logits[last_rank])


@kernel
def compute_top_log_probs(
    projection: Any,
    workspace: Pointer,
    stride: int,
    rows: Any,
    row_count: int,
    beam_size: int,
    columns: OutputColumns,
    candidates: Candidates,
) -> None:
    """Fill `candidates`. `projection` is a LINEAR instruction whose target has BLOCK_WIDTH columns."""
    top_logits, tokens, exp_sums = candidates
    candidate_count = top_logits.shape[1]
    for row in range(row_count):
        exp_sums[row, 0], exp_sums[row, 1] = -(2.0**20), 0.0
        for rank in range(candidate_count):
            top_logits[row, rank], tokens[row, rank] = -np.inf, 0
    inputs = convert_inputs(projection, workspace, stride, row_count)
    padded_size = (projection.size + PANEL_WIDTH - 1) // PANEL_WIDTH * PANEL_WIDTH
    for first_column in range(0, padded_size, BLOCK_WIDTH):
        width = min(BLOCK_WIDTH, padded_size - first_column)
        for offset in range(0, width, PANEL_WIDTH):
            outputs = advance(workspace, projection.target + offset)
            multiply_panel(
                projection, first_column + offset, inputs, outputs, simd.as_float32(0), stride, row_count
            )
        for row in range(row_count):
            logits = advance(workspace, row * stride + projection.target)
            if len(columns.shortlist_ids):
                bias = simd.as_float32(columns.shortlist_bias.ctypes.data)
                bias = advance(bias, rows[row].beam // beam_size * projection.size + first_column)
                for index in range(0, width, LANES):
                    simd.store(logits, index, load(logits, index) + load(bias, index))
            maxima = simd.splat(-np.inf)
            for index in range(0, width, LANES):
                maxima = simd.maximum(maxima, load(logits, index))
            max_logit = simd.reduce_max(maxima)
            threshold = top_logits[row, candidate_count - 1]
            if first_column == 0:  # Most insertions into an empty list would be displaced again.
                threshold = _find_lower_bound(maxima, candidate_count + columns.suppressed_count)
            if max_logit > threshold:
                _insert_candidates(
                    logits,
                    first_column,
                    width,
                    threshold,
                    advance(simd.as_float32(top_logits.ctypes.data), row * candidate_count),
                    advance(simd.as_int64(tokens.ctypes.data), row * candidate_count),
                    candidate_count - 1,
                    simd.as_int8(columns.is_suppressed.ctypes.data),
                )
            exponent = max(exp_sums[row, 0], np.ceil(max_logit / LN_2))
            if exponent > exp_sums[row, 0]:
                exp_sums[row, 1] *= 2.0 ** (exp_sums[row, 0] - exponent)
            sums = simd.create_double_zeros()
            for index in range(0, width, LANES):
                sums = simd.add_to_doubles(sums, compute_scaled_exp(load(logits, index), exponent))
            exp_sums[row, 0] = exponent
            exp_sums[row, 1] += simd.reduce_double_sum(sums)
    for row in range(row_count):
        log_sum = exp_sums[row, 0] * LN_2 + np.log(exp_sums[row, 1])
        for rank in range(candidate_count):
            top_logits[row, rank] -= log_sum
            if len(columns.shortlist_ids):
                tokens[row, rank] = columns.shortlist_ids[tokens[row, rank]]
