"""The encoder and the decoding step as `torch.export` programs. The caller runs the search around them.

Both caches are dense, [layers, parts, rows, 1 + tokens, ...], so that a caller reorders beams by indexing.
Each row's first entry is zero, as entry 0 of a paged table is.
"""

import io
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nmtcore.model.config import ModelConfig
from nmtcore.model.weights import Weights
from torchnmt.model.attention import DecodeStep
from torchnmt.model.params import weights_to_module
from torchnmt.model.transformer import build_tokens
from torchnmt.ops.paged_attention import build_kv_indices
from torchnmt.runtime.loader import PT2_DECODER_FILE, PT2_ENCODER_FILE


def _index_entries(cache: Tensor) -> Tensor:
    """[rows, 1 + tokens]: each entry's index in a table that is `cache` with its rows flattened."""
    return torch.arange(cache.size(2) * cache.size(3)).view(cache.size(2), cache.size(3))


class _Encoder(nn.Module):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__()
        self.config = config
        self.model: Any = weights_to_module(config, weights)
        self.model.encoder.visibility.is_blockwise = False  # The number of blocks would fix the length.
        # An export stores every parameter of its module, so keep only those that this one reads.
        decoder = self.model.decoder
        self.projections = nn.ModuleList(layer.cross_attention.key_value for layer in decoder.layers)
        self.self_table_shape = decoder.self_table_shape
        del self.model.decoder, self.model.embeddings.target, self.model.embeddings.output

    def forward(self, source_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `source_ids` [rows, length] to the decoder's `source_mask`, `cross_kv` and first `self_kv`."""
        source = build_tokens(source_ids, self.config.vocabulary.pad_id)
        states, _ = self.model.encode(source)
        keys_values = torch.stack([projection(states) for projection in self.projections])
        cross_kv = F.pad(keys_values, [0, 0, 1, 0]).unflatten(3, [-1, self.config.head_size])
        part_count, *entry_shape = self.self_table_shape
        self_kv = torch.zeros(len(self.projections), part_count, source_ids.size(0), *entry_shape)
        return F.pad(source.segments > 0, [1, 0]), cross_kv.movedim(3, 1).contiguous(), self_kv


class _Decoder(nn.Module):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__()
        self.config = config
        self.model: Any = weights_to_module(config, weights)
        del self.model.encoder, self.model.embeddings.source
        for layer in self.model.decoder.layers:
            del layer.cross_attention.key_value

    def forward(
        self, tokens: Tensor, positions: Tensor, source_mask: Tensor, cross_kv: Tensor, self_kv: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From `tokens` and `positions` [rows] to log-probabilities [rows, vocabulary] and `self_kv`."""
        config, decoder = self.config, self.model.decoder
        self_kv = torch.cat([self_kv, torch.zeros_like(self_kv[:, :, :, :1])], 3)
        self_entries, cross_entries = _index_entries(self_kv).flip(1), _index_entries(cross_kv)
        key_count = self_entries.size(1)
        is_key = torch.arange(key_count) <= positions[:, None].clamp(max=config.max_attention_distance)
        position_bias = decoder.visibility.step(key_count)
        decode_step = DecodeStep(
            self_entries[:, 0],
            self_entries[:, 1],
            build_kv_indices(self_entries * is_key, config.heads, self_entries.numel(), position_bias),
            build_kv_indices(cross_entries * source_mask, config.heads, cross_entries.numel(), None),
        )
        x = self.model.embed(tokens, positions, is_source=False)
        states = decoder.step(x, self_kv.flatten(2, 3), cross_kv.flatten(2, 3), decode_step)
        # Linear attention needs only its newest sum.
        next_self_kv = self_kv[:, :, :, -1:].clone() if config.self_attention == "linear" else self_kv
        return self.model.logits(states).log_softmax(-1), next_self_kv


def _serialize_program(module: nn.Module, inputs: tuple[Tensor, ...], dynamic_shapes: Any) -> bytes:
    program = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It contains local source paths.
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def serialize_programs(config: ModelConfig, weights: Weights) -> dict[str, bytes]:
    """The two programs' files, by name."""
    encoder, decoder = (
        module(config, weights).eval().requires_grad_(False) for module in (_Encoder, _Decoder)
    )
    source_ids = torch.full([3, 2], config.vocabulary.end_id)
    source_mask, cross_kv, self_kv = encoder(source_ids)
    tokens, dynamic = source_ids[:, 0].clone(), torch.export.Dim.DYNAMIC
    cache_shape = {2: dynamic, 3: dynamic}
    return {
        PT2_ENCODER_FILE: _serialize_program(encoder, (source_ids,), [[dynamic, dynamic]]),
        PT2_DECODER_FILE: _serialize_program(
            decoder,
            (tokens, torch.ones_like(tokens), source_mask, cross_kv, torch.cat([self_kv] * 5, 3)),
            [[dynamic], [dynamic], [dynamic, dynamic], cache_shape, cache_shape],
        ),
    }


class ProgramScorer:
    """Teacher forcing through the reloaded programs, a token at a time."""

    def __init__(self, files: dict[str, bytes], config: ModelConfig) -> None:
        self._vocabulary = config.vocabulary
        self.encoder, self.decoder = (
            torch.export.load(io.BytesIO(files[name])).module()
            for name in (PT2_ENCODER_FILE, PT2_DECODER_FILE)
        )

    def score(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        source_ids, target_ids = torch.tensor(source), torch.tensor(target)
        source_mask, cross_kv, self_kv = self.encoder(source_ids)
        tokens, scores = torch.full([len(source)], self._vocabulary.start_id), []
        for position, next_tokens in enumerate(target_ids.T):
            positions = torch.full_like(tokens, position)
            log_probs, self_kv = self.decoder(tokens, positions, source_mask, cross_kv, self_kv)
            scores.append(log_probs.gather(1, next_tokens[:, None]))
            tokens = next_tokens
        return np.where(target == self._vocabulary.pad_id, 0, torch.cat(scores, 1).numpy())
