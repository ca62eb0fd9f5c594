"""The loss, its gradient and the optimisers, against unchunked and Torch references."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from jax.flatten_util import ravel_pytree

from jaxnmt.config.schema import OptimizerConfig
from jaxnmt.data.packing import Batch
from jaxnmt.model.matmul import ComputeOptions, matmul
from jaxnmt.model.modules import Dropout
from jaxnmt.model.params import params_to_weights, weights_to_params
from jaxnmt.model.transformer import Transformer, build_tokens
from jaxnmt.training.loss import Objective, compute_summed_loss, compute_symmetric_kl, split_into_chunks
from jaxnmt.training.optimizer import build_optimizer, compute_learning_rate
from jaxnmt.training.precision import get_unsupported_reason
from jaxnmt.training.step import accumulate_gradients, split_batch
from nmtcore.inference.probe import compute_relative_error
from tests.support.builders import PAD_ID, create_random_ids, create_random_weights, create_small_config
from tests.support.processes import run_python

FLOAT32 = ComputeOptions()
BF16 = ComputeOptions(jnp.bfloat16)
UNEVEN_BATCH = Batch(
    *(
        build_tokens(jnp.asarray(create_random_ids(lengths)), PAD_ID)
        for lengths in ([5, 60, 0, 9], [3, 60, 0, 1])
    )
)


def compute_flat_gradient(batches, options=FLOAT32, seed=0, **config_overrides):
    config = create_small_config(
        **{"dropout": 0.0, "encoder_layers": 1, "decoder_layers": 1} | config_overrides
    )
    accumulate = jax.jit(accumulate_gradients, static_argnums=(1, 3))
    _, gradients = accumulate(
        weights_to_params(create_random_weights(config)),
        Transformer(config, options),
        batches,
        Objective(0.1),
        jnp.uint32([seed, 0]),
    )
    return np.concatenate([value.ravel() for value in params_to_weights(gradients).values()])


def test_micro_batches_of_3_and_60_tokens_give_the_gradient_of_one_large_batch():
    assert (
        compute_relative_error(
            compute_flat_gradient(split_batch(UNEVEN_BATCH, 4)),
            compute_flat_gradient(split_batch(UNEVEN_BATCH, 1)),
        )
        < 1e-5
    )


def test_devices_with_3_and_60_tokens_give_the_gradient_of_one_large_batch():
    program = """
import jax
from jax.flatten_util import ravel_pytree
from jaxnmt.config.schema import TrainConfig
from jaxnmt.training.sharding import DeviceMesh, gather_to_host
from jaxnmt.training.step import TrainStep
from tests.jaxnmt.training.test_step import *
config = create_small_config(encoder_layers=1, decoder_layers=1, dropout=0.3)
step = TrainStep(Transformer(config), optax.sgd(1.0), TrainConfig(), Objective(0.1, 1.0))
state = gather_to_host(step.init_state(create_random_weights(config)))
batch = gather_to_host(split_batch(UNEVEN_BATCH, 1))
updates = []
for mesh in (DeviceMesh(), DeviceMesh(devices=jax.devices()[:1])):
    new_state, _ = mesh.compile_train_step(step, state)(mesh.shard_state(state), batch, 0, 0)
    new_params = gather_to_host(new_state.params)
    updates.append(np.asarray(ravel_pytree(new_params)[0] - ravel_pytree(state.params)[0]))
