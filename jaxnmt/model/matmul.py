"""Matrix multiplication in float32 or bf16, with the workarounds that XLA needs on a CPU."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

AttentionKernel = Literal["cudnn", "xla"]


class ComputeOptions(NamedTuple):
    """Precision and kernel options. Parameters and hidden states are always float32."""

    dtype: Any = jnp.float32  # of matmul operands
    flash: AttentionKernel | None = None  # the fused attention kernel; None for unfused attention
    remat: bool = False  # gradient checkpointing: rematerialise each layer in the backward pass


def _apply_barrier(x: Array) -> Array:
    """Stop XLA from folding a transpose into an adjacent matmul, for which it has no fast CPU kernel."""
    return jax.lax.optimization_barrier(x) if jax.default_backend() == "cpu" else x


def _make_row_major(x: Array) -> Array:
    """The CPU's bf16 kernels take no transposed operand. Flattening makes XLA materialise the transpose."""
    return x if x.dtype == jnp.float32 else _apply_barrier(x.ravel()).reshape(x.shape)


def _matmul_to_float32(left: Array, right: Array) -> Array:
    if left.dtype == jnp.float32:  # On a GPU, JAX defaults to TF32 and Torch does not.
        return jnp.matmul(left, right, precision="highest")
    # For a bf16 result, XLA would not use a CPU's bf16 instructions. Without the barriers it can fail to run.
    product = jnp.matmul(_apply_barrier(left), _apply_barrier(right), preferred_element_type=jnp.float32)
    return _apply_barrier(product)


def _matmul_forward(left: Array, right: Array, dtype: Any) -> tuple[Array, tuple[Array, Array]]:
    left, right = left.astype(dtype), right.astype(dtype)
    return _matmul_to_float32(left, _make_row_major(right)), (left, right)


def _matmul_transposed_left(left: Array, right: Array) -> Array:
    """`left.mT @ right`, materialising the transpose: even the float32 kernels need a row-major left side."""
    return _apply_barrier(_matmul_to_float32(_apply_barrier(_make_row_major(left.mT)), right))


def _matmul_backward(dtype: Any, operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    left, right = operands
    gradient = gradient.astype(dtype)
    if left.shape[-1] <= gradient.shape[-1]:  # Transpose the operand with fewer columns.
        right_gradient = _matmul_transposed_left(left, gradient)
    else:
        right_gradient = _matmul_transposed_left(gradient, left).mT
    return _matmul_to_float32(gradient, _make_row_major(right.mT)), right_gradient


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul_with_custom_vjp(left: Array, right: Array, dtype: Any) -> Array:
    return _matmul_forward(left, right, dtype)[0]


_matmul_with_custom_vjp.defvjp(_matmul_forward, _matmul_backward)


def matmul(left: Array, right: Array, compute_options: ComputeOptions) -> Array:
    """Multiply `left` [..., n, k] by `right` [..., k, m]. Both, and the result, are float32."""
    return _matmul_with_custom_vjp(left, right, compute_options.dtype)


def project(x: Array, weight: Array, compute_options: ComputeOptions) -> Array:
    """Map `x` [..., in_features] through `weight` [out_features, in_features] to [..., out_features]."""
    return matmul(x.reshape(-1, x.shape[-1]), weight.T, compute_options).reshape(*x.shape[:-1], -1)
