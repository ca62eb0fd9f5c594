"""The three ways in which Torch runs a model."""

import io

import torch

from torchnmt.runtime import torchscript
from torchnmt.runtime.engine import TorchEngine, build_inference_module, build_reference_module
from torchnmt.runtime.quantization import quantize_weights


def create_runtime_engine(config, weights, precision="float32", device="cpu"):
    """What `torchnmt.load` builds: on an x86 CPU, the kernels."""
    return TorchEngine(
        build_inference_module(config, quantize_weights(weights, precision), torch.device(device))
    )


def create_reference_engine(config, weights, precision="float32", device="cpu"):
    return TorchEngine(
        build_reference_module(config, quantize_weights(weights, precision), torch.device(device))
    )


def compile_to_bytes(config, weights, precision="float32"):
    return torchscript.compile_archive(config, quantize_weights(weights, precision), {})


def load_script_engine(archive):
    return TorchEngine(torchscript.load_program(io.BytesIO(archive)))
