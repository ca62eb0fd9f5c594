"""The linear projection in float32, bf16 or int8. `torchnmt/ops/linear.py` is its reference.

Weights are packed in panels of PANEL_WIDTH outputs. A panel is [groups, PANEL_WIDTH], and a group is 32
bits: one float32, two bf16 or four int8 inputs. So one tile serves all three types: it broadcasts a group of
each row, and multiplies it with the panel's vectors. No sum depends on the number of rows.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from torchnmt.ops.cpu import simd
from torchnmt.ops.cpu.instructions import NO_OPERAND, DataType
from torchnmt.ops.cpu.jit import HAS_AVX512, HAS_BF16, HAS_VNNI, LANES, kernel
from torchnmt.ops.cpu.simd import FLOATS, INT32, INT64, INTS, Pointer, advance, emit_call, emit_splat

# The tile's sums fill most of the 32 or 16 vector registers.
TILE_ROWS, TILE_VECTORS = (6, 4) if HAS_AVX512 else (4, 2)
PANEL_WIDTH = TILE_VECTORS * LANES
BLOCK_ROWS = 192  # Their inputs stay in L2 while every panel is applied to them.
DATA_TYPES = {torch.float32: DataType.FLOAT32, torch.bfloat16: DataType.BFLOAT16, torch.int8: DataType.INT8}
_ZERO_POINT = 128  # The instructions multiply unsigned inputs by signed weights.
_MULTIPLY_BYTE_PAIRS = "llvm.x86.avx512.pmaddubs.w.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
_MULTIPLY_SHORT_PAIRS = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"


class PanelMatrix(NamedTuple):
    panels: Tensor  # int32 [panels, groups, PANEL_WIDTH]
    metadata: Tensor  # [panels, 3, PANEL_WIDTH]: each output's sum for zero inputs (int32), scale and bias
    data_type: DataType
    in_features: int
    out_features: int

    @property
    def scratch_width(self) -> int:
        """The workspace columns that hold a row's scale and its converted inputs."""
        return 2 * LANES + self.panels.size(1)


