"""Feed-forward and residual sublayers, and the encoder and decoder layers."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxnmt.model.attention import CrossAttention, DecodeStep, KeyValuePair, SelfAttention
from jaxnmt.model.linear_attention import LinearSelfAttention
from jaxnmt.model.masks import AttentionMask
from jaxnmt.model.modules import ConfiguredModule, Dropout, Linear, Norm

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "swish": jax.nn.silu,
}


class FeedForward(ConfiguredModule):
    def setup(self) -> None:
        hidden_size = self.config.feed_forward_width
        expanded_size = 2 * hidden_size if self.config.gated else hidden_size
        self.expand = Linear(self.config, self.compute_options, expanded_size)
        self.contract = Linear(self.config, self.compute_options, self.config.width)

    def __call__(self, x: Array) -> Array:
        activation = ACTIVATIONS[self.config.activation]
        if self.config.gated:
            gate, hidden = jnp.split(self.expand(x), 2, axis=-1)
            return self.contract(activation(gate) * hidden)
        return self.contract(activation(self.expand(x)))


class Residual(ConfiguredModule):
    """A pre-norm or post-norm residual connection: `add_residual(x, sublayer(apply_pre_norm(x)))`."""

    def setup(self) -> None:
        self.norm = Norm(self.config)
        self.dropout = Dropout(self.config.dropout)

    def apply_pre_norm(self, x: Array) -> Array:
        return self.norm(x) if self.config.norm_place == "pre" else x

    def add_residual(self, x: Array, sublayer_output: Array, dropout_seed: Array | None) -> Array:
        x = x + self.dropout(sublayer_output, dropout_seed)
        return x if self.config.norm_place == "pre" else self.norm(x)


class Layer(ConfiguredModule):
    """The base class of encoder and decoder layers. Hidden states `x` are [batch, length, width]."""

    def setup(self) -> None:
        attention_class = LinearSelfAttention if self.config.self_attention == "linear" else SelfAttention
        self.self_attention = attention_class(self.config, self.compute_options)
        self.self_residual = Residual(self.config)
        self.feed_forward = FeedForward(self.config, self.compute_options)
        self.feed_forward_residual = Residual(self.config)

    def apply_self_attention(
        self, x: Array, attention_mask: AttentionMask, dropout_seed: Array | None
    ) -> tuple[Array, Array]:
        normalized = self.self_residual.apply_pre_norm(x)
        output, weights = self.self_attention(normalized, attention_mask, dropout_seed)
        return self.self_residual.add_residual(x, output, dropout_seed), weights

    def apply_feed_forward(self, x: Array, dropout_seed: Array | None) -> Array:
        output = self.feed_forward(self.feed_forward_residual.apply_pre_norm(x))
        return self.feed_forward_residual.add_residual(x, output, dropout_seed)


class EncoderLayer(Layer):
    def __call__(
        self, x: Array, attention_mask: AttentionMask, dropout_seed: Array | None
    ) -> tuple[Array, Array]:
        x, weights = self.apply_self_attention(x, attention_mask, dropout_seed)
        return self.apply_feed_forward(x, dropout_seed), weights


class DecoderLayer(Layer):
    def setup(self) -> None:
        super().setup()
        self.cross_attention = CrossAttention(self.config, self.compute_options)
        self.cross_residual = Residual(self.config)

    def apply_cross_attention(
        self, x: Array, encoder_states: Array, cross_bias: Array, dropout_seed: Array | None
    ) -> tuple[Array, Array]:
        cross_kv = self.cross_attention.compute_cross_kv(encoder_states)
        normalized = self.cross_residual.apply_pre_norm(x)
        output, weights = self.cross_attention(normalized, cross_kv, cross_bias, dropout_seed)
        return self.cross_residual.add_residual(x, output, dropout_seed), weights

    def __call__(
        self,
        x: Array,
        attention_mask: AttentionMask,
        encoder_states: Array,
        cross_bias: Array,
        dropout_seed: Array | None,
    ) -> tuple[Array, Array, Array]:
        x, self_weights = self.apply_self_attention(x, attention_mask, dropout_seed)
        x, cross_weights = self.apply_cross_attention(x, encoder_states, cross_bias, dropout_seed)
        return self.apply_feed_forward(x, dropout_seed), self_weights, cross_weights

    def step(
        self, x: Array, self_kv: KeyValuePair, cross_kv: KeyValuePair, decode_step: DecodeStep
    ) -> tuple[Array, KeyValuePair]:
        """Decode one position. Return the hidden states [batch, beams, width] and the updated `self_kv`."""
        output, self_kv = self.self_attention.step(self.self_residual.apply_pre_norm(x), self_kv, decode_step)
        x = self.self_residual.add_residual(x, output, None)
        output = self.cross_attention.step(self.cross_residual.apply_pre_norm(x), cross_kv, decode_step)
        x = self.cross_residual.add_residual(x, output, None)
        return self.apply_feed_forward(x, None), self_kv
