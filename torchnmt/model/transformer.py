"""The encoder-decoder Transformer. `jaxnmt/model/transformer.py` is its twin."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nmtcore.model.config import ModelConfig
from nmtcore.model.positions import compute_sinusoid_table
from torchnmt.model.attention import DecodeStep
from torchnmt.model.kv_cache import KVCache, PagedTable
from torchnmt.model.layers import DecoderLayer, EncoderLayer
from torchnmt.model.masks import AttentionBias, compute_cross_bias
from torchnmt.model.matmul import project
from torchnmt.model.modules import Norm, create_parameter
from torchnmt.ops.linear import PackedMatrix
from torchnmt.ops.paged_attention import build_kv_indices


class Tokens(NamedTuple):
    """A batch whose rows may pack several sentences. Each field is [batch, length]."""

    ids: Tensor
    segments: Tensor  # the 1-based index of the token's sentence in its row; 0 for padding
    positions: Tensor  # the token's index in its sentence


class TransformerOutput(NamedTuple):
    logits: Tensor  # [batch, target, vocabulary]
    encoder_states: Tensor  # [batch, source, width]
    # For each layer, [batch, heads, queries, keys]. Empty unless `need_weights` is set.
    encoder_attention: list[Tensor]
    decoder_attention: list[Tensor]
    cross_attention: list[Tensor]


def build_tokens(ids: Tensor, pad_id: int) -> Tokens:
    """Build Tokens from `ids` [batch, length], with one padded sentence in each row."""
    segments = (ids != pad_id).long()
    return Tokens(ids, segments, (segments.cumsum(1) - 1) * segments)


class Embeddings(nn.Module):
    """The source, target and output embeddings, which may be tied, and the sinusoidal positions."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        vocabulary = config.vocabulary
        source_shape = vocabulary.source_size, config.width
        target_shape = vocabulary.target_size, config.width
        self.target = create_parameter(*target_shape)
        self.source = self.target if config.share_embeddings else create_parameter(*source_shape)
        self.output = self.target if config.tie_output else create_parameter(*target_shape)
        self.output_bias = create_parameter(vocabulary.target_size) if config.output_bias else None
        table = None if config.positions == "relative" else torch.tensor(compute_sinusoid_table(config))
        self.position_table: Tensor | None
        self.register_buffer("position_table", table, persistent=False)

    def look_up_tokens(self, ids: Tensor, is_source: bool) -> Tensor:
        return F.embedding(ids, self.source if is_source else self.target)

    def add_positions(self, x: Tensor, positions: Tensor) -> Tensor:
        if self.position_table is None:
            return x
        return x + self.position_table[positions]

    def get_output_matrix(self, ids: Tensor | None) -> PackedMatrix:
        """The output projection for the tokens `ids`, or for the whole vocabulary if `ids` is None."""
        bias: Tensor | None = self.output_bias
        if ids is None:
            return PackedMatrix("plain", self.output, None, bias)
        return PackedMatrix("plain", self.output[ids], None, None if bias is None else bias[ids])

    def project(self, x: Tensor, output_matrix: PackedMatrix) -> Tensor:
        return project(x, output_matrix)


