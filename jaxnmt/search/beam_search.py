"""Beam search over an explicit state. `torchnmt/search/beam_search.py` is its twin.

Greedy search is a beam of 1, and sampling is a beam of 1 with a sampled candidate. Ties are broken by
index: the better parent beam first, then the lower token id.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnmt.model.functional import gather_batched
from jaxnmt.model.kv_cache import KVCache, grow_cache, is_cache_full, reorder_cache
from jaxnmt.model.params import Params
from jaxnmt.model.transformer import Transformer, build_tokens
from jaxnmt.search.constraints import (
    ConstraintState,
    advance_constraints,
    count_remaining_tokens,
    get_next_term_tokens,
    init_constraints,
    reorder_constraints,
    select_by_pareto_rank,
)
from jaxnmt.search.sampling import compute_rng_keys, sample_tokens
from nmtcore.inference.search_options import SearchOptions


class SearchState(NamedTuple):
    cache: KVCache
    last_tokens: Array  # [batch, beams]
    live_ids: Array  # [batch, beams, length]
    live_log_probs: Array  # [batch, beams], best first
    finished_ids: Array  # [batch, beams, length]
    finished_scores: Array  # [batch, beams], best first; -inf where there is no hypothesis yet
    max_lengths: Array  # [batch], in target tokens
    rng_keys: Array  # [batch], for sampling
    shortlist: Array | None  # [batch, vocabulary], True for the allowed tokens
    is_done: Array  # [batch]
    constraints: ConstraintState | None


def _select_active_rows(is_done: np.ndarray) -> np.ndarray:
    """The indices of the unfinished rows, padded with finished ones to one of a few batch sizes.

    Each batch size is compiled. That is so slow for a GPU that only a CPU shrinks its batch.
    """
    row_count = len(is_done)
    while row_count // 4 >= max(2, (~is_done).sum()) and jax.default_backend() == "cpu":
        row_count //= 4
    return np.argsort(is_done, kind="stable")[:row_count]


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    model: Transformer
    options: SearchOptions

    def search(
        self, params: Params, source_ids: Array, seed: int, term_ids: Array | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """From `source_ids` [batch, length] to ids [batch, n_best, length] and scores [batch, n_best]."""
        state = self.init_state(params, source_ids, jnp.uint32(seed), term_ids)
        state = self.run_steps(params, state)
        ids, scores = map(np.array, self.get_n_best(state))
        batch_indices = np.arange(len(source_ids))
        while not state.is_done.all():
            active_rows = _select_active_rows(np.asarray(state.is_done))
            state = self.run_steps(params, self.resize_state(state, active_rows))
            batch_indices = batch_indices[active_rows]
            ids[batch_indices], scores[batch_indices] = self.get_n_best(state)
        return ids, scores

    @functools.partial(jax.jit, static_argnums=0)
    def init_state(
        self, params: Params, source_ids: Array, seed: Array, term_ids: Array | None
    ) -> SearchState:
        config, options = self.model.config, self.options
        batch_size, padded_length = source_ids.shape
        beam_size, pad_id = options.beam_size, config.vocabulary.pad_id
        source = build_tokens(source_ids, pad_id)
        source_lengths = source.segments.sum(1)
        max_lengths = (source_lengths * jnp.float32(options.max_length_ratio)).astype(jnp.int32)
        max_lengths += options.max_length_extra
        buffer_length = int(padded_length * options.max_length_ratio) + options.max_length_extra + 1
        constraints = None
        if term_ids is not None:
            constraints = init_constraints(term_ids, beam_size, pad_id)
            max_lengths += constraints.term_lengths.sum((1, 2))
            buffer_length += term_ids[0].size
        ids = jnp.full((batch_size, beam_size, min(buffer_length, config.max_positions)), pad_id, jnp.int32)
        empty_scores = jnp.full((batch_size, beam_size), -jnp.inf, jnp.float32)
        return SearchState(
            cache=self.model.apply({"params": params}, source, beam_size, method="init_cache"),  # type: ignore[arg-type]
            last_tokens=jnp.full((batch_size, beam_size), config.vocabulary.start_id, jnp.int32),
            live_ids=ids,
            live_log_probs=empty_scores.at[:, 0].set(0),  # The beams start identical, so expand only one.
            finished_ids=ids,
            finished_scores=empty_scores,
            max_lengths=jnp.minimum(max_lengths, config.max_positions),
            rng_keys=compute_rng_keys(source, seed),
            shortlist=self.build_shortlist(source_ids) if constraints is None else None,
            is_done=source_lengths == 0,
            constraints=constraints,
        )

    @functools.partial(jax.jit, static_argnums=0)
    def run_steps(self, params: Params, state: SearchState) -> SearchState:
        """Step until every sentence is done or the KV cache is full."""
        max_slots = self.model.config.max_cache_length
        return jax.lax.while_loop(
            lambda state: ~state.is_done.all() & ~is_cache_full(state.cache, max_slots),
            functools.partial(self.step, params),
            state,
        )

    @functools.partial(jax.jit, static_argnums=0)
    def resize_state(self, state: SearchState, active_rows: np.ndarray) -> SearchState:
        """Keep only `active_rows` of the batch, and grow the KV cache."""
        state = jax.tree.map(lambda x: x[active_rows] if x.ndim else x, state)
        return state._replace(cache=grow_cache(state.cache, self.model.config.max_cache_length))

    def build_shortlist(self, source_ids: Array) -> Array | None:
        config = self.model.config
        if not (config.shortlist and self.options.shortlist):
            return None
        is_allowed = jnp.zeros((len(source_ids), config.vocabulary.target_size), bool)
        is_allowed = is_allowed.at[:, np.array(config.shortlist)].set(True)
        if config.share_embeddings:  # Allow the source's tokens, so that names and numbers can be copied.
            is_allowed = is_allowed.at[jnp.arange(len(source_ids))[:, None], source_ids].set(True)
        return is_allowed

    def expand_beams(self, state: SearchState, logits: Array) -> tuple[Array, Array]:
        """The log-probabilities and ids of each beam's candidate tokens, [batch * beams, candidates]."""
        options, vocabulary = self.options, self.model.config.vocabulary
        _, beam_size, vocabulary_size = logits.shape
        is_banned = jnp.isin(jnp.arange(vocabulary_size), jnp.array(vocabulary.never_generated))
        if state.shortlist is not None:
            logits = jnp.where(state.shortlist[:, None] & ~is_banned, logits, -jnp.inf)
        log_probs = jnp.where(is_banned, -jnp.inf, jax.nn.log_softmax(logits)).reshape(-1, vocabulary_size)
        if options.temperature:
            position = state.cache.position
            tokens = sample_tokens(
                log_probs, state.rng_keys, position, options.temperature, options.top_k, options.top_p
            )[:, None]
            token_log_probs = gather_batched(log_probs, tokens)
        else:
            token_log_probs, tokens = jax.lax.top_k(log_probs, min(2 * beam_size, vocabulary_size))
        if state.constraints is not None:  # Each term's next token is a candidate too.
            term_tokens = get_next_term_tokens(state.constraints).reshape(len(tokens), -1)
            tokens = jnp.concatenate([tokens, term_tokens], 1)
            is_duplicate = jnp.tril(tokens[:, :, None] == tokens[:, None], -1).any(2)
            is_invalid = is_duplicate | (tokens == vocabulary.pad_id)
            token_log_probs = jnp.where(is_invalid, -jnp.inf, gather_batched(log_probs, tokens))
        return token_log_probs, tokens

    def select_candidates(self, state: SearchState, logits: Array) -> tuple[Array, Array, Array]:
        """The best candidates' cumulative log-probabilities, parent beams and tokens: [batch, 2 * beams]."""
        token_log_probs, tokens = self.expand_beams(state, logits)
        batch_size, beam_size = state.live_log_probs.shape
        candidate_count = tokens.shape[1]
        constraints = state.constraints
        log_probs = (state.live_log_probs.reshape(-1, 1) + token_log_probs).reshape(batch_size, -1)
        top_count = beam_size * (min(2, candidate_count) if constraints is None else candidate_count)
        log_probs, indices = jax.lax.top_k(log_probs, top_count)
        parents = indices // candidate_count
        tokens = gather_batched(tokens.reshape(batch_size, -1), indices)
        if constraints is None:
            return log_probs, parents, tokens

        # Drop the candidates that cannot complete their terms before EOS or the length limit.
        constraints = advance_constraints(reorder_constraints(constraints, parents), tokens)
        remaining_counts = count_remaining_tokens(constraints)
        is_eos = tokens == self.model.config.vocabulary.end_id
        remaining_steps = jnp.where(is_eos, 0, state.max_lengths[:, None] - state.cache.position - 1)
        log_probs = jnp.where(remaining_counts > remaining_steps, -jnp.inf, log_probs)
        max_remaining = constraints.term_ids[0].size
        indices = select_by_pareto_rank(log_probs, remaining_counts, 2 * beam_size, max_remaining)
        return (
            gather_batched(log_probs, indices),
            gather_batched(parents, indices),
            gather_batched(tokens, indices),
        )

    def step(self, params: Params, state: SearchState) -> SearchState:
        options, beam_size = self.options, self.options.beam_size
        position = state.cache.position
        logits, cache = self.model.apply({"params": params}, state.last_tokens, state.cache, method="step")
        log_probs, parents, tokens = self.select_candidates(state, logits)
        ids = gather_batched(state.live_ids, parents).at[:, :, position].set(tokens)
        length = position + 1
        is_finished = (tokens == self.model.config.vocabulary.end_id) | (length >= state.max_lengths[:, None])

        length_divisor = length.astype(jnp.float32) ** options.length_penalty
        constraints = state.constraints
        if options.pruning_margin and constraints is None:
            best_log_prob = jnp.maximum(log_probs[:, :1], state.finished_scores[:, :1] * length_divisor)
            log_probs = jnp.where(log_probs < best_log_prob - options.pruning_margin, -jnp.inf, log_probs)

        # Only the first `beam_size` candidates may finish. The others refill the beam.
        scores = log_probs / length_divisor
        scores = jnp.where(is_finished & ~state.is_done[:, None], scores, -jnp.inf)[:, :beam_size]
        merged_scores = jnp.concatenate([state.finished_scores, scores], 1)
        finished_scores, finished_indices = jax.lax.top_k(merged_scores, beam_size)
        merged_ids = jnp.concatenate([state.finished_ids, ids[:, :beam_size]], 1)
        finished_ids = gather_batched(merged_ids, finished_indices)

        live_indices = jax.lax.top_k((~is_finished).astype(jnp.float32), beam_size)[1]
        live_log_probs = gather_batched(jnp.where(is_finished, -jnp.inf, log_probs), live_indices)
        parents, tokens = gather_batched(parents, live_indices), gather_batched(tokens, live_indices)

        is_exact = options.stop == "exact" and options.length_penalty > 0
        best_length = (state.max_lengths if is_exact else length).astype(jnp.float32)
        best_attainable_score = live_log_probs[:, 0] / best_length**options.length_penalty
        # With constraints, stop once `n_best` hypotheses are finished, not `beam_size`:
        # hypotheses with incomplete terms cannot finish, and would keep growing.
        last_rank = -1 if constraints is None else options.n_best - 1
        can_improve = best_attainable_score > finished_scores[:, last_rank]
        if constraints is not None:
            constraints = advance_constraints(reorder_constraints(constraints, parents), tokens)
        return state._replace(
            cache=reorder_cache(cache, parents),  # type: ignore[arg-type]
            last_tokens=tokens,
            live_ids=gather_batched(ids, live_indices),
            live_log_probs=live_log_probs,
            finished_ids=finished_ids,
            finished_scores=finished_scores,
            is_done=state.is_done | ~can_improve,
            constraints=constraints,
        )

    def get_n_best(self, state: SearchState) -> tuple[Array, Array]:
        return state.finished_ids[:, : self.options.n_best], state.finished_scores[:, : self.options.n_best]
