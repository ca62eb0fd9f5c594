"""LoRA as an optimiser. The factors are optimiser state, so the parameters always hold the merged model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jaxnmt.model.params import Params

# For each matrix's name: "up" (LoRA's B) [outputs, rank] and "down" (LoRA's A) [rank, inputs].
type Factors = dict[str, dict[str, Array]]


class LoraState(NamedTuple):
    """Each matrix equals its initial value plus gain * up @ down."""

    factors: Factors
    gains: dict[str, Array]  # RMS row norm of each initial matrix; T5's differ by a factor of 100
    inner: optax.OptState


def wrap_with_lora(inner: optax.GradientTransformation, rank: int, seed: int) -> optax.GradientTransformation:
    """Apply `inner` to low-rank factors of every ".weight" matrix. Other parameters get zero updates."""

    def init(params: Params) -> LoraState:
        flat_params = flatten_dict(params, sep=".")
        matrices = {name: value for name, value in flat_params.items() if name.endswith(".weight")}
        rng_keys = jax.random.split(jax.random.key(seed), len(matrices))
        factors = {
            name: {
                "up": jnp.zeros((len(matrix), rank)),
                "down": jax.random.normal(rng_key, (rank, matrix.shape[1])) * matrix.shape[1] ** -0.5,
            }
            for rng_key, (name, matrix) in zip(rng_keys, sorted(matrices.items()), strict=True)
        }
        gains = {name: jnp.sqrt(jnp.square(matrix).sum() / len(matrix)) for name, matrix in matrices.items()}
        return LoraState(factors, gains, inner.init(factors))

    def update(gradients: Params, state: LoraState, params: Params) -> tuple[Params, LoraState]:
        def compute_deltas(factors: Factors) -> dict[str, Array]:
            return {
                name: state.gains[name] * jnp.matmul(pair["up"], pair["down"], precision="highest")
                for name, pair in factors.items()
            }

        flat_gradients = flatten_dict(gradients, sep=".")
        old_deltas, compute_vjp = jax.vjp(compute_deltas, state.factors)
        (factor_gradients,) = compute_vjp({name: flat_gradients[name] for name in old_deltas})
        factor_updates, inner_state = inner.update(factor_gradients, state.inner, state.factors)
        factors = optax.apply_updates(state.factors, factor_updates)
        updates = optax.tree.zeros_like(flat_gradients) | optax.tree.sub(compute_deltas(factors), old_deltas)
        return unflatten_dict(updates, "."), LoraState(factors, state.gains, inner_state)

    return optax.GradientTransformation(init, update)
