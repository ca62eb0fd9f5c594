"""Per-device memory and communication of one training step, from XLA's analysis of the compiled program.

    python -m benchmarks.step_memory

The devices are simulated on the CPU, and no step is run.
"""

import collections
import math
import re

import jax
import jax.numpy as jnp

from jaxnmt.config.overrides import apply_overrides, parse_overrides
from jaxnmt.config.recipes import read_recipe
from jaxnmt.data.packing import Batch, PackedSequences
from jaxnmt.model.params import weights_to_params
from jaxnmt.training.sharding import DeviceMesh
from jaxnmt.training.step import TrainState, TrainStep
from nmtcore.model.config import ModelConfig, Vocabulary
from nmtcore.model.weights import get_weight_shapes

MODEL_OVERRIDES = {"base": [], "big": ["model.width=1024", "model.feed_forward_width=4096", "model.heads=16"]}
ROWS_PER_DEVICE = 64
SEQUENCE_LENGTH = 64
COLLECTIVE_PATTERN = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def count_collective_bytes(hlo_text: str) -> collections.Counter[str]:
    """Return the total bytes of the results of each kind of collective operation."""
    byte_counts: collections.Counter[str] = collections.Counter()
    for shapes, operation in COLLECTIVE_PATTERN.findall(hlo_text):
        for bits, dimensions in re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", shapes):
            element_count = math.prod(int(size) for size in dimensions.split(",") if size)
            byte_counts[operation] += int(bits) // 8 * element_count
    return byte_counts


def analyze_step(model_name: str, device_count: int, *overrides: str) -> None:
    """Compile one step from abstract shapes, and print its row of the table."""
    parsed_overrides = parse_overrides([*MODEL_OVERRIDES[model_name], *overrides])
    config = apply_overrides(read_recipe("wmt14_base"), parsed_overrides)
    size = config.tokenizer.pieces
    vocabulary = Vocabulary(source_size=size, target_size=size, pad_id=0, start_id=2, end_id=3)
    model_config = ModelConfig(**config.model.model_dump(), vocabulary=vocabulary)
    step = TrainStep.from_config(config, model_config)
    mesh = DeviceMesh(config.train.parallelism, jax.devices()[:device_count])

    shapes = get_weight_shapes(model_config)
    params = weights_to_params({name: jax.ShapeDtypeStruct(shapes[name], jnp.float32) for name in shapes})
    state = TrainState(params, jax.eval_shape(step.optimizer.init, params))
    state = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=mesh.get_state_sharding(leaf)),
        state,
    )
    batch_shape = (1, ROWS_PER_DEVICE * device_count, SEQUENCE_LENGTH)  # [microbatches, rows, length]
    batch_array = jax.ShapeDtypeStruct(batch_shape, jnp.int32, sharding=mesh.batch_sharding)
    sequences = PackedSequences(batch_array, batch_array, batch_array)
    signals = jax.ShapeDtypeStruct((device_count,), jnp.int32, sharding=mesh.leading_axis_sharding)
    lowered = mesh.jit_train_step(step, state).lower(
        state, Batch(sequences, sequences), jnp.uint32(0), signals
    )
    compiled = lowered.compile()

    memory = compiled.memory_analysis()
    byte_counts = sorted(count_collective_bytes(compiled.as_text()).items())
    collectives = ", ".join(f"{operation} {byte_count / 2**20:,.0f}" for operation, byte_count in byte_counts)
    print(
        f"| {model_name} | {device_count} | {' '.join(overrides)} "
        f"| {memory.argument_size_in_bytes / 2**20:,.0f} | {memory.temp_size_in_bytes / 2**20:,.0f} "
        f"| {collectives} |",
        flush=True,
    )


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 64)
    print("| model | devices | settings | state, MiB | temporaries, MiB | collectives, MiB |")
    for gradient_checkpointing in ("false", "true"):
        analyze_step("base", 1, f"train.gradient_checkpointing={gradient_checkpointing}")
    for model_name in MODEL_OVERRIDES:
        for device_count in (8, 64):
            for parallelism in ("jit", "fsdp"):
                analyze_step(model_name, device_count, f"train.parallelism={parallelism}")


if __name__ == "__main__":
    main()
