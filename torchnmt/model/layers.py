"""Feed-forward and residual sublayers, and the encoder and decoder layers."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from nmtcore.model.config import ModelConfig
from torchnmt.model.attention import CrossAttention, DecodeStep, SelfAttention
from torchnmt.model.linear_attention import LinearSelfAttention
from torchnmt.model.masks import AttentionMask
from torchnmt.model.modules import Linear, Norm

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": functools.partial(nn.ReLU, inplace=True),
    "gelu": functools.partial(nn.GELU, approximate="none"),
    "gelu_tanh": functools.partial(nn.GELU, approximate="tanh"),
    "swish": nn.SiLU,
}


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.is_gated = config.gated
        hidden_size = config.feed_forward_width
        self.expand = Linear(config, config.width, 2 * hidden_size if config.gated else hidden_size)
        self.activation = ACTIVATIONS[config.activation]()
        self.contract = Linear(config, hidden_size, config.width)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_gated:
            gate, hidden = self.expand(x).chunk(2, -1)
            return self.contract(self.activation(gate.contiguous()) * hidden)
        return self.contract(self.activation(self.expand(x)))


class Residual(nn.Module):
    """A pre-norm or post-norm residual connection: `add_residual(x, sublayer(apply_pre_norm(x)))`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.is_pre_norm = config.norm_place == "pre"
        self.dropout_rate = config.dropout
        self.norm = Norm(config)

    def apply_pre_norm(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.is_pre_norm else x

    def add_residual(self, x: Tensor, sublayer_output: Tensor) -> Tensor:
        x = x + (F.dropout(sublayer_output, self.dropout_rate) if self.training else sublayer_output)
        return x if self.is_pre_norm else self.norm(x)


class Layer(nn.Module):
    """The base class of encoder and decoder layers. Hidden states `x` are [batch, length, width]."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        attention_class = LinearSelfAttention if config.self_attention == "linear" else SelfAttention
        self.self_attention = attention_class(config)
        self.self_residual = Residual(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_residual = Residual(config)

    def apply_self_attention(
        self, x: Tensor, attention_mask: AttentionMask, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        normalized = self.self_residual.apply_pre_norm(x)
        output, weights = self.self_attention(normalized, attention_mask, need_weights)
        return self.self_residual.add_residual(x, output), weights

    def apply_feed_forward(self, x: Tensor) -> Tensor:
        output = self.feed_forward(self.feed_forward_residual.apply_pre_norm(x))
        return self.feed_forward_residual.add_residual(x, output)


class EncoderLayer(Layer):
    def forward(
        self, x: Tensor, attention_mask: AttentionMask, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        x, weights = self.apply_self_attention(x, attention_mask, need_weights)
        return self.apply_feed_forward(x), weights


class DecoderLayer(Layer):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.cross_attention = CrossAttention(config)
        self.cross_residual = Residual(config)

    def apply_cross_attention(
        self, x: Tensor, encoder_states: Tensor, cross_bias: Tensor, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        cross_kv = self.cross_attention.compute_cross_kv(encoder_states)
        normalized = self.cross_residual.apply_pre_norm(x)
        output, weights = self.cross_attention(normalized, cross_kv, cross_bias, need_weights)
        return self.cross_residual.add_residual(x, output), weights

    def forward(
        self,
        x: Tensor,
        attention_mask: AttentionMask,
        encoder_states: Tensor,
        cross_bias: Tensor,
        need_weights: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, self_weights = self.apply_self_attention(x, attention_mask, need_weights)
        x, cross_weights = self.apply_cross_attention(x, encoder_states, cross_bias, need_weights)
        return self.apply_feed_forward(x), self_weights, cross_weights

    def step(self, x: Tensor, self_kv: Tensor, cross_kv: Tensor, decode_step: DecodeStep) -> Tensor:
        """Decode one position for each row of `x` [rows, width]."""
        output = self.self_attention.step(self.self_residual.apply_pre_norm(x), self_kv, decode_step)
        x = self.self_residual.add_residual(x, output)
        output = self.cross_attention.step(self.cross_residual.apply_pre_norm(x), cross_kv, decode_step)
        x = self.cross_residual.add_residual(x, output)
        return self.apply_feed_forward(x)
