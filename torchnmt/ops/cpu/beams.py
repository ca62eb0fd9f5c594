"""The bookkeeping of beam search, in place. `BeamSearch.step` and `KVCache` are its reference."""

from typing import Any, NamedTuple

import numpy as np

from torchnmt.ops.cpu import simd
from torchnmt.ops.cpu.jit import kernel
from torchnmt.ops.cpu.simd import Pointer, advance
from torchnmt.ops.cpu.top_log_probs import Candidates


class Beams(NamedTuple):
    """Contiguous views of the tensors of a SearchState, which describes them."""

    source_lengths: np.ndarray
    max_lengths: np.ndarray
    positions: np.ndarray
    live_log_probs: np.ndarray
    finished_scores: np.ndarray
    last_tokens: np.ndarray
    live_ids: np.ndarray
    finished_ids: np.ndarray
    self_entries: np.ndarray
    cross_entries: np.ndarray
    free_entries: np.ndarray


class Rules(NamedTuple):
    pruning_margin: float
    length_penalty: float
    is_stop_exact: bool
    end_id: int
    max_cache_length: int


@kernel
def _get_row(array: np.ndarray, row: int) -> Pointer:
    """A pointer to the innermost dimension of an int64 array, with all other dimensions flattened."""
    return advance(simd.as_int64(array.ctypes.data), row * array.shape[-1])