def pack_panels(weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> PanelMatrix:
    """Pack `weight` [out_features, in_features]. The padding outputs are -inf, so that top-k skips them."""
    if weight.dtype == torch.bfloat16 and not HAS_BF16:
        weight = weight.float()
    out_features, in_features = weight.shape
    row_padding, column_padding = -out_features % PANEL_WIDTH, -in_features % (4 // weight.element_size())
    metadata = torch.zeros(3, out_features + row_padding)
    metadata[2, out_features:] = -torch.inf
    if scales is not None:
        sums = torch.from_numpy(weight.numpy().sum(1, dtype=np.int32))  # Torch would copy `weight` as int32.
        metadata.view(torch.int32)[0, :out_features] = _ZERO_POINT * sums
        metadata[1, :out_features] = scales
    if bias is not None:
        metadata[2, :out_features] = bias
    if row_padding or column_padding:
        weight = F.pad(weight, [0, column_padding, 0, row_padding])
    panels = weight.contiguous().view(torch.int32).unflatten(0, [-1, PANEL_WIDTH]).transpose(1, 2)
    metadata = metadata.unflatten(1, [-1, PANEL_WIDTH]).transpose(0, 1)
    data_type = DATA_TYPES[weight.dtype]
    return PanelMatrix(panels.contiguous(), metadata.contiguous(), data_type, in_features, out_features)


def _emit_product(builder: ir.IRBuilder, data_type: DataType, sums: Any, inputs: Any, weights: Any) -> Any:
    """Add the products of each lane's group to `sums`. All four values are vectors of 32-bit patterns."""
    if data_type == DataType.FLOAT32:
        operands = (builder.bitcast(value, FLOATS) for value in (inputs, weights, sums))
        return builder.bitcast(simd.fma(builder, *operands), INTS)
    if data_type == DataType.BFLOAT16:  # llvmlite has no bfloat type for LLVM's intrinsic.
        binding.initialize_native_asmparser()
        function_type = ir.FunctionType(INTS, [INTS] * 3)
        return builder.asm(function_type, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [sums, inputs, weights], False)
    if HAS_VNNI:
        return emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, inputs, weights)
    # These sums of two products saturate at 16 bits, which `quantize_matrix` prevents.
    shorts = ir.VectorType(ir.IntType(16), 2 * LANES)
    operands = (
        builder.bitcast(value, ir.VectorType(ir.IntType(8), 4 * LANES)) for value in (inputs, weights)
    )
    pair_sums = emit_call(builder, _MULTIPLY_BYTE_PAIRS, shorts, *operands)
    sums = builder.add(sums, emit_call(builder, _MULTIPLY_SHORT_PAIRS, INTS, pair_sums, shorts(1)))
    # Empty assembly, because LLVM would reassociate the additions of an unrolled loop and spill registers.
    return builder.asm(ir.FunctionType(INTS, [INTS]), "", "=v,0", [sums], False)


class _Tile(NamedTuple):
    """The LLVM values of a tile's arguments. Pointers are to float32, and `stride` counts those."""

    inputs: Any  # [rows, groups]; for int8, each row's scale precedes it by LANES
    outputs: Any
    residual: Any  # null if there is none
    stride: Any
    panel: Any
    group_count: Any
    metadata: Any
    min_output: Any
    prefetch_start: Any
    prefetch_step: Any


def _emit_tile(builder: ir.IRBuilder, data_type: DataType, row_count: int, tile: _Tile) -> None:
    def get_row(pointer: Any, row: int) -> Any:
        return builder.gep(pointer, [builder.mul(tile.stride, INT64(row))])

    def load_bits(pointer: Any, index: int) -> Any:
        return builder.bitcast(simd.load(builder, pointer, INT64(index)), INTS)

    columns = range(0, PANEL_WIDTH, LANES)
    sums = [[cgutils.alloca_once_value(builder, INTS(0)) for _ in columns] for _ in range(row_count)]
    input_rows = [get_row(tile.inputs, row) for row in range(row_count)]
    with cgutils.for_range(builder, tile.group_count) as loop:
        group = builder.gep(tile.panel, [builder.mul(loop.index, INT64(PANEL_WIDTH))])
        weights = [load_bits(group, column) for column in columns]
        ahead = builder.gep(tile.prefetch_start, [builder.mul(loop.index, tile.prefetch_step)])
        for line in range(0, PANEL_WIDTH // 2, 16):
            simd.prefetch(builder, builder.gep(ahead, [INT64(line)]))
        for input_row, row_sums in zip(input_rows, sums, strict=True):
            bits = builder.bitcast(builder.load(builder.gep(input_row, [loop.index])), INT32)
            inputs = emit_splat(builder, bits)
            for weight, total in zip(weights, row_sums, strict=True):
                builder.store(_emit_product(builder, data_type, builder.load(total), inputs, weight), total)

    results = {}
    for row, row_sums in enumerate(sums):
        for column, total in zip(columns, row_sums, strict=True):
            if data_type == DataType.INT8:
                centered = builder.sub(builder.load(total), load_bits(tile.metadata, column))
                scales = simd.load(builder, tile.metadata, INT64(PANEL_WIDTH + column))
                row_scale = emit_splat(builder, builder.load(builder.gep(input_rows[row], [INT64(-LANES)])))
                y = builder.fmul(builder.fmul(builder.sitofp(centered, FLOATS), scales), row_scale)
            else:
                y = builder.bitcast(builder.load(total), FLOATS)
            y = builder.fadd(y, simd.load(builder, tile.metadata, INT64(2 * PANEL_WIDTH + column)))
            results[row, column] = simd.maximum(builder, y, tile.min_output)
    with builder.if_else(cgutils.is_null(builder, tile.residual)) as branches:
        for has_residual, branch in enumerate(branches):
            with branch:
                for (row, column), y in results.items():
                    if has_residual:
                        y = builder.fadd(y, simd.load(builder, get_row(tile.residual, row), INT64(column)))
                    simd.store(builder, get_row(tile.outputs, row), INT64(column), y)


@simd.define_intrinsic(types.void)
def _multiply_tile(builder: ir.IRBuilder, data_type: Any, row_count: Any, arguments: Any) -> None:
    """Branch to the code for `data_type` and `row_count`. `arguments` is a tuple of the fields of _Tile."""
    tile = _Tile(*cgutils.unpack_tuple(builder, arguments))
    end = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(data_type, INT64(TILE_ROWS)), row_count), end)
    for case_type in DataType if HAS_BF16 else (DataType.FLOAT32, DataType.INT8):
        for case_rows in range(1, TILE_ROWS + 1):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(INT64(case_type * TILE_ROWS + case_rows), builder.block)
            _emit_tile(builder, case_type, case_rows, tile)
            builder.branch(end)
    builder.position_at_end(end)


