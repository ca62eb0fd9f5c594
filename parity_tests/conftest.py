import dataclasses

import pytest
import torch

from jaxnmt.engine import JaxEngine
from nmtcore.model.config import ModelConfig
from nmtcore.model.weights import Weights
from tests.support.builders import ARCHITECTURE_VARIANTS, create_random_weights, create_small_config
from tests.support.engines import (
    compile_to_bytes,
    create_reference_engine,
    create_runtime_engine,
    load_script_engine,
)
from torchnmt.runtime.engine import TorchEngine


@dataclasses.dataclass
class Twins:
    """One model in four engines: JAX, eager Torch, the CPU kernels, and a reloaded TorchScript export."""

    config: ModelConfig
    weights: Weights
    jax: JaxEngine
    torch: TorchEngine
    kernels: TorchEngine
    script: TorchEngine


@pytest.fixture(scope="session")
def variants():
    return ARCHITECTURE_VARIANTS


@pytest.fixture(scope="session")
def create_twins():
    """A factory of Twins. JAX and eager Torch run on the GPU if there is one."""

    def create(config, weights):
        return Twins(
            config,
            weights,
            JaxEngine(config, weights),
            create_reference_engine(config, weights, device="cuda" if torch.cuda.is_available() else "cpu"),
            create_runtime_engine(config, weights),
            load_script_engine(compile_to_bytes(config, weights)),
        )

    return create


@pytest.fixture(scope="session")
def get_twins(create_twins):
    """A function from a key of ARCHITECTURE_VARIANTS to its cached Twins."""
    twins_by_variant = {}

    def get_cached(variant):
        if variant not in twins_by_variant:
            config = create_small_config(**ARCHITECTURE_VARIANTS[variant])
            twins_by_variant[variant] = create_twins(config, create_random_weights(config))
        return twins_by_variant[variant]

    return get_cached


@pytest.fixture(params=ARCHITECTURE_VARIANTS)
def twins(request, get_twins):
    return get_twins(request.param)


@pytest.fixture
def default_twins(get_twins):
    return get_twins("default")