@kernel
def _copy(source: Pointer, target: Pointer, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@kernel
def describe_rows(beams: Beams, max_cache_length: int, first_free: int, rows: np.ndarray) -> int:
    """Fill `rows` with the live beams, each with a new entry from `first_free` on, and count them."""
    slot_count, beam_size = beams.live_log_probs.shape
    row_count = 0
    for slot in range(slot_count):
        for beam in range(beam_size):
            if not beams.live_log_probs[slot, beam] > -np.inf:
                continue
            row = rows[row_count]
            row.token = beams.last_tokens[slot, beam]
            row.position = beams.positions[slot]
            row.beam = slot * beam_size + beam
            row.new_entry = beams.free_entries[first_free + row_count]
            row.self_count = min(row.position + 1, max_cache_length)
            entries = _get_row(beams.self_entries, row.beam)
            for index in range(row.self_count - 1, 0, -1):
                entries[index] = entries[index - 1]
            entries[0] = row.new_entry
            row.self_entries = simd.get_address(entries)
            row.cross_entries = simd.get_address(_get_row(beams.cross_entries, slot))
            row.cross_count = beams.source_lengths[slot]
            row.bias_offset = 0
            row_count += 1
    return row_count


@kernel
def _add_finished(beams: Beams, slot: int, parent: int, token: int, score: float) -> None:
    """Insert a hypothesis among the finished ones, which are no longer than it, after those that tie."""
    scores, length = beams.finished_scores, beams.positions[slot] + 1
    beam_size = scores.shape[1]
    rank, first_beam = beam_size - 1, slot * beam_size
    if not score > scores[slot, rank]:
        return
    while rank > 0 and score > scores[slot, rank - 1]:
        scores[slot, rank] = scores[slot, rank - 1]
        ids = _get_row(beams.finished_ids, first_beam + rank)
        _copy(_get_row(beams.finished_ids, first_beam + rank - 1), ids, length)
        rank -= 1
    scores[slot, rank] = score
    ids = _get_row(beams.finished_ids, first_beam + rank)
    _copy(_get_row(beams.live_ids, first_beam + parent), ids, length - 1)
    ids[length - 1] = token


@kernel
def _reorder(
    array: np.ndarray, first_row: int, parents: Pointer, count: int, length: int, scratch: Pointer
) -> None:
    """Replace `length` elements of `count` rows of `array` with those of the rows' parents."""
    for beam in range(count):
        if parents[beam] != beam:
            _copy(_get_row(array, first_row + parents[beam]), advance(scratch, beam * length), length)
    for beam in range(count):
        if parents[beam] != beam:
            _copy(advance(scratch, beam * length), _get_row(array, first_row + beam), length)


@kernel
def _update_slot(
    beams: Beams,
    rules: Rules,
    slot: int,
    rows: Any,
    first_row: int,
    end_row: int,
    candidates: Candidates,
    scratch: Pointer,
) -> int:
    beam_size = beams.live_log_probs.shape[1]
    next_ranks, parents, tokens = scratch, advance(scratch, beam_size), advance(scratch, 2 * beam_size)
    log_probs = simd.as_float32(simd.get_address(advance(scratch, 3 * beam_size)))
    first_beam, length = slot * beam_size, beams.positions[slot] + 1
    length_divisor = np.float32(np.float64(length) ** rules.length_penalty)
    min_log_prob = np.float32(-np.inf)
    live_count = 0
    for row in range(first_row, end_row):
        next_ranks[row - first_row] = 0
    # Merge the rows' sorted candidates. No row is exhausted, because each has 2 * beam_size.
    for rank in range(2 * beam_size):
        log_prob, best_row = np.float32(-np.inf), first_row
        for row in range(first_row, end_row):
            total = beams.live_log_probs[slot, rows[row].beam - first_beam]
            total += candidates.log_probs[row, next_ranks[row - first_row]]
            if total > log_prob:
                log_prob, best_row = total, row
        if rank == 0 and rules.pruning_margin > 0:
            best_log_prob = max(log_prob, beams.finished_scores[slot, 0] * length_divisor)
            min_log_prob = best_log_prob - np.float32(rules.pruning_margin)
        if log_prob == -np.inf or log_prob < min_log_prob:
            break
        parent = rows[best_row].beam - first_beam
        token = candidates.tokens[best_row, next_ranks[best_row - first_row]]
        next_ranks[best_row - first_row] += 1
        if token == rules.end_id or length >= beams.max_lengths[slot]:
            if rank < beam_size:
                _add_finished(beams, slot, parent, token, log_prob / length_divisor)
        elif live_count < beam_size:
            parents[live_count], tokens[live_count], log_probs[live_count] = parent, token, log_prob
            live_count += 1

    if rules.is_stop_exact and rules.length_penalty > 0:
        length_divisor = np.float32(np.float64(beams.max_lengths[slot]) ** rules.length_penalty)
    if live_count and not log_probs[0] / length_divisor > beams.finished_scores[slot, beam_size - 1]:
        live_count = 0

    entry_count = min(length, rules.max_cache_length)
    _reorder(beams.live_ids, first_beam, parents, live_count, length - 1, advance(scratch, 4 * beam_size))
    _reorder(
        beams.self_entries, first_beam, parents, live_count, entry_count, advance(scratch, 4 * beam_size)
    )
    for beam in range(live_count):
        beams.live_log_probs[slot, beam] = log_probs[beam]
        beams.live_ids[slot, beam, length - 1] = beams.last_tokens[slot, beam] = tokens[beam]
    for beam in range(live_count, rows[end_row - 1].beam - first_beam + 1):
        beams.live_log_probs[slot, beam] = -np.inf
        for index in range(entry_count):
            beams.self_entries[first_beam + beam, index] = 0
    beams.positions[slot] = length if live_count else 0
    return live_count


@kernel
def update_beams(
    beams: Beams, rules: Rules, rows: Any, row_count: int, candidates: Candidates, scratch: Pointer
) -> tuple[int, int, int]:
    """Apply one step's `candidates`. `scratch` is int64 [beams * (4 + length)].

    Returns the numbers of live beams and of active slots, and the largest position.
    """
    beam_size = beams.live_log_probs.shape[1]
    next_row_count = active_count = max_position = first_row = 0
    while first_row < row_count:
        slot, end_row = rows[first_row].beam // beam_size, first_row + 1
        while end_row < row_count and rows[end_row].beam < (slot + 1) * beam_size:
            end_row += 1
        live_count = _update_slot(beams, rules, slot, rows, first_row, end_row, candidates, scratch)
        next_row_count += live_count
        active_count += live_count > 0
        max_position = max(max_position, beams.positions[slot])
        first_row = end_row
    return next_row_count, active_count, max_position
