"""One optimiser step, as a pure function of the state, the batch and the seed."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxnmt.config.schema import Config, TrainConfig
from jaxnmt.data.packing import Batch
from jaxnmt.model.functional import hash_uint32
from jaxnmt.model.params import DOMAIN_CLASSIFIER, Params, weights_to_params
from jaxnmt.model.transformer import Transformer
from jaxnmt.training.adversarial import init_classifier
from jaxnmt.training.loss import Objective, compute_summed_loss
from jaxnmt.training.optimizer import build_optimizer
from jaxnmt.training.precision import select_compute_options
from nmtcore.model.config import ModelConfig
from nmtcore.model.weights import Weights

MESH_AXIS = "devices"


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState


class GradientSums(NamedTuple):
    """Sums over all micro-batches and devices."""

    loss: Array
    gradients: Params
    token_count: Array
    signal_number: Array  # the maximum over devices, not a sum


class StepMetrics(NamedTuple):
    """The results of one step, identical on every host."""

    loss: Array  # summed over target tokens
    token_count: Array
    is_finite: Array  # False if the loss or the gradient is not finite, and the update was skipped
    signal_number: Array  # of a signal that any host has received, or 0


def split_batch(batch: Batch, micro_batch_count: int) -> Batch:
    """Reshape [rows, ...] to [micro_batch_count, rows / micro_batch_count, ...]."""
    return jax.tree.map(lambda x: x.reshape(micro_batch_count, -1, *x.shape[1:]), batch)


def accumulate_gradients(
    params: Params, model: Transformer, micro_batches: Batch, objective: Objective, dropout_seed: Array
) -> tuple[Array, Params]:
    """Sum the loss and its gradient over `micro_batches` [micro_batches, rows, length]."""

    def compute_loss_and_gradients(index: Array | int) -> tuple[Array, Params]:
        batch = jax.tree.map(lambda x: jnp.asarray(x)[index], micro_batches)
        batch_seed = dropout_seed.at[0].set(hash_uint32(dropout_seed[0] + jnp.uint32(index)))
        return jax.value_and_grad(compute_summed_loss)(params, model, batch, objective, batch_seed)

    def add_micro_batch(index: Array, sums: tuple[Array, Params]) -> tuple[Array, Params]:
        return jax.tree.map(jnp.add, sums, compute_loss_and_gradients(index))

    micro_batch_count = len(micro_batches.target.ids)
    if micro_batch_count == 1:
        return compute_loss_and_gradients(0)
    zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
    return jax.lax.fori_loop(0, micro_batch_count, add_micro_batch, zeros)


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """The two halves of a step, which `DeviceMesh` compiles: `compute_gradients` and `apply_gradients`."""

    model: Transformer
    optimizer: optax.GradientTransformation
    config: TrainConfig
    objective: Objective

    @classmethod
    def from_config(cls, config: Config, model_config: ModelConfig) -> Self:
        train, adapt, distill = config.train, config.adapt, config.distill
        added_token_count = model_config.vocabulary.added_size
        objective = Objective(
            label_smoothing=train.label_smoothing,
            consistency_weight=train.consistency,
            soft_weight=distill.soft_weight if distill.has_soft_labels else 0.0,
            temperature=distill.temperature,
            adversarial_weight=adapt.adversarial,
            # The embedding rows of added tokens need their gradient.
            frozen_modules=tuple(
                name for name in adapt.frozen if name != "embeddings" or not added_token_count
            ),
        )
        optimizer = build_optimizer(config.optimizer, train.steps, adapt, train.seed, added_token_count)
        model = Transformer(model_config, select_compute_options(train, model_config))
        return cls(model, optimizer, train, objective)

    def without_consistency_loss(self) -> Self:
        return dataclasses.replace(self, objective=self.objective._replace(consistency_weight=0.0))

    def init_state(self, weights: Weights) -> TrainState:
        params = weights_to_params(weights)
        if self.objective.adversarial_weight:
            params[DOMAIN_CLASSIFIER] = init_classifier(self.model.config.width, self.config.seed)
        params = jax.device_put(params)
        return TrainState(params, jax.jit(self.optimizer.init)(params))

    def compute_gradients(
        self, params: Params, micro_batches: Batch, step_index: Array, signal_numbers: Array
    ) -> GradientSums:
        """Compute one device's gradients from its rows, and all-reduce them over MESH_AXIS."""
        step_seed = hash_uint32(hash_uint32(jnp.uint32(self.config.seed)) + step_index)
        dropout_seed = jnp.stack([step_seed, jax.lax.axis_index(MESH_AXIS).astype(jnp.uint32)])
        loss, gradients = accumulate_gradients(
            params, self.model, micro_batches, self.objective, dropout_seed
        )
        token_count = (micro_batches.target.segments > 0).sum()
        loss, gradients, token_count = jax.lax.psum((loss, gradients, token_count), MESH_AXIS)
        return GradientSums(loss, gradients, token_count, jax.lax.pmax(signal_numbers.max(), MESH_AXIS))

    def apply_gradients(self, state: TrainState, sums: GradientSums) -> tuple[TrainState, StepMetrics]:
        """Update `state`, unless the loss or the gradient is not finite."""
        # One global division gives all tokens equal weight, whichever micro-batch and device they are in.
        gradients = jax.tree.map(lambda gradient: gradient / jnp.maximum(sums.token_count, 1), sums.gradients)
        updates, optimizer_state = self.optimizer.update(gradients, state.optimizer, state.params)
        new_state = TrainState(optax.apply_updates(state.params, updates), optimizer_state)
        is_finite = jnp.isfinite(sums.loss + optax.tree.norm(gradients))
        state = jax.tree.map(lambda new, old: jnp.where(is_finite, new, old), new_state, state)
        return state, StepMetrics(sums.loss, sums.token_count, is_finite, sums.signal_number)
