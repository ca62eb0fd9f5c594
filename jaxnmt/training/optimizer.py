"""Learning-rate schedules and optimisers, built from Optax."""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jaxnmt.config.schema import OptimizerConfig
from jaxnmt.config.task_schema import AdaptConfig
from jaxnmt.model.params import DOMAIN_CLASSIFIER, Params
from jaxnmt.training.adversarial import CLASSIFIER_OPTIMIZER
from jaxnmt.training.lora import wrap_with_lora

# Relative to the rows' RMS. At the model's learning rate, a short run would still generate <unk>.
_ADDED_ROWS_LEARNING_RATE = 0.02


class _ParameterGroup(NamedTuple):
    optimizer: optax.GradientTransformation
    module_names: list[str]  # top-level keys of the parameters

    def select_modules(self, tree: Params) -> Params:
        return {name: tree[name] for name in self.module_names}


def compute_learning_rate(config: OptimizerConfig, total_steps: int, completed_steps: Array | int) -> Array:
    """Return the learning rate of step `completed_steps` + 1. It is positive at the first and last steps."""
    step = jnp.asarray(completed_steps + 1, jnp.float32)
    warmup_steps = max(config.warmup, 1)
    decay_fraction = jnp.clip((step - warmup_steps) / max(total_steps + 1 - warmup_steps, 1), 0, 1)
    decay = {
        "inverse_sqrt": jnp.sqrt(warmup_steps / step),
        "linear": 1 - decay_fraction,
        "cosine": (1 + jnp.cos(jnp.pi * decay_fraction)) / 2,
    }[config.decay]
    return config.learning_rate * jnp.minimum(step / warmup_steps, decay)


def _wrap_with_stacking(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Pass `inner` one stack [matrices, outputs, inputs] per matrix shape, which devices can shard."""

    def stack_matrices(params: Params) -> tuple[Params, dict[str, list[tuple[str, ...]]]]:
        flat_params = flatten_dict(params)
        paths_by_shape = collections.defaultdict(list)
        for path in sorted(flat_params):
            if path[-1] == "weight":
                paths_by_shape["x".join(map(str, flat_params[path].shape))].append(path)
        stacks = {
            shape: jnp.stack([flat_params.pop(path) for path in paths])
            for shape, paths in paths_by_shape.items()
        }
        return {"stacks": stacks, "others": unflatten_dict(flat_params)}, paths_by_shape

    def update(gradients: Params, state: optax.OptState, params: Params) -> tuple[Params, optax.OptState]:
        stacked_gradients, paths_by_shape = stack_matrices(gradients)
        updates, state = inner.update(stacked_gradients, state, stack_matrices(params)[0])
        flat_updates = flatten_dict(updates["others"])
        for shape, paths in paths_by_shape.items():
            flat_updates.update(zip(paths, updates["stacks"][shape], strict=True))
        return unflatten_dict(flat_updates), state

    return optax.GradientTransformation(lambda params: inner.init(stack_matrices(params)[0]), update)


def _build_muon(config: OptimizerConfig) -> optax.GradientTransformation:
    """Muon for the layers' matrices, and Adam for all other parameters."""
    matrix_axes = optax.contrib.MuonDimensionNumbers(reduction_axis=2, output_axis=1)
    return _wrap_with_stacking(
        optax.contrib.muon(
            1.0,
            consistent_rms=0.2,  # The RMS of Adam's updates, so that both use one learning rate.
            adam_b1=config.beta1,
            adam_b2=config.beta2,
            muon_weight_dimension_numbers=lambda tree: jax.tree.map(
                lambda x: matrix_axes if x.ndim == 3 else None, tree
            ),
        )
    )


def _build_weight_decay_mask(params: Params) -> Params:
    return jax.tree.map_with_path(lambda path, _: not path[-1].key.endswith(("gain", "bias")), params)


def _build_base_optimizer(config: OptimizerConfig, total_steps: int) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        _build_muon(config) if config.name == "muon" else optax.adam(1.0, config.beta1, config.beta2),
        optax.scale_by_param_block_rms() if config.relative else optax.identity(),
        # Negative, because Adam and Muon have already negated the gradient.
        optax.add_decayed_weights(-config.weight_decay, _build_weight_decay_mask),
        optax.scale_by_schedule(lambda step_count: compute_learning_rate(config, total_steps, step_count)),
    )


