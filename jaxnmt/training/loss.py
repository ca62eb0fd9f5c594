"""The training loss. Losses are sums over tokens, so that batches of any size add up exactly.

Logits are computed for one chunk of tokens at a time, which bounds their memory.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnmt.data.packing import Batch
from jaxnmt.model.params import DOMAIN_CLASSIFIER, Params
from jaxnmt.model.transformer import Tokens, Transformer
from jaxnmt.training.adversarial import compute_domain_loss, reverse_gradient

_MAX_CHUNK_TOKENS_ON_CPU = 512
_MAX_CHUNK_TOKENS_ON_GPU = 4096


class Objective(NamedTuple):
    """The terms of the loss. A weight of 0 disables its term."""

    label_smoothing: float = 0.0
    consistency_weight: float = 0.0  # R-Drop
    soft_weight: float = 0.0  # distillation from soft labels
    temperature: float = 1.0  # of the soft labels
    adversarial_weight: float = 0.0  # strength of the gradient reversal
    frozen_modules: tuple[str, ...] = ()  # top-level keys of the parameters that get no gradient

    @property
    def pass_count(self) -> int:
        """Forward passes per sentence pair, each with different dropout masks."""
        return 2 if self.consistency_weight else 1


class _Labels(NamedTuple):
    ids: Any
    segments: Any  # 0 at padding
    teacher_ids: Any
    teacher_logits: Any


# (embedding parameters, one chunk's decoder states, its labels) -> scalar loss
type _ChunkLoss = Callable[[Params, Array, _Labels], Array]


def _cross_entropy_forward(logits: Array, labels: Array, smoothing: float) -> tuple[Array, tuple[Array, ...]]:
    log_normalizer = jax.nn.logsumexp(logits, -1)
    label_logits = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    losses = log_normalizer - (1 - smoothing) * label_logits - smoothing * logits.mean(-1)
    return losses, (logits, labels, log_normalizer)


def _cross_entropy_backward(
    smoothing: float, residuals: tuple[Array, ...], cotangent: Array
) -> tuple[Array, None]:
    """Makes one pass over the logits, where automatic differentiation makes four."""
    logits, labels, log_normalizer = residuals
    vocabulary_size = logits.shape[-1]
    is_label = jnp.arange(vocabulary_size) == labels[..., None]
    target_probs = is_label * (1 - smoothing) + smoothing / vocabulary_size
    return cotangent[..., None] * (jnp.exp(logits - log_normalizer[..., None]) - target_probs), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def compute_cross_entropy(logits: Array, labels: Array, smoothing: float) -> Array:
    """Label-smoothed cross-entropy [...] of `logits` [..., vocabulary] and `labels` [...]."""
    return _cross_entropy_forward(logits, labels, smoothing)[0]


compute_cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward)


def compute_symmetric_kl(logits: Array) -> Array:
    """(KL(p || q) + KL(q || p)) / 2 [tokens] of two distributions, from `logits` [tokens, 2, vocabulary]."""
    probs = jnp.exp(logits - jax.nn.logsumexp(logits, -1, keepdims=True))
    return ((probs[:, 0] - probs[:, 1]) * (logits[:, 0] - logits[:, 1])).sum(-1) / 2


def compute_distillation_loss(
    logits: Array, teacher_ids: Array, teacher_logits: Array, temperature: float
) -> Array:
    """KL(teacher || student) [...] over the teacher's top k tokens.

    `logits` is [..., vocabulary]; `teacher_ids` and `teacher_logits` are [..., k]. The factor
    temperature² keeps the gradient's magnitude independent of `temperature`.
    """
    teacher_log_probs = jax.nn.log_softmax(teacher_logits.astype(jnp.float32) / temperature)
    student_logits = jnp.take_along_axis(logits, teacher_ids, -1) / temperature
    student_log_probs = student_logits - jax.nn.logsumexp(logits / temperature, -1, keepdims=True)
    return temperature**2 * (jnp.exp(teacher_log_probs) * (teacher_log_probs - student_log_probs)).sum(-1)


def _compute_token_losses(logits: Array, labels: _Labels, objective: Objective) -> Array:
    """Losses [tokens, passes] from `logits` [tokens, passes, vocabulary] and `labels` [tokens, 1, ...]."""
    losses = compute_cross_entropy(logits, labels.ids, objective.label_smoothing)
    if objective.soft_weight:
        distillation_losses = compute_distillation_loss(
            logits, labels.teacher_ids, labels.teacher_logits, objective.temperature
        )
        losses += objective.soft_weight * (distillation_losses - losses)
    if objective.consistency_weight:
        losses += objective.consistency_weight * compute_symmetric_kl(logits)[:, None]
    return jnp.where(labels.segments > 0, losses, 0)


def split_into_chunks(x: Array) -> Array:
    """Reshape [rows, length, ...] to [chunks, chunk_tokens, ...], padding with zeros."""
    tokens = x.reshape(-1, *x.shape[2:])
    max_tokens = _MAX_CHUNK_TOKENS_ON_CPU if jax.default_backend() == "cpu" else _MAX_CHUNK_TOKENS_ON_GPU
    chunk_count = -(-len(tokens) // max_tokens)
    padded = jnp.pad(tokens, [(0, -len(tokens) % chunk_count)] + [(0, 0)] * (tokens.ndim - 1))
    return padded.reshape(chunk_count, -1, *tokens.shape[1:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_chunks(compute_loss: _ChunkLoss, embeddings: Params, states: Array, labels: _Labels) -> Array:
    """Sum `compute_loss` over the leading (chunk) axis of `states` and `labels`."""
    return jax.lax.map(lambda chunk: compute_loss(embeddings, *chunk), (states, labels)).sum()


def _sum_chunks_forward(
    compute_loss: _ChunkLoss, embeddings: Params, states: Array, labels: _Labels
) -> tuple[Array, Any]:
    """Differentiates each chunk in the forward pass, so that its logits are neither stored nor recomputed."""

    def accumulate_chunk(gradient_sum: Params, chunk: tuple[Array, _Labels]) -> tuple[Params, Any]:
        loss, gradients = jax.value_and_grad(compute_loss, (0, 1))(embeddings, *chunk)
        embedding_gradients, state_gradients = gradients
        return jax.tree.map(jnp.add, gradient_sum, embedding_gradients), (loss, state_gradients)

    embedding_gradients, (losses, state_gradients) = jax.lax.scan(
        accumulate_chunk, jax.tree.map(jnp.zeros_like, embeddings), (states, labels)
    )
    return losses.sum(), (embedding_gradients, state_gradients, None)


def _sum_chunks_backward(_: _ChunkLoss, gradients: Any, cotangent: Array) -> Any:
    return jax.tree.map(lambda gradient: cotangent * gradient, gradients)


_sum_chunks.defvjp(_sum_chunks_forward, _sum_chunks_backward)


def compute_summed_loss(
    params: Params, model: Transformer, batch: Batch, objective: Objective, dropout_seed: Array | None
) -> Array:
    """Sum the loss over the target tokens of `batch` [rows, length]. `dropout_seed=None` disables dropout."""
    params = params | {name: jax.lax.stop_gradient(params[name]) for name in objective.frozen_modules}
    pass_count = objective.pass_count
    bound_model = model.bind({"params": params})
    source, target = (Tokens(*(jnp.repeat(x, pass_count, 0) for x in side)) for side in batch.sides)
    encoded = bound_model.encode(source, dropout_seed)[0]
    states = bound_model.decode(source, encoded, target, dropout_seed)[0]
    states = states.reshape(-1, pass_count, *states.shape[1:]).swapaxes(1, 2)  # [rows, length, passes, width]
    labels = _Labels(batch.target.ids, batch.target.segments, batch.teacher_ids, batch.teacher_logits)

    def compute_chunk_loss(embeddings: Params, states: Array, labels: _Labels) -> Array:
        logits = model.bind({"params": {"embeddings": embeddings}}).logits(states)
        labels = jax.tree.map(lambda x: x[:, None], labels)
        return _compute_token_losses(logits, labels, objective).sum() / pass_count

    chunked_states, chunked_labels = jax.tree.map(split_into_chunks, (states, labels))
    loss = _sum_chunks(compute_chunk_loss, params["embeddings"], chunked_states, chunked_labels)
    if objective.adversarial_weight:
        adversarial_loss = compute_domain_loss(
            params[DOMAIN_CLASSIFIER],
            reverse_gradient(encoded[::pass_count], objective.adversarial_weight),
            source.segments[::pass_count],
            jnp.asarray(batch.is_general),
        )
        # Contributes its gradient, but adds 0 to the reported loss.
        loss += adversarial_loss - jax.lax.stop_gradient(adversarial_loss)
    return loss