print(jax.device_count(), compute_relative_error(*updates))
"""
    device_count, error = run_python("-c", program, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu").split()
    assert device_count == "4"
    assert float(error) < 1e-5


def test_the_chunked_loss_equals_the_unchunked_loss():
    config = create_small_config(encoder_layers=1, decoder_layers=1, output_bias=True)
    model, params = Transformer(config), weights_to_params(create_random_weights(config))
    sides = [
        build_tokens(jnp.asarray(create_random_ids([61, 9, 0] * 23, seed=seed)), PAD_ID) for seed in (0, 1)
    ]

    def compute_unchunked_loss(params):
        targets = optax.smooth_labels(jax.nn.one_hot(sides[1].ids, 40), 0.1)
        losses = optax.softmax_cross_entropy(model.apply({"params": params}, *sides).logits, targets)
        return (losses * sides[1].segments).sum() / 7

    def compute_chunked_loss(params):
        return compute_summed_loss(params, model, Batch(*sides), Objective(0.1), None) / 7

    assert len(split_into_chunks(sides[1].ids)) > 1
    expected, actual = (
        ravel_pytree(jax.jit(jax.value_and_grad(compute_loss))(params))[0]
        for compute_loss in (compute_unchunked_loss, compute_chunked_loss)
    )
    assert float(actual[0]) == pytest.approx(float(expected[0]), rel=1e-5)
    assert compute_relative_error(np.asarray(actual[1:]), np.asarray(expected[1:])) < 1e-5


def test_symmetric_kl_and_its_gradient_match_torch():
    logits = torch.randn(5, 2, 30, generator=torch.Generator().manual_seed(0), requires_grad=True)
    first, second = (torch.distributions.Categorical(logits=pass_logits) for pass_logits in logits.unbind(1))
    kl = torch.distributions.kl_divergence
    expected = (kl(first, second) + kl(second, first)).sum() / 2
    expected.backward()
    actual, gradient = jax.value_and_grad(lambda x: compute_symmetric_kl(x).sum())(logits.detach().numpy())
    assert float(actual) == pytest.approx(expected.item(), rel=1e-5)
    assert compute_relative_error(np.asarray(gradient), logits.grad.numpy()) < 1e-5


def test_the_consistency_loss_is_zero_without_dropout_and_positive_with_it():
    config = create_small_config(encoder_layers=1, decoder_layers=1, dropout=0.3)
    model, params = Transformer(config), weights_to_params(create_random_weights(config))

    @jax.jit
    def compute_losses(dropout_seed):
        return [
            compute_summed_loss(params, model, UNEVEN_BATCH, Objective(0.1, weight), dropout_seed)
            for weight in (0, 1, 2)
        ]

    at_weight_0, at_weight_1, at_weight_2 = map(float, compute_losses(None))
    assert [at_weight_1, at_weight_2] == pytest.approx([at_weight_0, at_weight_0], rel=1e-5)
    _, at_weight_1, at_weight_2 = compute_losses(jnp.uint32([1, 0]))
    assert at_weight_2 > at_weight_1 + 1


def test_bf16_gives_nearly_the_float32_gradient():
    exact, rounded = (
        compute_flat_gradient(split_batch(UNEVEN_BATCH, 1), options) for options in (FLOAT32, BF16)
    )
    assert rounded.dtype == np.float32
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.1


@pytest.mark.parametrize("batch_shape", [(), (1, 1), (2, 3)])
@pytest.mark.parametrize("sizes", [(1, 17, 1), (1, 64, 130), (130, 1, 64), (64, 130, 32), (64, 32, 130)])
def test_bf16_products_of_any_shape_run_and_sum_in_float32(batch_shape, sizes):
    """XLA selects a kernel by shape and by the transposes around a product, and lacks some for bf16."""
    n, k, m = sizes
    rng = np.random.default_rng(0)
    # bf16 represents these exactly, but not their sums.
    left, right, cotangent = (
        rng.integers(-99, 99, (*batch_shape, *shape)).astype(np.float32) for shape in ((n, k), (m, k), (m, n))
    )

    @jax.jit
    def run_forward_and_backward(left, right):
        result, compute_vjp = jax.vjp(lambda left, right: matmul(left, right.mT, BF16).mT, left, right)
        return result, *compute_vjp(cotangent)

    expected = right @ left.mT, cotangent.mT @ right, cotangent @ left
    np.testing.assert_equal(jax.device_get(run_forward_and_backward(left, right)), expected)


def test_gradient_checkpointing_gives_the_same_gradients_with_dropout():
    expected, recomputed = (
        compute_flat_gradient(split_batch(UNEVEN_BATCH, 1), ComputeOptions(remat=remat), 1, dropout=0.3)
        for remat in (False, True)
    )
    assert compute_relative_error(recomputed, expected) < 1e-6


@pytest.mark.parametrize("kernel", ["xla", "cudnn"])
def test_flash_attention_gives_nearly_the_unfused_gradient(kernel):
    reason = get_unsupported_reason(create_small_config(), kernel)
    if kernel == "cudnn" and jax.default_backend() != "gpu":
        assert "cuDNN" in reason
        pytest.skip("needs a GPU")
    assert reason is None
    exact, fused = (
        compute_flat_gradient(split_batch(UNEVEN_BATCH, 1), options)
        for options in (FLOAT32, BF16._replace(flash=kernel))
    )
    assert np.linalg.norm(fused - exact) / np.linalg.norm(exact) < 0.1
    assert "relative positions" in get_unsupported_reason(create_small_config(positions="relative"), kernel)


@pytest.mark.parametrize("config_key", ["dropout", "attention_dropout"])
def test_dropout_masks_are_determined_by_the_seed(config_key):
    first, same_seed, other_seed = (
        compute_flat_gradient(split_batch(UNEVEN_BATCH, 1), seed=seed, **{config_key: 0.3})
        for seed in (1, 1, 2)
    )
    assert compute_relative_error(first, same_seed) < 1e-6
    assert compute_relative_error(first, other_seed) > 1e-2


def test_dropout_masks_are_unbiased_and_independent():
    first, second = (
        np.asarray(Dropout(0.3).apply({}, jnp.ones((512, 512)), jnp.uint32([seed, 0]))) for seed in (0, 1)
    )
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.004)
    assert first.mean() == pytest.approx(1, abs=0.005)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.008


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("inverse_sqrt", [0.1, 1, 0.5, 0.3536]),
        ("linear", [0.1, 1, 0.75, 0.4167]),
        ("cosine", [0.1, 1, 0.8536, 0.3706]),
    ],
)
def test_learning_rate_schedules(decay, expected):
    config = OptimizerConfig(learning_rate=1, warmup=10, decay=decay)
    rates = [float(compute_learning_rate(config, 129, step - 1)) for step in (1, 10, 40, 80)]
    assert rates == pytest.approx(expected, abs=1e-4)


def test_adamw_with_clipping_matches_torch():
    config = OptimizerConfig(name="adamw", learning_rate=0.1, warmup=2)
    weights = create_random_weights(create_small_config(encoder_layers=1, decoder_layers=1))
    torch_params = {name: torch.tensor(value) for name, value in weights.items()}
    groups = [{"params": [value], "weight_decay": 0.1 * (value.ndim > 1)} for value in torch_params.values()]
    torch_optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98))
    optimizer = build_optimizer(config, 10)
    params = weights_to_params(weights)
    state = optimizer.init(params)
    update = jax.jit(optimizer.update)
    for step in range(3):
        gradient = {name: np.cos(value * (step + 1)) * (step + 1) for name, value in weights.items()}
        updates, state = update(weights_to_params(gradient), state, params)
        params = optax.apply_updates(params, updates)
        for group, (name, value) in zip(torch_optimizer.param_groups, torch_params.items(), strict=True):
            group["lr"] = float(compute_learning_rate(config, 10, step))
            value.grad = torch.tensor(gradient[name])
        torch.nn.utils.clip_grad_norm_(torch_params.values(), 1.0)
        torch_optimizer.step()
    for name, value in params_to_weights(params).items():
        np.testing.assert_allclose(value, torch_params[name], atol=1e-5)


def test_muon_orthogonalises_matrix_updates_and_uses_adam_for_embeddings():
    weights = create_random_weights(create_small_config(encoder_layers=1, decoder_layers=1))
    optimizer = build_optimizer(OptimizerConfig(learning_rate=1, warmup=0, weight_decay=0), 10)
    params = weights_to_params(weights)
    updates = params_to_weights(jax.jit(optimizer.update)(params, optimizer.init(params), params)[0])
    singular_values = np.linalg.svd(updates["encoder.layers.0.feed_forward.expand.weight"], compute_uv=False)
    assert singular_values.max() / singular_values.min() < 2
    np.testing.assert_array_equal(
        np.sign(updates["embeddings.target"]), -np.sign(weights["embeddings.target"])
    )