@kernel
def convert_inputs(instruction: Any, workspace: Pointer, stride: int, row_count: int) -> Pointer:
    """Return the source in the weights' type. Int8 scales are per row, for batch invariance."""
    width = instruction.width
    if instruction.data_type == DataType.FLOAT32:
        return advance(workspace, instruction.source)
    for row in range(row_count):
        x = advance(workspace, row * stride + instruction.source)
        scratch = advance(workspace, row * stride + instruction.scratch)
        converted = simd.get_address(advance(scratch, LANES))
        if instruction.data_type == DataType.BFLOAT16:
            for index in range(0, width, LANES):
                simd.store_bfloat16(simd.as_int16(converted), index, simd.load_until(x, index, width))
            continue
        magnitudes = simd.splat(1e-20)
        for index in range(0, width, LANES):
            magnitudes = simd.max_magnitude(magnitudes, simd.load_until(x, index, width))
        scratch[0] = scale = simd.reduce_max_magnitude(magnitudes) / np.float32(127)
        for index in range(0, width, LANES):
            shifted = simd.load_until(x, index, width) / scale + (_ZERO_POINT + 0.5)  # Truncation rounds.
            simd.store_uint8(simd.as_int8(converted), index, shifted)
    return advance(workspace, instruction.scratch + LANES)


@kernel
def multiply_panel(
    instruction: Any,
    column: int,
    inputs: Pointer,
    outputs: Pointer,
    residual: Pointer,
    stride: int,
    row_count: int,
) -> None:
    """Compute the PANEL_WIDTH outputs from `column` on. `inputs` are from `convert_inputs`."""
    group_count = (instruction.width + (1 << instruction.data_type) - 1) >> instruction.data_type
    panel = advance(simd.as_float32(instruction.weights), column * group_count)
    metadata = advance(simd.as_float32(instruction.metadata), 3 * column)
    # Each tile prefetches its share of the next panel, so that memory is read while the multipliers work.
    tile_count = (row_count + TILE_ROWS - 1) // TILE_ROWS
    prefetch_step = (PANEL_WIDTH + tile_count - 1) // tile_count
    prefetch_start = advance(panel, PANEL_WIDTH * group_count)
    residual_stride = stride if simd.get_address(residual) else 0
    row = 0
    for remaining_tiles in range(tile_count, 0, -1):
        tile_rows = (row_count - row) // remaining_tiles
        arguments = (
            advance(inputs, row * stride),
            advance(outputs, row * stride),
            advance(residual, row * residual_stride),
            stride,
            panel,
            group_count,
            metadata,
            instruction.scalar,
            prefetch_start,
            prefetch_step,
        )
        _multiply_tile(instruction.data_type, tile_rows, arguments)
        prefetch_start = advance(prefetch_start, prefetch_step * group_count)
        row += tile_rows


@kernel
def apply_linear(instruction: Any, workspace: Pointer, stride: int, row_count: int) -> None:
    for first_row in range(0, row_count, BLOCK_ROWS):
        block = advance(workspace, first_row * stride)
        block_rows = min(BLOCK_ROWS, row_count - first_row)
        inputs = convert_inputs(instruction, block, stride, block_rows)
        for column in range(0, instruction.size, PANEL_WIDTH):
            outputs = advance(block, instruction.target + column)
            residual = simd.as_float32(0)
            if instruction.other != NO_OPERAND:
                residual = advance(block, instruction.other + column)
            multiply_panel(instruction, column, inputs, outputs, residual, stride, block_rows)
