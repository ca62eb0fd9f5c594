"""The decoder's KV cache, with static shapes for XLA.

Reordering beams copies no keys or values. The beams of a sentence share one buffer, each step writes
one slot of it (an entry for each beam), and `ancestor_mask` selects the entries of a beam's ancestors.
With local attention the buffer is a ring: it stops growing at the window, and the oldest slot is reused.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnmt.model.attention import KeyValuePair
from jaxnmt.model.functional import gather_batched

INITIAL_SLOT_COUNT = 32


class KVCache(NamedTuple):
    position: Array  # [], the position that the next step decodes
    parents: Array  # [batch, beams], each beam's parent in the previous step
    ancestor_mask: Array  # [batch, beams, slots * beams]
    self_kv: list[KeyValuePair]  # for each layer, [batch, heads, slots * beams, head_size]
    cross_kv: list[KeyValuePair]  # for each layer, [batch, heads, source, head_size]
    cross_bias: Array  # [batch, 1, 1, source]


def _create_beam_indices(ancestor_mask: Array) -> Array:
    """[batch, beams], with 0, 1, 2, ... in each row."""
    batch_size, beam_size, _ = ancestor_mask.shape
    return jnp.broadcast_to(jnp.arange(beam_size), (batch_size, beam_size))


def _count_slots(cache: KVCache) -> int:
    _, beam_size, entry_count = cache.ancestor_mask.shape
    return entry_count // beam_size


def create_cache(
    self_kv: list[KeyValuePair],
    cross_kv: list[KeyValuePair],
    cross_bias: Array,
    beam_size: int,
    slot_count: int,
) -> KVCache:
    ancestor_mask = jnp.zeros((len(cross_bias), beam_size, slot_count * beam_size), bool)
    parents = _create_beam_indices(ancestor_mask)
    return KVCache(jnp.int32(0), parents, ancestor_mask, self_kv, cross_kv, cross_bias)


def is_cache_full(cache: KVCache, max_slots: int) -> Array:
    """Whether the cache must grow before the next step. At `max_slots` it wraps around instead."""
    return (cache.position >= _count_slots(cache)) & (_count_slots(cache) < max_slots)


def grow_cache(cache: KVCache, max_slots: int) -> KVCache:
    """Double the slots, up to `max_slots`: memory follows the decoded length, with few shapes to compile."""
    slot_count, beam_size = _count_slots(cache), cache.ancestor_mask.shape[1]
    added_entries = min(slot_count, max_slots - slot_count) * beam_size
    self_kv = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, 0), (0, added_entries), (0, 0)]), cache.self_kv)
    ancestor_mask = jnp.pad(cache.ancestor_mask, [(0, 0), (0, 0), (0, added_entries)])
    return cache._replace(ancestor_mask=ancestor_mask, self_kv=self_kv)


def allocate_slot(cache: KVCache) -> tuple[KVCache, Array]:
    """Return the cache with each beam's next entry unmasked for that beam, and the slot to write."""
    beam_size = cache.ancestor_mask.shape[1]
    write_slot = cache.position % _count_slots(cache)
    identity = _create_beam_indices(cache.ancestor_mask)[..., None] == jnp.arange(beam_size)
    mask = jax.lax.dynamic_update_slice_in_dim(cache.ancestor_mask, identity, write_slot * beam_size, 2)
    return cache._replace(ancestor_mask=mask), write_slot


def advance_cache(cache: KVCache, self_kv: list[KeyValuePair]) -> KVCache:
    """Store a step's `self_kv` and move to the next position."""
    return cache._replace(
        position=cache.position + 1, parents=_create_beam_indices(cache.ancestor_mask), self_kv=self_kv
    )


def reorder_cache(cache: KVCache, parents: Array) -> KVCache:
    """Make each beam continue the beam whose index is in `parents` [batch, beams]."""
    return cache._replace(parents=parents, ancestor_mask=gather_batched(cache.ancestor_mask, parents))
