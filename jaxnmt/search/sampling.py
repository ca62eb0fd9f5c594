"""Seeded sampling. Each random number depends only on the seed, the source sentence and the position."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxnmt.model.functional import hash_uint32
from jaxnmt.model.transformer import Tokens


def compute_rng_keys(source: Tokens, seed: Array) -> Array:
    """[batch]: a hash of `seed` and each sentence's tokens, independent of padding."""
    hashes = hash_uint32(source.ids.astype(jnp.uint32) + hash_uint32(source.positions.astype(jnp.uint32) + 1))
    return hash_uint32((hashes * (source.segments > 0)).sum(1, dtype=jnp.uint32) + hash_uint32(seed))


def sample_tokens(
    log_probs: Array, rng_keys: Array, position: Array, temperature: float, top_k: int, top_p: float
) -> Array:
    """Sample one token for each row of `log_probs` [batch, vocabulary], after top-k and top-p filtering."""
    logits = (log_probs - log_probs.max(-1, keepdims=True)) / max(temperature, 1e-6)
    if 0 < top_k < logits.shape[-1]:
        # With a slice instead of `min`, XLA would sort the whole vocabulary.
        min_logit = jax.lax.top_k(logits, top_k)[0].min(-1, keepdims=True)
        logits = jnp.where(logits < min_logit, -jnp.inf, logits)
    probs = jax.nn.softmax(logits)
    if top_p < 1:
        sorted_probs = jnp.sort(probs, descending=True)
        is_in_nucleus = sorted_probs.cumsum(-1) - sorted_probs < top_p
        min_prob = jnp.where(is_in_nucleus, sorted_probs, 1).min(-1, keepdims=True)
        probs = jnp.where(probs < min_prob, 0, probs)
    random_bits = hash_uint32(rng_keys + hash_uint32(position.astype(jnp.uint32) + 1))
    uniform = (random_bits >> 8).astype(jnp.float32) / 2**24
    # Filtered tokens get -1, so that rounding errors in the cumulative sum cannot select them.
    cumulative = jnp.where(probs > 0, probs.cumsum(-1), -1)
    return (cumulative >= uniform[:, None] * cumulative.max(-1, keepdims=True)).argmax(-1)
