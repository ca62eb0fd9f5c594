"""Data parallelism: batches are sharded by rows, and the train state is replicated or sharded (FSDP)."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnmt.data.packing import Batch
from jaxnmt.training.step import MESH_AXIS, StepMetrics, TrainState, TrainStep
from nmtcore.system.hardware import has_nvidia_gpu

# On a CPU, XLA removes the barriers of gradient checkpointing, and then recomputes all layers at once.
_KEEP_REMAT_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}

# (state, this host's rows [micro_batches, rows, length], step index, this host's signal number or 0)
type CompiledStep = Callable[[TrainState, Batch, int, int], tuple[TrainState, StepMetrics]]


def gather_to_host(tree: Any) -> Any:
    """Convert `tree` to unsharded NumPy arrays. This is a collective, so every host must call it."""

    def gather_array(x: Array) -> np.ndarray:
        is_local = x.is_fully_addressable or x.is_fully_replicated
        return np.asarray(x) if is_local else multihost_utils.process_allgather(x, tiled=True)

    return jax.tree.map(gather_array, tree)


class DeviceMesh:
    """A one-dimensional mesh of all hosts' devices. `parallelism` is "jit", "fsdp" or "pmap"."""

    def __init__(self, parallelism: str = "jit", devices: list[Any] | None = None) -> None:
        self.parallelism = parallelism
        self.devices = devices or jax.devices()
        self._local_device_count = sum(device.process_index == jax.process_index() for device in self.devices)
        self._mesh = Mesh(np.array(self.devices), (MESH_AXIS,))
        self._replicated = self._build_sharding(None)
        self.batch_sharding = self._build_sharding(1)  # for a batch [micro_batches, rows, length]
        self.leading_axis_sharding = self._build_sharding(0)

    def _build_sharding(self, axis: int | None) -> NamedSharding:
        """Shard an array along `axis`, or replicate it if `axis` is None."""
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, MESH_AXIS)
        return NamedSharding(self._mesh, spec)

    def get_state_sharding(self, x: Any) -> NamedSharding:
        """Return the sharding of the train state's array `x`."""
        divisible_axes = [axis for axis, size in enumerate(x.shape) if size % len(self.devices) == 0]
        is_muon_stack = len(x.shape) == 3
        if is_muon_stack and 0 in divisible_axes and self.parallelism != "pmap":
            return self.leading_axis_sharding
        if divisible_axes and self.parallelism == "fsdp":
            return self._build_sharding(max(divisible_axes, key=lambda axis: x.shape[axis]))
        return self._replicated

    def shard_state(self, state: TrainState) -> TrainState:
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, self.get_state_sharding(x), x.__getitem__), state
        )

    def jit_train_step(self, step: TrainStep, state: TrainState) -> Any:
        """Jit `step` as a function of global arrays: (state, batch, step index, signal numbers)."""
        replicated = PartitionSpec()
        compute_gradients = jax.shard_map(
            step.compute_gradients,
            mesh=self._mesh,
            in_specs=(replicated, self.batch_sharding.spec, replicated, self.leading_axis_sharding.spec),
            out_specs=replicated,
            check_vma=False,  # If True, each use of a weight would all-reduce its gradient.
        )
        needs_barriers = step.config.gradient_checkpointing and self.devices[0].platform == "cpu"
        return jax.jit(
            lambda state, *inputs: step.apply_gradients(state, compute_gradients(state.params, *inputs)),
            donate_argnums=0,
            out_shardings=(jax.tree.map(self.get_state_sharding, state), self._replicated),
            compiler_options=_KEEP_REMAT_BARRIERS if needs_barriers else None,
        )

    def _pmap_train_step(self, step: TrainStep) -> Any:
        return jax.pmap(
            lambda state, *inputs: step.apply_gradients(state, step.compute_gradients(state.params, *inputs)),
            MESH_AXIS,
            in_axes=(None, 1, None, 0),
            out_axes=None,
            donate_argnums=0,
        )

    def compile_train_step(self, step: TrainStep, state: TrainState) -> CompiledStep:
        """Return `step` as a function of this host's data. It compiles on first use, and donates `state`."""
        is_pmap = self.parallelism == "pmap"
        parallel_step = self._pmap_train_step(step) if is_pmap else self.jit_train_step(step, state)
        device_count = self._local_device_count

        def run_step(
            state: TrainState, batch: Batch, step_index: int, signal_number: int
        ) -> tuple[TrainState, StepMetrics]:
            signal_numbers: Any = np.full(device_count, signal_number, np.int32)
            if is_pmap:
                batch = jax.tree.map(lambda x: x.reshape(len(x), device_count, -1, *x.shape[2:]), batch)
            else:
                batch = jax.make_array_from_process_local_data(self.batch_sharding, batch)
                signal_numbers = jax.make_array_from_process_local_data(
                    self.leading_axis_sharding, signal_numbers
                )
            return parallel_step(state, batch, np.uint32(step_index), signal_numbers)

        return run_step

    def describe_devices(self) -> str:
        hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
        names = ", ".join(map(str, self.devices[:8])) + (", …" if len(self.devices) > 8 else "")
        kind = self.devices[0].device_kind
        return f"{len(self.devices)} × {kind}{hosts} ({names}), with {self.parallelism}"

    def get_unused_gpu_warning(self) -> str | None:
        if self.devices[0].platform != "cpu" or not has_nvidia_gpu():
            return None
        has_cuda_plugin = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
        remedy = (
            "Check the driver, JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
            if has_cuda_plugin
            else "Install jaxnmt again with its extra [cuda]."
        )
        return f"This machine has an NVIDIA GPU, but it goes unused: JAX runs on the CPU. {remedy}"
