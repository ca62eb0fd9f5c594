"""Linear projections for inference. A weight matrix is packed for the machine that loads it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class PackedMatrix(NamedTuple):
    kernel: str  # plain, float32, bf16 or int8; all but plain are oneDNN's
    weight: Tensor  # [out_features, in_features], in the kernel's memory layout
    scales: Tensor | None  # [out_features], if the weight is quantised to int8
    bias: Tensor | None
    dense_weight: Tensor | None = None  # a float32 copy of a small weight, for inputs of few rows


def pack_plain(weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> PackedMatrix:
    """Prepare a weight for `F.linear`: as float32, except for bf16 on a GPU."""
    is_cuda_bf16 = weight.is_cuda and weight.dtype == torch.bfloat16
    return PackedMatrix("plain", weight if is_cuda_bf16 else weight.float(), scales, bias)


def apply_scales_and_bias(y: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if scales is None else y.mul_(scales)
    return y if bias is None else y.add_(bias)


def project_plain(x: Tensor, matrix: PackedMatrix) -> Tensor:
    y = F.linear(x.to(matrix.weight.dtype), matrix.weight).float()
    return apply_scales_and_bias(y, matrix.scales, matrix.bias)


def unpack_matrix(matrix: PackedMatrix) -> Tensor:
    """Return the weight as a dense [out_features, in_features] tensor."""
    if matrix.kernel == "plain":
        return matrix.weight
    dense = matrix.weight.to_dense()
    if dense.dim() == 4:  # Packed as a 1×1 convolution.
        return dense.flatten(1)
    return dense.t().contiguous() if matrix.kernel == "int8" else dense
