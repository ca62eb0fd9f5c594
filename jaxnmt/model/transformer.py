"""The encoder-decoder Transformer. `torchnmt/model/transformer.py` is its twin."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxnmt.model.attention import DecodeStep
from jaxnmt.model.kv_cache import INITIAL_SLOT_COUNT, KVCache, advance_cache, allocate_slot, create_cache
from jaxnmt.model.layers import DecoderLayer, EncoderLayer
from jaxnmt.model.masks import AttentionBias, compute_cross_bias
from jaxnmt.model.matmul import project
from jaxnmt.model.modules import ConfiguredModule, Dropout, Norm
from nmtcore.model.positions import compute_sinusoid_table


class Tokens(NamedTuple):
    """A batch whose rows may pack several sentences. Each field is [batch, length]."""

    ids: Array
    segments: Array  # the 1-based index of the token's sentence in its row; 0 for padding
    positions: Array  # the token's index in its sentence


class TransformerOutput(NamedTuple):
    logits: Array  # [batch, target, vocabulary]
    encoder_states: Array  # [batch, source, width]
    # For each layer, [batch, heads, queries, keys]. Under jit, unused attention maps are not computed.
    encoder_attention: list[Array]
    decoder_attention: list[Array]
    cross_attention: list[Array]


def build_tokens(ids: Array, pad_id: int) -> Tokens:
    """Build Tokens from `ids` [batch, length], with one padded sentence in each row."""
    segments = (ids != pad_id).astype(jnp.int32)
    return Tokens(ids, segments, (segments.cumsum(1) - 1) * segments)


class Embeddings(ConfiguredModule):
    """The source, target and output embeddings, which may be tied, and the sinusoidal positions."""

    def setup(self) -> None:
        config, vocabulary = self.config, self.config.vocabulary
        source_shape = vocabulary.source_size, config.width
        target_shape = vocabulary.target_size, config.width
        self.target = self.create_parameter("target", *target_shape)
        self.source = (
            self.target if config.share_embeddings else self.create_parameter("source", *source_shape)
        )
        self.output = self.target if config.tie_output else self.create_parameter("output", *target_shape)
        self.output_bias = (
            self.create_parameter("output_bias", vocabulary.target_size) if config.output_bias else None
        )

    def look_up_tokens(self, ids: Array, is_source: bool) -> Array:
        return jnp.asarray(self.source if is_source else self.target)[ids]

    def add_positions(self, x: Array, positions: Array) -> Array:
        if self.config.positions == "relative":
            return x
        return x + jnp.asarray(compute_sinusoid_table(self.config))[positions]


class LayerStack(ConfiguredModule):
    """The base class of the encoder and the decoder."""

    def setup(self) -> None:
        self.dropout = Dropout(self.config.dropout)
        self.final_norm = Norm(self.config) if self.config.norm_place == "pre" else lambda x: x

    def apply_layer(self, layer: ConfiguredModule, x: Array, *arguments: object) -> Any:
        """Call `layer`, with gradient checkpointing if it is enabled."""
        if not self.compute_options.remat:
            return layer(x, *arguments)
        return nn.remat(lambda layer, x: layer(x, *arguments))(layer, x)


class Encoder(LayerStack):
    def setup(self) -> None:
        super().setup()
        self.visibility = AttentionBias(self.config, is_causal=False)  # The name is in stored weight names.
        self.layers = [
            EncoderLayer(self.config, self.compute_options) for _ in range(self.config.encoder_layers)
        ]

    def __call__(self, x: Array, segments: Array, dropout_seed: Array | None) -> tuple[Array, list[Array]]:
        x = self.dropout(x, dropout_seed)
        attention_mask = self.visibility(segments)
        attention_maps = []
        for layer in self.layers:
            x, weights = self.apply_layer(layer, x, attention_mask, dropout_seed)
            attention_maps.append(weights)
        return self.final_norm(x), attention_maps


class Decoder(LayerStack):
    def setup(self) -> None:
        super().setup()
        self.visibility = AttentionBias(self.config, is_causal=True)  # The name is in stored weight names.
        self.layers = [
            DecoderLayer(self.config, self.compute_options) for _ in range(self.config.decoder_layers)
        ]

    def __call__(
        self,
        x: Array,
        segments: Array,
        encoder_states: Array,
        source_segments: Array,
        dropout_seed: Array | None,
    ) -> tuple[Array, list[Array], list[Array]]:
        x = self.dropout(x, dropout_seed)
        attention_mask = self.visibility(segments)
        cross_bias = compute_cross_bias(segments, source_segments)
        self_maps, cross_maps = [], []
        for layer in self.layers:
            x, self_weights, cross_weights = self.apply_layer(
                layer, x, attention_mask, encoder_states, cross_bias, dropout_seed
            )
            self_maps.append(self_weights)
            cross_maps.append(cross_weights)
        return self.final_norm(x), self_maps, cross_maps

    def init_cache(self, encoder_states: Array, source_segments: Array, beam_size: int) -> KVCache:
        cross_kv = [layer.cross_attention.compute_cross_kv(encoder_states) for layer in self.layers]
        cross_bias = compute_cross_bias(jnp.ones_like(source_segments[:, :1]), source_segments)
        batch_size = len(encoder_states)
        slot_count = min(INITIAL_SLOT_COUNT, self.config.max_cache_length)
        self_kv = [
            layer.self_attention.create_self_kv(batch_size, beam_size, slot_count) for layer in self.layers
        ]
        return create_cache(self_kv, cross_kv, cross_bias, beam_size, slot_count)

    def step(self, x: Array, cache: KVCache) -> tuple[Array, KVCache]:
        cache, write_slot = allocate_slot(cache)
        self_bias = self.visibility.step(cache.ancestor_mask, write_slot)
        decode_step = DecodeStep(write_slot, cache.parents, self_bias, cache.cross_bias)
        self_kv = []
        for index, layer in enumerate(self.layers):
            x, layer_kv = layer.step(x, cache.self_kv[index], cache.cross_kv[index], decode_step)
            self_kv.append(layer_kv)
        return self.final_norm(x), advance_cache(cache, self_kv)


class Transformer(ConfiguredModule):
    def setup(self) -> None:
        self.embeddings = Embeddings(self.config, self.compute_options)
        self.encoder = Encoder(self.config, self.compute_options)
        self.decoder = Decoder(self.config, self.compute_options)

    def embed(self, ids: Array, positions: Array, is_source: bool) -> Array:
        input_scale = self.config.width**0.5 if self.config.scale_embeddings else 1.0
        x = self.embeddings.look_up_tokens(ids, is_source) * input_scale
        return self.embeddings.add_positions(x, positions)

    def encode(self, source: Tokens, dropout_seed: Array | None = None) -> tuple[Array, list[Array]]:
        """Return the encoder states [batch, source, width], and each layer's attention map."""
        x = self.embed(source.ids, source.positions, is_source=True)
        return self.encoder(x, source.segments, dropout_seed)

    def decode(
        self, source: Tokens, encoder_states: Array, target: Tokens, dropout_seed: Array | None = None
    ) -> tuple[Array, list[Array], list[Array]]:
        """Return the decoder states [batch, target, width], and the self- and cross-attention maps.

        Uses teacher forcing: the state at each position predicts `target.ids` at that position.
        """
        start_id = self.config.vocabulary.start_id
        input_ids = jnp.where(target.positions == 0, start_id, jnp.roll(target.ids, 1, 1))
        x = self.embed(input_ids, target.positions, is_source=False)
        return self.decoder(x, target.segments, encoder_states, source.segments, dropout_seed)

    def logits(self, decoder_states: Array) -> Array:
        """Project `decoder_states` [..., width] to [..., vocabulary]."""
        if self.config.scale_output:
            decoder_states = decoder_states * self.config.width**-0.5
        logits = project(decoder_states, self.embeddings.output, self.compute_options)
        return logits if self.embeddings.output_bias is None else logits + self.embeddings.output_bias

    def __call__(self, source: Tokens, target: Tokens) -> TransformerOutput:
        encoder_states, encoder_maps = self.encode(source)
        decoder_states, decoder_maps, cross_maps = self.decode(source, encoder_states, target)
        logits = self.logits(decoder_states)
        return TransformerOutput(logits, encoder_states, encoder_maps, decoder_maps, cross_maps)

    def init_cache(self, source: Tokens, beam_size: int) -> KVCache:
        """Encode `source`, which has one sentence in each row, and create the KV cache for `step`."""
        return self.decoder.init_cache(self.encode(source)[0], source.segments, beam_size)

    def step(self, last_tokens: Array, cache: KVCache) -> tuple[Array, KVCache]:
        """Decode one position: from `last_tokens` [batch, beams] to logits [batch, beams, vocabulary]."""
        x = self.embed(last_tokens, cache.position, is_source=False)
        x, cache = self.decoder.step(x, cache)
        return self.logits(x), cache
