"""oneDNN's float32, bf16 and int8 matrix multiplication for x86 CPUs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnmt.ops.linear import PackedMatrix, apply_scales_and_bias, pack_plain, project_plain


def _pack_int8(weight: Tensor) -> Tensor:
    """With AVX2, pack for oneDNN's 1×1 convolution, because its matmul repacks the weight in each call."""
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        return torch.ops.onednn.qlinear_prepack(weight, None)
    out_features, in_features = weight.shape
    return torch.ops.onednn.qconv_prepack(
        weight[:, :, None, None],
        torch.ones([out_features]),
        1.0,
        128,
        [1, 1],
        [0, 0],
        [1, 1],
        1,
        [1, in_features, 1, 64],
    )


def _matmul_int8(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """`x` is uint8 with zero point 128. oneDNN's kernel for signed input is thousands of times slower."""
    zero_points = torch.zeros([1], dtype=torch.long)
    if weight.dim() == 2:
        return torch.ops.onednn.qlinear_pointwise(
            x, 1.0, 128, weight, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )
    row_count, in_features = x.shape
    channels_last_strides = [row_count * in_features, 1, row_count * in_features, in_features]
    image = x.as_strided([1, in_features, 1, row_count], channels_last_strides)
    y = torch.ops.onednn.qconv_pointwise(
        image,
        1.0,
        128,
        weight,
        scales,
        zero_points,
        None,
        [1, 1],
        [0, 0],
        [1, 1],
        1,
        1.0,
        0,
        torch.float32,
        "none",
        [],
        "",
    )
    return y.permute(0, 2, 3, 1).reshape(row_count, -1)


def _is_int8_exact() -> bool:
    """Whether the largest sums that `quantize_matrix` allows fit the 16-bit accumulator without VNNI."""
    weight = torch.tensor([[127, 1, 1, 127], [-127, -1, -1, -127]], dtype=torch.int8).repeat(8, 16)
    x = torch.full([4, 64], 255, dtype=torch.uint8)
    product = _matmul_int8(x, _pack_int8(weight), torch.ones([16]))
    return bool((product.abs() == 127 * 128 * 32).all())


def pack_onednn(weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> PackedMatrix:
    """Pack a float32, bfloat16 or int8 `weight` for the fastest kernel that is correct on this machine."""
    if not weight.is_cpu or torch.backends.cpu.get_cpu_capability() not in ["AVX2", "AVX512"]:
        return pack_plain(weight, scales, bias)
    # Up to 512 input features, float32 sums 8-bit products exactly, so it is bit-identical to int8.
    dense_weight = weight.float() if weight.numel() <= 1 << 17 and weight.size(1) <= 512 else None
    if weight.dtype == torch.int8 and _is_int8_exact():
        return PackedMatrix("int8", _pack_int8(weight), scales, bias, dense_weight)
    if weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return PackedMatrix("bf16", torch.ops.mkldnn._reorder_linear_weight(weight, 256), scales, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.float(), 256)
    return PackedMatrix("float32", packed, scales, bias, dense_weight)


def _pad_rows(x: Tensor) -> Tensor:
    """Pad `x` to one of a few row counts, because oneDNN generates code for each new one."""
    row_count = x.size(0)
    padding = -row_count % (32 if row_count > 256 else 8 if row_count > 8 else 1)
    return F.pad(x, [0, 0, 0, padding]) if padding > 0 else x


def _project_int8(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Quantise `x` [rows, in_features] and project it. Scales are per row, for batch invariance."""
    row_scales = x.abs().amax(-1, keepdim=True).clamp_(min=1e-20).div_(127)
    shifted = (x / row_scales).add_(128.5)  # The zero point, plus 0.5 so that truncation rounds.
    if weight.is_floating_point():
        y = F.linear(shifted.floor_().sub_(128), weight).mul_(scales)
    else:
        quantized = _pad_rows(shifted.short().byte())  # Casting through int16 is faster.
        y = _matmul_int8(quantized.contiguous(), weight, scales)[: x.size(0)]
    return apply_scales_and_bias(y, row_scales, bias)


def project_onednn(x: Tensor, matrix: PackedMatrix) -> Tensor:
    """Project `x` [..., in_features] to [..., out_features], both float32."""
    kernel, weight, scales, bias, dense_weight = matrix
    if kernel == "plain":
        return project_plain(x, matrix)
    flat_x = x.flatten(0, -2)
    if dense_weight is not None and flat_x.size(0) <= 32:  # oneDNN's call overhead would dominate.
        weight = dense_weight
    if kernel == "int8" and scales is not None:
        y = _project_int8(flat_x, weight, scales, bias)
    elif not weight.is_mkldnn:
        y = apply_scales_and_bias(F.linear(flat_x, weight), scales, bias)
    else:
        y = torch.ops.mkldnn._linear_pointwise(
            _pad_rows(flat_x.to(weight.dtype)), weight, None, "none", [], ""
        )
        y = apply_scales_and_bias(y[: flat_x.size(0)].float(), scales, bias)
    return y if x.dim() == 2 else y.unflatten(0, x.shape[:-1])
