"""Seeded sampling. Each random number depends only on the seed, the source sentence and the position."""

import torch
from torch import Tensor

from torchnmt.model.functional import hash_uint32
from torchnmt.model.transformer import Tokens


def compute_rng_keys(source: Tokens, seed: int) -> Tensor:
    """[batch]: a hash of `seed` and each sentence's tokens, independent of padding."""
    hashes = hash_uint32(source.ids + hash_uint32(source.positions + 1))
    return hash_uint32((hashes * (source.segments > 0)).sum(1) + hash_uint32(hashes.new_full([1], seed)))


def sample_tokens(
    log_probs: Tensor, rng_keys: Tensor, position: Tensor, temperature: float, top_k: int, top_p: float
) -> Tensor:
    """Sample a token for each row of `log_probs` [rows, vocabulary] at its `position` [rows]."""
    logits = (log_probs - log_probs.amax(-1, keepdim=True)) / max(temperature, 1e-6)
    if top_k > 0 and top_k < logits.size(-1):
        min_logit = logits.topk(top_k)[0][:, -1:]
        logits = torch.where(logits < min_logit, -torch.inf, logits)
    probs = logits.softmax(-1)
    if top_p < 1:
        sorted_probs = probs.sort(descending=True)[0]
        is_in_nucleus = sorted_probs.cumsum(-1) - sorted_probs < top_p
        min_prob = torch.where(is_in_nucleus, sorted_probs, 1.0).amin(-1, keepdim=True)
        probs = torch.where(probs < min_prob, 0.0, probs)
    random_bits = hash_uint32(rng_keys + hash_uint32(position + 1))
    uniform = (random_bits >> 8).float() / 2**24
    # Filtered tokens get -1, so that rounding errors in the cumulative sum cannot select them.
    cumulative = torch.where(probs > 0, probs.cumsum(-1), -1.0)
    return (cumulative >= uniform[:, None] * cumulative.amax(-1, keepdim=True)).byte().argmax(-1)