def _restrict_to_last_rows(
    inner: optax.GradientTransformation, row_count: int
) -> optax.GradientTransformation:
    def slice_rows(tree: Params) -> Params:
        return jax.tree.map(lambda table: table[-row_count:], tree)

    def pad_rows(table: Array, rows: Array) -> Array:
        return jnp.zeros_like(table).at[-row_count:].set(rows)

    def update(gradients: Params, state: optax.OptState, params: Params) -> tuple[Params, optax.OptState]:
        updates, state = inner.update(slice_rows(gradients), state, slice_rows(params))
        return jax.tree.map(pad_rows, params, updates), state

    return optax.GradientTransformation(lambda params: inner.init(slice_rows(params)), update)


def _partition_by_module(
    default_optimizer: optax.GradientTransformation,
    module_optimizers: dict[str, optax.GradientTransformation],
) -> optax.GradientTransformation:
    """Use `module_optimizers` for the top-level keys that it names, and `default_optimizer` for the rest."""

    def group_parameters(params: Params) -> dict[str, _ParameterGroup]:
        default_modules = [name for name in params if name not in module_optimizers]
        return {"model": _ParameterGroup(default_optimizer, default_modules)} | {
            name: _ParameterGroup(module_optimizers[name], [name])
            for name in params
            if name in module_optimizers
        }

    def init(params: Params) -> optax.OptState:
        groups = group_parameters(params)
        return {name: group.optimizer.init(group.select_modules(params)) for name, group in groups.items()}

    def update(gradients: Params, state: optax.OptState, params: Params) -> tuple[Params, optax.OptState]:
        updates: Params = {}
        new_state = {}
        for name, group in group_parameters(params).items():
            group_updates, new_state[name] = group.optimizer.update(
                group.select_modules(gradients), state[name], group.select_modules(params)
            )
            updates |= group_updates
        return updates, new_state

    return optax.GradientTransformation(init, update)


def build_optimizer(
    config: OptimizerConfig,
    total_steps: int,
    adapt: AdaptConfig | None = None,
    seed: int = 0,
    added_token_count: int = 0,
) -> optax.GradientTransformation:
    """Build a run's optimiser. `adapt` selects LoRA and frozen modules; `seed` initialises LoRA's factors.

    The last `added_token_count` embedding rows are new, so they train even if the embeddings are frozen.
    """
    adapt = adapt or AdaptConfig()
    if adapt.lora_rank:  # LoRA already scales its factors relative to their matrices.
        lora_config = config.model_copy(update={"name": "adamw", "relative": False})
        optimizer = wrap_with_lora(_build_base_optimizer(lora_config, total_steps), adapt.lora_rank, seed)
    else:
        optimizer = _build_base_optimizer(config, total_steps)
    module_optimizers: dict[str, optax.GradientTransformation] = {DOMAIN_CLASSIFIER: CLASSIFIER_OPTIMIZER}
    module_optimizers |= dict.fromkeys(adapt.frozen, optax.set_to_zero())
    if added_token_count and "embeddings" in adapt.frozen:
        overrides = {"name": "adamw", "relative": True, "learning_rate": _ADDED_ROWS_LEARNING_RATE}
        adamw = _build_base_optimizer(config.model_copy(update=overrides), total_steps)
        module_optimizers["embeddings"] = _restrict_to_last_rows(adamw, added_token_count)
    return _partition_by_module(optimizer, module_optimizers)
