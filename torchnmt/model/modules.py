"""Basic modules: linear projection and normalisation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nmtcore.model.config import ModelConfig


def create_parameter(*shape: int) -> nn.Parameter:
    """An uninitialised parameter. Both twins take initial values from `nmtcore.model.weights`."""
    return nn.Parameter(torch.empty(shape))


class Linear(nn.Module):
    def __init__(self, config: ModelConfig, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = create_parameter(out_features, in_features)
        self.bias = create_parameter(out_features) if config.biases else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Norm(nn.Module):
    """LayerNorm or RMSNorm, depending on `config.norm`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.is_layer_norm = config.norm == "layer"
        self.epsilon = config.norm_epsilon
        self.gain = create_parameter(config.width)
        self.bias = create_parameter(config.width) if self.is_layer_norm else None

    def forward(self, x: Tensor) -> Tensor:
        if self.is_layer_norm:
            return torch.layer_norm(x, [x.size(-1)], self.gain, self.bias, self.epsilon)
        return torch.rms_norm(x, [x.size(-1)], self.gain, self.epsilon)
