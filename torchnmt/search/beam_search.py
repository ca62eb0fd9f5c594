"""Beam search over an explicit state. `jaxnmt/search/beam_search.py` is its twin.

Greedy search is a beam of 1, and sampling is a beam of 1 with a sampled candidate. Ties are broken by
index: the better parent beam first, then the lower token id.

A batch has a fixed number of slots. Each holds one sentence at its own position, so a sentence can be
admitted as soon as another has finished.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nmtcore.model.config import ModelConfig
from torchnmt.model.functional import gather_batched
from torchnmt.model.kv_cache import KVCache, pad_to_length
from torchnmt.model.transformer import Transformer, build_tokens
from torchnmt.ops.linear import PackedMatrix
from torchnmt.ops.top_k import top_k_by_sorting, top_k_in_blocks
from torchnmt.search.constraints import (
    ConstraintState,
    advance_constraints,
    count_remaining_tokens,
    get_next_term_tokens,
    init_constraints,
    reorder_constraints,
    replace_constraints,
    select_by_pareto_rank,
)
from torchnmt.search.sampling import compute_rng_keys, sample_tokens


class ResolvedSearchOptions(NamedTuple):
    """SearchOptions with its defaults resolved, as a type that TorchScript supports."""

    beam_size: int
    pruning_margin: float
    n_best: int
    length_penalty: float
    stop: str
    max_length_ratio: float
    max_length_extra: int
    shortlist: bool
    temperature: float
    top_k: int
    top_p: float
    seed: int


class Shortlist(NamedTuple):
    ids: Tensor  # [shortlist], ascending: the union of the tokens that the batch's sentences may generate
    bias: Tensor  # [slots, shortlist], -inf for the tokens that a sentence may not generate


class SearchState:
    """The mutable state of a batch. A slot is active while it has a live beam, which is a row of a step."""

    def __init__(self, cache: KVCache, output_matrix: PackedMatrix, pad_id: int) -> None:
        prototype = cache.cross_kv.entries
        slot_count, beam_size = prototype.size(0), cache.beam_size
        self.cache = cache
        self.output_matrix = output_matrix
        self.source_lengths = prototype.new_zeros([slot_count])
        self.max_lengths = prototype.new_ones([slot_count])  # in target tokens
        self.positions = prototype.new_zeros([slot_count])  # decoded by the next step; 0 if inactive
        self.rng_keys = prototype.new_zeros([slot_count])  # for sampling
        # [slots, beams], best first; -inf where there is no hypothesis
        self.live_log_probs = prototype.new_full([slot_count, beam_size], -torch.inf, dtype=torch.float32)
        self.finished_scores = self.live_log_probs.clone()
        self.last_tokens = prototype.new_zeros([slot_count, beam_size])
        # [slots, beams, length], padded
        self.live_ids = prototype.new_full([slot_count, beam_size, 32], pad_id)
        self.finished_ids = self.live_ids.clone()
        self.source_ids = prototype.new_zeros([slot_count, 0])  # Stored only for the shortlist.
        self.shortlist = torch.jit.annotate(Shortlist | None, None)
        self.constraints = torch.jit.annotate(ConstraintState | None, None)
        # Copies on the host, so that a step can size its tensors without waiting for the device.
        self.row_count = 0
        self.active_count = 0
        self.max_position = 0
        self.max_source_length = 0

    def update_counts(self) -> None:
        is_live = self.live_log_probs > -torch.inf
        is_active = is_live.any(1)
        max_source_length = (self.source_lengths * is_active).max()
        tensors = [is_live.sum(), is_active.sum(), self.positions.max(), max_source_length]
        counts: list[int] = torch.stack(tensors).tolist()
        self.row_count, self.active_count, self.max_position, self.max_source_length = counts

    def get_rows(self) -> Tensor:
        """The index of each live beam in [slots * beams]."""
        is_live = self.live_log_probs.view(-1) > -torch.inf
        return torch.nonzero_static(is_live, size=self.row_count)[:, 0]

    def cancel(self, slots: Tensor) -> None:
        self.cache.drop_beams(slots)
        self.live_log_probs.index_fill_(0, slots, -torch.inf)
        self.positions.index_fill_(0, slots, 0)
        self.update_counts()


class BeamSearch(nn.Module):
    never_generated: Tensor
    shortlist_ids: Tensor

    def __init__(self, model: Transformer, config: ModelConfig) -> None:
        super().__init__()
        vocabulary = config.vocabulary
        self.model = model
        self.pad_id, self.end_id = vocabulary.pad_id, vocabulary.end_id
        self.target_size = vocabulary.target_size
        self.max_positions = config.max_positions
        self.has_shared_vocabulary = config.share_embeddings
        self.register_buffer("shortlist_ids", torch.tensor(config.shortlist, dtype=torch.long))
        self.register_buffer("never_generated", torch.tensor(vocabulary.never_generated, dtype=torch.long))

    def search(
        self, source_ids: Tensor, options: ResolvedSearchOptions, term_ids: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """From `source_ids` [batch, length] to ids [batch, n_best, length] and scores [batch, n_best]."""
        batch_size = source_ids.size(0)
        state = self.init_state(batch_size, options.beam_size)
        self.admit(state, torch.arange(batch_size, device=source_ids.device), source_ids, options, term_ids)
        while state.row_count > 0:
            self.step(state, options)
        ids = state.finished_ids[:, : options.n_best]
        max_length = max(1, int((ids != self.pad_id).sum(-1).max()))
        return ids[:, :, :max_length], state.finished_scores[:, : options.n_best]

    def init_cache(self, slot_count: int, beam_size: int) -> KVCache:
        return self.model.decoder.init_cache(slot_count, beam_size)

    def init_state(self, slot_count: int, beam_size: int) -> SearchState:
        output_matrix = self.model.embeddings.get_output_matrix(None)
        return SearchState(self.init_cache(slot_count, beam_size), output_matrix, self.pad_id)

    def admit(
        self,
        state: SearchState,
        slots: Tensor,
        source_ids: Tensor,
        options: ResolvedSearchOptions,
        term_ids: Tensor | None,
    ) -> None:
        """Start the sentences `source_ids` [slots, length] in inactive `slots`."""
        is_token = source_ids != self.pad_id
        source_lengths = is_token.sum(1)
        max_lengths = (source_lengths.float() * options.max_length_ratio).long() + options.max_length_extra
        if term_ids is not None:
            max_lengths += (term_ids != self.pad_id).sum([1, 2])
            constraints = state.constraints
            if constraints is None:
                no_terms = term_ids.new_full([state.positions.size(0), 1, 1], self.pad_id)
                constraints = init_constraints(no_terms, options.beam_size, self.pad_id)
            state.constraints = replace_constraints(constraints, slots, term_ids, self.pad_id)
        elif options.shortlist and self.shortlist_ids.numel() > 0:
            self.update_shortlist(state, slots, source_ids)
        if options.temperature > 0:
            rng_keys = compute_rng_keys(build_tokens(source_ids, self.pad_id), options.seed)
            state.rng_keys.index_copy_(0, slots, rng_keys)
        state.source_lengths.index_copy_(0, slots, source_lengths)
        state.max_lengths.index_copy_(0, slots, max_lengths.clamp(max=self.max_positions))
        state.last_tokens.index_fill_(0, slots, self.model.start_id)
        state.live_ids.index_fill_(0, slots, self.pad_id)
        state.finished_ids.index_fill_(0, slots, self.pad_id)
        state.finished_scores.index_fill_(0, slots, -torch.inf)
        lengths: list[int] = source_lengths.tolist()
        is_active = state.live_log_probs[:, 0] > -torch.inf
        self.encode(state, source_ids, state.cache.allocate_sources(slots, is_token, sum(lengths), is_active))
        # The beams start identical, so only one is live. A row of padding alone has none.
        started_slots = slots[is_token[:, 0]] if 0 in lengths else slots
        state.live_log_probs[:, 0].index_fill_(0, started_slots, 0)
        state.row_count += started_slots.size(0)
        state.active_count += started_slots.size(0)
        state.max_source_length = max(state.max_source_length, max(lengths))

    def encode(self, state: SearchState, source_ids: Tensor, entries: Tensor) -> None:
        self.model.write_cross_kv(build_tokens(source_ids, self.pad_id), state.cache.cross_kv.data, entries)

    def update_shortlist(self, state: SearchState, slots: Tensor, source_ids: Tensor) -> None:
        state.source_ids = pad_to_length(state.source_ids, source_ids.size(1), self.end_id)
        state.source_ids.index_fill_(0, slots, self.end_id)
        if self.has_shared_vocabulary:  # Allow the source's tokens, so that names and numbers can be copied.
            state.source_ids[:, : source_ids.size(1)].index_copy_(0, slots, source_ids)
        is_common = source_ids.new_zeros([self.target_size], dtype=torch.bool)
        is_common.index_fill_(0, self.shortlist_ids, True)
        is_listed = is_common.index_fill(0, state.source_ids.view(-1), True)
        ids = is_listed.nonzero()[:, 0]
        bias = torch.where(is_common[ids], 0.0, -torch.inf).repeat(state.source_ids.size(0), 1)
        bias.scatter_(1, torch.searchsorted(ids, state.source_ids), 0.0)
        bias.index_fill_(1, torch.isin(ids, self.never_generated).nonzero()[:, 0], -torch.inf)
        # Pad with masked EOS ids to a multiple of 256, because oneDNN generates code for each new size.
        padding = [0, -ids.size(0) % 256]
        ids = F.pad(ids, padding, value=float(self.end_id))
        state.shortlist = Shortlist(ids, F.pad(bias, padding, value=-torch.inf))
        state.output_matrix = self.model.embeddings.get_output_matrix(ids)

    def reserve_step(self, state: SearchState) -> None:
        """Grow the state for one more step, in blocks of 32 positions."""
        length = (state.max_position // 32 + 1) * 32
        state.live_ids = pad_to_length(state.live_ids, length, self.pad_id)
        state.finished_ids = pad_to_length(state.finished_ids, length, self.pad_id)
        state.cache.reserve_step(state.row_count, length)

    def compute_logits(self, state: SearchState, rows: Tensor, slots: Tensor) -> Tensor:
        """Decode one position: [rows, vocabulary or shortlist]."""
        cache = state.cache
        decode_step = self.model.decoder.prepare_step(
            rows, cache, state.max_position + 1, state.max_source_length
        )
        states = self.model.step(state.last_tokens.view(-1)[rows], state.positions[slots], cache, decode_step)
        return self.model.logits(states, state.output_matrix)

    def expand_beams(
        self, state: SearchState, rows: Tensor, options: ResolvedSearchOptions
    ) -> tuple[Tensor, Tensor]:
        """The log-probabilities and ids of each row's candidate tokens, [rows, candidates]."""
        slots = rows.div(options.beam_size, rounding_mode="floor")
        logits = self.compute_logits(state, rows, slots)
        shortlist = state.shortlist
        if shortlist is not None:
            logits.add_(shortlist.bias.index_select(0, slots))
        log_probs = torch.log_softmax(logits, -1, out=logits)  # In place: it is the step's largest tensor.
        if shortlist is None:
            log_probs.index_fill_(1, self.never_generated, -torch.inf)
        if options.temperature > 0:
            rng_keys, positions = state.rng_keys[slots], state.positions[slots]
            tokens = sample_tokens(
                log_probs, rng_keys, positions, options.temperature, options.top_k, options.top_p
            )[:, None]
            token_log_probs = log_probs.gather(1, tokens)
        else:
            token_log_probs, tokens = top_k_in_blocks(log_probs, 2 * options.beam_size)
        constraints = state.constraints
        if constraints is not None:  # Each term's next token is a candidate too.
            tokens = torch.cat([tokens, get_next_term_tokens(constraints).flatten(0, 1)[rows]], 1)
            is_duplicate = (tokens[:, :, None] == tokens[:, None]).tril(-1).any(2)
            is_invalid = is_duplicate | (tokens == self.pad_id)
            token_log_probs = torch.where(is_invalid, -torch.inf, log_probs.gather(1, tokens))
        return token_log_probs, tokens if shortlist is None else shortlist.ids[tokens]

    def select_candidates(
        self, state: SearchState, options: ResolvedSearchOptions
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The best candidates' cumulative log-probabilities, parent beams and tokens: [slots, 2 * beams]."""
        rows = state.get_rows()
        token_log_probs, tokens = self.expand_beams(state, rows, options)
        slot_count, beam_size = state.live_log_probs.shape
        candidate_count = tokens.size(1)
        constraints = state.constraints
        # Scatter the live rows into [slots * beams, candidates].
        shape = [slot_count * beam_size, candidate_count]
        log_probs = token_log_probs.new_full(shape, -torch.inf).index_copy_(0, rows, token_log_probs)
        tokens = tokens.new_zeros(shape).index_copy_(0, rows, tokens)
        log_probs = (state.live_log_probs.reshape(-1, 1) + log_probs).view(slot_count, -1)
        top_count = 2 * beam_size if constraints is None else log_probs.size(1)
        log_probs, indices = top_k_by_sorting(log_probs, top_count)
        parents = indices.div(candidate_count, rounding_mode="floor")
        tokens = tokens.view(slot_count, -1).gather(1, indices)
        if constraints is None:
            return log_probs, parents, tokens

        # Drop the candidates that cannot complete their terms before EOS or the length limit.
        constraints = advance_constraints(reorder_constraints(constraints, parents), tokens)
        remaining_counts = count_remaining_tokens(constraints)
        is_eos = tokens == self.end_id
        remaining_steps = torch.where(is_eos, 0, (state.max_lengths - state.positions - 1)[:, None])
        log_probs = torch.where(remaining_counts > remaining_steps, -torch.inf, log_probs)
        indices = select_by_pareto_rank(
            log_probs, remaining_counts, 2 * beam_size, constraints.max_token_count
        )
        return log_probs.gather(1, indices), parents.gather(1, indices), tokens.gather(1, indices)

    def step(self, state: SearchState, options: ResolvedSearchOptions) -> None:
        """Extend each live beam by one token. `torchnmt/ops/cpu/beams.py` is the kernel of these rules."""
        beam_size = options.beam_size
        self.reserve_step(state)
        log_probs, parents, tokens = self.select_candidates(state, options)
        ids = gather_batched(state.live_ids, parents)
        ids.scatter_(2, state.positions[:, None, None].expand(-1, ids.size(1), 1), tokens[:, :, None])
        lengths = state.positions + 1
        is_finished = (tokens == self.end_id) | (state.max_lengths <= lengths)[:, None]

        length_divisors = (lengths.double() ** options.length_penalty).float()[:, None]
        constraints = state.constraints
        if options.pruning_margin > 0 and constraints is None:
            best_log_prob = torch.maximum(log_probs[:, :1], state.finished_scores[:, :1] * length_divisors)
            log_probs = torch.where(log_probs < best_log_prob - options.pruning_margin, -torch.inf, log_probs)

        # Only the first `beam_size` candidates may finish. The others refill the beam.
        scores = torch.where(is_finished, log_probs / length_divisors, -torch.inf)[:, :beam_size]
        merged_scores = torch.cat([state.finished_scores, scores], 1)
        finished_scores, finished_indices = top_k_by_sorting(merged_scores, beam_size)
        merged_ids = torch.cat([state.finished_ids, ids[:, :beam_size]], 1)
        state.finished_ids = gather_batched(merged_ids, finished_indices)
        state.finished_scores = finished_scores

        live_indices = top_k_by_sorting(~is_finished, beam_size)[1]
        live_log_probs = torch.where(is_finished, -torch.inf, log_probs).gather(1, live_indices)
        parents, tokens = parents.gather(1, live_indices), tokens.gather(1, live_indices)

        if options.stop == "exact" and options.length_penalty > 0:
            length_divisors = (state.max_lengths.double() ** options.length_penalty).float()[:, None]
        best_attainable_score = (live_log_probs[:, :1] / length_divisors)[:, 0]
        # With constraints, stop once `n_best` hypotheses are finished, not `beam_size`:
        # hypotheses with incomplete terms cannot finish, and would keep growing.
        last_rank = -1 if constraints is None else options.n_best - 1
        can_improve = best_attainable_score > finished_scores[:, last_rank]
        if constraints is not None:
            state.constraints = advance_constraints(reorder_constraints(constraints, parents), tokens)

        state.live_log_probs = torch.where(can_improve[:, None], live_log_probs, -torch.inf)
        state.live_ids = gather_batched(ids, live_indices)
        state.last_tokens = tokens
        state.positions = lengths * can_improve
        state.cache.reorder(parents, state.live_log_probs > -torch.inf)
        state.update_counts()
