"""The kernels' entry points. A program, or many decoding steps, run in one call without the GIL."""

from typing import Any, NamedTuple

import numpy as np

from torchnmt.ops.cpu import simd
from torchnmt.ops.cpu.attention import apply_attention, write_kv
from torchnmt.ops.cpu.beams import Beams, Rules, describe_rows, update_beams
from torchnmt.ops.cpu.instructions import Opcode
from torchnmt.ops.cpu.jit import entry_point, kernel
from torchnmt.ops.cpu.matmul import apply_linear
from torchnmt.ops.cpu.rowwise import apply_elementwise, apply_embedding, apply_norm
from torchnmt.ops.cpu.top_log_probs import Candidates, OutputColumns, compute_top_log_probs


class Memory(NamedTuple):
    """All that a program reads and writes, apart from the weights."""

    workspace: np.ndarray  # float32 [rows, columns]
    rows: np.ndarray  # of ROW
    scratch: np.ndarray  # float32
    # The bytes of the KV cache's tables, as uint8 [layers, entries, 2 * heads, padded head size * itemsize].
    self_kv: np.ndarray
    cross_kv: np.ndarray
    kv_itemsize: int  # 2 for float16, or 4 for float32


@kernel
def _access_table(instruction: Any, memory: Memory, row_count: int, table: Any, shape: Any) -> None:
    workspace, stride = simd.as_float32(memory.workspace.ctypes.data), memory.workspace.shape[1]
    if instruction.opcode == Opcode.WRITE_KV:
        write_kv(instruction, workspace, stride, memory.rows, row_count, table, shape)
    else:
        scratch = simd.as_float32(memory.scratch.ctypes.data)
        apply_attention(instruction, workspace, stride, memory.rows, row_count, table, shape, scratch)


@entry_point
def run_program(instructions: np.ndarray, memory: Memory, row_count: int) -> None:
    workspace, stride = simd.as_float32(memory.workspace.ctypes.data), memory.workspace.shape[1]
    for instruction in instructions:
        opcode = instruction.opcode
        if opcode <= Opcode.ADD_POSITIONS:
            apply_embedding(instruction, workspace, stride, memory.rows, row_count)
        elif opcode <= Opcode.RMS_NORM:
            apply_norm(instruction, workspace, stride, row_count)
        elif opcode == Opcode.LINEAR:
            apply_linear(instruction, workspace, stride, row_count)
        elif opcode <= Opcode.MULTIPLY:
            apply_elementwise(instruction, workspace, stride, row_count)
        else:
            table = memory.cross_kv if opcode == Opcode.CROSS_ATTENTION else memory.self_kv
            shape = table.shape[0], table.shape[1], table.shape[2], table.shape[3] // memory.kv_itemsize
            if memory.kv_itemsize == 2:
                _access_table(instruction, memory, row_count, simd.as_int16(table.ctypes.data), shape)
            else:
                _access_table(instruction, memory, row_count, simd.as_float32(table.ctypes.data), shape)


@entry_point
def describe_source_rows(ids: np.ndarray, entries: np.ndarray, window: int, rows: np.ndarray) -> int:
    """Fill `rows` with the tokens of `ids` [sentences, length] whose `entries` are not 0, and count them."""
    row_count = 0
    for sentence in range(len(ids)):
        length = 0
        while length < ids.shape[1] and entries[sentence, length]:
            length += 1
        for position in range(length):
            row, first_key = rows[row_count], max(0, position - window)
            row.token = ids[sentence, position]
            row.position = position
            row.new_entry = entries[sentence, position]
            row.self_entries = entries.ctypes.data + 8 * (sentence * ids.shape[1] + first_key)
            row.self_count = min(length, position + window + 1) - first_key
            row.bias_offset = first_key - position
            row_count += 1
    return row_count


@entry_point
def describe_target_rows(beams: Beams, max_cache_length: int, rows: np.ndarray) -> int:
    return describe_rows(beams, max_cache_length, 0, rows)


@entry_point
def run_search_steps(
    instructions: np.ndarray,
    memory: Memory,
    beams: Beams,
    rules: Rules,
    columns: OutputColumns,
    candidates: Candidates,
    max_steps: int,
) -> tuple[int, int, int, int]:
    """Take at least one step, and stop early if the state is full. The last instruction is the projection.

    Returns the number of entries that were allocated, and the counts that `update_beams` returns.
    """
    workspace, stride = simd.as_float32(memory.workspace.ctypes.data), memory.workspace.shape[1]
    scratch = simd.as_int64(memory.scratch.ctypes.data)
    beam_size, max_length = beams.live_ids.shape[1:]
    entry_count = row_count = active_count = max_position = 0
    for _ in range(max_steps):
        row_count = describe_rows(beams, rules.max_cache_length, entry_count, memory.rows)
        entry_count += row_count
        run_program(instructions[:-1], memory, row_count)
        compute_top_log_probs(
            instructions[-1], workspace, stride, memory.rows, row_count, beam_size, columns, candidates
        )
        row_count, active_count, max_position = update_beams(
            beams, rules, memory.rows, row_count, candidates, scratch
        )
        if not 0 < row_count <= len(beams.free_entries) - entry_count or max_position == max_length:
            break
    return entry_count, row_count, active_count, max_position
