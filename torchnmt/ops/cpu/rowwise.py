"""Embeddings, norms and activations. `torchnmt/model` has their references."""

import math
from typing import Any

import numpy as np

from torchnmt.ops.cpu import simd
from torchnmt.ops.cpu.instructions import NO_OPERAND, DataType, Opcode
from torchnmt.ops.cpu.jit import LANES, kernel
from torchnmt.ops.cpu.simd import Pointer, Vector, advance, fma, load, load_until, splat, store

LN_2 = math.log(2)
_LN_2_HIGH = 0.693359375  # Its product with a small integer is exact in float32.
_ROUNDING_BIAS = 1.5 * 2**23  # Adding it rounds a float32 to an integer, which is then in the lowest bits.
_GELU_TANH_FACTOR = 2 * math.sqrt(2 / math.pi)


@kernel
def compute_scaled_exp(x: Vector, exponent: float) -> Vector:
    """exp(x) / 2 ** exponent, at least 2 ** -120, for an integer `exponent`. It changes no mantissa."""
    x = simd.maximum(x, (exponent - 120) * LN_2)
    bias = _ROUNDING_BIAS + 127 - exponent
    biased_exponents = fma(x, 1 / LN_2, bias)
    powers = biased_exponents - bias
    remainder = fma(powers, _LN_2_HIGH - LN_2, fma(powers, -_LN_2_HIGH, x))
    # A least-squares fit of exp for |remainder| <= ln(2) / 2. Its relative error is 1.1e-7.
    y = fma(remainder, 0.008261534, 0.041898772)
    y = fma(fma(y, remainder, 0.16668115), remainder, 0.49999141)
    y = fma(fma(y, remainder, 0.99999953), remainder, 1.0)
    return y * simd.shift_into_exponent(biased_exponents)


@kernel
def _multiply_by_sigmoid(x: Vector, logits: Vector) -> Vector:
    return x / (compute_scaled_exp(simd.maximum(logits, -80.0) * -1.0, 0.0) + 1.0)


@kernel
def _compute_erf(x: Vector) -> Vector:
    """Abramowitz and Stegun's formula 7.1.26, whose absolute error is 1.5e-7."""
    t = splat(1.0) / fma(simd.copy_sign(x, 1.0), 0.3275911, 1.0)
    y = fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741)
    y = fma(fma(y, t, -0.284496736), t, 0.254829592) * t
    return simd.copy_sign(splat(1.0) - y * compute_scaled_exp(x * x * -1.0, 0.0), x)


@kernel
def apply_elementwise(instruction: Any, workspace: Pointer, stride: int, row_count: int) -> None:
    opcode, has_other = instruction.opcode, instruction.other != NO_OPERAND
    for row in range(row_count):
        values = advance(workspace, row * stride)
        for index in range(0, instruction.width, LANES):
            x = load(values, instruction.source + index)
            if opcode == Opcode.MULTIPLY:
                y = x * (load(values, instruction.other + index) if has_other else splat(instruction.scalar))
            elif opcode == Opcode.RELU:
                y = simd.maximum(x, 0.0)
            elif opcode == Opcode.GELU:
                y = x * fma(_compute_erf(x * 0.5**0.5), 0.5, 0.5)
            elif opcode == Opcode.GELU_TANH:
                y = _multiply_by_sigmoid(x, x * fma(x * x, 0.044715 * _GELU_TANH_FACTOR, _GELU_TANH_FACTOR))
            else:
                y = _multiply_by_sigmoid(x, x)
            store(values, instruction.target + index, y)


@kernel
def apply_norm(instruction: Any, workspace: Pointer, stride: int, row_count: int) -> None:
    """The gain and the bias are padded to whole vectors."""
    width, is_layer_norm = instruction.width, instruction.opcode == Opcode.LAYER_NORM
    gain, bias = simd.as_float32(instruction.weights), simd.as_float32(instruction.metadata)
    for row in range(row_count):
        x = advance(workspace, row * stride + instruction.source)
        y = advance(workspace, row * stride + instruction.target)
        sums = squares = splat(0.0)
        if is_layer_norm:
            for index in range(0, width, LANES):
                sums += load_until(x, index, width)
        mean = simd.reduce_sum(sums) / np.float32(width)
        for index in range(0, width, LANES):
            centered = simd.keep_lanes(load(x, index) - mean, width - index, 0.0)
            squares = fma(centered, centered, squares)
        factor = np.float32(1) / np.sqrt(simd.reduce_sum(squares) / np.float32(width) + instruction.scalar)
        for index in range(0, width, LANES):
            store(y, index, fma((load(x, index) - mean) * factor, load(gain, index), load(bias, index)))


@kernel
def apply_embedding(instruction: Any, workspace: Pointer, stride: int, rows: Any, row_count: int) -> None:
    width, table, factor = instruction.width, instruction.weights, instruction.scalar
    is_token = instruction.opcode == Opcode.EMBED_TOKENS
    for row in range(row_count):
        table_row = rows[row].token if is_token else rows[row].position
        y = advance(workspace, row * stride + instruction.target)
        if is_token:
            for index in range(0, width, LANES):
                store(y, index, splat(0.0))
        offset = table_row * width
        if instruction.data_type == DataType.INT8:
            scale = simd.as_float32(instruction.metadata)[table_row]
            for index in range(width):
                y[index] += np.float32(simd.as_int8(table)[offset + index]) * scale * factor
        elif instruction.data_type == DataType.BFLOAT16:
            for index in range(width):
                y[index] += np.int32(simd.as_int16(table)[offset + index] << 16).view(np.float32) * factor
        else:
            for index in range(width):
                y[index] += simd.as_float32(table)[offset + index] * factor
