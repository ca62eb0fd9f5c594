"""Conversion of the model directory's flat weights to a Torch module."""

import torch

from nmtcore.model.config import ModelConfig
from nmtcore.model.weights import Weights
from torchnmt.model.transformer import Transformer


def weights_to_module(config: ModelConfig, weights: Weights) -> Transformer:
    """Build a Transformer in evaluation mode, whose parameters share memory with `weights`."""
    model = Transformer(config)
    for name, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(weights[name])
    return model.eval()
