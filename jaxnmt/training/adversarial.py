"""Domain-adversarial training: a classifier of general and in-domain sentences, with gradient reversal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxnmt.model.params import Params

# The classifier needs a high learning rate and strong weight decay. If it adapts slowly, the encoder
# defeats it by swapping the two domains' representations, which then never align.
CLASSIFIER_OPTIMIZER = optax.adamw(0.02, weight_decay=1.0)


def init_classifier(width: int, seed: int) -> Params:
    """Create a classifier with one hidden layer. Element 0 of "output" is the bias."""
    hidden = np.random.default_rng(seed).normal(0, 0.25, (width, width))
    return {"hidden": hidden.astype(np.float32), "output": np.zeros(width + 1, np.float32)}


def reverse_gradient(x: Array, strength: float) -> Array:
    """Return `x` unchanged, and multiply its gradient by `-strength`."""
    return jax.lax.stop_gradient(x) - strength * (x - jax.lax.stop_gradient(x))


def compute_domain_loss(classifier: Params, encoded: Array, segments: Array, is_general: Array) -> Array:
    """Sum the binary cross-entropy over source tokens, each represented by its sentence's mean state.

    `encoded` is [rows, length, width]; `segments` and `is_general` are [rows, length].
    """
    same_segment = (segments[:, :, None] == segments[:, None, :]).astype(encoded.dtype)
    sentence_means = jax.nn.standardize(same_segment @ encoded / same_segment.sum(-1, keepdims=True))
    scale = 16 / encoded.shape[-1]  # Makes an update's effect on the logits independent of the width.
    hidden = jnp.tanh(scale * sentence_means @ classifier["hidden"])
    logits = scale * hidden @ classifier["output"][1:] + classifier["output"][0]
    return jnp.where(segments > 0, optax.sigmoid_binary_cross_entropy(logits, is_general), 0).sum()
