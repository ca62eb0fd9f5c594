"""The Torch twin on the CPU kernels: its encoder and its decoding step run as recorded programs."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nmtcore.model.config import ModelConfig
from torchnmt.model.attention import DecodeStep, SelfAttention
from torchnmt.model.kv_cache import KVCache, PagedTable
from torchnmt.model.masks import AttentionBias
from torchnmt.model.transformer import Transformer
from torchnmt.ops.cpu import interpreter
from torchnmt.ops.cpu.attention import get_scratch_size, pad_head_size
from torchnmt.ops.cpu.beams import Beams, Rules
from torchnmt.ops.cpu.instructions import Opcode
from torchnmt.ops.cpu.jit import LANES
from torchnmt.ops.cpu.matmul import PanelMatrix, pack_panels
from torchnmt.ops.cpu.program import Operand, Program, Recorder, project_panels
from torchnmt.ops.cpu.top_log_probs import BLOCK_WIDTH, Candidates, OutputColumns
from torchnmt.ops.paged_attention import compute_paged_attention, write_kv
from torchnmt.runtime.inference_module import InferenceModule
from torchnmt.search.beam_search import ResolvedSearchOptions, SearchState

ENCODER_GROUP_TOKENS = 192  # Sources are encoded in groups whose activations fit the CPU's caches.
# A call takes decoding steps for about this many multiplications, a few milliseconds. Then the scheduler
# can return and admit sentences. Fewer rows than MIN_STEP_ROWS are no faster, as the weights must be read.
MULTIPLICATIONS_PER_CALL = 10**9
MIN_STEP_ROWS = 8


class KernelLinear(nn.Module):
    """Replaces Linear, with the methods of PackedLinear."""

    pack = staticmethod(pack_panels)
    project = staticmethod(project_panels)

    def __init__(self, values: Tensor, scales: Tensor | None, bias: Tensor | None) -> None:
        super().__init__()
        self.matrix = pack_panels(values, scales, bias)

    def get_matrix(self, device: torch.device) -> PanelMatrix:
        return self.matrix

    def forward(self, x: Tensor) -> Tensor:
        return project_panels(x, self.matrix)


class _ModelRecorder(Recorder):
    """Also records attention. A table is given as its layer's index, and KVIndices as an Opcode."""

    def __init__(self, attention_bias: AttentionBias) -> None:
        super().__init__()
        max_offset = attention_bias.max_distance + LANES
        offsets = torch.arange(-max_offset, max_offset + 1)
        # The decoder's keys are listed newest first.
        self._position_bias = attention_bias.look_up_offsets(
            -offsets if attention_bias.is_causal else offsets
        )
        self.handlers |= {
            write_kv: self.write_kv,
            compute_paged_attention: self.attend,
            SelfAttention.attend: self.attend_within_source,
        }

    def embed_tokens(self, model: Any, is_source: bool) -> Any:
        table = model.embeddings.source if is_source else model.embeddings.target
        x = self.create_operand(table.values.size(1))
        self.embed(Opcode.EMBED_TOKENS, x, table.values, table.scales, model.input_scale)
        if positions := model.embeddings.position_table:
            self.embed(Opcode.ADD_POSITIONS, x, positions.values, positions.scales, 1.0)
        return x

    def write_kv(self, keys_values: Operand, layer: int, entries: None = None) -> None:
        self.emit(Opcode.WRITE_KV, keys_values, keys_values, layer=layer)

    def attend(self, queries: Operand, layer: int, opcode: Opcode, scale: float) -> Operand:
        bias = self._position_bias if opcode == Opcode.SELF_ATTENTION else None
        size = 0 if bias is None else bias.size(1)
        return self.emit(opcode, queries, layer=layer, scalar=scale, weights=bias, size=size)

    def attend_within_source(self, attention: SelfAttention, qkv: Operand, *_: Any) -> tuple[Operand, None]:
        """Borrow the source's entries in the first cross-attention table, which are written afterwards."""
        queries, keys_values = qkv.tensor_split([qkv.width // 3], -1)
        self.write_kv(keys_values, 0)
        return self.attend(queries, 0, Opcode.SELF_ATTENTION, attention.scale), None


def _record_encoder(model: Any) -> Program:
    recorder = _ModelRecorder(model.encoder.visibility)
    states, _ = model.encoder(recorder.embed_tokens(model, is_source=True), torch.ones(1, 1), False)
    model.decoder.write_cross_kv(states, range(len(model.decoder.layers)), None)
    return recorder.finish()


def _record_decoder(model: Any) -> Program:
    """The last instruction is the output projection, for `compute_top_log_probs`."""
    recorder = _ModelRecorder(model.decoder.visibility)
    layers = range(len(model.decoder.layers))
    decode_step = DecodeStep(None, None, Opcode.SELF_ATTENTION, Opcode.CROSS_ATTENTION)  # type: ignore[arg-type]
    states = model.decoder.step(recorder.embed_tokens(model, is_source=False), layers, layers, decode_step)
    recorder.handlers[project_panels] = functools.partial(recorder.apply_linear, output_width=BLOCK_WIDTH)
    model.logits(states)
    return recorder.finish()


def _view_as_beams(state: SearchState) -> Beams:
    cache = state.cache
    tensors = [getattr(state, name) for name in Beams._fields[:-3]]
    tensors += cache.self_kv.entries, cache.cross_kv.entries, cache.self_kv.free_entries
    return Beams(*(np.ascontiguousarray(tensor.numpy()) for tensor in tensors))


class KernelModule(InferenceModule):
    """An InferenceModule whose `model` has KernelLinear modules, and softmax attention."""

    def __init__(self, model: Transformer, config: ModelConfig) -> None:
        super().__init__(model.eval(), config)
        self._config = config
        self._encoder, self._decoder = _record_encoder(model), _record_decoder(model)
        projections = self._decoder.instructions[self._decoder.instructions["opcode"] == Opcode.LINEAR]
        self._row_multiplications = int((projections["width"] * projections["size"]).sum())
        # Beside int8's rounding that of float16 is negligible, and it halves what attention reads.
        is_int8 = model.get_buffer("embeddings.target.values").dtype == torch.int8
        self._kv_dtype = torch.float16 if is_int8 else torch.float32
        is_suppressed = np.isin(np.arange(self.target_size), config.vocabulary.never_generated)
        no_shortlist = np.empty(0, np.int64), np.empty((0, 0), np.float32)
        self._all_columns = OutputColumns(*no_shortlist, is_suppressed, int(is_suppressed.sum()))

    def init_cache(self, slot_count: int, beam_size: int) -> KVCache:
        config = self._config
        shape = config.decoder_layers, 1, 1, 2 * config.heads, pad_head_size(config.head_size)
        # The kernels read all heads of an entry together, so their tables have one part.
        data = torch.empty(shape, dtype=self._kv_dtype)
        return KVCache(
            PagedTable(data, slot_count * beam_size), PagedTable(data, slot_count), config.max_cache_length
        )

    def encode(self, state: SearchState, source_ids: Tensor, entries: Tensor) -> None:
        config, table = self._config, state.cache.cross_kv.data
        ids, entry_array = np.ascontiguousarray(source_ids.numpy()), entries.numpy()
        if ids.shape[1] > self.max_positions or not 0 <= ids.min() <= ids.max() < self.source_size:
            raise ValueError("source_ids has an id or a length that the model's tables do not cover")
        group_size = min(len(ids), max(1, ENCODER_GROUP_TOKENS // ids.shape[1]))
        scratch_size = get_scratch_size(config.heads, config.head_size, ids.shape[1])
        memory = self._encoder.allocate_memory(group_size * ids.shape[1], scratch_size, (table, table))
        for start in range(0, len(ids), group_size):
            group = slice(start, start + group_size)
            row_count = interpreter.describe_source_rows(
                ids[group], entry_array[group], config.max_attention_distance, memory.rows
            )
            interpreter.run_program(self._encoder.instructions, memory, row_count)

    def _allocate_step_memory(self, state: SearchState, row_count: int) -> interpreter.Memory:
        config, cache, max_length = self._config, state.cache, state.live_ids.size(2)
        attention_size = get_scratch_size(
            config.heads, config.head_size, max(max_length, state.max_source_length)
        )
        scratch_size = max(attention_size, 2 * cache.beam_size * (4 + max_length))
        return self._decoder.allocate_memory(
            row_count, scratch_size, (cache.self_kv.data, cache.cross_kv.data)
        )

    def compute_logits(self, state: SearchState, rows: Tensor, slots: Tensor) -> Tensor:
        """For sampling and constraints, whose rules have no kernel."""
        memory, beams = self._allocate_step_memory(state, state.row_count), _view_as_beams(state)
        row_count = interpreter.describe_target_rows(beams, state.cache.max_cache_length, memory.rows)
        state.cache.self_kv.allocate(row_count)
        instructions = self._decoder.instructions
        interpreter.run_program(instructions[:-1], memory, row_count)
        states = torch.from_numpy(memory.workspace).narrow(1, instructions[-1]["source"], self._config.width)
        return self.model.embeddings.project(states, state.output_matrix).contiguous()

    def step(self, state: SearchState, options: ResolvedSearchOptions) -> None:
        """Extend each live beam by one or more tokens."""
        if options.temperature > 0 or state.constraints is not None:
            return super().step(state, options)
        self.reserve_step(state)
        instructions, columns = self._decoder.instructions, self._all_columns
        if shortlist := state.shortlist:
            columns = OutputColumns(
                shortlist.ids.numpy(), shortlist.bias.numpy(), np.zeros(len(shortlist.ids), bool), 0
            )
            matrix: Any = state.output_matrix
            instructions = instructions.copy()
            instructions[["size", "weights", "metadata"]][-1] = (
                matrix.out_features,
                matrix.panels.data_ptr(),
                matrix.metadata.data_ptr(),
            )
        max_rows = state.active_count * options.beam_size
        shape = max_rows, 2 * options.beam_size
        step_multiplications = max(state.row_count, MIN_STEP_ROWS) * self._row_multiplications
        entry_count, state.row_count, state.active_count, state.max_position = interpreter.run_search_steps(
            instructions,
            self._allocate_step_memory(state, max_rows),
            _view_as_beams(state),
            Rules(
                float(options.pruning_margin),
                float(options.length_penalty),
                options.stop == "exact",
                self.end_id,
                state.cache.max_cache_length,
            ),
            columns,
            Candidates(np.empty(shape, np.float32), np.empty(shape, np.int64), np.empty((max_rows, 2))),
            max(1, MULTIPLICATIONS_PER_CALL // step_multiplications),
        )
        state.cache.self_kv.allocate(entry_count)
        return None