class LayerStack(nn.Module):
    """The base class of the encoder and the decoder."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.dropout)
        self.final_norm = Norm(config) if config.norm_place == "pre" else nn.Identity()


class Encoder(LayerStack):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.visibility = AttentionBias(config, is_causal=False)  # The name is in stored weight names.
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))

    def forward(self, x: Tensor, segments: Tensor, need_weights: bool) -> tuple[Tensor, list[Tensor]]:
        x = self.dropout(x)
        attention_mask = self.visibility(segments)
        attention_maps: list[Tensor] = []
        for layer in self.layers:
            x, weights = layer(x, attention_mask, need_weights)
            if weights is not None:
                attention_maps.append(weights)
        return self.final_norm(x), attention_maps


class Decoder(LayerStack):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.visibility = AttentionBias(config, is_causal=True)  # The name is in stored weight names.
        self.heads = config.heads
        # The shapes of a layer's tables in the KV cache, with one entry.
        self.cross_table_shape = self.self_table_shape = [2 * config.heads, 1, config.head_size]
        if config.self_attention == "linear":
            self.self_table_shape = [config.heads, 1, config.head_size, config.head_size + 1]
        # Linear attention reads the previous token's entry while it writes the next.
        self.max_cache_length = max(2, config.max_cache_length)
        self.layers: Any = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))

    def forward(
        self, x: Tensor, segments: Tensor, encoder_states: Tensor, source_segments: Tensor, need_weights: bool
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        x = self.dropout(x)
        attention_mask = self.visibility(segments)
        cross_bias = compute_cross_bias(segments, source_segments)
        self_maps: list[Tensor] = []
        cross_maps: list[Tensor] = []
        for layer in self.layers:
            x, self_weights, cross_weights = layer(
                x, attention_mask, encoder_states, cross_bias, need_weights
            )
            if self_weights is not None and cross_weights is not None:
                self_maps.append(self_weights)
                cross_maps.append(cross_weights)
        return self.final_norm(x), self_maps, cross_maps

    def init_cache(self, slot_count: int, beam_size: int) -> KVCache:
        device = self.visibility.buckets.device
        self_kv = torch.zeros([len(self.layers)] + self.self_table_shape, device=device)
        cross_kv = torch.zeros([len(self.layers)] + self.cross_table_shape, device=device)
        return KVCache(
            PagedTable(self_kv, slot_count * beam_size),
            PagedTable(cross_kv, slot_count),
            self.max_cache_length,
        )

    def write_cross_kv(self, encoder_states: Tensor, tables: Tensor, entries: Tensor) -> None:
        for index, layer in enumerate(self.layers):
            layer.cross_attention.write_cross_kv(encoder_states, tables[index], entries)

    def prepare_step(self, rows: Tensor, cache: KVCache, length: int, source_length: int) -> DecodeStep:
        """Append a token to `rows` of `cache`. No row has more than `length` or `source_length` tokens."""
        new_entries = cache.append_entries(rows)
        self_entries = cache.self_kv.get_entries(rows, length)
        cross_entries = cache.cross_kv.get_entries(
            rows.div(cache.beam_size, rounding_mode="floor"), source_length
        )
        position_bias = self.visibility.step(self_entries.size(1))
        return DecodeStep(
            new_entries,
            self_entries[:, 1],
            build_kv_indices(self_entries, self.heads, cache.self_kv.data.size(2), position_bias),
            build_kv_indices(cross_entries, self.heads, cache.cross_kv.data.size(2), None),
        )

    def step(self, x: Tensor, self_kv: Tensor, cross_kv: Tensor, decode_step: DecodeStep) -> Tensor:
        """Decode one position for each row of `x` [rows, width], with the data of a KVCache's tables."""
        for index, layer in enumerate(self.layers):
            x = layer.step(x, self_kv[index], cross_kv[index], decode_step)
        return self.final_norm(x)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.start_id = config.vocabulary.start_id
        self.input_scale = config.width**0.5 if config.scale_embeddings else 1.0
        self.output_scale = config.width**-0.5 if config.scale_output else 1.0
        self.embeddings = Embeddings(config)
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)

    def embed(self, ids: Tensor, positions: Tensor, is_source: bool) -> Tensor:
        x = self.embeddings.look_up_tokens(ids, is_source) * self.input_scale
        return self.embeddings.add_positions(x, positions)

    def encode(self, source: Tokens, need_weights: bool = False) -> tuple[Tensor, list[Tensor]]:
        """Return the encoder states [batch, source, width], and each layer's attention map."""
        x = self.embed(source.ids, source.positions, is_source=True)
        return self.encoder(x, source.segments, need_weights)

    def decode(
        self, source: Tokens, encoder_states: Tensor, target: Tokens, need_weights: bool = False
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Return the decoder states [batch, target, width], and the self- and cross-attention maps.

        Uses teacher forcing: the state at each position predicts `target.ids` at that position.
        """
        input_ids = torch.where(target.positions == 0, self.start_id, target.ids.roll(1, 1))
        x = self.embed(input_ids, target.positions, is_source=False)
        return self.decoder(x, target.segments, encoder_states, source.segments, need_weights)

    def logits(self, decoder_states: Tensor, output_matrix: PackedMatrix | None = None) -> Tensor:
        """Project `decoder_states` [..., width] to [..., vocabulary], or by a shortlist's `output_matrix`."""
        if output_matrix is None:
            output_matrix = self.embeddings.get_output_matrix(None)
        return self.embeddings.project(decoder_states * self.output_scale, output_matrix)

    def forward(self, source: Tokens, target: Tokens, need_weights: bool = False) -> TransformerOutput:
        encoder_states, encoder_maps = self.encode(source, need_weights)
        decoder_states, decoder_maps, cross_maps = self.decode(source, encoder_states, target, need_weights)
        logits = self.logits(decoder_states)
        return TransformerOutput(logits, encoder_states, encoder_maps, decoder_maps, cross_maps)

    def write_cross_kv(
        self, source: Tokens, tables: Tensor, entries: Tensor, max_group_tokens: int = 512
    ) -> None:
        """Encode `source`, one right-padded sentence in each row, into `entries` [batch, source] of `tables`.

        A CPU encodes sentences of equal length together, in groups that fit its cache. That skips the
        padding, which would also change the rounding errors and so, in int8, the translations.
        """
        lengths = source.segments.sum(1).clamp(min=1)
        padded_lengths = lengths if lengths.is_cpu else torch.full_like(lengths, source.ids.size(1))
        for unique_length in torch.unique(padded_lengths):
            length = int(unique_length)
            max_rows = max(1, max_group_tokens // length) if lengths.is_cpu else len(padded_lengths)
            for rows in (padded_lengths == length).nonzero()[:, 0].split(max_rows):
                group = Tokens(
                    source.ids[rows, :length], source.segments[rows, :length], source.positions[rows, :length]
                )
                self.decoder.write_cross_kv(self.encode(group)[0], tables, entries[rows, :length])

    def step(self, last_tokens: Tensor, positions: Tensor, cache: KVCache, decode_step: DecodeStep) -> Tensor:
        """Decode one token for each row, at its own position: from [rows] to decoder states [rows, width]."""
        x = self.embed(last_tokens, positions, is_source=False)
        return self.decoder.step(x, cache.self_kv.data, cache.cross_kv.data, decode_step)
