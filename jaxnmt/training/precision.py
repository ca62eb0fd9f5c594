"""The precision and the attention kernel that training uses on the current backend."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnmt.config.schema import TrainConfig
from jaxnmt.model.attention import flash_attention
from jaxnmt.model.matmul import AttentionKernel, ComputeOptions
from nmtcore.model.config import ModelConfig
from nmtcore.system.console import log_message
from nmtcore.system.hardware import has_cpu_bf16


def get_unsupported_reason(config: ModelConfig, kernel: AttentionKernel) -> str | None:
    """Return why `kernel` cannot train this model, or None if it can.

    Support depends on the GPU and the cuDNN version, so the kernel's gradient is compared with XLA's.
    """
    if config.has_relative_bias:
        return "the model has relative positions"
    if config.attention_dropout:
        return "the model has attention dropout"
    rng = np.random.default_rng(0)
    # [query/key/value, batch, heads, length, head_size]
    inputs = rng.normal(size=(3, 2, config.heads, 64, config.head_size)).astype(np.float32)
    segments = np.sort(rng.integers(3, size=(2, 1, 64)))
    bias = jnp.where(segments[..., None] == segments[..., None, :], 0.0, -jnp.inf)

    def compute_gradient(kernel: AttentionKernel) -> Array:
        def compute_loss(qkv: Array) -> Array:
            output = flash_attention(qkv[0], qkv[1], qkv[2], bias, config.head_size**-0.5, kernel)
            return jnp.square(output).sum()

        return jax.jit(jax.grad(compute_loss))(inputs)

    try:
        actual, expected = compute_gradient(kernel), compute_gradient("xla")
    except (RuntimeError, ValueError) as error:
        return f"{error!s:.200}"
    is_close = jnp.linalg.norm(actual - expected) < 0.05 * jnp.linalg.norm(expected)
    return None if is_close else "its gradient differs from that of unfused attention"


def resolve_precision(config: TrainConfig) -> str:
    if config.precision != "auto":
        return config.precision
    return "bf16" if jax.default_backend() != "cpu" or has_cpu_bf16() else "float32"


def select_compute_options(config: TrainConfig, model_config: ModelConfig) -> ComputeOptions:
    is_bf16 = resolve_precision(config) == "bf16"
    options = ComputeOptions(jnp.bfloat16 if is_bf16 else jnp.float32, None, config.gradient_checkpointing)
    if not (config.flash_attention and is_bf16 and jax.default_backend() == "gpu"):
        return options
    if reason := get_unsupported_reason(model_config, "cudnn"):
        log_message(f"Attention: unfused; cuDNN flash attention is not used, because {reason}")
        return options
    log_message("Attention: cuDNN flash attention")
    return options._replace(flash="cudnn")
