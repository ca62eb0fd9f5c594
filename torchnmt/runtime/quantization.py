"""Float32, bf16 and int8 weights, and the inference modules that replace a model's to hold them."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nmtcore.model.config import ModelConfig
from nmtcore.model.weights import Weights, get_weight_shapes
from torchnmt.model.matmul import pack_matrix, project
from torchnmt.model.modules import Linear
from torchnmt.model.transformer import Transformer
from torchnmt.ops.linear import PackedMatrix, unpack_matrix

Precision = Literal["float32", "bf16", "int8"]
DTYPES: dict[Precision, torch.dtype] = {"float32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}


class StoredTensor(NamedTuple):
    values: Tensor
    scales: Tensor | None = None  # of each row, if `values` is int8


StoredWeights = dict[str, StoredTensor]  # by canonical weight name
LinearFactory = Callable[[Tensor, Tensor | None, Tensor | None], Any]  # of (values, scales, bias)


def is_matrix(name: str) -> bool:
    """Whether the weight `name` is stored in an export's precision. All others stay float32."""
    return name.endswith((".weight", "embeddings.source", "embeddings.target", "embeddings.output"))


def quantize_matrix(matrix: Tensor, precision: Precision) -> StoredTensor:
    if precision != "int8":
        return StoredTensor(matrix.to(DTYPES[precision]))
    # Without VNNI, the products of two adjacent weights are accumulated in 16 bits. Keeping each pair's sum
    # in the int8 range prevents overflow, so all CPUs agree. It costs a third of a bit of precision.
    pair_sums = F.pad(matrix, [0, matrix.size(1) % 2]).unflatten(1, [-1, 2]).sum(2)
    scales = torch.cat([matrix, pair_sums], 1).abs().amax(1).clamp(min=1e-20) / 127
    return StoredTensor((matrix / scales[:, None]).round().to(torch.int8), scales)


def quantize_weights(weights: Weights, precision: Precision) -> StoredWeights:
    """Float32 tensors share memory with `weights`."""
    return {
        name: quantize_matrix(torch.from_numpy(array), precision if is_matrix(name) else "float32")
        for name, array in weights.items()
    }


def get_precision(weights: StoredWeights) -> Precision:
    return next(name for name, dtype in DTYPES.items() if dtype == weights["embeddings.target"].values.dtype)


def check_stored_weights(weights: StoredWeights, config: ModelConfig) -> None:
    """Raise ValueError for a shape or a dtype that `config` does not imply. The kernels check no bounds."""
    matrix_dtype = weights["embeddings.target"].values.dtype
    for name, shape in get_weight_shapes(config).items():
        dtype = matrix_dtype if is_matrix(name) and matrix_dtype in DTYPES.values() else torch.float32
        expected = [(dtype, shape), (torch.float32, shape[:1]) if dtype == torch.int8 else None]
        actual = [None if tensor is None else (tensor.dtype, tuple(tensor.shape)) for tensor in weights[name]]
        if actual != expected:
            raise ValueError(f"{name} and its scales are {actual}, but the config needs {expected}")


class PackedLinear(nn.Module):
    """Replaces Linear. `matrix` is unpacked until `__setstate__` runs, which `torch.jit.load` calls."""

    matrix: PackedMatrix

    def __init__(self, values: Tensor, scales: Tensor | None, bias: Tensor | None) -> None:
        super().__init__()
        self.matrix = PackedMatrix("plain", values, scales, bias)

    def __getstate__(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return unpack_matrix(self.matrix), self.matrix.scales, self.matrix.bias

    def __setstate__(self, state: tuple[Tensor, Tensor | None, Tensor | None]) -> None:
        self.matrix = pack_matrix(state[0], state[1], state[2])
        self.training = False

    def get_matrix(self, device: torch.device) -> PackedMatrix:
        """Return the matrix, repacked for `device` if necessary: `Module.to` cannot move a packed matrix."""
        if self.matrix.weight.device != device:
            scales, bias = self.matrix.scales, self.matrix.bias
            self.matrix = pack_matrix(
                unpack_matrix(self.matrix).to(device),
                None if scales is None else scales.to(device),
                None if bias is None else bias.to(device),
            )
        return self.matrix

    def pack(self, values: Tensor, scales: Tensor | None, bias: Tensor | None) -> PackedMatrix:
        return pack_matrix(values, scales, bias)

    def project(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        return project(x, matrix)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.get_matrix(x.device))


class QuantizedTable(nn.Module):
    values: Tensor
    scales: Tensor | None

    def __init__(self, values: Tensor, scales: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("values", values)
        self.register_buffer("scales", scales)

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.values[ids].float()
        scales = self.scales
        return rows if scales is None else rows * scales[ids].unsqueeze(-1)


class PackedEmbeddings(nn.Module):
    """Replaces Embeddings. Tied tables stay tied, in memory and in the exported file."""

    output_bias: Tensor | None

    def __init__(
        self, weights: StoredWeights, positions: Tensor | None, create_linear: LinearFactory
    ) -> None:
        super().__init__()
        self.target = QuantizedTable(*weights["embeddings.target"])
        self.source, self.output = (
            QuantizedTable(*weights[name]) if name in weights else self.target
            for name in ("embeddings.source", "embeddings.output")
        )
        bias = weights.get("embeddings.output_bias")
        self.register_buffer("output_bias", bias.values if bias else None)
        self.projection = create_linear(self.output.values, self.output.scales, self.output_bias)
        precision = get_precision(weights)
        self.position_table = (
            None if positions is None else QuantizedTable(*quantize_matrix(positions, precision))
        )

    def look_up_tokens(self, ids: Tensor, is_source: bool) -> Tensor:
        return self.source(ids) if is_source else self.target(ids)

    def add_positions(self, x: Tensor, positions: Tensor) -> Tensor:
        if self.position_table is None:
            return x
        return x + self.position_table(positions)

    def get_output_matrix(self, ids: Tensor | None) -> PackedMatrix:
        if ids is None:
            return self.projection.get_matrix(self.output.values.device)
        scales, bias = self.output.scales, self.output_bias
        return self.projection.pack(
            self.output.values.index_select(0, ids),
            None if scales is None else scales[ids],
            None if bias is None else bias[ids],
        )

    def project(self, x: Tensor, output_matrix: PackedMatrix) -> Tensor:
        return self.projection.project(x, output_matrix)


def create_packed_linear(values: Tensor, scales: Tensor | None, bias: Tensor | None) -> PackedLinear:
    """A PackedLinear that is packed now, as loading an export would pack it."""
    linear = PackedLinear(values, scales, bias)
    linear.__setstate__((values, scales, bias))
    return linear


def build_inference_model(
    config: ModelConfig, weights: StoredWeights, create_linear: LinearFactory
) -> Transformer:
    """Each projection is removed from `weights` as it is packed, so that memory holds one copy."""
    model: Any = Transformer(config)
    model.embeddings = PackedEmbeddings(weights, model.embeddings.position_table, create_linear)
    for name, module in list(model.named_modules()):
        if isinstance(module, Linear):
            bias = weights[f"{name}.bias"].values if config.biases else None
            model.set_submodule(name, create_linear(*weights.pop(f"{name}.weight"), bias))
    for name, parameter in model.named_parameters():
        parameter.data = weights[name].values
    return model.eval().requires_grad_(False)
