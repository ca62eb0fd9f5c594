"""Lexical constraints: terms that a translation must contain. See `torchnmt/search` for its twin."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnmt.model.functional import gather_batched


class ConstraintState(NamedTuple):
    term_ids: Array  # [batch, terms, length + 1], padded
    term_lengths: Array  # [batch, 1, terms]
    # [batch, hypotheses, terms]: the length of the term's prefix that ends the hypothesis.
    # It stays at the term's length once the term is complete.
    progress: Array


def init_constraints(term_ids: Array, beam_size: int, pad_id: int) -> ConstraintState:
    """`term_ids` is [batch, terms, length], padded with `pad_id`."""
    progress = jnp.zeros((len(term_ids), beam_size, term_ids.shape[1]), jnp.int32)
    padded_ids = jnp.pad(term_ids, [(0, 0), (0, 0), (0, 1)], constant_values=pad_id)
    return ConstraintState(padded_ids, (term_ids != pad_id).sum(2)[:, None], progress)


def reorder_constraints(constraints: ConstraintState, parents: Array) -> ConstraintState:
    return constraints._replace(progress=gather_batched(constraints.progress, parents))


def get_next_term_tokens(constraints: ConstraintState) -> Array:
    """[batch, hypotheses, terms]: each term's next token, or padding if the term is complete."""
    return jnp.take_along_axis(constraints.term_ids, constraints.progress.swapaxes(1, 2), 2).swapaxes(1, 2)


def advance_constraints(constraints: ConstraintState, tokens: Array) -> ConstraintState:
    """Update the progress for `tokens` [batch, hypotheses], which are appended to the hypotheses."""
    term_ids, term_lengths, progress = constraints
    token = tokens[:, :, None]
    restarted = (token == term_ids[:, None, :, 0]).astype(jnp.int32)
    advanced = jnp.where(token == get_next_term_tokens(constraints), progress + 1, restarted)
    return constraints._replace(progress=jnp.where(progress < term_lengths, advanced, term_lengths))


def count_remaining_tokens(constraints: ConstraintState) -> Array:
    """[batch, hypotheses]: a number of tokens that is sufficient to complete all terms."""
    is_incomplete = constraints.progress < constraints.term_lengths
    return (is_incomplete * constraints.term_lengths).sum(2) - (is_incomplete * constraints.progress).max(2)


def select_by_pareto_rank(log_probs: Array, remaining_counts: Array, count: int, max_remaining: int) -> Array:
    """The indices [batch, count] of the candidates that the fewest other candidates dominate.

    `log_probs` [batch, candidates] is sorted, best first. A candidate dominates a later one if its
    `remaining_counts` is no larger. Ranking by log-probability alone would drop every hypothesis that
    contains an improbable term.
    """
    is_within_count = remaining_counts[:, :, None] <= jnp.arange(max_remaining + 1)
    ranks = jnp.take_along_axis(is_within_count.cumsum(1), remaining_counts[:, :, None], 2)[:, :, 0]
    return jax.lax.top_k(jnp.where(log_probs > -jnp.inf, -ranks.astype(jnp.float32), -jnp.inf), count)[1]
