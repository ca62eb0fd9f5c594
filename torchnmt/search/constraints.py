"""Lexical constraints: terms that a translation must contain. See `jaxnmt/search` for its twin."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnmt.model.functional import gather_batched
from torchnmt.ops.top_k import top_k_by_sorting


class ConstraintState(NamedTuple):
    term_ids: Tensor  # [batch, terms, length + 1], padded
    term_lengths: Tensor  # [batch, 1, terms]
    # [batch, hypotheses, terms]: the length of the term's prefix that ends the hypothesis.
    # It stays at the term's length once the term is complete.
    progress: Tensor
    max_token_count: int  # no sentence's terms have more tokens in all


def init_constraints(term_ids: Tensor, beam_size: int, pad_id: int) -> ConstraintState:
    """`term_ids` is [batch, terms, length], padded with `pad_id`."""
    progress = term_ids.new_zeros([term_ids.size(0), beam_size, term_ids.size(1)])
    padded_ids = F.pad(term_ids, [0, 1], value=float(pad_id))
    term_lengths = (term_ids != pad_id).sum(2)[:, None]
    return ConstraintState(padded_ids, term_lengths, progress, int(term_lengths.sum(2).max()))


def replace_constraints(
    constraints: ConstraintState, slots: Tensor, term_ids: Tensor, pad_id: int
) -> ConstraintState:
    """Give the sentences at `slots` the terms `term_ids` [slots, terms, length], with no progress."""
    batch_size, beam_size, old_count = constraints.progress.shape
    old_length, new_count, new_length = constraints.term_ids.size(2) - 1, term_ids.size(1), term_ids.size(2)
    merged_ids = term_ids.new_full(
        [batch_size, max(old_count, new_count), max(old_length, new_length)], pad_id
    )
    merged_ids[:, :old_count, :old_length] = constraints.term_ids[:, :, :-1]
    merged_ids.index_fill_(0, slots, pad_id)[:, :new_count, :new_length].index_copy_(0, slots, term_ids)
    merged = init_constraints(merged_ids, beam_size, pad_id)
    merged.progress[:, :, :old_count] = constraints.progress.index_fill(0, slots, 0)
    return merged


def reorder_constraints(constraints: ConstraintState, parents: Tensor) -> ConstraintState:
    term_ids, term_lengths, progress, max_token_count = constraints
    return ConstraintState(term_ids, term_lengths, gather_batched(progress, parents), max_token_count)


def get_next_term_tokens(constraints: ConstraintState) -> Tensor:
    """[batch, hypotheses, terms]: each term's next token, or padding if the term is complete."""
    return constraints.term_ids.gather(2, constraints.progress.transpose(1, 2)).transpose(1, 2)


def advance_constraints(constraints: ConstraintState, tokens: Tensor) -> ConstraintState:
    """Update the progress for `tokens` [batch, hypotheses], which are appended to the hypotheses."""
    term_ids, term_lengths, progress, max_token_count = constraints
    token = tokens[:, :, None]
    restarted = (token == term_ids[:, None, :, 0]).long()
    advanced = torch.where(token == get_next_term_tokens(constraints), progress + 1, restarted)
    progress = torch.where(progress < term_lengths, advanced, term_lengths)
    return ConstraintState(term_ids, term_lengths, progress, max_token_count)


def count_remaining_tokens(constraints: ConstraintState) -> Tensor:
    """[batch, hypotheses]: a number of tokens that is sufficient to complete all terms."""
    is_incomplete = constraints.progress < constraints.term_lengths
    return (is_incomplete * constraints.term_lengths).sum(2) - (is_incomplete * constraints.progress).amax(2)


def select_by_pareto_rank(
    log_probs: Tensor, remaining_counts: Tensor, count: int, max_remaining: int
) -> Tensor:
    """The indices [batch, count] of the candidates that the fewest other candidates dominate.

    `log_probs` [batch, candidates] is sorted, best first. A candidate dominates a later one if its
    `remaining_counts` is no larger. Ranking by log-probability alone would drop every hypothesis that
    contains an improbable term.
    """
    is_within_count = remaining_counts[:, :, None] <= torch.arange(max_remaining + 1, device=log_probs.device)
    ranks = is_within_count.cumsum(1, dtype=torch.int32).gather(2, remaining_counts[:, :, None])[:, :, 0]
    return top_k_by_sorting(torch.where(log_probs > -torch.inf, -ranks.float(), -torch.inf), count)[1]
